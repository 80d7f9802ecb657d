"""Answers under a grammar: they follow it, and keep their bits whatever else goes on."""

import itertools
import json
import math
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import pytest

from lockstep import LLM, GenerationError, RequestError, SamplingParams
from lockstep.api.requests import Conventions, RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.engine.constraint import allows
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.policy import Drafter, Guess
from lockstep.loading.model import load
from lockstep.text.grammars import matcher as grammar_matcher
from lockstep.text.grammars.grammar import Grammar
from support import tiny
from support.bits import bits
from support.drive import drive, outcome
from support.serving import PATIENCE

WORD = {"type": "string", "maxLength": 6}
PERSON = {
    "type": "object",
    "properties": {
        "name": WORD,
        "age": {"type": "integer", "minimum": -5, "exclusiveMaximum": 130},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None, 1.5]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "string", "pattern": "^[a-f]{2}-\\d{1,3}$"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 5000},
    {"type": "array", "prefixItems": [{"const": {"a": [1]}}, WORD], "items": False, "minItems": 2},
    {"allOf": [WORD, {"minLength": 3}]},
    {"oneOf": [{"type": "boolean"}, WORD]},
    {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
]
REGEXES = [r"(yes|no), \d{2,4}/\w{3}", "^[🐔é]{3}$", "", r"[^a]\n.{5}"]
# Its mask takes too much work, but only after the "!".
TOO_COSTLY = "[a-z]{20}!" + "a?" * 1990


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return load(tiny_model("llama"), EngineOptions())


@pytest.fixture(scope="module", params=["byte-level", "SentencePiece", "GGUF"])
def any_llm(request, llm, sentencepiece_folder, tiny_model):
    if request.param == "byte-level":
        yield llm
    else:
        is_gguf = request.param == "GGUF"
        with LLM(tiny_model("mixed.gguf") if is_gguf else sentencepiece_folder) as opened:
            yield opened


def texts(llm, **options):
    answers = llm.generate([5, 6], SamplingParams(**{"n": 6, "seed": 1} | options))
    assert {answer.finish_reason for answer in answers} == {"stop"}
    return [answer.text for answer in answers]


def test_a_random_model_follows_each_schema_and_regex(any_llm):
    for schema in SCHEMAS:
        for text in texts(any_llm, json_schema=schema):
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    for regex in REGEXES:
        assert all(re.fullmatch(regex, text) for text in texts(any_llm, regex=regex))


def test_a_random_model_follows_a_lark_grammar(llm):
    lark = 'start: pair "," pair\npair: "(" pair? ")" | %json {"type": "boolean"}'
    found = texts(llm, lark=lark, n=20)
    assert len(set(found)) > 5
    for text in found:
        rest = re.sub("true|false", "x", text)
        while rest != (shorter := re.sub(r"\(x?\)", "x", rest)):
            rest = shorter
        assert rest == "x,x"


def test_logprobs_are_the_models_own(llm):
    (answer,) = llm.generate([5, 6], SamplingParams(json_schema=PERSON, seed=0))
    (scores,) = llm.score([5, 6, *answer.token_ids])
    assert bits(answer.logprobs) == bits(scores.logprobs[2:])


class Wild(Drafter):
    """Guesses the right token, a token of the answer's from elsewhere, an end or padding."""

    def __init__(self, answers):
        self._answers, self._random = answers, random.Random(0)

    def begin(self, plan, drafts, affords):
        return self.guess(drafts, affords)

    def guess(self, drafts, affords):
        guesses = []
        for draft in drafts:
            answer, request = self._answers[draft.job.request.id], draft.job.request
            place = len(draft.segment.tokens) + len(draft.token_ids) - len(request.prompt)
            right = answer[min(place, len(answer) - 1)]
            options = [right] * 9 + [self._random.choice(answer), tiny.EOS, 404]
            guesses.append(Guess(self._random.choice(options), 0.95))
        return guesses


class Audited:
    """A back end on which drafts are cheap, and which checks that no forbidden one is run."""

    def __init__(self, backend, monkeypatch, num_pages=None):
        self._backend, self._clock = backend, 0.0
        self.costs = backend.costs
        self.cache = backend.cache._replace(num_pages=num_pages or backend.cache.num_pages)
        monkeypatch.setattr("time.perf_counter", lambda: self._clock)
        monkeypatch.setattr("lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 64)

    def run(self, plan):
        self._clock += math.hypot(64, sum(s.stop - s.start for s in plan.segments)) / 1e4
        for segment in plan.segments:
            if segment.masks is not None and segment.num_drafts:
                drafts = segment.tokens[-segment.num_drafts :]
                assert all(map(allows, segment.masks, drafts))
        return self._backend.run(plan)


def mixed_requests(model):
    """With a new compiler each time, so that the order of work on shared lexers differs too."""
    builder, requests = RequestBuilder(model), []
    for index, options in enumerate(
        [
            {"json_schema": PERSON, "n": 3},
            {"json_schema": PERSON, "temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
            {"json_schema": {"type": "object"}, "top_p": 0.8, "frequency_penalty": 0.3},
            {"regex": "(the sea ){5,8}", "top_k": 3},
            {"regex": TOO_COSTLY},
            {"lark": "start: /[a-z]{9}/ <[1]> /\\d{30}/ <[0]>"},
            {},
        ]
    ):
        params = SamplingParams(max_tokens=60, seed=index, **options)
        requests += builder.choices(tiny.token_ids(0, 20 + index), params)
    return requests


def run(requests, backend, drafter=None, chunk=512):
    engine = Engine(backend, chunk, True, drafter)
    updates = drive(engine, [(index % 3, request) for index, request in enumerate(requests)])
    return [outcome(request, updates[request.id]) for request in requests], engine.scheduler.load


@pytest.fixture(scope="module")
def alone(loaded):
    model, backend = loaded
    outcomes = [run([request], backend)[0][0] for request in mixed_requests(model)]
    assert [bool(one["end"][1]) for one in outcomes] == [False] * 6 + [True] + [False] * 2
    return outcomes


@pytest.mark.parametrize("way", ["batched", "chunked", "preempted", "ngram", "model", "wild"])
def test_the_bits_are_those_of_each_request_alone(way, alone, loaded, tiny_model, monkeypatch):
    model, backend = loaded
    drafter = None
    if way == "ngram":
        drafter = PromptLookup()
    elif way == "model":
        drafter = DraftModel(load(tiny_model("gpt2"), EngineOptions())[1], tiny.CONTEXT, 0.01)
    elif way == "wild":
        drafter = Wild([[token.token_id for token in one["tokens"]] for one in alone])
    audited = Audited(backend, monkeypatch, num_pages=14 if way in ("preempted", "wild") else None)
    outcomes, counts = run(mixed_requests(model), audited, drafter, 5 if way == "chunked" else 512)
    assert bits(outcomes) == bits(alone)
    assert (counts.num_preemptions > 0) == (way in ("preempted", "wild"))
    assert drafter is None or 0 < counts.num_accepted < counts.num_drafted


def test_a_draft_model_picks_under_the_masks(loaded, tiny_model, monkeypatch):
    """So a copy of the model itself is always right."""
    model, backend = loaded
    copy = load(tiny_model("llama"), EngineOptions())[1]
    params = SamplingParams(regex="[a-h]{60}", seed=0)
    requests = RequestBuilder(model).choices([5], params)
    _, counts = run(requests, Audited(backend, monkeypatch), DraftModel(copy, tiny.CONTEXT, 0.1))
    assert counts.num_accepted == counts.num_drafted > 30


def test_a_matcher_can_be_made_again_from_the_source_and_the_tokens(loaded):
    model, backend = loaded
    (request,) = RequestBuilder(model).choices([5], SamplingParams(json_schema=PERSON, seed=0))
    *ids, _ = [token.token_id for token in run([request], backend)[0][0]["tokens"]]
    vocabulary = RequestBuilder(model).grammars.vocabulary()
    again = grammar_matcher.CompiledGrammar(vocabulary, request.constraint.source)
    stepping = request.constraint.start([tiny.EOS])
    for count, token_id in enumerate(ids, 1):
        assert (stepping.advance([token_id]) == again.start([tiny.EOS]).advance(ids[:count])).all()


def test_a_costly_mask_fails_its_own_answer_and_no_other_with_that_grammar(llm):
    regex = f"{TOO_COSTLY}|[0-9]{{200}}"
    (letter,), (digit,) = llm.tokenize("q"), llm.tokenize("7")
    costly, cheap = (
        SamplingParams(regex=regex, seed=0, logit_bias={id: 100}) for id in (letter, digit)
    )
    for _ in range(2):
        with pytest.raises(GenerationError, match=r"1 of 3 .* cannot be followed further") as error:
            llm.generate([[5]] * 3, [cheap, costly, cheap])
        assert [r and r.text for r in error.value.results] == ["7" * 200, None, "7" * 200]


def test_the_limit_comes_before_the_failure_of_the_next_mask(llm):
    params = SamplingParams(regex="!" + "a?" * 1990, max_tokens=1)
    assert llm.generate([5], params)[0].text == "!"
    with pytest.raises(GenerationError, match="cannot be followed further"):
        llm.generate([5], replace(params, max_tokens=2))


def test_a_bias_cannot_break_the_grammar(llm):
    (letter,) = llm.tokenize("x")
    bias = {letter: 100, tiny.EOS: 100, tiny.START: 100, 404: 100}
    assert all(re.fullmatch(r"\d{4}", t) for t in texts(llm, regex=r"\d{4,9}", logit_bias=bias))


def test_stop_ids_end_an_answer_only_where_it_is_complete(llm):
    (one,) = llm.tokenize("1")
    for stop_id in (one, tiny.END):
        params = SamplingParams(regex=r"\d{4,9}", stop_token_ids=[stop_id], seed=0)
        (answer,) = llm.generate([5], replace(params, logit_bias={stop_id: 100}))
        assert (len(answer.text), answer.token_ids[-1]) == (4, stop_id)
    with pytest.raises(GenerationError, match="allows no token but a stop id"):
        llm.generate([5], SamplingParams(regex="01", stop_token_ids=[one]))


def test_the_limit_cuts_an_answer_short_and_a_stop_string_does_not(llm):
    (cut,) = llm.generate([5], SamplingParams(json_schema=PERSON, max_tokens=3))
    assert (cut.finish_reason, len(cut.token_ids)) == ("length", 3)
    assert set(texts(llm, regex="one, two", stop=",")) == {"one, two"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a", "min_tokens": 1}, "min_tokens cannot go with"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot go with"),
        ({"regex": "a", "json_schema": {}}, "json_schema and regex rule each other out"),
        ({"regex": 5}, "regex must be a string"),
        ({"lark": "\ud800"}, "lone surrogate"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": [1]}, "json_schema must be a JSON schema"),
        ({"json_schema": {"const": {1}}}, "holds a value of type set"),
    ],
)
def test_options_that_are_refused(llm, options, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate([5], SamplingParams(**options))


def test_beams_and_a_model_that_cannot_end_are_refused(loaded):
    model, params = loaded[0], SamplingParams(max_tokens=5)
    conventions = Conventions(grammar=Grammar("regex", "a"))
    with pytest.raises(RequestError, match="beam search cannot"):
        RequestBuilder(model).beam_search([5], 2, 1.0, params, conventions)
    with pytest.raises(RequestError, match="needs stop_token_ids"):
        RequestBuilder(replace(model, eos_token_ids=())).choices([5], params, conventions)


def test_params_keep_their_own_copy_of_a_schema(llm):
    schema = {"const": 1}
    params = SamplingParams(json_schema=schema)
    schema["const"] = 2
    assert llm.generate([5], params)[0].text == "1"
    assert hash(params) == hash(SamplingParams(json_schema='{"const": 1}'))


def test_other_requests_go_on_while_a_grammar_compiles(llm, monkeypatch):
    begun, may_end = threading.Event(), threading.Event()
    compile_source = grammar_matcher.compile_source

    def held(tokenizer, source):
        if "slow" in source:
            begun.set()
            assert may_end.wait(PATIENCE)
        return compile_source(tokenizer, source)

    monkeypatch.setattr(grammar_matcher, "compile_source", held)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(texts, llm, regex="slow", n=1)
        assert begun.wait(PATIENCE)
        assert texts(llm, regex="quick", n=1) == ["quick"]
        assert not slow.done()
        may_end.set()
    assert slow.result() == ["slow"]


def test_a_constant_number_is_written_exactly_or_refused(llm):
    rng, outcomes = random.Random(0), set()
    for digits, exponent in itertools.product((2, 15, 17), (-30, -10, -1, 5)):
        for _ in range(4):
            number = float(f"{rng.uniform(1, 10):.{digits - 1}f}e{exponent}")
            try:
                (answer,) = llm.generate("a", SamplingParams(json_schema={"const": number}))
                outcomes.add(json.loads(answer.text) == number)
            except RequestError as error:
                outcomes.add(str(error).rpartition(", ")[2])
    assert outcomes == {True, "which cannot be written exactly"}
