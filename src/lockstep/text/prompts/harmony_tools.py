"""Declares tools as the TypeScript that gpt-oss was trained on, oddities included.

That notation has no word for $ref, anyOf or bounds, which a grammar still enforces.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from lockstep.text.conversation import Tool
from lockstep.text.prompts.messages import describe

_SIMPLE_TYPES = {"number": "number", "integer": "number", "boolean": "boolean"}


def write_tools(tools: Sequence[Tool]) -> str:
    lines = ["# Tools\n\n## functions\n\nnamespace functions {\n"]
    for tool in tools:
        *whole, last = (describe(tool) or "").split("\n")
        comments = [line.removesuffix("\r") for line in whole]
        if last:
            comments.append(last)
        lines += [f"// {comment}" for comment in comments]
        schema = {"type": "string"} if tool.is_custom else tool.parameters
        parameter = "" if schema is None else f"_: {_type(schema, '')}"
        lines.append(f"type {tool.name} = ({parameter}) => any;\n")
    return "\n".join([*lines, "} // namespace functions"])


def _type(schema: object, indent: str) -> str:
    if (variants := _get(schema, "oneOf", list)) is not None:
        return "".join(
            "\n" + _variant(v, indent, _get(v, "description", str), _default(v, quotes_enums=True))
            for v in variants
        )
    if names := _strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in names)
    match _get(schema, "type", str):
        case "object":
            about = "".join(f"{line}\n" for line in _comment(schema, "description", indent))
            return about + "\n".join(["{", *_properties(schema, indent), indent + "}"])
        case "string":
            return " | ".join(f'"{value}"' for value in _strings(schema, "enum")) or "string"
        case "array":
            assert isinstance(schema, Mapping)
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
        case name:
            return _SIMPLE_TYPES.get(name, "any")


def _properties(schema: object, indent: str) -> Iterator[str]:
    required = set(_strings(schema, "required"))
    for key, value in (_get(schema, "properties", Mapping) or {}).items():
        label = f"{indent}{key}{'' if key in required else '?'}:"
        is_union = isinstance(value, Mapping) and "oneOf" in value
        if title := _comment(value, "title", indent):
            yield from [*title, f"{indent}//"]
        if not is_union:
            yield from _comment(value, "description", indent)
        if _get(value, "examples", list):
            yield f"{indent}// Examples:"
            yield from (f'{indent}// - "{example}"' for example in _strings(value, "examples"))
        if (variants := _get(value, "oneOf", list)) is not None:
            yield from _union(value, variants, label, indent)
        else:
            remark = "" if is_union else _remark(_default(value))
            yield f"{label} {_nullable_type(value, indent + '    ')},{remark}"


def _union(schema: object, variants: list[object], label: str, indent: str) -> Iterator[str]:
    about = _get(schema, "description", str)
    descriptions = [_get(variant, "description", str) for variant in variants]
    if about is not None and descriptions[:1] != [about]:
        yield f"{indent}// {about}"
        descriptions[:1] = [None]
    if (default := _default(schema)) is not None:
        yield f"{indent}// {default}"
    yield label
    for variant, own in zip(variants, descriptions, strict=False):
        yield _variant(variant, indent, None if own == about else own, _default(variant))
    yield f"{indent},"


def _variant(schema: object, indent: str, about: str | None, default: str | None) -> str:
    return f"{indent} | {_nullable_type(schema, indent + '   ')}{_remark(about, default)}"


def _nullable_type(schema: object, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if _get(schema, "nullable", bool) and "null" not in text else text


def _default(schema: object, quotes_enums: bool = False) -> str | None:
    if not isinstance(schema, Mapping) or "default" not in schema:
        return None
    value = schema["default"]
    if isinstance(value, str) and not _get(schema, "enum", list):
        return f'default: "{value}"'
    return f"default: {value if isinstance(value, str) and not quotes_enums else _json(value)}"


def _json(value: object) -> str:
    """Returns compact JSON, with small and large numbers as Rust writes them."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_json(key)}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_json, value))}]"
    if isinstance(value, float) and "e" in repr(value):
        digits, exponent = repr(value).split("e")
        return f"{Decimal(repr(value)):f}" if int(exponent) == -5 else f"{digits}e{int(exponent)}"
    return json.dumps(value, ensure_ascii=False)


def _remark(*texts: str | None) -> str:
    given = [text for text in texts if text is not None]
    return f" // {' '.join(given)}" if given else ""


def _comment(schema: object, key: str, indent: str) -> list[str]:
    text = _get(schema, key, str)
    return [] if text is None else [f"{indent}// {text}"]


def _strings(schema: object, key: str) -> list[str]:
    return [item for item in _get(schema, key, list) or () if isinstance(item, str)]


def _get(schema: object, key: str, kind: type) -> Any:
    """Returns the schema's value for a key, or None if it is absent or of another type."""
    value = schema.get(key) if isinstance(schema, Mapping) else None
    return value if isinstance(value, kind) else None
