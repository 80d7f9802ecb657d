"""`lockstep verify MODEL` passes a sound engine, and each axis catches a fault of its own kind."""

import json
import math
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from lockstep import _native
from lockstep.backends.cpu import backend as cpu
from lockstep.base.options import EngineOptions
from lockstep.cli import app
from lockstep.engine import scheduler
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.memory.pages import PagePool
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.runtime.workers.ledger import Ledger
from lockstep.tools.verify.model import hardware, restart
from lockstep.tools.verify.model.verification import ModelVerification
from lockstep.tools.verify.rows import judge
from support import tiny

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "digests.json").read_text())
*OTHER_ISAS, BEST_ISA = _native.available_isas()


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def row_of(verification, axis):
    return judge(axis, lambda: verification.axes[axis](verification.subject))


@pytest.fixture(autouse=True)
def little_scalar_work(monkeypatch):
    monkeypatch.setattr(hardware, "_SCALAR_MULTIPLIES", 5e7)


@pytest.fixture
def opened(tiny_model):
    def open_with(variant="llama", **options):
        parsed = EngineOptions.parse({"threads": 1} | options)
        return ModelVerification(str(tiny_model(variant)), parsed)

    return open_with


def test_a_sound_engine_exercises_and_passes_every_axis(tiny_model):
    result = verify(tiny_model("llama"), "--threads", 1, "--json")
    report = json.loads(result.stdout)
    axes = ["batch", "chunking", "scoring", "cache hits", "eviction", "preemption", "prompt lookup"]
    axes += ["draft model", "threads", "ranks", "killed worker"]
    axes += [f"isa {isa}" for isa in reversed(OTHER_ISAS)]
    verdicts = {row["axis"]: row["verdict"] for row in report["axes"]}
    assert verdicts == dict.fromkeys(axes, "same") | {"device": "not applicable"}
    assert (result.exit_code, result.stderr, report["verdict"]) == (0, "", "same")
    assert report["digest"] == RECORDED["verify llama"]


def test_the_digest_follows_the_fingerprint_and_not_the_machine(opened):
    usual = opened().identity
    others = {"threads": 2, "kv_cache_size": "200KiB", "max_context": 290, "date": "2001-02-03"}
    others |= {"max_batch_tokens": 50, "prefix_cache": False, "speculate": "ngram"}
    assert opened(**others, isa=_native.available_isas()[:2][-1]).identity == usual
    assert opened(kv_dtype="f32").identity["digest"] != usual["digest"]


def test_a_model_without_a_tokenizer_is_verified_too(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("imagegpt"), tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    verification = ModelVerification(str(folder), EngineOptions(threads=1))
    assert row_of(verification, "prompt lookup").verdict == "same"


def test_a_named_draft_model_is_the_one_that_drafts(opened, tiny_model):
    row = row_of(opened(speculate=tiny_model("llama")), "draft model")
    assert (row.verdict, str(tiny_model("llama")) in row.evidence) == ("same", True)


def off_by_a_bit(condition):
    """The least change to a logprob, in the steps that meet the condition."""

    def inject(patch):
        run = cpu.CpuBackend.run

        def faulty(backend, plan):
            scores = run(backend, plan)
            if not condition(backend, plan.segments):
                return scores
            return [x._replace(logprob=math.nextafter(x.logprob, -math.inf)) for x in scores]

        patch.setattr(cpu.CpuBackend, "run", faulty)

    return inject


def mixes_up_cached_pages(patch):
    hits = MemoryManager._hits
    patch.setattr(MemoryManager, "_hits", lambda *given: [pages[::-1] for pages in hits(*given)])


def goes_wrong_after_an_eviction(patch):
    evicted, forget = [], PagePool._forget
    patch.setattr(PagePool, "_forget", lambda pool, hit: evicted.append(forget(pool, hit)))
    off_by_a_bit(lambda *_: evicted)(patch)


def damages_the_preempted(patch):
    preempt = scheduler.Scheduler._preempt_youngest

    def faulty(self):
        list(self.running.values())[-1].sequences[0].tokens[-1] ^= 1
        preempt(self)

    patch.setattr(scheduler.Scheduler, "_preempt_youngest", faulty)


def keeps_wrong_drafts(patch):
    patch.setattr(scheduler, "_confirmed", lambda picks, drafts: picks)


def resumes_with_another_seed(patch):
    begin = Ledger.begin

    def faulty(ledger, record):
        request = begin(ledger, record)
        seed = request.sampling.seed + bool(request.answered)
        return replace(request, sampling=replace(request.sampling, seed=seed))

    patch.setattr(Ledger, "begin", faulty)


FAULTS = {
    "batch": off_by_a_bit(lambda _, segments: len(segments) > 4),
    "chunking": off_by_a_bit(lambda _, segments: any(0 < x.start < x.stop - 1 for x in segments)),
    "scoring": off_by_a_bit(lambda _, segments: any(x.scored for x in segments)),
    "cache hits": mixes_up_cached_pages,
    "eviction": goes_wrong_after_an_eviction,
    "preemption": damages_the_preempted,
    "prompt lookup": keeps_wrong_drafts,
    "draft model": keeps_wrong_drafts,
    "threads": off_by_a_bit(lambda backend, _: backend.num_threads > 1),
    "ranks": off_by_a_bit(lambda backend, _: backend.team.size > 1),
    "killed worker": resumes_with_another_seed,
    **{f"isa {isa}": off_by_a_bit(lambda x, _, isa=isa: x.isa == isa) for isa in OTHER_ISAS},
}


@pytest.mark.parametrize("axis", FAULTS)
def test_an_axis_catches_a_fault_of_its_kind(opened, monkeypatch, axis):
    FAULTS[axis](monkeypatch)  # before the answers alone, which it must leave as they are
    verification = opened()
    assert verification.identity["digest"] == RECORDED["verify llama"]
    assert row_of(verification, axis).verdict == "different"


def test_an_engine_that_raises_fails_that_axis(opened, monkeypatch):
    monkeypatch.setattr(PagePool, "_forget", lambda pool, hit: 1 / 0)
    row = row_of(opened(), "eviction")
    assert (row.verdict, "ZeroDivisionError" in row.evidence) == ("failed", True)


def test_a_difference_is_shown_and_exits_with_1(tiny_model, monkeypatch):
    rows = ModelVerification.rows
    monkeypatch.setattr(ModelVerification, "rows", lambda self: [next(rows(self))])
    FAULTS["batch"](monkeypatch)
    result = verify(tiny_model("llama"), "--threads", 1)
    assert result.exit_code == 3
    for part in ("0 (0%) in their text", "logprobs part at token", "The answers differ"):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("axis", "owner", "name", "idle"),
    [
        ("cache hits", PagePool, "match", lambda pool, keys: []),
        ("eviction", PagePool, "match", lambda pool, keys: []),
        ("preemption", CacheLayout, "count_pages", lambda layout, num_tokens: 20),
        ("prompt lookup", PromptLookup, "_look_up", lambda *_: None),
        ("draft model", scheduler, "_confirmed", lambda picks, drafts: picks[:1]),
        ("killed worker", psutil.Process, "kill", lambda process: None),
        *[(f"isa {x}", cpu, "best_sound_isa", lambda *_: BEST_ISA) for x in OTHER_ISAS[:1]],
    ],
)
def test_an_axis_whose_thing_never_happens_is_not_same(
    opened, monkeypatch, axis, owner, name, idle
):
    verification = opened()
    monkeypatch.setattr(owner, name, idle)
    monkeypatch.setattr(restart, "_LONG_ANSWER_TOKENS", 30)
    assert row_of(verification, axis).verdict == "not exercised"


def test_steps_of_one_token_exercise_neither_batches_nor_chunks(opened):
    verification = opened(max_batch_tokens=1)
    assert {row_of(verification, x).verdict for x in ("batch", "chunking")} == {"not exercised"}


def test_a_model_with_one_head_has_no_ranks(tmp_path):
    changes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    folder = tiny.save("llama", tmp_path, changes)
    row = row_of(ModelVerification(str(folder), EngineOptions(threads=1)), "ranks")
    assert (row.verdict, "at most 1 ranks" in row.evidence) == ("not applicable", True)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--max-context", 100], 1, "verify needs a context of 282 tokens, and this one is 100"),
        (["--threads", 0], 1, "threads must be"),
        (["--expect-fingerprint", "fp_other"], 4, "no settings give the fingerprint"),
        (["--api-key", "k"], 2, "for a URL"),
    ],
)
def test_what_cannot_be_checked_does_not_read_as_a_difference(tiny_model, flags, status, message):
    result = verify(tiny_model("llama"), *flags)
    assert (result.exit_code, message in result.stderr) == (status, True)
