"""Reads each form in which clients ask for a schema or a grammar, and ignores no field of them."""

import json
from collections.abc import Callable, Collection

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json, Unsupported, refuse_unsupported
from lockstep.server.errors import invalid
from lockstep.text.grammars.gbnf.parsing import is_gbnf
from lockstep.text.grammars.grammar import Grammar, check_size, read_schema

_ANY_OBJECT = Grammar("json_schema", {"type": "object"})
_LABELS = ("name", "description", "strict")
_UNSUPPORTED: Unsupported = {"guided_whitespace_pattern": (), "structural_tag": ()}
_UNSUPPORTED_OPTIONS: Unsupported = {
    "disable_fallback": (False, True),  # there is one back end
    "disable_any_whitespace": (False,),
    "disable_additional_properties": (False,),
    "whitespace_pattern": (),
    "structural_tag": (),
}

_check = Checker(RequestError)


def read_grammar(values: Json) -> Grammar | None:
    """Returns the grammar that the body of a completion or a chat completion asks for."""
    refuse_unsupported(values, _UNSUPPORTED)
    options = _fields(
        "structured_outputs",
        values.get("structured_outputs"),
        [*_VLLM_READERS, *_UNSUPPORTED_OPTIONS],
    )
    refuse_unsupported(options, _UNSUPPORTED_OPTIONS)
    asked = {"response_format": _response_format("response_format", values.get("response_format"))}
    for key, read in _VLLM_READERS.items():
        old, new = f"guided_{key}", f"structured_outputs.{key}"
        for name, value in [(old, values.get(old)), (new, options.get(key))]:
            asked[name] = None if value is None else read(name, value)
    given = {name: grammar for name, grammar in asked.items() if grammar is not None}
    if len(given) > 1:
        raise invalid(f"{' and '.join(given)} rule each other out", next(iter(given)))
    return next(iter(given.values()), None)


def format_in(text: object) -> Json | None:
    """Returns `text.format` of the Responses API, and refuses unknown keys beside it."""
    return _fields("text", text, ["format", "verbosity"]).get("format")


def read_text_format(format: object, name: str = "text.format") -> Grammar | None:
    """Returns the grammar that a format of the Responses or the Messages API asks for."""
    kind = _type_of(name, format, ["text", "json_object", "json_schema"])
    if kind == "json_schema":
        return _labelled_schema(name, format, "type")
    _fields(name, format, ["type"])
    return _ANY_OBJECT if kind == "json_object" else None


def read_tool_grammar(format: object) -> Grammar | None:
    """Returns the grammar in a custom tool's `format`, in chat's form or that of Responses."""
    name = "a custom tool's format"
    if _type_of(name, format, ["text", "grammar"]) != "grammar":
        _fields(name, format, ["type"])
        return None
    if isinstance(format, dict) and "grammar" in format:
        format = _fields(name, format, ["type", "grammar"])["grammar"]
    fields = _fields(name, format, ["type", "syntax", "definition"])
    is_lark = _check.choice(f"{name}.syntax", fields.get("syntax"), ["lark", "regex"]) == "lark"
    definition = _check.text(f"{name}.definition", fields.get("definition"))
    return Grammar("lark" if is_lark else "regex", definition)


def read_tgi_grammar(name: str, grammar: object) -> Grammar | None:
    kind = _type_of(name, grammar, ["json", "json_object", "json_schema", "regex"])
    if kind is None:
        return None
    value = _fields(name, grammar, ["type", "value"]).get("value")
    read = _regex if kind == "regex" else _labelled_schema if kind == "json_schema" else _schema
    return read(f"{name}.value", value)


def _response_format(name: str, format: object) -> Grammar | None:
    kind = _type_of(name, format, ["text", "json_object", "json_schema", "json", "regex"])
    # huggingface_hub rewrites OpenAI's form into TGI's.
    if kind in ("json", "regex") or (isinstance(format, dict) and format.get("value") is not None):
        return read_tgi_grammar(name, format)
    if kind == "json_schema":
        inner = _fields(name, format, ["type", "json_schema"]).get("json_schema")
        return _labelled_schema(f"{name}.json_schema", inner)
    _fields(name, format, ["type"])
    return _ANY_OBJECT if kind == "json_object" else None


def _type_of(name: str, format: object, types: Collection[str]) -> str | None:
    if format is None:
        return None
    if not isinstance(format, dict):
        raise _check.refuse(name, "an object with a type", format)
    return _check.choice(f"{name}.type", format.get("type"), types)


def _fields(name: str, value: object, known: Collection[str]) -> Json:
    """Refuses other keys, since one of them may hold what the client wants enforced."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise _check.refuse(name, "an object", value)
    for key, item in value.items():
        if key not in known and item is not None:
            raise invalid(f"{name} has the key {shown(key)}, but takes only {', '.join(known)}")
    return value


def _labelled_schema(name: str, value: object, *other_keys: str) -> Grammar:
    fields = _fields(name, value, [*other_keys, "schema", *_LABELS])
    if value is not None and fields.get("schema") is None:  # OpenAI lets it be left out
        return _ANY_OBJECT
    schema = read_schema(f"{name}.schema", fields.get("schema"))
    return Grammar("json_schema", schema, is_strict=fields.get("strict") is True)


def _schema(name: str, value: object) -> Grammar:
    return Grammar("json_schema", read_schema(name, value))


def _regex(name: str, value: object) -> Grammar:
    return Grammar("regex", _check.text(name, value))


def _json_object(name: str, value: object) -> Grammar | None:
    return _ANY_OBJECT if _check.flag(name, value) else None


def _choice(name: str, value: object) -> Grammar:
    if not (choices := _check.items(name, value)):
        raise _check.refuse(name, "a list of one or more strings", value)
    check_size(name, json.dumps(value, ensure_ascii=False))
    texts = (json.dumps(_check.text(f"an entry of {name}", choice)) for choice in choices)
    # As one terminal, since the parser limits how many rules may be open at a time.
    return Grammar("lark", f"start: CHOICE\nCHOICE: {' | '.join(texts)}")


def _lark_or_gbnf(name: str, value: object) -> Grammar:
    text = _check.text(name, value)
    check_size(name, text)
    return Grammar("gbnf" if is_gbnf(text) else "lark", text)


# The readers by their keys in `structured_outputs`. Older clients send "guided_KEY" in the body.
_VLLM_READERS: dict[str, Callable[[str, object], Grammar | None]] = {
    "json": _schema,
    "json_object": _json_object,
    "regex": _regex,
    "choice": _choice,
    "grammar": _lark_or_gbnf,
}
