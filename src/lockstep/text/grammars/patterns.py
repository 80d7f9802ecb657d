"""Refuses Lark rules and regexes that llguidance would pass over, or take too long to follow."""

import graphlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable

from lockstep.base.errors import RequestError

# A mask can take the square of the number of optional pieces in a row, and llguidance looks at its
# own limits only afterwards. Each such piece has one of these characters.
MAX_OPERATORS = 2000
_OPERATORS = "?*{([~/"
_LARK_TOKEN = re.compile(
    r"""
      (?P<skipped> "(?:\\.|[^"\\\n])*"? | (?://|\#).* | <[^<>\s]+> )
    | (?P<regex> /(?:\\.|[^/\\])+/? )
    | %(?P<json> json|regex|llguidance|int_ranges )\s*
    | \b(?P<option> temperature|stop )\s*=
    | (?P<name> %?[\w-]+ ) (?P<defines> \s*: )?
    | (?P<operator> [?*{(\[~] )
    | (?P<colon> : )
    """,
    re.VERBOSE,
)


def check_regex(regex: str) -> None:
    _check_count(_count_operators(regex))


def check_lark(text: str, rewrite_schema: Callable[[object], object]) -> str:
    """Checks a Lark grammar, and returns it with each inline schema rewritten."""
    pieces, copied, position = [], 0, 0
    counts: Counter[str] = Counter()
    uses: defaultdict[str, list[str]] = defaultdict(list)
    current = ""
    while token := _LARK_TOKEN.search(text, position):
        position, name = token.end(), token["name"] or ""
        if token["option"]:  # llguidance leaves it to its caller to act on these
            raise RequestError(f"Lockstep cannot enforce the option {token['option']}= of a rule")
        if token["json"]:
            value, position = _read_json(text, position)
            counts[current] += 1
            if token["json"] == "json":
                pieces += [text[copied : token.end()], json.dumps(rewrite_schema(value))]
                copied = position
        elif token["defines"] or token["colon"] or name.startswith("%"):
            current = name if name.isupper() else str(position)
        elif name.isupper():
            uses[current].append(name)
        elif token["regex"] or token["operator"]:
            counts[current] += _count_operators(token[0])
    try:
        for name in graphlib.TopologicalSorter(dict.fromkeys(counts, ()) | uses).static_order():
            counts[name] += sum(1 + counts[used] for used in uses[name])
            _check_count(counts[name])
    except graphlib.CycleError:
        raise RequestError("a terminal of the grammar refers to itself; make it a rule") from None
    return "".join(pieces) + text[copied:]


def _read_json(text: str, start: int) -> tuple[object, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        raise RequestError(f"the grammar should have JSON at character {start}") from None


def _count_operators(text: str) -> int:
    return sum(map(text.count, _OPERATORS))


def _check_count(count: int) -> None:
    if count > MAX_OPERATORS:
        raise RequestError(
            f"a regex, rule or terminal has more than {MAX_OPERATORS} groups, repeats and options"
        )
