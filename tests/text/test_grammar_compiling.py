"""What a grammar allows, and which ones are refused."""

import contextlib
import enum
import itertools
import json
import pathlib
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLParserLimits

from lockstep import GenerationError, LockstepError, RequestError
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.engine.constraint import allows
from lockstep.text.grammars import compiler as grammar_compiler
from lockstep.text.grammars import library as grammar_library
from lockstep.text.grammars import trial as grammar_trial
from lockstep.text.grammars.compiler import GrammarCompiler
from lockstep.text.grammars.grammar import MAX_GIVEN_CHARS, MAX_GRAMMAR_CHARS, Grammar
from lockstep.text.grammars.library import compile_source
from lockstep.text.grammars.source import serialize
from lockstep.text.grammars.strings import SAME_PATTERNS, without_look_ahead
from lockstep.text.tokenizers.base import load_tokenizer
from support import tiny
from support.tiny import END, EOS, START

THINK = 400  # an added token that is not special; the ids after it are padding


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf", "bud"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    child: "Leaf | Branch" = pydantic.Field(discriminator="kind")


def schema(value):
    return Grammar("json_schema", value)


def regex(text):
    return Grammar("regex", text)


def lark(text, **parts):
    return Grammar("lark", text, parts)


@pytest.fixture(scope="module")
def tokenizer(tiny_model, tmp_path_factory):
    folder = tiny.copy(tiny_model("llama"), tmp_path_factory.mktemp("think") / "model")
    tiny.edit_json(folder / "added_tokens.json", **{"<think>": THINK})
    return load_tokenizer(open_model(folder, None, DiskCache()))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, tiny.VOCAB_SIZE)


@pytest.fixture
def next_ids(compiler, tokenizer):
    """Those allowed after some texts and ids, or none if one of these is not."""

    def after(grammar, *pieces, stop_ids=(EOS,)):
        matcher = compiler.compile(grammar).start(stop_ids)
        mask = matcher.advance([])
        for piece in pieces:
            is_text = isinstance(piece, str)
            for id in tokenizer.encode_plain(piece, at_start=True) if is_text else [piece]:
                if not allows(mask, id):
                    return set()
                mask = matcher.advance([id])
        return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())

    return after


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            schema({"type": "object"}),
            [
                "{}",
                *(
                    json.dumps({"a": [1, {"b": "é\n"}]}, indent=x, ensure_ascii=False)
                    for x in (None, 4, "\t")
                ),
            ],
            ["[]", " {}", "{} ", "{  }", "{\n\n}", "{\n" + " " * 33 + "}"],
        ),
        (lark('start: %json {"type": "array"}'), ["[ ]"], ["[  ]"]),
        (lark('start: "%json {}" | "stop=" // stop= %json'), ["%json {}", "stop="], []),
        (schema(True), ["1", '"a"'], ["a"]),
        (
            schema({"properties": {"a": {"type": "integer"}}}),
            ['{"a":1,"b":"x"}'],
            ['{"a":"x"}', '{"a":1,"a":"x"}', '{"\\u0061":"x"}'],
        ),
        (  # keywords as names, and in values
            schema({"properties": {"not": {"const": {"title": 1}}, "title": False}}),
            ['{"not":{"title":1}}'],
            ['{"not":{}}', '{"title":1}'],
        ),
        (  # draft 4 had no const
            schema({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}),
            ["1"],
            ["2"],
        ),
        (schema({"type": "array", "uniqueItems": False, "x-mine": {"not": 1}}), ["[1,1]"], ["1"]),
        (
            schema({"type": "integer", "minimum": -(2**63), "maximum": 2**53 + 3}),
            [str(2**53 - 1), str(1 - 2**53)],
            [str(2**53 + 4)],
        ),
        (schema({"exclusiveMinimum": 0, "maximum": 0.5}), ["0.001", "0.5"], ["0", "0.0", "0.51"]),
        (
            schema({"allOf": [{"minimum": -1.5}, {"maximum": -1, "exclusiveMaximum": True}]}),
            ["-1.001"],
            ["-1"],
        ),
        (
            schema(Branch.model_json_schema()),
            ['{"kind":"branch","child":{"kind":"branch","child":{"kind":"bud"}}}'],
            ['{"kind":"branch","child":{"kind":"branch"}}'],
        ),
        (regex(r"a/b\/\d"), ["a/b/1"], ["a/b/٣", "a/b/1 "]),
        (
            lark('start: @a "," @b', a=schema({"const": 1}), b=lark("start: @c+", c=regex("x|y"))),
            ["1,xyx"],
            ["1,"],
        ),
    ],
    ids=lambda value: str(getattr(value, "source", ""))[:30],
)
def test_what_a_grammar_takes(next_ids, grammar, good, bad):
    assert [text for text in good + bad if EOS in next_ids(grammar, text)] == good


class Colour(enum.StrEnum):
    RED = "a"
    GREEN = "b"


def of_type(kind):
    return pydantic.TypeAdapter(kind).json_schema()


ZOD_EMAIL, DECIMAL = SAME_PATTERNS
VALUES = [None, 1, "", ".", "a", "1.", "-.5", "a1", "aa1", "a.b@c.de", "a..b@c.de", ".a@c.de"]
VALUES += [[], ["a"], ["a", "a"], ["b", "a"], ["a", "c"], [1, "a"], [1, 1]]
VALUES += [{}, {"a": 1}, {"a": "x"}, {"b": 2}, {"c": 1}, {"a": 1, "b": 2}, {"a": 1, "c": 2}]


@pytest.mark.parametrize(
    "given",
    [
        *map(of_type, [pathlib.Path, pydantic.UUID4, bytes, pydantic.Json[int]]),
        *map(of_type, [dict[Colour, int], dict[Literal["a"], str], dict[pathlib.Path, int]]),
        *map(
            of_type, [set[Colour], frozenset[Literal[1, "a"]], pydantic.conset(str, max_length=1)]
        ),
        {"enum": ["a"], "enumNames": ["A"]},
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        {"properties": {"a": {"not": True}, "b": {"not": False}}},
        {"propertyNames": False},
        {"propertyNames": {"type": "string", "enum": ["a", "b"]}, "required": ["a"]},
        {"propertyNames": {"enum": ["a", "b"]}, "properties": {"a": {"type": "string"}, "c": {}}},
        {"propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"type": "integer"}},
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        {"pattern": DECIMAL},
        {"pattern": r"^(?=.*[a)])(?=.*\d|x).{3,}$"},
    ],
    ids=lambda given: json.dumps(given)[:60],
)
def test_what_pydantic_and_zod_write_is_enforced_exactly(next_ids, given):
    taken = [value for value in VALUES if EOS in next_ids(schema(given), json.dumps(value))]
    assert taken == list(filter(jsonschema.Draft202012Validator(given).is_valid, VALUES)) != []


@pytest.mark.parametrize(
    ("pattern", "letters", "ending"),
    [(ZOD_EMAIL, "a.'@", "b.cd"), (DECIMAL, "01.+-", ""), (r"^(?=a|.b)(?=(.)*\))[^b]", "ab)", "")],
)
def test_a_pattern_without_its_look_ahead_matches_the_same_texts(pattern, letters, ending):
    others = without_look_ahead(pattern)
    assert not any("(?=" in other or "(?!" in other for other in others)
    for length in range(7):
        for start in itertools.product(letters, repeat=length):
            text = "".join(start) + ending
            assert all(re.search(x, text) for x in others) == bool(re.search(pattern, text)), text


def test_descriptions_do_not_count_towards_the_limit_on_size(next_ids):
    parts = {x: schema({"const": x, "description": x * MAX_GRAMMAR_CHARS}) for x in "ab"}
    assert next_ids(lark("start: @a @b", **parts), '"a""b"') == {EOS}


def test_every_spelling_of_a_dictated_text_is_allowed(next_ids, tokenizer):
    text = b" the the"
    starts = {id for id in range(400) if text.startswith(tokenizer.token_bytes(id))}
    assert next_ids(regex(text.decode())) == starts
    assert len(starts) > 2


def test_special_tokens_and_padding_are_no_text(next_ids):
    for grammar, start in [(schema({"type": "string"}), '"'), (regex("(?s:.+)!"), "")]:
        allowed = next_ids(grammar, start)
        assert THINK in allowed
        assert allowed.isdisjoint([EOS, START, END, *range(THINK + 1, 416)])
    assert not next_ids(regex(r"<\|start\|>"), START)
    assert next_ids(regex(r"<\|start\|>"), "<|start|>") == {EOS}


def test_a_grammar_may_name_tokens_but_never_gets_padding(next_ids):
    grammar = lark(f'start: <[{THINK}]> /[a-z]*/ <|start|> "a"')
    assert next_ids(grammar) == {THINK}
    assert next_ids(grammar, THINK, "so", START, "a") == {EOS}
    assert next_ids(lark('start: <[*]> "a"')) == set(range(1, THINK + 1))


def test_every_stop_id_is_allowed_where_the_answer_is_complete(next_ids):
    stops = {EOS, END, THINK}
    assert next_ids(regex(".{3,}"), "ab", stop_ids=[*stops]).isdisjoint(stops)
    assert next_ids(regex(".{3,}"), "abc", stop_ids=[*stops]) > stops


def test_a_grammar_may_choose_among_the_end_tokens(next_ids, tokenizer):
    grammar = lark(f'start: "a" <[{EOS}]> | "b" <[{END}]> | "c" (<[{END}]> "d" | "e")')
    assert next_ids(grammar, "a", stop_ids=[EOS, END]) == {EOS}
    assert next_ids(grammar, "b", stop_ids=[EOS, END]) == {END}
    assert next_ids(grammar, "c", stop_ids=[EOS, END]) == {tokenizer.piece_id("e")}


def doubling(count):
    """A schema of some 3,000 characters that has 2 ** count parts when it is written out."""
    defs = {
        str(i): {"properties": {k: {"type": "object", "$ref": f"#/$defs/{i + 1}"} for k in "ab"}}
        for i in range(count)
    }
    return {"$ref": "#/$defs/0", "$defs": defs | {str(count): {}}}


def union(*tags):
    defs = {
        str(index): {"type": "object", "properties": {"k": {"enum": tag}}, "required": ["k"]}
        for index, tag in enumerate(tags)
    }
    return {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in defs], "$defs": defs}


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        *(
            (schema({"items": {"anyOf": [{key: value}]}}), f'"#/items/anyOf/0", .* keyword .{key}')
            for key, value in {
                "not": {"type": "null"},
                "if": {},
                "contains": {},
                "uniqueItems": True,
                "dependencies": {"a": ["b"]},
                "propertyNames": {"maxLength": 1},
                "unevaluatedProperties": False,
                "dependentRequired": {"a": ["b"]},
            }.items()
        ),
        (schema({"x-guidance": {"lenient": True}}), "keyword 'x-guidance'"),
        (lark('start: %json {"x-guidance": {"coerce_one_of": true}}'), "keyword 'x-guidance'"),
        (lark("start: @a", a=schema({"not": {"const": 1}})), "keyword 'not'"),
        (schema({"type": "array", "items": {"enum": [*"abcdef"]}, "uniqueItems": True}), "unique"),
        (schema({"propertyNames": {"enum": ["a", "bb"], "maxLength": 1}}), "propertyNames"),
        (schema({"pattern": "^(?=a).|b"}), "look-around"),
        (schema({"pattern": "^(?=a)?."}), "look-around"),
        (schema({"pattern": "^(?!a)."}), "look-around"),
        (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf may overlap"),
        (schema(union(["a", "b"], ["b"])), "oneOf may overlap"),
        (schema({"$ref": "other.json#/a"}), "ref must be a pointer"),
        (schema({"$ref": "#/const", "const": 1}), "ref must be a pointer"),
        (schema({"$ref": "#/anyOf/1", "anyOf": [{}]}), "ref must be a pointer"),
        (schema({"pattern": "^[[:alpha:]]$"}), "no POSIX classes"),
        (schema({"items": {"$id": "a", "items": {"$ref": "#"}}}), "within an inner"),
        (schema({"properties": {"a": {"required": True}}}), "required must be a list"),
        (schema({"minProperties": 2}), "cannot enforce minProperties"),
        (schema({"enum": [[2**53 + 1]]}), "enum has a number beyond"),
        (schema({"minimum": float("nan")}), "not finite"),
        (schema('{"const": "\\ud800"}'), "lone surrogate"),
        (schema({"type": "text"}), "Invalid type: text"),
        (schema(False), "Unsatisfiable"),
        (schema({"$ref": "#"}), "no token can come next"),
        (schema({"pattern": "a(?=b)"}), "look-around"),
        (regex("(a"), "unclosed group"),
        (regex("a\\"), "invalid regex"),
        (lark("a: b"), "no start rule"),
        (lark("start: <[999]>"), "999"),
        (lark("start: %json {"), "should have JSON at character 13"),
        (lark('start: A\nA: "a" A?'), "refers to itself"),
        (lark("start: a\na[lazy, temperature=2]: /a/"), "option temperature="),
        (lark('start: a\na[stop="b"]: /a+/'), "option stop="),
        (regex("a" * (MAX_GRAMMAR_CHARS + 1)), f"the limit is {MAX_GRAMMAR_CHARS}"),
        (schema({"const": "a" * MAX_GRAMMAR_CHARS}), "without annotations"),
        (schema({"anyOf": [{}] * 500_000}), "without annotations"),
        (schema({"title": "a" * MAX_GIVEN_CHARS}), f"the limit is {MAX_GIVEN_CHARS}"),
        (  # each copy of the names would count
            schema(
                {
                    "anyOf": [{"propertyNames": {"$ref": "#/$defs/a"}}] * 2000,
                    "$defs": {"a": {"enum": [*map(str, range(9999))]}},
                }
            ),
            "without annotations",
        ),
        (regex("a?" * 2001), "more than 2000 groups"),
        (schema({"pattern": "a?" * 2001}), "more than 2000 groups"),
        (
            lark("".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(17)) + 'T17: "a"?\nstart: T0'),
            "more than 2000 groups",
        ),
        # In this process, the first would overflow the stack and the second take all memory.
        (
            lark("".join(f'r{i}: "a" r{i + 1}\n' for i in range(9999)) + 'r9999: "a"\nstart: r0'),
            "too complex",
        ),
        (schema(doubling(26)), "too complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_what_cannot_be_enforced_is_refused_by_name(compiler, grammar, cause):
    with pytest.raises(RequestError, match=cause) as error:
        compiler.compile(grammar)
    assert "\n" not in str(error.value)
    assert len(str(error.value)) < 500


def test_a_trial_process_that_died_or_cannot_start_is_not_blamed_on_the_grammar(
    compiler, next_ids, monkeypatch
):
    def end_workers():
        for worker in grammar_trial._idle:
            worker.child.kill()

    compiler.compile(regex("first"))
    end_workers()
    assert next_ids(regex("second"), "second") == {EOS}
    end_workers()
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(LockstepError, match="cannot compile grammars"):
        compiler.compile(regex("third"))


def test_the_latest_grammars_are_kept_and_the_order_of_properties_counts(compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "MAX_CACHED_GRAMMARS", 2)
    monkeypatch.setattr(compiler, "_cache", type(compiler._cache)())

    def compiled(names):
        return compiler.compile(schema({"properties": dict.fromkeys(names, True)}))

    first, second = compiled("ab"), compiled("ba")
    assert compiled("ab") is first is not second
    compiled("c")
    assert compiled("ab") is first
    assert compiled("ba") is not second


def test_threads_share_one_vocabulary(tokenizer):
    compiler = GrammarCompiler(tokenizer, tiny.VOCAB_SIZE)
    with ThreadPoolExecutor(3) as pool:
        grammars = list(pool.map(compiler.compile, map(regex, "abc")))
    assert len({id(grammar.vocabulary) for grammar in grammars}) == 1


def test_compiling_releases_the_gil(compiler):
    vocabulary = compiler.vocabulary()
    tokenizer, source = vocabulary.tokenizer, serialize(schema({"enum": [*range(999)]}), vocabulary)
    state = {"inside": False, "seen": False}

    def compile_until_seen():
        for _ in range(200):
            state["inside"] = True
            compile_source(tokenizer, source)
            state["inside"] = False
            if state["seen"]:
                break

    thread, interval = threading.Thread(target=compile_until_seen), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so this thread runs again only when that one lets go
    try:
        thread.start()
        state["seen"] = state["inside"]
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert state["seen"]


@pytest.mark.parametrize("limit", ["max_lexer_states", "step_lexer_fuel"])
def test_a_lexer_at_its_limit_never_gives_another_mask(compiler, tokenizer, monkeypatch, limit):
    """Wherever the limit falls, an answer gets the right mask or an error."""
    grammar = lark(
        f'start: item+ ("!" <[{END}]>)?\nitem: /[a-f]{{2,9}};/ | "<" @number ">" | /x\\d{{0,3}}/',
        number=schema({"type": "integer", "maximum": 5000}),
    )
    ids = tokenizer.encode_plain("abcdefab;<4999>x12x1fed;<-7>x!", at_start=True)

    def masks(compiled):
        matcher = compiled.start([EOS, END])
        with contextlib.suppress(GenerationError):
            for id in ids:
                yield matcher.advance([id]).tolist()

    roomy = compiler.compile(grammar)
    right, lengths = list(masks(roomy)), set()
    for value in range(1, 120) if limit == "max_lexer_states" else range(1, 6000, 97):
        monkeypatch.setattr(grammar_library, "_LIMITS", LLParserLimits(**{limit: value}))
        tight = copy(roomy)
        tight.original = tight.compile()
        found = list(masks(tight))
        assert found == right[: len(found)]
        lengths.add(len(found))
    assert min(lengths) < max(lengths) == len(ids)
