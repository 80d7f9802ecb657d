"""Checks the body of a request for a message, and reads its conversation."""

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.anthropic.history import read_messages
from lockstep.server.anthropic.schemas import (
    MessagesBody,
    OutputOptions,
    ToolChoiceOptions,
)
from lockstep.server.bodies import Json, Unsupported, objects_in, refuse_unsupported
from lockstep.server.errors import invalid
from lockstep.server.fields import Fields
from lockstep.server.openai.common import PASSED, UNSUPPORTED, ToolMode, optional_text, pick_model
from lockstep.server.openai.formats import read_grammar, read_text_format
from lockstep.server.ticket import Ticket
from lockstep.text.conversation import Conversation, Tool

_UNSUPPORTED: Unsupported = UNSUPPORTED | {
    "n": (1,),
    "best_of": (1,),
    "return_tokens_as_token_ids": (False,),
    **dict.fromkeys(["thread", "compaction", "chat_template", "prompt_logprobs"], ()),
}
_WITHOUT_EFFECT = ("metadata", "cache_control", "context_management", "service_tier")
# Claude Code adds keys to messages, blocks and tools with each release, so those are not checked.
_FIELDS = Fields(
    [name for name in MessagesBody.model_fields if name not in ("stop", "response_format")],
    {*PASSED, *_UNSUPPORTED, *_WITHOUT_EFFECT},
    {"output_config": Fields(OutputOptions.model_fields)},
)
_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}

_check = Checker(RequestError)


def read_conversation(ticket: Ticket, values: Json) -> tuple[MessagesBody, Conversation]:
    ticket.check_fields(_FIELDS, values)
    body = MessagesBody.read(values)
    pick_model(ticket, body.model)
    refuse_unsupported(values, _UNSUPPORTED)
    messages = read_messages(body.system, body.messages, ticket.service.model.sight)
    choice = body.tool_choice or ToolChoiceOptions(type="auto")
    names = [_check.text("tool_choice.name", choice.name)] if choice.type == "tool" else None
    output = body.output_config or OutputOptions()
    grammars = [read_text_format(output.format, "output_config.format"), read_grammar(values)]
    if None not in grammars:
        raise invalid("output_config.format and vLLM's structured outputs rule each other out")
    thinking = body.thinking and body.thinking.type
    switch = {"enable_thinking": True} if thinking in ("enabled", "adaptive") else {}
    return body, Conversation(
        messages,
        _read_tools(ticket, body.tools),
        _MODES[choice.type],
        names,
        parallel_calls=not (choice.disable_parallel_tool_use or names),
        reasoning_effort="none" if thinking == "disabled" else output.effort,
        grammar=grammars[0] or grammars[1],
        ending="open" if messages[-1]["role"] == "assistant" else "new turn",
        template_values=switch | (body.chat_template_kwargs or {}),
        date=ticket.pick_date(body.date),
    )


def _read_tools(ticket: Ticket, given: object) -> list[Tool]:
    tools, left_out = [], set()
    for name, tool in objects_in("tools", [] if given is None else given):
        kind, schema = optional_text(name, tool, "type"), tool.get("input_schema")
        # A tool in OpenAI's form is a mistake, and no built-in one.
        if schema is None and kind and kind not in ("custom", "function"):
            left_out.add(kind)
            continue
        if not isinstance(schema, dict):
            raise _check.refuse(f"{name}.input_schema", "a JSON schema", schema)
        strict = tool.get("strict")
        tools.append(
            Tool(
                _check.text(f"{name}.name", tool.get("name")),
                optional_text(name, tool, "description"),
                schema,
                is_strict=strict is not None and _check.flag(f"{name}.strict", strict),
            )
        )
    ticket.log_left_out(left_out)
    return tools
