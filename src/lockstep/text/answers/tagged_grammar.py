"""Builds the grammar of an answer that sets reasoning and calls apart by tags."""

from typing import NamedTuple

from lockstep.text.answers.pair_grammar import PairNotation
from lockstep.text.answers.rules import (
    ANY,
    GAP,
    SPACE,
    Rules,
    arguments_grammar,
    either,
    holding,
    literal,
    restricts_calls,
)
from lockstep.text.answers.syntax import Syntax, named
from lockstep.text.answers.tagged import (
    ARGUMENTS,
    CALL_ID,
    INPUT,
    INPUT_SCHEMA,
    RESULT,
    CallFormat,
    Expected,
    Shape,
    Thinking,
)
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar, Notation
from lockstep.text.tokenizers.base import Tokenizer

_ID = "/[a-zA-Z0-9]{9}/"


class _CallRules(NamedTuple):
    """The rules for the calls after the first opener. Each is empty if no tool needs it."""

    usual: str
    bare: str  # for a custom tool with a grammar, whose input is the rest of the answer


def needs_grammar(expected: Expected) -> bool:
    conversation = expected.conversation
    is_limited = bool(conversation.tools) and not conversation.parallel_calls
    return conversation.grammar is not None or is_limited or restricts_calls(conversation)


def notation_of(tokenizer: Tokenizer, calls: CallFormat) -> Notation | None:
    return PairNotation(tokenizer, calls.pairs) if calls.pairs else None


def tagged_grammar(tokenizer: Tokenizer, expected: Expected) -> Grammar | None:
    conversation, thinking = expected.conversation, expected.thinking
    if not needs_grammar(expected):
        return None
    if thinking is None and conversation.grammar is not None and not expected.tools:
        return conversation.grammar
    rules = Rules(tokenizer)
    calls = call_rules(rules, expected)
    if thinking is None:
        return rules.grammar(_answer(rules, expected, calls, []))
    gap = literal(thinking.gap) if thinking.gap else ""
    opener, barred = "", []
    if not expected.is_thinking:
        label = literal(thinking.label) if thinking.label else ""
        opener = f"{_lead_gap(expected)} {rules.tag(thinking.opener)} {label}".strip()
        barred.append(f"{SPACE} {literal(thinking.opener)} {ANY}")
    answer = rules.rule(_answer(rules, expected, calls, barred))
    if expected.tools and not expected.calls.stands_alone:
        whole = _reasoning_with_calls(rules, expected, calls, thinking, f"{gap} {answer}")
    else:
        whole = f"{rules.text_until(thinking.closer)} {gap} {answer}"
    return rules.grammar(f"{opener} {whole} | {answer}" if opener else whole)


def _lead_gap(expected: Expected) -> str:
    return GAP if expected.calls.may_follow_space else ""


def _reasoning_with_calls(
    rules: Rules, expected: Expected, calls: _CallRules, thinking: Thinking, rest: str
) -> str:
    """Returns a rule for reasoning whose calls are constrained, since they may be the answer."""
    openers, closer = expected.calls.openers, thinking.closer
    with_opener = [holding(opener) for opener in openers]
    to_opener = rules.text_until_any(openers, holding(closer))
    to_closer = rules.text_until(closer, *with_opener)
    if expected.calls.shape is Shape.ENCLOSED:  # with no JSON after it, the tag is only mentioned
        call = f'{SPACE} "{{" {ANY}'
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
    lead, endings = f"{_lead_gap(expected)} {rules.any_tag(openers)}" if openers else "", []
    if not openers and conversation.tools:
        names = either(literal(tool.name) for tool in conversation.tools)
        barred = [*barred, f'{SPACE} "[" {SPACE} {names} {SPACE} "(" {ANY}']
    if expected.calls.shape is Shape.BARE:
        lead = f"{lead}?" if rules.is_token(openers[0]) else ""
        names = either(literal(f'"{tool.name}"') for tool in conversation.tools)
        pieces = ['"{"', f"({_typed(SPACE)})?", _quoted("name"), '":"', names]
        barred = [*barred, "".join(f"{SPACE} {piece} " for piece in pieces) + ANY]
    if conversation.tool_choice == "required":
        pass
    elif conversation.grammar is not None:
        endings.append(rules.part(conversation.grammar))
    else:
        leads = []
        is_spelt = expected.calls.shape is Shape.ENCLOSED and not rules.is_token(RESULT)
        if is_spelt and expected.tools and not conversation.follows_result:
            # The parser takes JSON after this tag for a call that was opened wrongly.
            misplaced = f"{SPACE} {literal(RESULT)} {SPACE}"
            leads, barred = [rules.terminal(misplaced)], [*barred, f'{misplaced} "{{" {ANY}']
        endings.append(rules.text_without(*map(holding, openers), *barred))
        if expected.tools and not expected.calls.stands_alone:
            lead = either([*leads, rules.text_until_any(openers, *barred)])
    if expected.tools:
        endings.append(f"{lead} {either(filter(None, calls))}")
    return either(endings)


def call_rules(rules: Rules, expected: Expected) -> _CallRules:
    before, between, after = _joints(rules, expected.calls)
    if expected.calls.syntax and not (expected.calls.openers or expected.calls.addressing):
        return _untagged_calls(rules, expected, between, after)
    tools = expected.tools.values()
    usual = bare = ""
    if each := [_call(rules, expected, tool) for tool in tools if tool.grammar is None]:
        call = rules.any_of(each)
        if between is not None and expected.conversation.parallel_calls:
            before += f" ({call} {between})*"
        usual = rules.rule(f"{before} {call} {after}")
    if each := [_call(rules, expected, tool) for tool in tools if tool.grammar is not None]:
        bare = rules.rule(f"{before} {rules.any_of(each)}")
    return _CallRules(usual, bare)


def _joints(rules: Rules, calls: CallFormat) -> tuple[str, str | None, str]:
    """Returns rules for what comes before the calls, between two of them and after the last."""
    opener = rules.tag(calls.openers[0]) if calls.openers else ""
    if (syntax := calls.syntax) is not None:
        start, end = rules.phrase(syntax.start), rules.phrase(syntax.end)
        if syntax.between is None:
            return start, f"{end} {GAP} {opener} {start}", end
        return start, rules.phrase(syntax.between), end
    joints: dict[Shape, tuple[str, str | None, str]] = {
        Shape.ENCLOSED: (GAP, f"{GAP} {opener} {GAP}", ""),
        Shape.BARE: ("", None, ""),
        Shape.LIST: ('" "? "["', '"," " "?', f'"]" {rules.tag(calls.closer)}'),
        Shape.NAMED: ("", opener, ""),
    }
    return joints[calls.shape]


def _untagged_calls(rules: Rules, expected: Expected, between: str | None, end: str) -> _CallRules:
    """Returns rules for a list of Python's calls, which may begin as text does.

    The lexer never backtracks. So the list's start, up to the first `(`, is one lexeme beside free
    text, and is cut after the `[` beside a JSON answer.
    """
    syntax, text = expected.calls.syntax, expected.conversation.grammar
    assert syntax is not None
    is_json = text is not None and text.kind == "json_schema"
    usual, later, bare = [], [], []
    for tool in expected.tools.values():
        head, rest = literal(f"{tool.name}("), _after_head(rules, expected, syntax, tool)
        first = f'"[" {head}' if is_json else literal(f"[{tool.name}(")
        if tool.grammar is None:
            usual.append(f"{first} {rest}")
            later.append(f"{head} {rest}")
        else:
            bare.append(f"{first} {rest}")
    calls = ""
    if usual:
        more = f"({between} {rules.any_of(later)})*" if expected.conversation.parallel_calls else ""
        calls = rules.rule(f"{rules.any_of(usual)} {more} {end}")
    return _CallRules(calls, rules.any_of(bare) if bare else "")


def _after_head(rules: Rules, expected: Expected, syntax: Syntax, tool: Tool) -> str:
    content, pairs = _content(rules, expected, tool), syntax.pairs
    if tool.grammar is not None:
        key = pairs.up_to_string(INPUT) if pairs else ()
        return f'{rules.phrase(key)} "\\n" {content}'
    return f"{'' if pairs else GAP} {content} {rules.phrase(syntax.tail)}"


def _content(rules: Rules, expected: Expected, tool: Tool) -> str:
    notation = notation_of(rules.tokenizer, expected.calls)
    if tool.is_custom:
        return rules.part(tool.grammar or Grammar("json_schema", INPUT_SCHEMA, notation=notation))
    return rules.part(arguments_grammar(tool, expected.conversation, notation))


def _call(rules: Rules, expected: Expected, tool: Tool) -> str:
    """Returns a rule for one call.

    A tool's own grammar knows nothing of JSON's escapes, so its input is unquoted, and comes last.
    """
    if (syntax := expected.calls.syntax) is not None:
        pieces = named(syntax.head, tool.name)
        start = rules.phrase(pieces[:-1] if pieces[-1].isspace() else pieces)
        return f"{start} {_after_head(rules, expected, syntax, tool)}"
    content = _content(rules, expected, tool)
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
        tail += f" {GAP} {rules.tag(expected.calls.closer)}"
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
