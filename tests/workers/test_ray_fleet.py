"""Routing, failover and blame among replicas, with no Ray and no other process."""

import itertools
import random
from dataclasses import replace

import pytest

from lockstep.api.requests import RequestBuilder
from lockstep.engine.request import Load, Request, Sampling
from lockstep.integrations.ray.fleet import Fleet
from lockstep.integrations.ray.placing import largest_share
from lockstep.loading.starting import load_weights, make_engine
from lockstep.media.modalities import Modalities
from lockstep.runtime.stream.frames import VERSION, Entry
from lockstep.runtime.workers.messages import Cancel, Report
from lockstep.runtime.workers.station import Station
from support.resuming import OPTIONS, AtOnce, answers, every_kind_of_call, undisturbed

NUM_REPLICAS = 3
_ids = itertools.count()


def fleet_of(size, num_pages=1000):
    fleet = Fleet()
    for index in range(size):
        fleet.join(index, num_pages, 16)
    return fleet


def orders_of(fleet, index):
    orders = []
    while fleet.has_order(index):
        orders.append(fleet.next_order(index))
    return orders


def route(fleet, prompt, *, finishes=True, salt=b""):
    """The replica that gets the prompt."""
    fleet.add([Request(next(_ids), prompt, 9, Sampling(), cache_salt=salt)])
    (index,) = filter(fleet.has_order, range(NUM_REPLICAS))
    (id,) = fleet.next_order(index).ids
    if finishes:
        fleet.accept(index, Report(VERSION, [Entry(id, 0, "text", [], [], finish_reason="stop")]))
    return index


def test_conversations_spread_out_and_each_returns_to_its_replica():
    fleet = fleet_of(3)
    homes = [route(fleet, [topic] * 100) for topic in range(3)]
    assert sorted(homes) == [0, 1, 2]
    for turn, topic in itertools.product(range(1, 4), [2, 0, 0, 1]):
        assert route(fleet, [topic] * 100 + [9] * 30 * turn) == homes[topic]


def test_the_longest_prefix_wins_and_a_shared_middle_or_another_salt_is_none():
    fleet = fleet_of(2)
    assert route(fleet, [1] * 32 + [3] * 320, finishes=False) == 0
    assert route(fleet, [1] * 32 + [2] * 160) == 1
    assert route(fleet, [1] * 32 + [3] * 160) == 0
    assert route(fleet, [4] * 32 + [3] * 320) == 1
    assert route(fleet, [1] * 32 + [3] * 320, salt=b"other") == 1


def test_a_popular_prefix_spills_over_and_then_the_load_stays_even():
    fleet = fleet_of(2)
    chosen = [route(fleet, [1] * 1000 + [x], finishes=False) for x in range(100)]
    assert (chosen[:17], chosen.count(0)) == ([0] * 16 + [1], 50)


@pytest.mark.parametrize(("num_pages", "is_remembered"), [(100, True), (20, False), (0, False)])
def test_a_prompt_is_remembered_as_long_as_the_cache_could_hold_it(num_pages, is_remembered):
    fleet = fleet_of(1, num_pages)
    route(fleet, [1] * 320)
    route(fleet, [2] * 320, finishes=False)
    fleet.join(1, num_pages, 16)
    assert (route(fleet, [1] * 320) == 0) == is_remembered


def test_a_newcomer_has_nothing_cached():
    fleet = fleet_of(2)
    assert route(fleet, [1] * 320) == 0
    fleet.lose(0, "died")
    assert route(fleet, [1] * 160) == 1
    fleet.join(0, 1000, 16)
    assert route(fleet, [1] * 320) == 1


def test_with_no_replica_requests_wait_and_can_be_cancelled_and_counts_are_kept():
    fleet = fleet_of(1)
    fleet.add([Request(id, [id], 9, Sampling()) for id in (5, 6)])
    first, _ = fleet.next_order(0).ids
    fleet.accept(0, Report(VERSION, [Entry(first, 0, "text", [4], [0.0])], load=Load(1, 1, 3, 2)))
    assert fleet.lose(0, "died") == []
    assert fleet.load == Load(num_waiting=2, num_preemptions=2, num_restarts=1)
    fleet.cancel([6])
    fleet.join(0, 1000, 16)
    (resumed,) = fleet.next_order(0).read(None)
    assert (list(resumed.prompt), list(resumed.answered)) == ([5], [4])


def test_a_suspect_waits_until_its_replica_has_dropped_all_else():
    fleet = fleet_of(3)
    route(fleet, [1], finishes=False)
    fleet.lose(0, "died")
    assert len(orders_of(fleet, 1)) == 1
    assert route(fleet, [2], finishes=False) == 2
    fleet.lose(1, "died")
    assert [type(x) for x in orders_of(fleet, 2)] == [Cancel]
    fleet.accept(2, Report(VERSION, load=Load(num_running=1)))  # from before the cancellation
    assert orders_of(fleet, 2) == []
    fleet.accept(2, Report(VERSION))
    ((suspect,),) = (x.read(None) for x in orders_of(fleet, 2))
    assert list(suspect.prompt) == [1]
    assert [x.request_id for x in fleet.lose(2, "died")] == [next(_ids) - 2]


@pytest.fixture(scope="module")
def loaded(tiny_model):
    """A back end for each replica, since it holds the KV cache."""
    return [load_weights(tiny_model("llama"), OPTIONS) for _ in range(NUM_REPLICAS)]


@pytest.fixture(scope="module")
def builder(loaded):
    return RequestBuilder(loaded[0].model)


@pytest.fixture(scope="module")
def calls(builder):
    return every_kind_of_call(builder)


@pytest.fixture(scope="module")
def expected(loaded, calls):
    return undisturbed(loaded[0], calls)


def run(loaded, builder, calls, chance, dies):
    """Replicas step in a random order. `dies(its jobs)` is asked after each step."""
    fleet, running, updates, coming = Fleet(), {}, [], list(calls)
    for _ in range(20_000):
        if not (coming or fleet.load.num_waiting or fleet.load.num_running):
            return updates, fleet.load
        if coming and chance.random() < 0.5:
            fleet.add(coming.pop(0))
        index = chance.randrange(NUM_REPLICAS)
        if index not in running:
            if chance.random() < 0.3:
                engine = make_engine(loaded[index].backend, OPTIONS, loaded[index].drafter)
                running[index] = engine, Station(engine, Modalities(), builder.grammars, AtOnce())
                fleet.join(index, loaded[index].backend.num_pages, 16)
            continue
        engine, station = running[index]
        for order in orders_of(fleet, index):
            station.obey(order)
        report = station.step()
        if dies({job for job, _ in engine.scheduler.owners}):
            del running[index]
            updates += fleet.lose(index, "died")
        else:
            updates += fleet.accept(index, report)
    pytest.fail("some requests never ended")


@pytest.mark.parametrize("seed", range(10))
def test_replicas_that_die_at_any_step_change_no_bit(loaded, builder, calls, expected, seed):
    chance = random.Random(seed)

    def dies(jobs):
        return len(jobs) > 1 and chance.random() < 0.2

    updates, load = run(loaded, builder, calls, chance, dies)
    assert answers(updates) == expected
    assert (load.num_restarts > 1, load.num_accepted > 0) == (True, True)


@pytest.mark.parametrize("index", range(7))
def test_the_request_that_replicas_die_on_fails_alone(loaded, builder, calls, expected, index):
    culprit = replace(calls[index][0], id=-1, cache_salt=b"poison")
    length, num_jobs = len(culprit.prompt) + min(3, culprit.max_tokens), []

    def dies(jobs):
        poisoned = (job for job in jobs if job.request.cache_salt == b"poison")
        if has_died := any(len(job.sequences[0].tokens) >= length for job in poisoned):
            num_jobs.append(len(jobs))
        return has_died

    mixed = [*calls[:3], [culprit], *calls[3:]]
    got = answers(run(loaded, builder, mixed, random.Random(index), dies)[0])
    assert got.pop(-1)[-1].endswith("on this request, even alone: it died")
    assert got == expected
    assert (len(num_jobs) >= 3, num_jobs[-1]) == (True, 1)


@pytest.mark.parametrize(
    ("nodes", "num_engines", "share"),
    [([8], 2, 4), ([8, 8], 3, 4), ([0, 16, 4], 2, 8), ([16, 4], 5, 4), ([2], 3, 1), ([], 1, 1)],
)
def test_engines_share_the_cpus_of_whole_nodes(nodes, num_engines, share):
    assert largest_share(nodes, num_engines) == share
