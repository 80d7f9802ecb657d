"""An answer about images has the same bits however it is computed, and an image is encoded once."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from lockstep import SamplingParams
from lockstep.api.requests import Conventions, RequestBuilder
from lockstep.api.turns import Turn
from lockstep.base.options import EngineOptions
from lockstep.engine.adapter import Adapter, Factors
from lockstep.engine.engine import Engine
from lockstep.engine.memory import sequence
from lockstep.loading.drafters import load_drafter
from lockstep.loading.model import load
from lockstep.text.conversation import Conversation
from lockstep.tools.verify.model.verification import ModelVerification
from lockstep.tools.verify.rows import judge
from support import effort, tiny_vision
from support.bits import ARITHMETIC, bits
from support.drive import drive, outcome
from support.tiny_vision import asking, draw

A, B = draw(), draw(seed=1)


class Rig:
    """A model whose back end notes the tiles that it encodes."""

    def __init__(self, folder, **options):
        self.options = EngineOptions.parse({"threads": 1} | options)
        self.model, self.backend = load(folder, self.options)
        self.cache, self.costs = self.backend.cache, self.backend.costs
        self._builder, self.encoded = RequestBuilder(self.model), []

    def run(self, plan):
        results = self.backend.run(plan)
        if plan.encoding and plan.encoding.rows is not None:
            self.encoded.append(plan.encoding.tile.digest)
        return results

    def request(self, *parts, salt=b"", **options):
        turn = Turn(self._builder, self.model, Conversation(asking(*parts)))
        usual = {"max_tokens": 20, "temperature": 1, "seed": 1, "logprobs": 2, "ignore_eos": True}
        params, conventions = SamplingParams(**usual | options), Conventions(salt, tiles=turn.tiles)
        return self._builder.choices(turn.prompt, params, conventions)[0]

    def answers(self, engine, requests, gap=0):
        updates = drive(engine, [(gap * i, x) for i, x in enumerate(requests)])
        assert not any(own[-1].error for own in updates.values())
        return [bits(outcome(x, updates[x.id])) for x in requests]


def preempt_at(engine, numbers):
    """Has the youngest job give up its pages after each of those steps with an image's job."""
    step, scheduler, counts = engine.step, engine.scheduler, itertools.count(1)

    def step_and_preempt():
        updates = step()
        if any(x.request.tiles for x in scheduler.running.values()) and next(counts) in numbers:
            scheduler._preempt_youngest()
        return updates

    engine.step = step_and_preempt


CASES = effort.crossed([(x,) for x in tiny_vision.VARIANTS], list(ARITHMETIC), len(ARITHMETIC))


@pytest.mark.parametrize(("variant", "arithmetic"), CASES)
def test_batches_chunks_hits_preemption_and_drafts_change_no_bit(tiny_vlm, variant, arithmetic):
    rig = Rig(tiny_vlm(variant), **ARITHMETIC[arithmetic])
    requests = [
        rig.request("Look ", A, "What is it?"),
        rig.request("Look ", B, "What is it?"),
        rig.request("The old mill stood by the river"),
        rig.request("Look ", A, "And this? ", B, prompt_logprobs=1),
    ]
    alone = [rig.answers(Engine(rig, 2048, False), [x])[0] for x in requests]
    assert alone[0] != alone[1]
    engine = Engine(rig, 23, True, load_drafter(rig.model, rig.backend, rig.options))
    assert rig.answers(engine, requests, gap=1) == alone
    assert rig.answers(engine, requests[::-1]) == alone[::-1]

    # Inside an image, after it and in the answer; with the pages that are left, and with none.
    for has_cache in (True, False):
        engine = Engine(rig, 23, has_cache)
        preempt_at(engine, [1, 4, 18])
        assert rig.answers(engine, requests[2:]) == alone[2:]
        assert engine.scheduler.num_preemptions >= 2


@pytest.mark.parametrize("variant", effort.count(["qwen3-vl", "gemma3"], tiny_vision.VARIANTS))
def test_ranks_a_copy_that_drafts_and_other_kernels_change_no_bit(tiny_vlm, variant):
    answers = []
    for options in {}, {"tp": 2}, {"isa": "scalar"}, {"threads": 3, "speculate": "self"}:
        rig = Rig(tiny_vlm(variant), max_batch_tokens=20, **options)  # fewer than an image has
        engine = Engine(rig, 20, True, load_drafter(rig.model, rig.backend, rig.options))
        answers.append(rig.answers(engine, [rig.request("Look ", A, "What is it?", max_tokens=8)]))
    assert answers == answers[:1] * 4


def test_an_mtp_layer_drafts_after_an_image(tiny_vlm, monkeypatch):
    monkeypatch.setattr("lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 1000)
    rig = Rig(tiny_vlm("qwen3.5"), speculate="mtp")
    requests = [rig.request("Look ", A, "What is it?", temperature=4)]
    engine = Engine(rig, 23, True, load_drafter(rig.model, rig.backend, rig.options))
    assert rig.answers(engine, requests) == rig.answers(Engine(rig, 2048, False), requests)
    assert 0 < engine.scheduler.num_accepted < engine.scheduler.num_drafted


def test_an_image_is_encoded_once_for_each_caller(tiny_vlm):
    rig = Rig(tiny_vlm("qwen3-vl"))
    engine = Engine(rig, 512, True)
    rig.answers(engine, [rig.request(A, "One"), rig.request(A, "Two"), rig.request("Three", A, A)])
    assert len(rig.encoded) == 1
    again = rig.request(tiny_vision.saved(A), "Four")
    first = drive(engine, [(0, again)])[again.id][0]
    assert (len(rig.encoded), first.num_cached_tokens) == (1, again.tiles[0].stop // 16 * 16)
    rig.answers(engine, [rig.request(A, "One", salt=b"other")])
    assert len(rig.encoded) == 2
    engine = Engine(rig, 512, False)
    for _ in range(2):
        rig.answers(engine, [rig.request(A, "One")])
    assert len(rig.encoded) == 4


def test_a_page_is_known_by_both_its_adapter_and_its_image(tiny_vlm):
    rig, random = Rig(tiny_vlm("qwen3-vl")), np.random.RandomState(0)
    name, shape = next(iter(rig.model.targets.shapes.items()))
    b, a = (random.normal(0, 0.3, size).astype(np.float32).tobytes() for size in shape)
    adapters = None, Adapter("0" * 32, {name: Factors(1, a, b)})
    requests = [replace(rig.request(x, "What?"), adapter=y) for x in (A, B) for y in adapters]
    alone = [rig.answers(Engine(rig, 512, False), [x])[0] for x in requests]
    assert all(x != y for x, y in itertools.combinations(alone, 2))
    engine, rig.encoded = Engine(rig, 512, True), []
    assert [rig.answers(engine, [x])[0] for x in requests] == alone
    assert rig.answers(engine, requests) == alone
    assert len(rig.encoded) == 2  # no adapter changes the tower


def test_a_stream_goes_on_while_an_image_is_encoded_or_given_up(tiny_vlm, monkeypatch):
    rig = Rig(tiny_vlm("qwen3-vl"))
    stream, dropped, kept = rig.request("Hi", max_tokens=200), rig.request(B), rig.request(A)
    (expected,) = rig.answers(Engine(rig, 512, False), [kept])
    run = rig.run

    def one_op_at_a_time(plan):
        if plan.encoding:
            plan.encoding.seconds = 0
        return run(plan)

    monkeypatch.setattr(rig, "run", one_op_at_a_time)
    engine = Engine(rig, 512, True)
    engine.scheduler.add(stream)
    engine.scheduler.add(dropped)
    assert [[x.request_id for x in engine.step()] for _ in range(9)] == [[stream.id]] * 9
    engine.scheduler.remove(dropped.id)
    assert rig.answers(engine, [kept]) == [expected]
    assert dropped.tiles[0].digest not in rig.encoded


def test_verify_takes_an_image_through_a_killed_worker_and_notices_keys_without_it(
    tiny_vlm, monkeypatch
):
    verification = ModelVerification(str(tiny_vlm("smolvlm")), EngineOptions(threads=1))
    assert verification.identity["image_digest"] == "v1_86a863d5dea1ba91f26322c33905994f"

    def verdict(axis):
        return judge(axis, lambda: verification.axes[axis](verification.subject)).verdict

    assert verdict("images") == "same"
    with monkeypatch.context() as patch:
        chain = sequence._chain_keys
        patch.setattr(sequence, "_chain_keys", lambda *arguments: chain(*arguments[:3], ()))
        assert verdict("images") == "different"
    assert [verdict("threads"), verdict("killed worker")] == ["same", "same"]
