"""Describes the formats that set reasoning and calls apart by tags in one stream of text."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from lockstep.text.answers.syntax import NAME, Addressing, Pairs, Syntax
from lockstep.text.conversation import Conversation, Tool

CALL, CALL_END = "<tool_call>", "</tool_call>"
RESULT, RESULT_END = "<tool_response>", "</tool_response>"
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"
DSML = "｜DSML｜"  # one token, within each tag of DeepSeek V3.2 and V4
# Where calls are JSON, a custom tool is a function with these parameters.
INPUT = "input"
INPUT_SCHEMA = {
    "type": "object",
    "properties": {INPUT: {"type": "string"}},
    "required": [INPUT],
    "additionalProperties": False,
}


class Shape(Enum):
    """The syntax of a call, after the tag that opens it."""

    ENCLOSED = '{"name": NAME, "arguments": {}}</tool_call>'
    BARE = '{"name": NAME, "parameters": {}}, as the whole answer, and perhaps with no tag'
    LIST = '[{"name": NAME, "arguments": {}}, ...]'
    NAMED = "NAME[ARGS]{}"
    WRITTEN = "as the format's `syntax` says"


@dataclass(frozen=True)
class CallFormat:
    """The way that a family of models writes tool calls."""

    shape: Shape
    openers: tuple[str, ...]  # any of these opens a call; the first is the usual one
    inner_tags: tuple[str, ...] = ()  # those that may follow the opener
    result_tags: tuple[str, ...] = ()  # those that open and close a tool's result
    has_ids: bool = False  # a call may have an id, of nine letters and digits
    closer: str = ""  # the tag after a call in JSON, or after a list of them
    syntax: Syntax | None = None
    stray_opener: str = ""  # the start of a head before which the model may forget the opener
    may_follow_space: bool = False  # a grammar allows white space before calls and reasoning

    @property
    def stands_alone(self) -> bool:
        """Returns whether calls are the whole answer, and need no tag before them."""
        return self.shape is Shape.BARE or not self.openers

    @property
    def addressing(self) -> Addressing | None:
        return self.syntax.addressing if self.syntax else None

    @property
    def pairs(self) -> Pairs | None:
        return self.syntax.pairs if self.syntax else None

    @property
    def pieces(self) -> tuple[str, ...]:
        return tuple(self.syntax.pieces()) if self.syntax else ()


def _written(opener: str, syntax: Syntax, *result_tags: str) -> CallFormat:
    openers = (opener,) if opener else ()
    return CallFormat(Shape.WRITTEN, openers, (), result_tags, syntax=syntax, may_follow_space=True)


def _listed(opener: str, closer: str) -> CallFormat:
    return CallFormat(Shape.LIST, (opener,), (closer,), closer=closer, may_follow_space=True)


def _deepseek(words: str) -> str:
    return f"<｜{words.replace(' ', '▁')}｜>"


def _dsml(block: str) -> CallFormat:
    pairs = Pairs(
        ("\n", f'<{DSML}parameter name="'),
        ('" string="false">',),
        after_key_of_string=('" string="true">',),
        closer=f"</{DSML}parameter>",
    )
    head, tail = ("\n", f'<{DSML}invoke name="', NAME, '">'), ("\n", f"</{DSML}invoke>")
    syntax = Syntax(head, pairs, tail, between=(), end=("\n", f"</{DSML}{block}>"))
    return _written(f"<{DSML}{block}>", syntax)


HERMES = CallFormat(Shape.ENCLOSED, (CALL,), (CALL_END,), (RESULT, RESULT_END), closer=CALL_END)
LLAMA = CallFormat(Shape.BARE, ("<|python_tag|>",))
MISTRAL = CallFormat(
    Shape.NAMED,
    ("[TOOL_CALLS]",),
    (CALL_ID, ARGUMENTS),
    ("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    has_ids=True,
)
MISTRAL_LIST = replace(MISTRAL, shape=Shape.LIST)
GRANITE = CallFormat(Shape.LIST, ("<|tool_call|>", CALL))
# Its template asks for the special token, but the model spells out the other tag. Shown the token
# in an earlier call, it writes the next call with no tag at all.
GRANITE_3_1 = CallFormat(Shape.LIST, (CALL, "<|tool_call|>"))
NEMOTRON_2 = _listed("<TOOLCALL>", "</TOOLCALL>")
APRIEL = replace(_listed("<tool_calls>", "</tool_calls>"), has_ids=True)

_XML = Syntax(
    head=("\n", "<function=", NAME, ">"),
    pairs=Pairs(("\n", "<parameter="), (">",), closer="</parameter>", padding="\n"),
    tail=("\n", "</function>"),
    end=("\n", CALL_END),
)
QWEN_XML = replace(_written(CALL, _XML, RESULT, RESULT_END), stray_opener="<function=")
_GEMMA_PAIRS = Pairs((), (":",), separator=(",",), quote='<|"|>', is_sorted=True)
GEMMA_4 = _written(
    "<|tool_call>",
    Syntax(("call:", NAME, "{"), _GEMMA_PAIRS, ("}",), end=("<tool_call|>",)),
    *("<|tool_response>", "<tool_response|>"),
)
_GLM_PAIRS = Pairs(("\n", "<arg_key>"), ("</arg_key>", "\n", "<arg_value>"), closer="</arg_value>")
GLM = _written(CALL, Syntax((NAME,), _GLM_PAIRS, ("\n", CALL_END)), RESULT, RESULT_END)

_PYTHON = Syntax((NAME, "("), Pairs((), ("=",), (",", " ")), (")",), ("[",), (",", " "), ("]",))
PYTHONIC = _written("", _PYTHON)
LFM = _written(
    "<|tool_call_start|>",
    replace(_PYTHON, end=("]", "<|tool_call_end|>")),
    *("<|tool_response_start|>", "<|tool_response_end|>"),
)
OLMO_3 = _written(
    "<function_calls>", replace(_PYTHON, start=(), between=("\n",), end=("</function_calls>",))
)

_BEGIN, _SEP, _END = map(_deepseek, ["tool call begin", "tool sep", "tool call end"])
_V3_1 = Syntax((_BEGIN, NAME, _SEP), None, (_END,), between=(), end=(_deepseek("tool calls end"),))
DEEPSEEK_V3_1 = _written(_deepseek("tool calls begin"), _V3_1)
DEEPSEEK_R1 = replace(
    DEEPSEEK_V3_1,
    syntax=replace(
        _V3_1,
        head=(_BEGIN, "function", _SEP, NAME, "\n", "```json", "\n"),
        tail=("\n", "```", _END),
        between=("\n",),
    ),
)

_MESSAGE, _NEXT_MESSAGE = "<|message|>", ("<|eom|>", "<|start|>", "assistant")
MUSE = _written(
    "",
    Syntax(
        head=(
            *(" ", "to=", NAME, _MESSAGE),
            *("<atem:function_calls>", "\n", '<atem:invoke name="', NAME, '">'),
        ),
        pairs=Pairs(("\n", '<atem:parameter name="'), ('">',), closer="</atem:parameter>"),
        tail=("\n", "</atem:invoke>", "\n", "</atem:function_calls>"),
        between=_NEXT_MESSAGE,
        addressing=Addressing(
            _NEXT_MESSAGE,
            to_user=((" ", "to=", "user", _MESSAGE), (_MESSAGE,)),
            to_self=(" ", "to=", "self", _MESSAGE),
        ),
    ),
)
FUNCTIONARY_3_1 = _written("<function=", Syntax((NAME, ">"), None, ("</function>",)))
FUNCTIONARY_3_2 = _written(
    "",
    Syntax(
        (NAME, "\n"), None, (), between=(">>>",), addressing=Addressing((">>>",), (("all\n",),))
    ),
)

# A template gets the first that fits, so those with no opener come last.
CALL_FORMATS = (
    *(HERMES, LLAMA, MISTRAL, MISTRAL_LIST, GRANITE, GRANITE_3_1, NEMOTRON_2, APRIEL),
    *(QWEN_XML, GEMMA_4, GLM, LFM, OLMO_3, DEEPSEEK_R1, DEEPSEEK_V3_1),
    *(_dsml("function_calls"), _dsml("tool_calls"), FUNCTIONARY_3_1),
    *(MUSE, PYTHONIC, FUNCTIONARY_3_2),
)


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str  # between the closer and the text
    label: str = ""  # the word after the opener


THINKINGS = (
    Thinking("<think>", "</think>", "\n\n"),
    Thinking("[THINK]", "[/THINK]", ""),
    Thinking("<|channel>", "<channel|>", "", label="thought"),
)
SMOLLM3_THINKING = Thinking("<think>", "</think>", "\n")


@dataclass(frozen=True)
class Expected:
    """The tools, call format and reasoning that an answer to one prompt may have."""

    conversation: Conversation
    calls: CallFormat
    thinking: Thinking | None  # None: no reasoning, or none any more
    is_thinking: bool  # the prompt has already opened the reasoning

    @property
    def tools(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.conversation.callable_tools}
