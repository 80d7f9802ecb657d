"""On a GPU: the promise, and the error against fp32, at the shapes of Llama's 1B and 8B models."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.backends.cuda import tiles
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.policy import Drafter, Guess
from lockstep.loading.model import load
from support import gpu
from support.bits import bits
from support.drive import drive, outcome
from support.gpu_models import load_on_gpu

LONG, BATCHES, CHUNKS = 2500, (2, 3, 16, 17, 33, 64, 100, 256), (17, 200, 2048)


@gpu.needs_gpu
@pytest.mark.parametrize("shape", ["1b", "8b"])
def test_the_promise_holds_and_the_error_is_at_most_that_of_transformers(shape, monkeypatch):
    """This is one test, so that the model is loaded once. It names every axis that fails."""
    folder = checkpoint(shape)
    model, backend = load_on_gpu(folder, kv_cache_size="6GiB", max_batch_tokens=4096)
    failed = [axis for axis, holds in check_axes(model, backend, monkeypatch) if not holds]
    ids = prompt(model, 0, LONG // 2)
    ours = scores(model, backend, ids)
    del backend
    torch.cuda.empty_cache()
    theirs, exact = by_transformers(folder, ids)
    errors = [np.abs(logprobs - exact).mean() for logprobs in (ours, theirs)]
    print(f"{shape}: mean logprob error {errors[0]:.5f}; transformers in bf16 {errors[1]:.5f}")
    assert failed == []
    assert errors[0] <= errors[1]


@gpu.needs_gpu
@pytest.mark.parametrize("kv_dtype", ["f16", "q8"])
def test_q8_keeps_the_promise_with_the_cpus_bits(kv_dtype, monkeypatch):
    folder, options = checkpoint("1b"), {"quantize": "q8", "kv_dtype": kv_dtype}
    model, backend = load_on_gpu(folder, kv_cache_size="2GiB", max_batch_tokens=4096, **options)
    assert [axis for axis, holds in check_axes(model, backend, monkeypatch) if not holds] == []
    _, cpu = load(folder, EngineOptions.parse({"max_batch_tokens": 4096, **options}))
    ids = prompt(model, 0, LONG // 2)
    assert bits(scores(model, backend, ids)) == bits(scores(model, cpu, ids))


def checkpoint(shape):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_shapes.py"
    return subprocess.check_output([sys.executable, script, shape], text=True).splitlines()[-1]


def prompt(model, seed, length):
    return np.random.RandomState(seed).randint(3, model.vocab_size, length).tolist()


def scores(model, backend, ids):
    (request,) = RequestBuilder(model).choices(ids, SamplingParams(max_tokens=0, prompt_logprobs=0))
    updates = drive(Engine(backend, 4096, False), [(0, request)])[request.id]
    return [logprob for _, logprob, _ in outcome(request, updates)["prompt"]]


class Knowing(Drafter):
    """A drafter that is right but for each fifth token."""

    def __init__(self, tokens):
        self._tokens = tokens

    def begin(self, plan, drafts, affords):
        return self.guess(drafts, affords)

    def guess(self, drafts, affords):
        places = (len(draft.segment.tokens) + len(draft.token_ids) for draft in drafts)
        return [
            Guess(self._tokens[i] if i % 5 and i < len(self._tokens) else 3, 0.9) for i in places
        ]


def check_axes(model, backend, monkeypatch):
    builder = RequestBuilder(model)
    params = SamplingParams(max_tokens=20, seed=1, top_p=0.9, logprobs=3, ignore_eos=True)
    lengths = [LONG, LONG // 10, *(1 + seed % 40 for seed in range(max(BATCHES) - 2))]
    requests = [builder.choices(prompt(model, *pair), params)[0] for pair in enumerate(lengths)]

    def answers(some, engine=None):
        """Returns the answers to the first few requests. The others only fill the batch."""
        updates = drive(engine or Engine(backend, 4096, False), [(0, x) for x in some[::-1]])
        return [outcome(request, updates[request.id]) for request in some[:3]]

    alone = [answers([request])[0] for request in requests[:3]]
    assert [answer["end"] for answer in alone] == [("length", None)] * 3

    def holds(some, engine=None):
        return bits(answers(some, engine)) == bits(alone[: len(some)])

    for size in BATCHES:
        yield f"a batch of {size}", holds(requests[:size])
    for size in CHUNKS:
        yield f"chunks of {size}", holds(requests[:3], Engine(backend, size, False))
    caching = Engine(backend, 4096, True)
    yield "cache hits", holds(requests[:3], caching) and holds(requests[:3], caching)
    tokens = [*requests[0].prompt, *(token.token_id for token in alone[0]["tokens"])]
    drafting = Engine(backend, 4096, False, Knowing(tokens))
    yield "speculation", holds(requests[:1], drafting) and drafting.scheduler.num_accepted > 0
    decoded = [token.logprob for token in alone[0]["tokens"]]
    yield "scoring", bits(scores(model, backend, tokens)[-len(decoded) :]) == bits(decoded)
    for stage in (backend._runner._body, backend._runner._tail):
        stage._graphs.clear()
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "GRAPH_ROWS", ())
        patch.setattr(tiles, "LAUNCHES_EARLY", False)
        yield "no graphs, padding or early launches", holds(requests[:3])


@torch.no_grad()
def by_transformers(folder, ids):
    """Yields the tokens' logprobs in bf16, and then in fp32."""
    read = transformers.AutoModelForCausalLM.from_pretrained
    model, given = read(folder, dtype=torch.bfloat16).to(gpu.DEVICE), torch.tensor([ids])
    for dtype in (torch.bfloat16, torch.float32):
        for weight in model.parameters():  # and not the buffers, which hold RoPE's frequencies
            weight.data = weight.data.to(dtype)
        logits = model(given.to(gpu.DEVICE)).logits[0, :-1]
        yield logits.double().log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu().numpy()
