"""Keeps what would give access to something out of the log and of recordings."""

import re

from lockstep.server.bodies import Json

# The random part of a stored response's id, or of an item's.
_STORED_ID = re.compile(r"(?<=_)[0-9a-f]{24,}")
# None of these changes an answer. An MCP tool is never run, and its URL may hold a token.
_SECRETS = ("cache_salt", "api_key", "extra_headers")
_SECRETS_OF_TOOLS = ("authorization", "headers", "server_url", "container", "environment")


def without_ids(text: str) -> str:
    return _STORED_ID.sub("...", text)


def without_secrets(body: Json) -> Json:
    kept = _without(body, _SECRETS)
    if isinstance(tools := kept.get("tools"), list):
        kept["tools"] = [
            _without(x, _SECRETS_OF_TOOLS) if isinstance(x, dict) else x for x in tools
        ]
    return kept


def _without(values: Json, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in values.items() if name not in names}
