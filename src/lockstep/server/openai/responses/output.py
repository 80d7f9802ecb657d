"""Builds a response's output items from an answer's deltas, and the events that tell of them."""

from lockstep.api.turns import call_id
from lockstep.engine.request import Request
from lockstep.server.bodies import Json
from lockstep.server.openai.responses.items import CALL_TEXT, new_id
from lockstep.server.openai.responses.schemas import Status
from lockstep.server.openai.responses.tools import Toolbox
from lockstep.text.conversation import Delta

# For each type of item, how the names of the events about its text begin.
_TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class Output:
    """A response's output items. Events refer to them, so they are replaced and never changed."""

    def __init__(self, request: Request, toolbox: Toolbox) -> None:
        self.items: list[Json] = []
        self._request = request
        self._toolbox = toolbox
        self._open: int | None = None  # the last item's number in the deltas, while it is open
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def add(self, delta: Delta, logprobs: list[Json]) -> list[Json]:
        events = []
        if delta.item != self._open:
            events += self.close("completed", before_call=delta.kind == "call")
            events += self._begin(delta)
        if delta.text:
            self._texts.append(delta.text)
            self._logprobs += logprobs
            events.append(self._text_event("delta", {"delta": delta.text}, logprobs))
        return events

    def ensure_message(self) -> list[Json]:
        """Adds an empty message if there is no item at all, since clients look for one."""
        return [] if self.items else self.add(Delta(0, "text", ""), [])

    def close(self, status: Status, *, before_call: bool = False) -> list[Json]:
        if self._open is None:
            return []
        item, text = self.items[-1] | {"status": status}, "".join(self._texts)
        key = CALL_TEXT.get(item["type"], "text")
        events = [self._text_event("done", {key: text}, self._logprobs)]
        if item["type"] in CALL_TEXT:
            item[key] = text
        else:
            item["content"] = [self._part(text, self._logprobs)]
            events.append(self._event("content_part.done", {"part": item["content"][0]}))
        if item["type"] == "message" and "phase" not in item:  # the format has no channels
            if before_call or any(earlier["type"] in CALL_TEXT for earlier in self.items):
                item["phase"] = "commentary"
            elif status == "completed":
                item["phase"] = "final_answer"
        self.items[-1] = item
        self._open, self._texts, self._logprobs = None, [], []
        return [*events, self._item_event("done")]

    def _begin(self, delta: Delta) -> list[Json]:
        item: Json
        if delta.kind == "call":
            call = self._toolbox.call_of(delta.name)
            item = {
                **call,
                "call_id": call_id(self._request, delta.item),
                CALL_TEXT[call["type"]]: "",
            }
        elif delta.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
            item |= {"phase": delta.phase} if delta.phase else {}
        self.items.append({"id": new_id(item["type"]), **item, "status": "in_progress"})
        self._open = delta.item
        events = [self._item_event("added")]
        if delta.kind != "call":
            events.append(self._event("content_part.added", {"part": self._part("", [])}))
        return events

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self.items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _item_event(self, stage: str) -> Json:
        place = {"output_index": len(self.items) - 1}
        return {"type": f"response.output_item.{stage}", **place, "item": self.items[-1]}

    def _text_event(self, stage: str, fields: Json, logprobs: list[Json]) -> Json:
        if (kind := self.items[-1]["type"]) == "message":
            fields = fields | {"logprobs": logprobs}
        return self._event(f"{_TEXT_EVENTS[kind]}.{stage}", fields)

    def _event(self, name: str, fields: Json) -> Json:
        item = self.items[-1]
        place = {"item_id": item["id"], "output_index": len(self.items) - 1}
        if "content" in item:
            place["content_index"] = 0
        return {"type": f"response.{name}", **place, **fields}
