"""Resumption and blame, with workers that are objects here, so that hundreds of them can die."""

import random
from dataclasses import replace

import msgspec
import pytest

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.errors import BackendLostError
from lockstep.engine.request import Load, Request, Sampling
from lockstep.loading.starting import load_weights, make_engine
from lockstep.media.modalities import IdRange, Modalities
from lockstep.runtime.stream.frames import VERSION, Entry
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.messages import Cancel, Order, Report, Submit
from lockstep.runtime.workers.station import Station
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


def run(loaded, builder, calls, dies, modalities=None):
    """`dies(running requests)` is asked after each step, whose report is then lost."""

    def new_worker():
        engine = make_engine(loaded.backend, OPTIONS, loaded.drafter)
        return engine, Station(engine, modalities or Modalities(), builder.grammars, AtOnce())

    dispatcher, (engine, station) = Dispatcher(), new_worker()
    updates = []
    for call in calls:
        dispatcher.add(call)
    while dispatcher.num_sent or dispatcher.num_unsent:
        while dispatcher.has_order:
            station.obey(over_the_wire(dispatcher.next_order(), Order))
        report = over_the_wire(station.step(), Report)
        if dies([job for job, _ in engine.scheduler.owners], dispatcher):
            updates += dispatcher.lose_worker("died")
            engine, station = new_worker()
        else:
            updates += dispatcher.accept(report)
    return updates


@pytest.fixture(scope="module")
def expected(loaded, calls):
    return undisturbed(loaded, calls)


@pytest.mark.parametrize("seed", range(12))
def test_deaths_at_any_step_change_no_bit(loaded, builder, calls, expected, seed):
    chance, deaths = random.Random(seed), []

    def dies(_, dispatcher):
        deaths.append(dispatcher.num_sent > 1 and chance.random() < 0.15)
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
            alone.append(dispatcher.num_sent == 1)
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
    dispatcher = Dispatcher()
    dispatcher.add([request(5)])
    for num_tokens in range(5):
        for is_last in (False, True):
            (sent,) = dispatcher.next_order().read(None)
            assert list(sent.answered) == [4] * num_tokens
            if is_last:
                dispatcher.accept(report((sent.id, 0)))
            assert dispatcher.lose_worker("died") == []


def test_cancelling_a_suspect_ends_its_trial_and_blames_no_one():
    dispatcher = Dispatcher()
    dispatcher.add([request(5), request(6)])
    for _ in range(2):
        dispatcher.next_order()
        dispatcher.lose_worker("died")
    (on_trial,) = dispatcher.next_order().ids
    assert not dispatcher.has_order
    dispatcher.cancel([5])
    assert dispatcher.next_order() == Cancel([on_trial])
    assert dispatcher.accept(report((on_trial, 0))) == []
    assert dispatcher.lose_worker("died") == []
    assert (len(dispatcher.next_order().ids), dispatcher.has_order) == (1, False)


def test_no_suspect_is_blamed_for_the_one_before_it():
    """The worker goes on with that one until it reads the cancellation."""
    dispatcher = Dispatcher()
    dispatcher.add([request(5), request(6)])
    for _ in range(2):
        dispatcher.next_order()
        dispatcher.lose_worker("died")
    (on_trial,) = dispatcher.next_order().ids
    dispatcher.accept(msgspec.structs.replace(report((on_trial, 0)), load=Load(num_running=1)))
    while dispatcher.has_order:
        dispatcher.next_order()
    assert dispatcher.lose_worker("died") == []


def test_a_worker_is_awaited_until_it_has_dropped_what_was_cancelled():
    """Or clients that give up before the step's timeout would hide a hang for ever."""
    dispatcher = Dispatcher()
    dispatcher.add([request(5)])
    dispatcher.next_order()
    dispatcher.cancel([5])
    dispatcher.next_order()
    for load in (Load(num_waiting=1), Load(num_running=1), Load()):
        assert dispatcher.is_awaited
        dispatcher.accept(Report(VERSION, load=load))
    assert not dispatcher.is_awaited


def test_what_is_cancelled_before_it_is_sent_makes_no_order():
    dispatcher = Dispatcher()
    dispatcher.add([request(5)])
    dispatcher.cancel([5, 77])
    assert (dispatcher.has_order, dispatcher.num_unsent) == (False, 0)


@pytest.mark.parametrize(
    "bad", [report((0, 1)), report((0, 0), (0, 0)), report((0, 0), (0, 2)), Report(VERSION + 1)]
)
def test_no_part_of_a_report_out_of_order_is_taken(bad):
    dispatcher = Dispatcher()
    dispatcher.add([request(5)])
    dispatcher.next_order()
    with pytest.raises(BackendLostError):
        dispatcher.accept(bad)
    dispatcher.lose_worker("erred")
    assert list(dispatcher.next_order().read(None)[0].answered) == []


def test_what_choices_share_is_sent_once(builder):
    params = SamplingParams(n=100, logit_bias=dict.fromkeys(range(400), 1.0), regex="a" * 3000)
    choices = builder.choices([300] * 600, params)
    one, all_ = (len(msgspec.msgpack.encode(Submit.of(x))) for x in (choices[:1], choices))
    assert all_ < 2 * one
    first, *_, last = over_the_wire(Submit.of(choices), Order).read(builder.grammars.restore)
    assert (first.prompt is last.prompt, first.constraint is last.constraint) == (True, True)
    assert vars(last.sampling) == vars(choices[-1].sampling)
