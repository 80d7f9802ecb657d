"""Every family and option on small checkpoints, against transformers in fp32."""

import pytest
import torch

from lockstep import LLM
from support import oracle, tiny
from support.oracle import ROUNDING


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logprobs_match(tiny_model, variant):
    ids = tiny.token_ids(0, 600)  # three attention splits
    with LLM(tiny_model(variant), activations="f32", kv_dtype="f32") as llm:
        (scores,) = llm.score(ids, logprobs=3)
    theirs = oracle.load(tiny_model(variant))
    assert oracle.errors(theirs, ids, scores.logprobs[1:]).max() < ROUNDING
    best = oracle.logprobs(theirs, ids)[:-1].topk(3).values
    ours = torch.tensor([list(top.values()) for top in scores.top_logprobs[1:]])
    assert (ours - best).abs().max() < ROUNDING


@pytest.mark.parametrize(
    ("variant", "options", "precision"),
    [
        (variant, options, precision)
        for variant in ["llama", "llama-tied-biased", "gpt2", "neox"]
        for options, precision in [
            ({"activations": "f32", "kv_dtype": "f16"}, 2**-11),
            ({"quantize": "q8"}, 2**-7),
            ({"activations": "f32", "kv_dtype": "q8"}, 2**-7),
        ]
    ]
    + [(variant, {"quantize": "q4"}, 2**-4) for variant in ["llama", "gpt2", "neox"]]
    + [(variant, {"activations": "bf16"}, 2**-9) for variant in ["llama", "gpt2-rescaled"]],
)
def test_narrower_types_cost_what_their_precision_implies(tiny_model, variant, options, precision):
    ids = tiny.token_ids(0, 300)
    with LLM(tiny_model(variant), **options) as llm:
        (scores,) = llm.score(ids)
    errors = oracle.errors(oracle.load(tiny_model(variant)), ids, scores.logprobs[1:])
    # Each of a dozen matrices adds about that relative error, to logits that spread over about 1.4.
    assert precision / 20 < errors.mean() < precision * 10


@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("width", [2, 5])
def test_beams_match_for_many_prompts_at_once(tiny_model, width, length_penalty):
    stop_ids = list(range(0, 400, 10))  # enough that beams end at all lengths
    prompts = [tiny.token_ids(seed, 5 + 11 * seed) for seed in range(4)]
    with LLM(tiny_model("llama"), activations="f32", kv_dtype="f32") as llm:
        beams = llm.beam_search(
            prompts, width, max_tokens=20, length_penalty=length_penalty, stop_token_ids=stop_ids
        )
    theirs = oracle.load(tiny_model("llama"))
    expected = [
        beam
        for ids in prompts
        for beam in oracle.beams(theirs, ids, width, 20, length_penalty, stop_ids)
    ]
    assert [beam.token_ids for beam in beams] == [ids for ids, _ in expected]
    assert [beam.score for beam in beams] == pytest.approx([s for _, s in expected], abs=ROUNDING)
    assert [beam.index for beam in beams] == [*range(width)] * len(prompts)
    for beam in beams:
        assert beam.finish_reason == ("stop" if beam.token_ids[-1] in stop_ids else "length")
