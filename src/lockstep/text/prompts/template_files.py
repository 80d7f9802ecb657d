"""Finds a model's chat templates among its files."""

from pathlib import Path

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.contents import read_text
from lockstep.checkpoint.files import ModelFiles
from lockstep.errors import ModelError


def read_given_template(path: str) -> str:
    return read_text(Path(path))


def find_chat_template(files: ModelFiles, settings: Config, override: str | None) -> str | None:
    if override is not None:
        return read_given_template(override)
    if (path := files.find("chat_template.jinja")) is not None:
        return read_text(path)
    return _configured_template(files, settings, "default")


def find_tool_template(files: ModelFiles, settings: Config, override: str | None) -> str | None:
    """The one named tool_use. A given template stands in for both."""
    if override is not None:
        return None
    if (path := files.find("additional_chat_templates/tool_use.jinja")) is not None:
        return read_text(path)
    is_configured = not files.has("chat_template.jinja")
    return _configured_template(files, settings, "tool_use") if is_configured else None


def _configured_template(files: ModelFiles, settings: Config, name: str) -> str | None:
    template = (files.config("chat_template.json").values or settings.values).get("chat_template")
    if isinstance(template, list):  # several, by name
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == name), None)
    elif name != "default":
        return None
    if template is None or isinstance(template, str):
        return template
    raise ModelError(f"the chat_template of {files.name} is not a string")
