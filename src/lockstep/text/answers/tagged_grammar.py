"""Builds the grammar of an answer that sets reasoning and calls apart by tags."""

from typing import NamedTuple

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
    RESULT,
    Expected,
    Shape,
    Thinking,
)
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import Tokenizer

# Bounded, or a model that has lost its way would write nothing else.
_GAP = r"/[ \n]{1,2}/?"
_SPACE = r"/[\s\x1c-\x1f]*/"  # what str.isspace accepts, as in the parser
_ID = "/[a-zA-Z0-9]{9}/"


class _CallRules(NamedTuple):
    """The rules for the calls after the first opener. Each is empty if no tool needs it."""

    usual: str
    bare: str  # for a custom tool with a grammar, whose input is the rest of the answer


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
    calls = _calls(rules, expected)
    if thinking is None:
        return rules.grammar(_answer(rules, expected, calls, []))
    gap = literal(thinking.gap) if thinking.gap else ""
    opener, barred = "", []
    if not expected.is_thinking:
        opener = rules.tag(thinking.opener)
        barred.append(f"{_SPACE} {literal(thinking.opener)} {ANY}")
    answer = rules.rule(_answer(rules, expected, calls, barred))
    if expected.tools and expected.calls.shape is not Shape.BARE:
        whole = _reasoning_with_calls(rules, expected, calls, thinking, f"{gap} {answer}")
    else:
        whole = f"{rules.text_until(thinking.closer)} {gap} {answer}"
    return rules.grammar(f"{opener} {whole} | {answer}" if opener else whole)


def _reasoning_with_calls(
    rules: Rules, expected: Expected, calls: _CallRules, thinking: Thinking, rest: str
) -> str:
    """Returns a rule for reasoning whose calls are constrained, since they may be the answer."""
    openers, closer = expected.calls.openers, thinking.closer
    with_opener = [holding(opener) for opener in openers]
    to_opener = rules.text_until_any(openers, holding(closer))
    to_closer = rules.text_until(closer, *with_opener)
    if expected.calls.shape is Shape.ENCLOSED:  # with no JSON after it, the tag is only mentioned
        call = f'{_SPACE} "{{" {ANY}'
        to_next = rules.text_until_any(openers, holding(closer), call)
        to_opener = rules.rule(f"{to_opener} ({to_next})*")
        after_mention = rules.text_until(closer, *with_opener, call)
        to_closer = rules.rule(f"{to_closer} | {to_opener} {after_mention}")
    endings = [f"{to_closer} {rest}"]
    if calls.bare:
        endings.append(f"{to_opener} {calls.bare}")
    if not calls.usual:
        return either(endings)
    draft, gap = f"{to_opener} {calls.usual}", f"{literal(thinking.gap)}?" if thinking.gap else ""
    unclosed = rules.text_without(*with_opener, holding(closer))
    endings.append(f"{draft} ({unclosed} | {to_closer} {gap})")
    return f"({draft})* {either(endings)}"


def _answer(rules: Rules, expected: Expected, calls: _CallRules, barred: list[str]) -> str:
    """Returns a rule for what follows the reasoning. Free text matches none of `barred`."""
    conversation, openers = expected.conversation, expected.calls.openers
    lead, endings = rules.any_tag(openers), []
    if expected.calls.shape is Shape.BARE:
        lead = f"{lead}?" if rules.is_token(openers[0]) else ""
        names = either(literal(f'"{tool.name}"') for tool in conversation.tools)
        pieces = ['"{"', f"({_typed(_SPACE)})?", _quoted("name"), '":"', names]
        barred = [*barred, "".join(f"{_SPACE} {piece} " for piece in pieces) + ANY]
    if conversation.tool_choice == "required":
        pass
    elif conversation.grammar is not None:
        endings.append(rules.part(conversation.grammar))
    else:
        leads = []
        is_spelt = RESULT in expected.calls.result_tags and not rules.is_token(RESULT)
        if is_spelt and expected.tools and not conversation.follows_result:
            # The parser takes JSON after this tag for a call that was opened wrongly.
            misplaced = f"{_SPACE} {literal(RESULT)} {_SPACE}"
            leads, barred = [rules.terminal(misplaced)], [*barred, f'{misplaced} "{{" {ANY}']
        endings.append(rules.text_without(*map(holding, openers), *barred))
        if expected.tools and expected.calls.shape is not Shape.BARE:
            lead = either([*leads, rules.text_until_any(openers, *barred)])
    if expected.tools:
        endings.append(f"{lead} {either(filter(None, calls))}")
    return either(endings)


def _calls(rules: Rules, expected: Expected) -> _CallRules:
    opener = rules.tag(expected.calls.openers[0])
    before, between, after = {
        Shape.ENCLOSED: (_GAP, f"{_GAP} {opener} {_GAP}", ""),
        Shape.BARE: ("", "", ""),
        Shape.LIST: ('" "? "["', '"," " "?', '"]"'),
        Shape.NAMED: ("", opener, ""),
    }[expected.calls.shape]
    tools = expected.tools.values()
    usual = bare = ""
    if each := [_call(rules, expected, tool) for tool in tools if tool.grammar is None]:
        call = rules.any_of(each)
        if between and expected.conversation.parallel_calls:
            before += f" ({call} {between})*"
        usual = rules.rule(f"{before} {call} {after}")
    if each := [_call(rules, expected, tool) for tool in tools if tool.grammar is not None]:
        bare = rules.rule(f"{before} {rules.any_of(each)}")
    return _CallRules(usual, bare)


def _call(rules: Rules, expected: Expected, tool: Tool) -> str:
    """Returns a rule for one call.

    A tool's own grammar knows nothing of JSON's escapes, so its input is unquoted, and comes last.
    """
    if tool.is_custom:
        content = rules.part(tool.grammar or Grammar("json_schema", INPUT_SCHEMA))
    else:
        content = rules.part(arguments_grammar(tool, expected.conversation))
    if expected.calls.shape is Shape.NAMED:
        call_id = f"({rules.tag(CALL_ID)} {_ID})?" if rules.is_token(CALL_ID) else ""
        return f"{literal(tool.name)} {call_id} {rules.tag(ARGUMENTS)} {content}"

    head = f'"{{" {_key("name")} " "? {_quoted(tool.name)}'
    if expected.calls.shape is Shape.BARE:
        head = _llama_head(rules, expected, tool)
    head += ' "," " "?'
    if tool.grammar is not None:
        return f'{head} {_key(INPUT)} "\\n" {content}'
    key = "parameters" if expected.calls.shape is Shape.BARE else "arguments"
    tail = '"}"'
    if expected.calls.has_ids:
        tail = f'("," " "? {_key("id")} " "? /"\\w{{9}}"/)? {tail}'
    if expected.calls.shape is Shape.ENCLOSED:
        tail += f" {_GAP} {rules.tag(CALL_END)}"
    return f'{head} {_key(key)} " "? {content} {tail}'


def _llama_head(rules: Rules, expected: Expected, tool: Tool) -> str:
    """Returns a rule for a Llama call's start, up to the tool's name.

    The lexer never backtracks, so beside a JSON answer the call is cut into the same lexemes.
    """
    gap, text = '" "?', expected.conversation.grammar
    if text is not None and text.kind == "json_schema":
        return f'"{{" ({_typed(gap)} {gap})? {_key("name")} {gap} {_quoted(tool.name)}'
    # Whole strings, since a pattern for each of many tools would pass the lexer's limits.
    spaced = [f'{{{start}"name": "{tool.name}"' for start in ("", '"type": "function", ')]
    return rules.terminal(either(map(literal, [*spaced, *(s.replace(" ", "") for s in spaced)])))


def _typed(gap: str) -> str:
    """Returns a rule for `"type": "function",`, with which Llama often begins a call."""
    return f" {gap} ".join([_quoted("type"), '":"', _quoted("function"), '","'])


def _key(name: str) -> str:
    return f'{_quoted(name)} ":"'


def _quoted(text: str) -> str:
    return literal(f'"{text}"')
