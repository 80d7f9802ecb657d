"""Builds a message's content blocks from an answer's deltas, and the events that tell of them."""

import base64
import hashlib

from lockstep.api.turns import call_id
from lockstep.engine.request import Request
from lockstep.server.anthropic.history import INVALID_JSON
from lockstep.server.bodies import Json, parse_object
from lockstep.server.errors import ApiError
from lockstep.server.wire import encode
from lockstep.text.conversation import Delta

_TYPES = {"reasoning": "thinking", "text": "text"}


class Content:
    """A message's blocks, one for each item of the answer."""

    def __init__(self, request: Request, max_depth: int) -> None:
        self.blocks: list[Json] = []  # events refer to them, so they are replaced and not changed
        self._request = request
        self._max_depth = max_depth
        self._item: int | None = None
        self._texts: list[str] = []  # of that item
        self._is_open = False  # that item has a block

    def add(self, delta: Delta) -> list[Json]:
        events = [] if delta.item == self._item else self.close()
        self._item, text = delta.item, delta.text
        self._texts.append(text)
        if not self._is_open:
            if delta.kind == "text" and text.isspace():  # Anthropic's API has no blank blocks
                return events
            events.append(self._open(delta))
            text = "".join(self._texts)
        # A call's arguments wait for its end, since the SDK fails on a stream of invalid JSON.
        if kind := _TYPES.get(delta.kind):
            events.append(self._delta(f"{kind}_delta", kind, text))
        return events

    def close(self) -> list[Json]:
        text, was_open = "".join(self._texts), self._is_open
        self._texts, self._is_open = [], False
        if not was_open:
            return []
        events, rest = [], dict[str, object]()
        if (kind := self.blocks[-1]["type"]) == "tool_use":
            rest["input"] = self._input(text)
            events = [
                self._delta("input_json_delta", "partial_json", encode(rest["input"]).decode())
            ]
        else:
            rest[kind] = text
        if kind == "thinking":
            # Clients keep only signed thinking. A hash makes the signature repeat with the answer.
            digest = hashlib.sha256(text.encode()).digest()
            signature = rest["signature"] = base64.b64encode(digest).decode()
            events = [self._delta("signature_delta", "signature", signature)]
        self.blocks[-1] = self.blocks[-1] | rest
        return [*events, self._event("stop")]

    def _open(self, delta: Delta) -> Json:
        block: Json
        if delta.kind == "call":
            id = call_id(self._request, delta.item)
            block = {"type": "tool_use", "id": id, "name": delta.name, "input": {}}
        elif delta.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        self.blocks.append(block)
        self._is_open = True
        return self._event("start", content_block=block)

    def _input(self, arguments: str) -> Json:
        try:
            return parse_object(bytearray(arguments.encode()), self._max_depth)
        except ApiError:
            return {INVALID_JSON: arguments}

    def _delta(self, kind: str, key: str, text: str) -> Json:
        return self._event("delta", delta={"type": kind, key: text})

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self.blocks) - 1, **fields}
