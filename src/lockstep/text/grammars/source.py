"""Writes a grammar and its parts in llguidance's form."""

import json
from typing import Any

from llguidance import regex_to_lark

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.text.grammars.gbnf.lark import gbnf_as_lark
from lockstep.text.grammars.grammar import Grammar, check_enforced_size, count_chars, read_schema
from lockstep.text.grammars.patterns import check_lark, check_regex
from lockstep.text.grammars.schema import narrow_schema
from lockstep.text.grammars.vocabulary import Vocabulary

_JSON_OPTIONS = {
    # Between two tokens of JSON: enough for any usual layout, and too little to pad for ever.
    "whitespace_pattern": r"\x20|\n[\x20\t]{0,32}",
    # With \u, a listed property could come back in another spelling, and with any value.
    "json_allowed_escapes": 'nrbtf\\"',
}
# With forcing, a mask would allow only the usual tokens for text that the grammar dictates. That
# would run the tokenizer over all such text, however long, in the middle of a step.
_ROOT = '%llguidance {"no_forcing": true}\nstart: @lockstep-answer'

_check = Checker(RequestError)


def serialize(grammar: Grammar, vocabulary: Vocabulary) -> str:
    by_name: dict[str, Grammar] = {}
    pending = [("lockstep-answer", grammar)]
    while pending:
        name, part = pending.pop()
        if by_name.setdefault(name, part).key != part.key:
            raise ValueError(f"two parts of a grammar are called {name}")
        pending += part.parts.items()
    describer = _Describer(vocabulary)
    parts = [{"name": name, **describer.describe(part)} for name, part in by_name.items()]
    try:
        text = json.dumps(
            {"grammars": [{"lark_grammar": _ROOT}, *parts]}, ensure_ascii=False, allow_nan=False
        )
    except ValueError:
        raise RequestError("the schema holds a number that is not finite") from None
    return _check.text("the schema", text)


class _Describer:
    """A converter of grammars to llguidance's JSON, which stops soon after the limit on size."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._num_chars = 0

    def describe(self, grammar: Grammar) -> dict[str, Any]:
        if grammar.kind == "json_schema":
            schema = self._enforceable(grammar.source, grammar.is_strict)
            if grammar.notation is not None:
                return {"lark_grammar": grammar.notation.lark(schema)}
            return {"json_schema": schema}
        text = _check.text("the grammar", grammar.source)
        self._count(len(text))
        if grammar.kind == "lark":
            return {"lark_grammar": check_lark(text, self._enforceable)}
        if grammar.kind == "gbnf":
            return {"lark_grammar": gbnf_as_lark(text, self._vocabulary)}
        check_regex(text)
        # The empty group keeps an empty regex from being a comment, and a last backslash an error.
        return {"lark_grammar": f"start: /{regex_to_lark(text + '(?:)', 'dw')}/"}

    def _enforceable(self, given: object, is_strict: bool = False) -> dict[str, Any]:
        schema = narrow_schema(read_schema("the schema", given), is_strict)
        self._count(count_chars(schema))
        return schema | {"x-guidance": _JSON_OPTIONS}

    def _count(self, num_chars: int) -> None:
        self._num_chars += num_chars
        check_enforced_size(self._num_chars)
