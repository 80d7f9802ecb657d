"""Writes a conversation in harmony, gpt-oss's format, with the ids that openai-harmony gives."""

import datetime
import json
from collections.abc import Iterator, Sequence
from itertools import takewhile

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.text.conversation import Conversation, Message
from lockstep.text.prompts.harmony_tools import write_tools
from lockstep.text.prompts.messages import EFFORTS
from lockstep.text.tokenizers.base import Tokenizer


class SpecialToken(str):
    """The text of a special token, as a type apart from a user's text that is spelt the same."""


SPECIAL_TOKENS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = tuple(
    SpecialToken(f"<|{name}|>")
    for name in ("start", "channel", "constrain", "message", "end", "call", "return")
)
NAMESPACE = "functions."

_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_INSTRUCTING = ("system", "developer")

_check = Checker(RequestError)


def is_harmony(tokenizer: Tokenizer) -> bool:
    return all(token in tokenizer.added_ids for token in SPECIAL_TOKENS)


def write(conversation: Conversation, date: datetime.date) -> list[str]:
    """Returns a checked conversation as special tokens, and texts that are each encoded alone."""
    messages = conversation.messages
    opening = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    pieces = [START, "system", MESSAGE, _system_text(conversation, date), END]
    if text := _developer_text(conversation, opening):
        pieces += [START, "developer", MESSAGE, text, END]
    pieces += _history(messages, len(opening), is_open=conversation.ending == "open")
    if conversation.ending == "open":
        return pieces[:-1]
    return [*pieces, START, "assistant"] if conversation.ending == "new turn" else pieces


def encode(pieces: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    tags = frozenset(map(str, SPECIAL_TOKENS)).difference(tokenizer.special_ids)
    ids: list[int] = []
    for piece in pieces:
        if isinstance(piece, SpecialToken):
            ids.append(tokenizer.added_ids[piece])
        elif tokenizer.holds_special_token(piece) or any(tag in piece for tag in tags):
            ids += tokenizer.encode_plain(piece, at_start=False, tags=tags)
        else:  # encode_plain would need a second copy of the vocabulary
            ids += tokenizer.encode_continuation(piece)
    return ids


def _system_text(conversation: Conversation, date: datetime.date) -> str:
    values = conversation.template_values
    identity = _check.text("model_identity", values.get("model_identity", _IDENTITY))
    effort = values.get("reasoning_effort", conversation.reasoning_effort or "medium")
    effort = _check.choice("the reasoning effort", effort, EFFORTS)
    text = (
        f"{identity}\nKnowledge cutoff: 2024-06\nCurrent date: {date:%Y-%m-%d}\n\n"
        f"Reasoning: {_NEAREST_EFFORT.get(effort, effort)}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    )
    if conversation.tools:
        text += "\nCalls to these tools must go to the commentary channel: 'functions'."
    return text


def _developer_text(conversation: Conversation, opening: Sequence[Message]) -> str:
    sections = ["# Instructions", *(message["content"] for message in opening)] if opening else []
    if conversation.tools:
        sections.append(write_tools(conversation.tools))
    if (grammar := conversation.grammar) is not None and grammar.kind == "json_schema":
        schema = json.dumps(grammar.source, ensure_ascii=False, separators=(",", ":"))
        about = f"// {text}\n" if (text := conversation.format_description) else ""
        name = conversation.format_name or "response"
        sections += ["# Response Formats", f"## {name}", about + schema]
    return "\n\n".join(sections)


def _history(messages: Sequence[Message], first: int, is_open: bool) -> Iterator[str]:
    # Reasoning is kept only as long as its turn has not come to a final message.
    closed = messages[:-1] if is_open else messages
    last_final = max((i for i, message in enumerate(closed) if _is_final(message)), default=-1)
    names: dict[str, str] = {}
    for index, message in enumerate(messages[first:], first):
        role, content = message["role"], message["content"]
        if role == "assistant":
            yield from _assistant(message, keeps_reasoning=index > last_final)
            names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
        elif role == "tool":
            if (name := names.get(message.get("tool_call_id", ""), message.get("name"))) is None:
                raise RequestError(f"messages[{index}] needs a tool_call_id, or the tool's name")
            yield from [START, NAMESPACE + name, " to=assistant", CHANNEL, "commentary"]
            yield from [MESSAGE, content, END]
        elif role in _INSTRUCTING:
            yield from [START, "developer", MESSAGE, f"# Instructions\n\n{content}", END]
        elif role == "user":
            name = f":{message['name']}" if "name" in message else ""
            yield from [START, "user", name, MESSAGE, content, END]
        else:
            wanted = "one of system, developer, user, assistant, tool"
            raise _check.refuse(f"messages[{index}].role", wanted, role)


def _is_final(message: Message) -> bool:
    if message["role"] != "assistant" or "tool_calls" in message:
        return False
    if message.get("phase") == "commentary":
        return False
    return bool(message["content"] or not message.get("reasoning_content"))


def _assistant(message: Message, keeps_reasoning: bool) -> Iterator[str]:
    if keeps_reasoning and (reasoning := message.get("reasoning_content")):
        yield from [START, "assistant", CHANNEL, "analysis", MESSAGE, reasoning, END]
    if _is_final(message) or message["content"]:
        channel = "final" if _is_final(message) else "commentary"
        yield from [START, "assistant", CHANNEL, channel, MESSAGE, message["content"], END]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        yield from [START, "assistant", f" to={NAMESPACE}{function['name']}", CHANNEL, "commentary"]
        if call["type"] == "function":
            yield from [" ", CONSTRAIN, "json"]
        yield from [MESSAGE, function["arguments"], CALL]
