"""Resumption and blame, with workers that are objects here, so that hundreds of them can die."""

import random
from dataclasses import replace

import msgspec
import pytest

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.errors import BackendLostError
from lockstep.engine.request import Load, Request, Sampling
from lockstep.loading.model import Capacity
from lockstep.loading.starting import load_weights, make_engine
from lockstep.media.modalities import IdRange, Modalities
from lockstep.runtime.stream.frames import VERSION, Entry
from lockstep.runtime.workers.core import EngineCore
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.messages import Cancel, Command, Report, Submit
from support.resuming import (
    OPTIONS,
    AtOnce,
    answers,
    every_kind_of_call,
    over_the_wire,
    undisturbed,
)

MIXED = Modalities((IdRange(100, 149, "audio"), IdRange(150, 399, "video")), frame_tokens=3)


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return load_weights(tiny_model("llama"), OPTIONS)


@pytest.fixture(scope="module")
def builder(loaded):
    return RequestBuilder(loaded.model)


@pytest.fixture(scope="module")
def calls(builder):
    return every_kind_of_call(builder)


class OneWorker(Dispatcher):
    """Its worker is replaced as soon as it is lost."""

    def __init__(self):
        super().__init__()
        self.add_worker("worker", Capacity({}, 16, 1000, 1))

    @property
    def ledger(self):
        return self.ledgers["worker"]

    def take(self, report):
        return self.accept("worker", report)

    def crash(self, how="died"):
        updates = self.lose_worker("worker", how)
        self.add_worker("worker", Capacity({}, 16, 1000, 1))
        return updates

    def next_command(self):
        (command,) = self.ledger.take_commands()
        return command


def run(loaded, builder, calls, dies, modalities=None):
    """`dies(running requests)` is asked after each step, whose report is then lost."""

    def new_worker():
        engine = make_engine(loaded.backend, OPTIONS, loaded.drafter)
        return engine, EngineCore(engine, modalities or Modalities(), builder.grammars, AtOnce())

    dispatcher, (engine, core) = OneWorker(), new_worker()
    updates = []
    for call in calls:
        dispatcher.add(call)
    while dispatcher.load.num_waiting or dispatcher.load.num_running:
        for command in dispatcher.ledger.take_commands():
            core.apply(over_the_wire(command, Command))
        report = over_the_wire(core.step(), Report)
        if dies([job for job, _ in engine.scheduler.owners], dispatcher):
            updates += dispatcher.crash()
            engine, core = new_worker()
        else:
            updates += dispatcher.take(report)
    return updates


@pytest.fixture(scope="module")
def expected(loaded, calls):
    return undisturbed(loaded, calls)


@pytest.mark.parametrize("seed", range(12))
def test_deaths_at_any_step_change_no_bit(loaded, builder, calls, expected, seed):
    chance, deaths = random.Random(seed), []

    def dies(_, dispatcher):
        deaths.append(len(dispatcher.ledger.sent) > 1 and chance.random() < 0.15)
        return deaths[-1]

    updates = run(loaded, builder, calls, dies, MIXED if seed % 2 else None)
    assert answers(updates) == expected
    assert sum(deaths) > 1
    assert sum(update.num_accepted for update in updates) > 0
    assert sorted(x.request_id for x in updates if x.started_at) == sorted(expected)


@pytest.mark.parametrize("index", range(7))
def test_the_request_that_workers_die_on_fails_alone(loaded, builder, calls, expected, index):
    culprit = replace(calls[index][0], id=-1, cache_salt=b"poison")
    length = len(culprit.prompt) + min(3, culprit.max_tokens)
    alone = []

    def dies(jobs, dispatcher):
        poisoned = (job for job in jobs if job.request.cache_salt == b"poison")
        if has_died := any(len(job.sequences[0].tokens) >= length for job in poisoned):
            alone.append(len(dispatcher.ledger.sent) == 1)
        return has_died

    got = answers(run(loaded, builder, [*calls[:3], [culprit], *calls[3:]], dies))
    assert got.pop(-1)[-1].endswith("on this request, even alone: it died")
    assert got == expected
    assert alone == [False, False, True]


def request(id):
    return Request(id, [1], 9, Sampling())


def report(*entries):
    return Report(VERSION, [Entry(id, seq, "text", [4], [0.0]) for id, seq in entries])


def test_a_request_that_gets_further_is_never_blamed():
    dispatcher = OneWorker()
    dispatcher.add([request(5)])
    for num_tokens in range(5):
        for is_last in (False, True):
            (sent,) = dispatcher.next_command().read(None)
            assert list(sent.answered) == [4] * num_tokens
            if is_last:
                dispatcher.take(report((sent.id, 0)))
            assert dispatcher.crash() == []


def test_cancelling_a_quarantined_request_blames_no_other():
    dispatcher = OneWorker()
    dispatcher.add([request(5), request(6)])
    for _ in range(2):
        dispatcher.next_command()
        dispatcher.crash()
    (alone,) = dispatcher.next_command().ids
    assert not dispatcher.ledger.has_commands
    dispatcher.cancel([5])
    assert dispatcher.next_command() == Cancel([alone])
    assert dispatcher.take(report((alone, 0))) == []
    assert dispatcher.crash() == []
    assert (len(dispatcher.next_command().ids), dispatcher.ledger.has_commands) == (1, False)


def test_no_quarantined_request_is_blamed_for_the_one_before_it():
    """The worker goes on with that one until it reads the cancellation."""
    dispatcher = OneWorker()
    dispatcher.add([request(5), request(6)])
    for _ in range(2):
        dispatcher.next_command()
        dispatcher.crash()
    (alone,) = dispatcher.next_command().ids
    dispatcher.take(msgspec.structs.replace(report((alone, 0)), load=Load(num_running=1)))
    assert dispatcher.next_command() == Cancel([alone])
    assert not dispatcher.ledger.has_commands
    assert dispatcher.crash() == []


def test_a_worker_is_awaited_until_it_has_dropped_what_was_cancelled():
    """Or clients that give up before the step's timeout would hide a hang for ever."""
    dispatcher = OneWorker()
    dispatcher.add([request(5)])
    dispatcher.next_command()
    dispatcher.cancel([5])
    dispatcher.next_command()
    for load in (Load(num_waiting=1), Load(num_running=1), Load()):
        assert dispatcher.ledger.is_awaited
        dispatcher.take(Report(VERSION, load=load))
    assert not dispatcher.ledger.is_awaited


def test_what_is_cancelled_before_it_is_sent_makes_no_command():
    dispatcher = OneWorker()
    dispatcher.add([request(5)])
    dispatcher.cancel([5, 77])
    assert (dispatcher.ledger.has_commands, dispatcher.load) == (False, Load())


@pytest.mark.parametrize(
    "bad", [report((0, 1)), report((0, 0), (0, 0)), report((0, 0), (0, 2)), Report(VERSION + 1)]
)
def test_no_part_of_a_report_out_of_order_is_taken(bad):
    dispatcher = OneWorker()
    dispatcher.add([request(5)])
    dispatcher.next_command()
    with pytest.raises(BackendLostError):
        dispatcher.take(bad)
    dispatcher.crash("erred")
    assert list(dispatcher.next_command().read(None)[0].answered) == []


def test_what_choices_share_is_sent_once(builder):
    params = SamplingParams(n=100, logit_bias=dict.fromkeys(range(400), 1.0), regex="a" * 3000)
    choices = builder.choices([300] * 600, params)
    one, all_ = (len(msgspec.msgpack.encode(Submit.of(x))) for x in (choices[:1], choices))
    assert all_ < 2 * one
    first, *_, last = over_the_wire(Submit.of(choices), Command).read(builder.grammars.restore)
    assert (first.prompt is last.prompt, first.constraint is last.constraint) == (True, True)
    assert vars(last.sampling) == vars(choices[-1].sampling)
