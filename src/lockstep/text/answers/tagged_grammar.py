"""The grammar of an answer in the Hermes, Llama 3 or Mistral format."""

from lockstep.text.answers.rules import (
    ANY,
    Rules,
    arguments_grammar,
    either,
    holding,
    literal,
    restricts_calls,
)
from lockstep.text.answers.tagged import (
    ARGUMENTS,
    CALL_END,
    CALL_ID,
    INPUT,
    INPUT_SCHEMA,
    Calls,
    Expected,
)
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import Tokenizer

# Bounded, or a model that has lost its way would write nothing else.
_GAP = r"/[ \n]{1,2}/?"
_SPACE = r"/[\s\x1c-\x1f]*/"  # as the parser knows it
_ID = "/[a-zA-Z0-9]{9}/"


def needs_grammar(expected: Expected) -> bool:
    conversation = expected.conversation
    is_limited = bool(conversation.tools) and not conversation.parallel_calls
    return conversation.grammar is not None or is_limited or restricts_calls(conversation)


def tagged_grammar(tokenizer: Tokenizer, expected: Expected) -> Grammar | None:
    conversation, thinking = expected.conversation, expected.thinking
    if not needs_grammar(expected):
        return None
    if thinking is None and conversation.grammar is not None and not expected.tools:
        return conversation.grammar
    rules = Rules(tokenizer)
    reasoning, barred = "", []
    if thinking is not None:
        reasoning = rules.text_until(thinking.closer)
        reasoning += f" {literal(thinking.gap)}" if thinking.gap else ""
        if not expected.is_thinking:
            reasoning = f"({rules.tag(thinking.opener)} {reasoning})?"
            barred.append(f"{_SPACE} {literal(thinking.opener)} {ANY}")
    return rules.grammar(f"{reasoning} {either(_endings(rules, expected, barred))}")


def _endings(rules: Rules, expected: Expected, barred: list[str]) -> list[str]:
    """What may follow the reasoning. Free text matches none of `barred`."""
    conversation, opener = expected.conversation, expected.calls.opener
    lead, endings = rules.tag(opener), []
    if expected.calls is Calls.LLAMA:
        lead = f"{lead}?" if rules.is_token(opener) else ""
        names = either(literal(f'"{tool.name}"') for tool in conversation.tools)
        pieces = ['"{"', f"({_typed(_SPACE)})?", _quoted("name"), '":"', names]
        barred = [*barred, "".join(f"{_SPACE} {piece} " for piece in pieces) + ANY]
    if conversation.tool_choice == "required":
        pass
    elif conversation.grammar is not None:
        endings.append(rules.part(conversation.grammar))
    else:
        endings.append(rules.text_without(holding(opener), *barred))
        if expected.tools and expected.calls is not Calls.LLAMA:
            lead = rules.text_until(opener, *barred)
    if expected.tools:
        endings.append(f"{lead} {_calls(rules, expected)}")
    return endings


def _calls(rules: Rules, expected: Expected) -> str:
    """From just after the first opener."""
    before, between, after = {
        Calls.HERMES: (_GAP, f"{_GAP} {rules.tag(Calls.HERMES.opener)} {_GAP}", ""),
        Calls.LLAMA: ("", "", ""),
        Calls.MISTRAL_LIST: ('" "? "["', '"," " "?', '"]"'),
        Calls.MISTRAL: ("", rules.tag(Calls.MISTRAL.opener), ""),
    }[expected.calls]
    tools = expected.tools.values()
    lasts, earlier = [], ""
    if usual := [_call(rules, expected, tool) for tool in tools if tool.grammar is None]:
        call = rules.any_of(usual)
        lasts.append(f"{call} {after}")
        if between and expected.conversation.parallel_calls:
            earlier = f"({call} {between})*"
    lasts += [_call(rules, expected, tool) for tool in tools if tool.grammar is not None]
    return f"{before} {earlier} {rules.any_of(lasts)}"


def _call(rules: Rules, expected: Expected, tool: Tool) -> str:
    """A tool's own grammar knows nothing of JSON's escapes, so its input is bare, and last."""
    if tool.is_custom:
        content = rules.part(tool.grammar or Grammar("json_schema", INPUT_SCHEMA))
    else:
        content = rules.part(arguments_grammar(tool, expected.conversation))
    if expected.calls is Calls.MISTRAL:
        call_id = f"({rules.tag(CALL_ID)} {_ID})?" if rules.is_token(CALL_ID) else ""
        return f"{literal(tool.name)} {call_id} {rules.tag(ARGUMENTS)} {content}"

    head = f'"{{" {_key("name")} " "? {_quoted(tool.name)}'
    if expected.calls is Calls.LLAMA:
        head = _llama_head(rules, expected, tool)
    head += ' "," " "?'
    if tool.grammar is not None:
        return f'{head} {_key(INPUT)} "\\n" {content}'
    key, tail = {
        Calls.HERMES: ("arguments", f'"}}" {_GAP} {rules.tag(CALL_END)}'),
        Calls.LLAMA: ("parameters", '"}"'),
        Calls.MISTRAL_LIST: ("arguments", f'("," " "? {_key("id")} " "? /"\\w{{9}}"/)? "}}"'),
    }[expected.calls]
    return f'{head} {_key(key)} " "? {content} {tail}'


def _llama_head(rules: Rules, expected: Expected, tool: Tool) -> str:
    """The lexer never goes back, so a call that starts as the text may is cut where that is."""
    gap, text = '" "?', expected.conversation.grammar
    if text is not None and text.kind == "json_schema":
        return f'"{{" ({_typed(gap)} {gap})? {_key("name")} {gap} {_quoted(tool.name)}'
    # Whole strings, since a pattern for each of many tools would pass the lexer's limits.
    spaced = [f'{{{start}"name": "{tool.name}"' for start in ("", '"type": "function", ')]
    return rules.terminal(either(map(literal, [*spaced, *(s.replace(" ", "") for s in spaced)])))


def _typed(gap: str) -> str:
    """Llama often begins a call as its tool was declared."""
    return f" {gap} ".join([_quoted("type"), '":"', _quoted("function"), '","'])


def _key(name: str) -> str:
    return f'{_quoted(name)} ":"'


def _quoted(text: str) -> str:
    return literal(f'"{text}"')
