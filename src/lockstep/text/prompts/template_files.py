"""Finds a model's chat templates among its files, or in the file that the user gave."""

import contextlib
import json
import re
from pathlib import Path

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.contents import read_json, read_text
from lockstep.checkpoint.files import ModelFiles

# Jinja would take damaged JSON for a template, and print its keys and quotes into every prompt.
_TEMPLATE_IN_JSON = re.compile(r'[\s\[{]*(?=").*"(chat_)?template"\s*:', re.DOTALL)


def read_given_template(path: str) -> str:
    if (template := _given_template(path, "default")) is None:
        raise ModelError(f"{path} is JSON, but has no chat_template, or none named default")
    return template


def read_given_tool_template(path: str) -> str | None:
    return _given_template(path, "tool_use")


def find_chat_template(files: ModelFiles, settings: Config, override: str | None) -> str | None:
    if override is not None:
        return read_given_template(override)
    if (path := files.find("chat_template.jinja")) is not None:
        return read_text(path)
    return _configured_template(files, settings, "default")


def find_tool_template(files: ModelFiles, settings: Config, override: str | None) -> str | None:
    """Returns the template named tool_use, if any. A given file replaces the model's own."""
    if override is not None:
        return read_given_tool_template(override)
    if (path := files.find("additional_chat_templates/tool_use.jinja")) is not None:
        return read_text(path)
    is_configured = not files.has("chat_template.jinja")
    return _configured_template(files, settings, "tool_use") if is_configured else None


def _given_template(path: str, name: str) -> str | None:
    """Reads a file of Jinja, or of JSON: a config with a chat_template, or that value alone."""
    text = read_text(Path(path))
    value = read_json(Path(path)) if _is_meant_as_json(text) else text
    if isinstance(value, dict):
        value = value.get("chat_template", value if "default" in value else None)
    return _named_template(value, name, path)


def _is_meant_as_json(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return _TEMPLATE_IN_JSON.match(text) is not None


def _configured_template(files: ModelFiles, settings: Config, name: str) -> str | None:
    value = (files.config("chat_template.json").values or settings.values).get("chat_template")
    return _named_template(value, name, files.name)


def _named_template(value: object, name: str, place: str) -> str | None:
    """Returns the template of this name from `value`, which is the default alone or several."""
    if isinstance(value, list):
        named = (entry for entry in value if isinstance(entry, dict))
        value = next((e.get("template") for e in named if e.get("name") == name), None)
    elif isinstance(value, dict) and "default" in value:
        value = value.get(name)
    elif name != "default":
        return None
    if value is None or isinstance(value, str):
        return value
    raise ModelError(f"the chat_template of {place} is not a string")
