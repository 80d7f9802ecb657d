"""What a logged answer says that the model wrote, choice by choice.

A claim only guides the check and names a token. The whole answers are compared afterwards, so a
part that has the wrong shape counts here as missing.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lockstep.loading.model import Model
from lockstep.server.bodies import Json
from lockstep.tools.audit.log import Logged


@dataclass(frozen=True)
class Claim:
    token_ids: list[int] | None
    # By the kind of `Delta`, in the order in which a model writes them. Calls give only arguments.
    texts: dict[str, str]
    is_partial: bool = False  # the answer would have gone on
    is_verbatim: bool = True  # or else the texts serve only as a draft

    def guess(self, model: Model) -> list[int]:
        """Returns draft tokens: the logged ids, or else the text's, which are only a guess."""
        ids = self.token_ids
        if ids is None:
            limit = model.full_context * model.tokenizer.max_token_chars
            encode = model.tokenizer.encode_continuation
            ids = [id for text in self.texts.values() if text for id in encode(text[:limit])]
        valid = itertools.takewhile(lambda id: 0 <= id < model.vocab_size, ids)
        return list(itertools.islice(valid, model.full_context))


def read_claims(logged: Logged) -> list[Claim]:
    recorded, answer = logged.origin.token_ids or [], logged.answer
    if answer is None:
        return [Claim(ids, {}, is_partial=True) for ids in recorded]
    # Anthropic's messages hold calls as parsed JSON, and leave out blank text.
    is_message = answer.get("type") == "message"
    choices = [answer] if is_message or "output" in answer else _objects(answer, "choices")
    return [
        Claim(
            recorded[index] if index < len(recorded) else _ids(choice),
            _texts(choice),
            is_verbatim=not is_message,
        )
        for index, choice in enumerate(choices)
    ]


def _ids(choice: Json) -> list[int] | None:
    ids = choice.get("token_ids")
    return ids if isinstance(ids, list) and all(type(id) is int for id in ids) else None


def _texts(choice: Json) -> dict[str, str]:
    texts = dict.fromkeys(["reasoning", "text", "call"], "")
    for kind, text in _pieces(choice):
        texts[kind] += text if isinstance(text, str) else ""
    return texts


def _pieces(choice: Json) -> Iterator[tuple[str, Any]]:
    """Yields each kind and text in a completion's choice, a chat's, a response or a message."""
    yield "text", choice.get("text")
    for message in _objects(choice, "message"):
        yield "reasoning", message.get("reasoning_content")
        yield "text", message.get("content")
        for call in _objects(message, "tool_calls"):
            for called in _objects(call, "function") + _objects(call, "custom"):
                yield "call", called.get("arguments") or called.get("input")
    for item in _objects(choice, "output"):
        yield "call", item.get("arguments") or item.get("input")
        for part in _objects(item, "content"):
            yield "reasoning" if item.get("type") == "reasoning" else "text", part.get("text")
    for block in _objects(choice, "content"):
        yield "reasoning", block.get("thinking")
        yield "text", block.get("text")
        if "input" in block:
            yield "call", json.dumps(block["input"], ensure_ascii=False)


def _objects(parent: Json, key: str) -> list[Json]:
    value = parent.get(key)
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, dict)]
