"""From a request's body, and the stored items that it refers to, to a conversation."""

from dataclasses import replace
from typing import get_args

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import ContextError, RequestError
from lockstep.server.bodies import Json, Unsupported, refuse_unsupported
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.openai.common import (
    PASSED,
    STREAM_OPTIONS,
    UNSUPPORTED,
    check_alternatives,
    names_a_tool,
    pick_model,
)
from lockstep.server.openai.formats import format_in, read_grammar, read_text_format
from lockstep.server.openai.responses.items import as_messages, check_outputs, read_items
from lockstep.server.openai.responses.schemas import (
    CallOutputItem,
    Includable,
    OutputItem,
    OwnTool,
    ResponseBody,
    TextOptions,
)
from lockstep.server.openai.responses.tools import Toolbox
from lockstep.server.openai.schemas import ReasoningOptions
from lockstep.server.synonyms import ITEMS, TOOLS
from lockstep.text.conversation import Conversation
from lockstep.text.prompts.truncation import truncated

_UNSUPPORTED: Unsupported = UNSUPPORTED | {
    "n": (1,),
    "best_of": (1,),
    "background": (False,),
    "prompt_logprobs": (),
    "return_tokens_as_token_ids": (False,),
    "context_management": ([],),
    "access_programs": ({},),
    "storage_routing": ({},),
    "prompt_cache_options.prewarm": (False,),
    "prompt_cache_options.comparison_response_id": (),
    "reasoning.context": ("auto",),
    "reasoning.mode": ("standard",),
    "reasoning.experimental": ({},),
    **dict.fromkeys(["conversation", "prompt", "moderation", "personality", "chat_template"], ()),
}
_NESTED = ("reasoning", "prompt_cache_options")
_OWN_TOOL = Fields(
    OwnTool.__annotations__,
    ["allowed_callers", "async", "defer_loading", "output_schema"],
    synonyms=TOOLS,
    types=["function", "custom"],
)
_ITEM = Fields(
    {name for kind in (*get_args(OutputItem), CallOutputItem) for name in kind.__annotations__},
    ["encrypted_content"],
    synonyms=ITEMS,
)
_FIELDS = Fields(
    [name for name in ResponseBody.model_fields if name not in ("max_tokens", "response_format")],
    {*PASSED, *_UNSUPPORTED, *_NESTED},
    {
        "stream_options": STREAM_OPTIONS,
        "reasoning": Fields(ReasoningOptions.model_fields, ["context", "mode", "experimental"]),
        "text": Fields(TextOptions.model_fields),
    },
    {
        "input": _ITEM,
        "tools": replace(
            _OWN_TOOL, lists={"tools": _OWN_TOOL}, types=[*_OWN_TOOL.types, "namespace"]
        ),
    },
)
# OpenAI's limits.
_MAX_METADATA_PAIRS, _MAX_KEY_CHARS, _MAX_VALUE_CHARS = 16, 64, 512

_check = Checker(RequestError)


class ResponseRequest:
    """A checked request to `/v1/responses`, with the items of its conversation."""

    def __init__(self, exchange: Exchange, values: Json) -> None:
        self._service = exchange.service
        exchange.check_fields(_FIELDS, values)
        body = self.body = ResponseBody.read(values)
        pick_model(exchange, body.model)
        _refuse_unsupported(values)
        _check_metadata(body.metadata)
        check_alternatives(self._service, "top_logprobs", body.top_logprobs)
        included = [
            _check.choice("an entry of include", entry, get_args(Includable))
            for entry in _check.items("include", [] if body.include is None else body.include)
        ]
        self.wants_logprobs = "message.output_text.logprobs" in included or bool(body.top_logprobs)
        self.is_stored = body.store is not False
        if body.max_output_tokens is not None:
            _check.integer("max_output_tokens", body.max_output_tokens, 1)
        if body.input is None and body.previous_response_id is None and not body.instructions:
            raise invalid("input is required", "input")
        self.items = read_items([] if body.input is None else body.input)
        self.earlier_items: list[Json] = []
        self._has_references = any(item["type"] == "item_reference" for item in self.items)

        self.toolbox = Toolbox(body.tools)
        exchange.log_left_out(self.toolbox.left_out)
        format = format_in(values.get("text"))
        grammars = [read_text_format(format), read_grammar(values)]
        self.format = _as_shown(format or {"type": "text"})
        if None not in grammars:
            raise invalid("text.format and vLLM's structured outputs rule each other out")
        tool_choice, allowed_tools = self.toolbox.read_choice(body.tool_choice)
        self._conversation = Conversation(
            [],
            self.toolbox.tools,
            tool_choice,
            allowed_tools,
            parallel_calls=body.parallel_tool_calls is not False
            and not names_a_tool(body.tool_choice),
            reasoning_effort=body.reasoning.effort if body.reasoning else None,
            grammar=grammars[0] or grammars[1],
            template_values=body.chat_template_kwargs or {},
            date=exchange.pick_date(body.date),
            format_name=self.format.get("name"),
            format_description=self.format.get("description"),
        )

    def conversation(self) -> Conversation:
        check_outputs(self.items, self.earlier_items)
        messages = as_messages([*self.earlier_items, *self.items])
        if self.body.instructions:
            messages.insert(0, {"role": "system", "content": self.body.instructions})
        if not messages:
            raise invalid("input must have at least one item", "input")
        if self.body.truncation == "auto":
            messages = truncated(messages, self._leaves_room)
        return replace(self._conversation, messages=messages)

    def self_contained(self, body: Json) -> Json:
        """Returns the body with the stored items that it refers to written out."""
        if self.body.previous_response_id is None and not self._has_references:
            return body
        return body | {"input": [*self.earlier_items, *self.items], "previous_response_id": None}

    def _leaves_room(self, messages: list[Json]) -> bool:
        context = self._service.model.full_context
        try:
            prompt = self._service.prompt_of(replace(self._conversation, messages=messages))
            self._service.check_input_length(prompt)
        except ContextError:
            return False
        return len(prompt) + (self.body.max_output_tokens or context // 8) <= context


async def read_request(exchange: Exchange, values: Json) -> ResponseRequest:
    request = await exchange.offload(lambda: ResponseRequest(exchange, values))
    store, items = exchange.service.store, request.items
    if (previous_id := request.body.previous_response_id) is not None:
        store.protect(previous_id, request)
        request.earlier_items, size = await store.history(
            exchange.caller, previous_id, exchange.memory, with_output=True
        )
        exchange.num_stored_bytes += size
    if places := [index for index, item in enumerate(items) if item["type"] == "item_reference"]:
        ids = [items[index]["id"] for index in places]
        found, size = await store.items(
            exchange.caller, ids, exchange.memory, exchange.service.settings.max_body_size
        )
        exchange.num_stored_bytes += size
        for index, item in zip(places, found, strict=True):
            items[index] = item
    return request


def _refuse_unsupported(values: Json) -> None:
    nested = {
        f"{name}.{key}": value
        for name in _NESTED
        if isinstance(values.get(name), dict)
        for key, value in values[name].items()
    }
    refuse_unsupported(values | nested, _UNSUPPORTED)


def _as_shown(format: Json) -> Json:
    """Returns `text.format` as the response repeats it, in a form that the SDK's types allow."""
    if format["type"] != "json_schema":
        return format
    if format.get("schema") is None:
        format = format | {"schema": {"type": "object"}}
    if not isinstance(format["schema"], dict):
        raise _check.refuse("text.format.schema", "an object", format["schema"])
    for key, check in [
        ("name", _check.text),
        ("description", _check.text),
        ("strict", _check.flag),
    ]:
        if format.get(key) is not None:
            check(f"text.format.{key}", format[key])
    return format | {"name": format.get("name") or "response"}


def _check_metadata(metadata: object) -> None:
    if metadata is None:
        return
    if not isinstance(metadata, dict):
        raise _check.refuse("metadata", "an object", metadata)
    _check.integer("the number of pairs in metadata", len(metadata), 0, _MAX_METADATA_PAIRS)
    for key, value in metadata.items():
        _check.integer("the length of a key in metadata", len(key), 0, _MAX_KEY_CHARS)
        name = f"metadata[{shown(key)}]"
        _check.integer(f"the length of {name}", len(_check.text(name, value)), 0, _MAX_VALUE_CHARS)
