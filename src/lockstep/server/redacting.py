"""Keeps credentials and the ids of stored responses out of the log and of recordings."""

import re
from typing import Any

# The random part of a stored response's id, or of an item's.
_STORED_ID = re.compile(r"(?<=_)[0-9a-f]{24,}")
# None of these changes an answer. An MCP tool is never run, and its URL may hold a token.
_SECRET = re.compile(
    r"(?i)cache_salt|.*api.?key|.*authorization.*|.*headers|(server_)?url|container|environment"
)
# In these, any key is the user's own, and the answer may depend on it.
CONTENT = {"messages", "input", "prompt", "prompts", "metadata", "chat_template_kwargs"}
CONTENT |= {"response_format", "text", "structured_outputs", "guided_json", "json_schema"}
CONTENT |= {"grammar", "function", "custom", "system", "input_schema", "output_config"}
CONTENT |= {"query", "documents"}


def without_ids(text: str) -> str:
    return _STORED_ID.sub("...", text)


def without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not isinstance(value, dict) or value.keys() >= {"name", "parameters"}:  # a function's schema
        return value
    return {
        key: item if key in CONTENT else without_secrets(item)
        for key, item in value.items()
        if not _SECRET.fullmatch(str(key))
    }
