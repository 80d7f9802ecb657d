"""Checked-in digests of a few answers. Every machine that runs these tests the promise across CPUs.

If a change to the arithmetic is meant, raise kArithmeticVersion and record the new digests, which
the failures show, in data/digests.json.
"""

import itertools
import json
from pathlib import Path

import pytest

from lockstep import LLM, SamplingParams, _native
from support import effort, oracle, tiny
from support.bits import ARITHMETIC, digest

RECORDED = json.loads((Path(__file__).parent / "data" / "digests.json").read_text())
ISAS = _native.available_isas()
FAST_ISAS = ISAS[1:] or ISAS
TINY = ["llama", "llama-llama3", "llama-yarn", "gpt2", "neox"]
OTHERS = [
    ("llama", "q8 cache"),
    ("gemma4", "q8 cache"),
    ("mixed.gguf", "stored"),
    ("small-types.gguf", "stored"),
    (tiny.MXFP4, "stored"),
    ("qwen3-moe", "q4"),
    ("gemma3", "stored"),
    ("phi3-longrope", "stored"),
    ("granite", "q4"),
    ("granite-moe", "stored"),
    ("smollm3", "q8"),
    ("gemma4", "q4"),
    ("gemma4-moe", "stored"),
    ("lfm2-moe", "stored"),
    ("lfm3", "q4"),
    ("granite-hybrid", "stored"),
    ("nemotron-moe", "q4"),
    ("glm4-moe-lite", "q4"),
    ("qwen4", "stored"),
    ("qwen4-exp", "q4"),
    ("ministral3", "stored"),
    ("olmo3", "q8"),
    ("muse-glimmer", "stored"),
    ("qwen3.5", "stored"),
    ("qwen3-next", "q4"),
]
PUBLISHED = [oracle.SMOLLM, oracle.GPT2, oracle.PYTHIA]


def with_arithmetics(models):
    """The first has bf16 weights."""
    return [*itertools.product(models, ["stored", "q8"]), (models[0], "bf16x2"), (models[0], "q4")]


def digest_of_answers(llm, prompt, max_tokens):
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2, "seed": 7}
    params = [
        SamplingParams(temperature=0, prompt_logprobs=1, **common),
        SamplingParams(temperature=1, **common),
        SamplingParams(temperature=0.8, top_p=0.9, typical_p=0.9, repetition_penalty=1.2, **common),
    ]
    answers = llm.generate([prompt] * len(params), params)
    beams = llm.beam_search(prompt, 2, max_tokens=max_tokens, length_penalty=0.7)
    return digest(
        [
            answers[0].prompt_scores,
            [(answer.token_ids, answer.logprobs, answer.top_logprobs) for answer in answers],
            [(beam.token_ids, beam.logprobs, beam.score) for beam in beams],
        ]
    )


def test_the_digests_belong_to_this_arithmetic():
    assert RECORDED["arithmetic version"] == _native.ARITHMETIC_VERSION


@pytest.mark.parametrize(
    ("variant", "arithmetic", "isa"), effort.crossed([*with_arithmetics(TINY), *OTHERS], ISAS, 7)
)
def test_small_models(tiny_model, monkeypatch, tmp_path, variant, arithmetic, isa):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))  # so that each one quantises
    with LLM(tiny_model(variant), **ARITHMETIC[arithmetic], isa=isa) as llm:
        actual = digest_of_answers(llm, tiny.token_ids(0, 520), 12)
    assert actual == RECORDED[f"{variant} {arithmetic}"]


@pytest.mark.parametrize("max_context", [100, None])
def test_longropes_short_factors(tiny_model, max_context):
    with LLM(tiny_model("phi3-longrope"), quantize="q4", max_context=max_context) as llm:
        actual = digest_of_answers(llm, tiny.token_ids(0, 88), 12)
    assert actual == RECORDED["phi3-longrope q4, short"]


@pytest.mark.parametrize(
    ("model", "arithmetic", "isa"), effort.crossed(with_arithmetics(PUBLISHED), FAST_ISAS, 6)
)
def test_published_models(model, arithmetic, isa):
    with LLM(model, **ARITHMETIC[arithmetic], isa=isa) as llm:
        actual = digest_of_answers(llm, tiny.PROSE[:200], 12)
    assert actual == RECORDED[f"{model} {arithmetic}"]
