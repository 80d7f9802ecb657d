"""Renders chat templates in Jinja's immutable sandbox, with limits on time and output.

The limits are checked between a template's operations. One that has begun is not interrupted.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from lockstep.base.errors import ModelError, RequestError, one_line

MAX_TEMPLATE_CHARACTERS = 1 << 18
MAX_INTEGER_BITS = 1024
# The limits for an empty conversation. They grow with its length.
BASE_CPU_SECONDS = 2.0
BASE_CHARACTERS = 1 << 21

# Names of a variable and two filters. They hold a space, so that no template can spell them.
_LIMITS, _CHECK, _PRINT = "the limits", "check value", "check output"
_ADDRESS = re.compile(r" at 0x[0-9a-f]{8,}")


class OverrunError(RequestError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template was stopped: {cause}")


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise ModelError(
                f"the chat template has {len(source)} characters, "
                f"and the limit is {MAX_TEMPLATE_CHARACTERS}"
            )
        self._source = source
        environment = _Environment()
        try:
            tree = _AddChecks().visit(environment.parse(source))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            cause = one_line(error)
            raise ModelError(f"line {error.lineno} of the chat template: {cause}") from None
        except (RecursionError, MemoryError):  # Python's parser gives the second
            raise ModelError("the chat template is nested too deeply") from None
        except Exception as error:  # Jinja leaves some faults for Python's compiler to find
            cause = error.msg if isinstance(error, SyntaxError) else one_line(error)
            raise ModelError(f"the chat template cannot be compiled: {cause}") from None

    def render(self, values: Mapping[str, Any], **more: Any) -> str:
        """Returns the text. Raises OverrunError at a limit, or whatever the template raises."""
        values = {**values, **more}
        num_items = len(values.get("messages") or ()) + len(values.get("tools") or ())
        try:
            text = self._compiled.render(values | {_LIMITS: _Limits(len(repr(values)), num_items)})
        except RecursionError:
            raise OverrunError("its recursion goes too deep") from None
        if addresses := set(_ADDRESS.findall(text)):
            data = [value for value in values.values() if not callable(value)]
            if not addresses.issubset(_ADDRESS.findall(repr([self._source, data]))):
                raise TypeError("it prints an object's address, which differs from run to run")
        return text


class _Limits:
    """The time and the output that are left to one rendering."""

    def __init__(self, num_characters: int, num_items: int) -> None:
        # Real templates are quadratic: from each message, some look through all the others.
        self._seconds = BASE_CPU_SECONDS + 1e-5 * (num_characters + num_items**2)
        self._max_length = self._unprinted = BASE_CHARACTERS + 32 * num_characters
        self._cpu_deadline = time.thread_time() + self._seconds
        self._next_check = time.monotonic() + self._seconds

    def check(self, value: Any) -> Any:
        """Returns the value, unless it is too long or the time is up."""
        if time.monotonic() > self._next_check:  # the CPU's clock is slower to read
            if (left := self._cpu_deadline - time.thread_time()) < 0:
                raise OverrunError(f"it takes more than {self._seconds:.1f} s of CPU time")
            self._next_check = time.monotonic() + left
        if isinstance(value, (str, bytes, list, tuple)):
            self.check_length(len(value))
        elif isinstance(value, GeneratorType):
            return (self.check(item) for item in value)
        return value

    def check_length(self, length: int) -> None:
        if length > self._max_length:
            raise OverrunError(f"it makes a string or list longer than {self._max_length}")

    def check_output(self, value: Any) -> Any:
        self._unprinted -= len(str(value))
        if self._unprinted < 0:
            raise OverrunError(f"it prints more than {self._max_length} characters")
        return value


class _AddChecks(NodeTransformer):
    """Puts a check on all output, on each turn of a loop, and on what calls and filters return."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [_filtered(each, _PRINT) for each in node.nodes]
            case nodes.For():
                turn = _filtered(nodes.Const(None, lineno=node.lineno), _CHECK)
                node.body.insert(0, nodes.ExprStmt(turn, lineno=node.lineno))
                node.test = node.test and _filtered(node.test, _CHECK)
            case nodes.CallBlock(call=nodes.Filter(node=nodes.Call() as call)):
                node.call = call  # Jinja takes only a bare call here
            case nodes.Call() | nodes.Filter() | nodes.Concat():
                return _filtered(node, _CHECK)
        return node


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "**"])

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        # The optimiser would evaluate constant expressions, outside the limits.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.filters["tojson"] = _to_json
        self.filters[_CHECK] = jinja2.pass_context(lambda c, x: c[_LIMITS].check(x))
        self.filters[_PRINT] = jinja2.pass_context(lambda c, x: c[_LIMITS].check_output(x))
        self.globals["raise_exception"] = _raise_exception
        del self.filters["random"], self.globals["lipsum"]  # a prompt must repeat

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuses a huge product or power before it is computed."""
        limits = context[_LIMITS]
        if operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits + right.bit_length() if operator == "*" else (bits - 1) * right
            if bits > MAX_INTEGER_BITS:
                raise OverrunError(f"it makes a number of more than {MAX_INTEGER_BITS} bits")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and not isinstance(repeated, float):
                limits.check_length(count * len(str(repeated)))
        if isinstance(result := self.binop_table[operator](left, right), set):
            raise TypeError("it makes a set, whose order differs from run to run")
        return limits.check(result)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    *,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON as transformers does. Jinja's own filter would sort keys and escape HTML."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
