"""Lockstep's side of a comparison with transformers on a small model."""

from lockstep import LLM
from support import tiny

IDS = tiny.token_ids(0, 150)


def scores(model, **options):
    """The logprob of each of IDS but the first, with no rounding of activations or the KV cache."""
    if not options.keys() & {"quantize", "device"}:
        options = {"activations": "f32"} | options
    with LLM(model, kv_dtype="f32", **options) as llm:
        return llm.score(IDS)[0].logprobs[1:]
