"""Rewrites a schema's patterns and formats into terms that llguidance follows exactly."""

import re
from typing import Any

# JSON can write these only with \u, which is barred. llguidance drops one from a literal, and
# adds the quote and the backslash to a class that has them all. So it is never given any.
_UNWRITABLE = r"\x00-\x07\x0b\x0e-\x1f\x7f"
UNWRITABLE = re.compile(f"[{_UNWRITABLE}]")

_ZOD_DOMAIN = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
# llguidance cannot negate a pattern. These are Zod's email address and pydantic's Decimal.
SAME_PATTERNS = {
    rf"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*){_ZOD_DOMAIN}": (
        rf"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*{_ZOD_DOMAIN}"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}

_ESCAPE = r"\\(?:[xuUpP]\{[\w=: ]*\}|x\w\w|u\w{4}|U\w{8}|[pP]\w|.)"
_TOKEN = re.compile(
    rf"{_ESCAPE}|(?P<start>\[\^?)(?P<members>\]?(?:\\.|[^\]\\])*)(?P<end>\]?)|[()|{_UNWRITABLE}]",
    re.DOTALL,
)
_MEMBER = re.compile(
    rf"(?!\\[dwspDWSP])({_ESCAPE}|.)-(?!\\[dwspDWSP])({_ESCAPE}|.)|({_ESCAPE}|.)", re.DOTALL
)
_MAY_BE_UNWRITABLE = re.compile(rf"^\[\^|\\[xuUpPav]|[{_UNWRITABLE}]")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:$")

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
# There is no year 0, and only a leap year has 29 February.
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
)
# Few parsers take a leap second, even at 23:59.
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_POINTER = "(/([^/~]|~[01])*)*"
_SEGMENT = r"([\w.~!$&'()*+,;=@-]|%[\da-fA-F]{2})"
_AFTER_PATH = rf"(\?({_SEGMENT}|[:/?])*)?(#({_SEGMENT}|[:/?])*)?"
_RELATIVE_URI = rf"^({_SEGMENT}+|//[\w.~-]+(:\d+)?)?(/({_SEGMENT}|:)+)*/?{_AFTER_PATH}$"
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE_URI}]}
_VARIABLE = r"\w+(\.\w+)*(\*|:[1-9]\d{0,2})?"
_URI_TEMPLATE = (
    rf"^([\w.~!#$&()*+,/:;=?@-]|%[\da-fA-F]{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*$"
)
_REGEX_CLASS = r"\[\^?(a-[fz]|A-[FZ]|[01]-9|\\[dsw]|[\w .+@/])+\]"
_REGEX_COUNT = r"([*+?]\??|\{\d{1,3},?\})?"
_REGEX_SYNTAX = r"\\\[\](){}*+?|^$"
_REGEX_ATOM = rf"([^{_UNWRITABLE}{_REGEX_SYNTAX}]|\\[dswDSW./{_REGEX_SYNTAX}]|{_REGEX_CLASS})"
_REGEX_ITEM = rf"{_REGEX_ATOM}{_REGEX_COUNT}|[|^$]"
_HOSTNAME = {"format": "hostname", "maxLength": 253}

# The specification's formats, each as a schema that allows only strings of that format.
FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("duration", "email", "ipv4", "ipv6", "uuid", "uri")},
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}[tT]{_TIME}$"},
    "hostname": _HOSTNAME,
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": rf"^(0|[1-9]\d?)(#|{_POINTER})$"},
    "uri-reference": _URI_REFERENCE,
    "uri-template": {"pattern": _URI_TEMPLATE},
    # These allow only the format's ASCII subset.
    "idn-email": {"format": "email"},
    "idn-hostname": _HOSTNAME | {"pattern": "^(-?[^-])*$"},  # two hyphens are for Punycode
    "iri": {"format": "uri"},
    "iri-reference": _URI_REFERENCE,
    # No regex can tell all regexes, so these have no group within a group.
    "regex": {"pattern": rf"^({_REGEX_ITEM}|\((\?:)?({_REGEX_ITEM})*\){_REGEX_COUNT})*$"},
}
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_OCTET, _HEXTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", r"[\da-fA-F]{1,4}"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# llguidance knows these formats only within JSON. Each pattern allows the usual forms of one.
FORMAT_PATTERNS = {
    "duration": rf"^P(\d+W|{_CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?)$",
    "email": rf"^[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+$",
    "hostname": rf"^{_LABEL}(\.{_LABEL})*$",
    "ipv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$",
    "ipv6": (
        rf"^({_HEXTET}(:{_HEXTET}){{7}}"
        rf"|({_HEXTET}(:{_HEXTET}){{0,2}})?::({_HEXTET}(:{_HEXTET}){{0,3}})?)$"
    ),
    "uri": (
        rf"^[a-zA-Z][a-zA-Z\d+.-]*:(//[\w.~-]*(:\d+)?|({_SEGMENT}|:)+)"
        rf"(/({_SEGMENT}|:)*)*{_AFTER_PATH}$"
    ),
    "uuid": r"^[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}$",
}


def whole_text_regex(pattern: str) -> str:
    """Returns a regex for the whole of each text in which the pattern finds a match."""
    choices, depth, start = [], 0, 0
    for token in _TOKEN.finditer(pattern):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0] == "|":
            choices.append(pattern[start : token.start()])
            start = token.end()
    return "|".join(map(_unanchored, [*choices, pattern[start:]]))


def _unanchored(choice: str) -> str:
    """Leaves any inner anchor where it is, which llguidance then refuses."""
    body = choice.removesuffix("$")
    has_end = body != choice and (len(body) - len(body.rstrip("\\"))) % 2 == 0
    before, after = "" if choice.startswith("^") else "(?s:.*)", "" if has_end else "(?s:.*)"
    return f"{before}(?:{(body if has_end else choice).removeprefix('^')}){after}"


def without_look_ahead(pattern: str) -> list[str]:
    """Returns patterns that together match what this one does: `^(?=a)b` is `^a` and `^b`."""
    if not pattern.startswith("^(?="):
        return [SAME_PATTERNS.get(pattern, pattern)]
    parts, depth, start = [], 0, 1
    for token in _TOKEN.finditer(pattern):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0] == "|":  # the look-ahead is only the first branch's
            return [pattern]
        if depth == 0 and token[0] == ")" and pattern.startswith("(?=", start):
            parts.append(f"^(?:{pattern[start + 3 : token.start()]})")
            start = token.end()
    is_repeated = pattern.startswith(("?", "*", "+", "{"), start)
    return [pattern] if is_repeated else ["^" + pattern[start:], *parts]


def has_posix_class(pattern: str) -> bool:
    """Returns whether it has a class like `[[:alpha:]]`, which validators do not read as meant."""
    return any(_POSIX_CLASS.search(token["members"] or "") for token in _TOKEN.finditer(pattern))


def in_rust_syntax(pattern: str) -> str:
    """Returns an ECMAScript pattern for Rust's parser, less the characters that are unwritable."""
    return _TOKEN.sub(_rust_token, pattern)


def _rust_token(token: re.Match[str]) -> str:
    text = token[0]
    if token["end"]:
        text = f"{token['start']}{_MEMBER.sub(_rust_member, token['members'])}]"
    elif token["start"]:  # it is never closed, which llguidance will say
        return text
    return f"[{text}--[{_UNWRITABLE}]]" if _MAY_BE_UNWRITABLE.search(text) else text


def _rust_member(member: re.Match[str]) -> str:
    """Escapes a member of a class, since Rust's classes nest and have &&, -- and ~~."""
    ends = (end for end in member.groups() if end)
    return "-".join("\\" + end if end in "[]&~-" else end for end in ends)
