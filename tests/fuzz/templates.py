"""Chat templates of every filter, test, method and operator, against Jinja's own sandbox."""

import functools
import re

from jinja2.filters import FILTERS
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.tests import TESTS

from lockstep import ModelError
from lockstep.text.prompts.sandbox import OverrunError, Template

# They are small, since the sandbox does not bound what a single filter or method makes of them.
_VALUES = {
    "messages": [{"role": "user", "content": "a b\nc"}],
    "text": "ab \n<" * 3,
    "form": "%9d {:9}",
    "width": 7,
}
_ATOMS = [*_VALUES, "messages[0]", "'a'", "''", "'%s'", "'{}'", "'upper'", "0", "2", "-1", "none"]
_ATOMS += ["text.upper", "joiner()", "messages[0].keys()"]
_METHODS = sorted({name for kind in (str, dict, list, int) for name in dir(kind) if name[0] != "_"})
_FILTERS = sorted(FILTERS.keys() - {"random", "tojson"})
_TESTS = sorted(filter(str.isidentifier, TESTS))
_OPERATORS = ["+", "-", "*", "%", "//", "~", "==", "<", "in", "or"]
# What gives a function or an iterator.
_HAS_ADDRESS = re.compile(r"upper\b|joiner|\| (map|select|reject|unique|batch|slice|items|reverse)")


def template(choose, _):
    """It is stopped, or else does what it would do in Jinja's own sandbox."""
    first, step = _expression(choose, 2), _expression(choose, 2, "ns.x")
    source = (
        f"{{% set ns = namespace(x={first}) %}}{{% for _ in range({choose.of([0, 1])}) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )
    try:
        text = Template(source).render(_VALUES)
    except OverrunError:
        return "stopped"
    except (MemoryError, ModelError):
        raise
    except Exception:
        return "failed"
    assert not re.search(" at 0x[0-9a-f]{8}", text), source
    if not _HAS_ADDRESS.search(source):  # a filter may have disguised that address
        assert text == _plain().from_string(source).render(_VALUES), source
    return "rendered"


@functools.cache
def _plain():
    return ImmutableSandboxedEnvironment(optimized=False)


def _expression(choose, depth, *more):
    if depth == 0 or (kind := choose.below(8)) == 0:
        return choose.of([*more * 6, *_ATOMS])
    left, right = (_expression(choose, each, *more) for each in (depth - 1, choose.below(depth)))
    arguments = ", ".join([right, choose.of(_ATOMS)][: choose.below(3)])
    match kind:
        case 1 | 2:
            return f"(({left}) | {choose.of(_FILTERS)}({arguments}))"
        case 3:
            return f"({left}).{choose.of(_METHODS)}({arguments})"
        case 4:
            return f"(({left}) is {choose.of(_TESTS)}({arguments}))"
        case 5:
            return choose.of(["[{}, {}]", "({}, {})", "{{ {}: {} }}", "({})[{}:]"]).format(
                left, right
            )
    return f"(({left}) {choose.of(_OPERATORS)} ({right}))"
