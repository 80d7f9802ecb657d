"""Carries a conversation's images through a chat template.

On the way, an image is a mark in its message's text, so that all which rewrites messages sees only
strings. The template gets parts, as in transformers, and its token for each becomes the mark again.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.base.errors import ContextError, RequestError
from lockstep.text.conversation import Message

MAX_IMAGES = 100

# No text can spell it, since it never leaves this process. It changes no prompt.
_SECRET = secrets.token_hex(16)
_MARK = re.compile(rf"{_SECRET}(\d+)x")

Source = tuple[str, object]  # the name of a part, and its URL or whatever stands for that


def take_images(messages: Sequence[Message]) -> tuple[Sequence[Message], list[Source]]:
    """Returns the messages with marks in place of images. Whatever else is wrong stays so."""
    sources: list[Source] = []

    def marked(name: str, role: object, part: object) -> object:
        if not isinstance(part, Mapping) or part.get("type") not in ("image_url", "image"):
            return part
        if role not in ("user", "tool"):
            raise RequestError(f"{name} is an image, which only a user or a tool may send")
        if len(sources) == MAX_IMAGES:
            raise ContextError(f"the messages have more than {MAX_IMAGES} images")
        source = part.get(part["type"], part.get("url"))
        sources.append((name, source.get("url") if isinstance(source, Mapping) else source))
        return {"type": "text", "text": f"{_SECRET}{len(sources) - 1}x"}

    taken = list(messages) if isinstance(messages, Sequence) else []
    for index, message in enumerate(taken):
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list):
            name, role = f"messages[{index}].content", message.get("role")
            parts = [marked(f"{name}[{i}]", role, part) for i, part in enumerate(parts)]
            taken[index] = {**message, "content": parts}
    return taken if sources else messages, sources


def marks_in(text: str) -> list[int]:
    """Returns the numbers of the images in a text, in its order."""
    return list(map(int, _MARK.findall(text)))


def as_parts(message: dict[str, Any], even_text: bool) -> dict[str, Any]:
    if len(pieces := _MARK.split(message["content"] or "")) == 1 and not even_text:
        return message
    parts = [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]
    return message | {"content": parts}


def with_marks(text: str, token: str, numbers: Sequence[int]) -> str | None:
    """Puts marks in place of a template's tokens. Returns None unless there is one for each."""
    first, *rest = text.split(token)
    if len(rest) != len(numbers):
        return None
    return first + "".join(f"{_SECRET}{n}x{after}" for n, after in zip(numbers, rest, strict=True))


def write_out(text: str, images: Sequence[str]) -> str:
    """Puts each image's own tokens in place of its mark."""
    return _MARK.sub(lambda mark: images[int(mark[1])], text) if images else text
