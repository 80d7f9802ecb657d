"""Reads the conversation in the body of a chat completion."""

from typing import Any, get_args

from lockstep.api.tools import function_tool
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json, Unsupported, refuse_unsupported
from lockstep.server.errors import invalid
from lockstep.server.fields import Fields
from lockstep.server.openai.common import (
    PASSED,
    STREAM_OPTIONS,
    UNSUPPORTED,
    ToolMode,
    check_fields,
    names_a_tool,
    optional_text,
    pick_model,
)
from lockstep.server.openai.formats import read_grammar, read_tool_grammar
from lockstep.server.openai.schemas import (
    ChatBody,
    ChatMessage,
    CustomTool,
    Function,
    ReasoningOptions,
    Role,
)
from lockstep.server.synonyms import MESSAGES, TOOLS
from lockstep.server.ticket import Ticket
from lockstep.text.conversation import Conversation, Ending, Message, Tool

_UNSUPPORTED: Unsupported = UNSUPPORTED | {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "echo": (False,),
    "add_special_tokens": (False,),
    "documents": ([],),
    "tool_prompt": ("",),
    **dict.fromkeys(["audio", "web_search_options", "moderation", "chat_template"], ()),
}
# Some clients give the effort in OpenRouter's `reasoning` object, which also has these fields.
_UNSUPPORTED_IN_REASONING: Unsupported = {
    "reasoning.enabled": (True,),
    "reasoning.exclude": (False,),
    "reasoning.max_tokens": (),
}
_UNSUPPORTED_IN_MESSAGES: Unsupported = {"function_call": (), "audio": ()}
_TOOL_TYPES = ("function", "custom")
# The text-generation package sends these in every chat request, as nulls if they are not set.
_TEXT_GENERATION_KEYS = {"repetition_penalty", "logit_bias", "top_logprobs", "tools", "tool_choice"}
_TOOL = Fields(
    ["type", *_TOOL_TYPES],
    objects={
        "function": Fields(Function.__annotations__, ["arguments"]),
        "custom": Fields(CustomTool.__annotations__),
    },
    synonyms=TOOLS,
    types=_TOOL_TYPES,
)
_MESSAGE = Fields(
    ChatMessage.__annotations__, [*_UNSUPPORTED_IN_MESSAGES, "name", "reasoning"], synonyms=MESSAGES
)
_FIELDS = Fields(
    ChatBody.model_fields,
    {*PASSED, *_UNSUPPORTED, "text"},
    {
        "stream_options": STREAM_OPTIONS,
        "reasoning": Fields(ReasoningOptions.model_fields, ["enabled", "exclude", "max_tokens"]),
    },
    {"tools": _TOOL, "messages": _MESSAGE},
)

_check = Checker(RequestError)


def is_from_text_generation(values: Json) -> bool:
    return values.get("model") == "tgi" and values.keys() >= _TEXT_GENERATION_KEYS


def read_conversation(ticket: Ticket, values: Json) -> tuple[ChatBody, Conversation]:
    check_fields(ticket, _FIELDS, values)
    body = ChatBody.read(values)
    pick_model(ticket, body.model)
    refuse_unsupported(values, _UNSUPPORTED | {"best_of": (1, body.n)})
    if isinstance(values.get("text"), dict) and values["text"].get("format") is not None:
        raise invalid("`text.format` is for Responses; here it is `response_format`", "text")
    if body.continue_final_message and body.add_generation_prompt:
        raise invalid("continue_final_message and add_generation_prompt rule each other out")
    ending: Ending = "closed" if body.add_generation_prompt is False else "new turn"
    messages = _check.items("messages", body.messages)
    tools = _check.items("tools", [] if body.tools is None else body.tools)
    tool_choice, allowed_tools = _tool_choice(body.tool_choice)
    # The text-generation client takes only one call in a chunk.
    has_one_call = names_a_tool(body.tool_choice) or is_from_text_generation(values)
    labels = _object("response_format", body.response_format).get("json_schema")
    labels = _object("response_format.json_schema", labels)
    return body, Conversation(
        [_message(f"messages[{index}]", message) for index, message in enumerate(messages)],
        [_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools)],
        tool_choice,
        allowed_tools,
        parallel_calls=body.parallel_tool_calls is not False and not has_one_call,
        reasoning_effort=_effort(body, values),
        grammar=read_grammar(values),
        ending="open" if body.continue_final_message else ending,
        template_values=_object("chat_template_kwargs", body.chat_template_kwargs),
        date=ticket.pick_date(body.date),
        format_name=optional_text("response_format.json_schema", labels, "name"),
        format_description=optional_text("response_format.json_schema", labels, "description"),
    )


def _effort(body: ChatBody, values: Json) -> str | None:
    given = _object("reasoning", values.get("reasoning"))
    refuse_unsupported({f"reasoning.{key}": given[key] for key in given}, _UNSUPPORTED_IN_REASONING)
    efforts = {body.reasoning_effort, given.get("effort")} - {None}
    if len(efforts) > 1:
        raise invalid("reasoning_effort and reasoning.effort differ", "reasoning_effort")
    return next(iter(efforts), None)


def _message(name: str, message: object) -> Message:
    if not isinstance(message, dict):
        raise _check.refuse(name, "an object with role and content", message)
    refuse_unsupported(message, _UNSUPPORTED_IN_MESSAGES)
    _check.choice(f"{name}.role", message.get("role"), get_args(Role))
    if message.get("reasoning_content") is None and isinstance(message.get("reasoning"), str):
        return message | {"reasoning_content": message["reasoning"]}  # its other usual name
    return message


def _tool(name: str, tool: object) -> Tool:
    kind, fields = _typed(name, tool)
    name = f"{name}.{kind}"
    if kind == "function":
        return function_tool(name, fields)
    return Tool(
        _check.text(f"{name}.name", fields.get("name")),
        optional_text(name, fields, "description"),
        is_custom=True,
        grammar=read_tool_grammar(fields.get("format")),
    )


def _tool_choice(choice: Any) -> tuple[ToolMode, list[str] | None]:
    if choice is None:
        return "auto", None
    if isinstance(choice, str):  # TGI takes a tool's name here
        mode: Any = choice
        return (mode, None) if choice in get_args(ToolMode) else ("required", [choice])
    if _object("tool_choice", choice).get("type") != "allowed_tools":
        return "required", [_tool_name("tool_choice", choice)]
    name = "tool_choice.allowed_tools"
    allowed = _object(name, choice.get("allowed_tools"))
    mode = _check.choice(f"{name}.mode", allowed.get("mode"), ("auto", "required"))
    tools = _check.items(f"{name}.tools", allowed.get("tools"))
    return mode, [_tool_name(f"{name}.tools[{index}]", tool) for index, tool in enumerate(tools)]


def _tool_name(name: str, tool: object) -> str:
    kind, fields = _typed(name, tool)
    return _check.text(f"{name}.{kind}.name", fields.get("name"))


def _typed(name: str, tool: object) -> tuple[str, Json]:
    fields = _object(name, tool)
    kind = _check.choice(f"{name}.type", fields.get("type", "function"), _TOOL_TYPES)
    return kind, _object(f"{name}.{kind}", fields.get(kind))


def _object(name: str, value: object) -> Json:
    if value is not None and not isinstance(value, dict):
        raise _check.refuse(name, "an object", value)
    return value or {}
