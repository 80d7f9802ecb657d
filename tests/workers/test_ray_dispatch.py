"""Routing, failover and blame among replicas, with no Ray and no other process."""

import itertools
import random
from dataclasses import replace

import pytest

from lockstep.api.requests import RequestBuilder
from lockstep.engine.request import Load, Request, Sampling
from lockstep.integrations.ray.placing import largest_share
from lockstep.integrations.ray.supervisor import PrefixDispatcher
from lockstep.loading.model import Capacity
from lockstep.loading.starting import load_weights, make_engine
from lockstep.media.modalities import Modalities
from lockstep.runtime.stream.frames import VERSION, Entry
from lockstep.runtime.workers.core import EngineCore
from lockstep.runtime.workers.messages import Cancel, Report
from support.resuming import OPTIONS, AtOnce, answers, every_kind_of_call, undisturbed

NUM_REPLICAS = 3
_ids = itertools.count()


def with_replicas(size, num_pages=1000):
    dispatcher = PrefixDispatcher()
    for index in range(size):
        dispatcher.add_worker(index, Capacity({}, 16, num_pages, 1))
    return dispatcher


def commands_of(dispatcher, index):
    return dispatcher.ledgers[index].take_commands()


def submission_of(dispatcher, index):
    (command,) = commands_of(dispatcher, index)
    return command


def route(dispatcher, prompt, *, finishes=True, salt=b""):
    """The replica that gets the prompt."""
    dispatcher.add([Request(next(_ids), prompt, 9, Sampling(), cache_salt=salt)])
    (index,) = (name for name, ledger in dispatcher.ledgers.items() if ledger.has_commands)
    (id,) = submission_of(dispatcher, index).ids
    if finishes:
        dispatcher.accept(
            index, Report(VERSION, [Entry(id, 0, "text", [], [], finish_reason="stop")])
        )
    return index


def test_conversations_spread_out_and_each_returns_to_its_replica():
    dispatcher = with_replicas(3)
    homes = [route(dispatcher, [topic] * 100) for topic in range(3)]
    assert sorted(homes) == [0, 1, 2]
    for turn, topic in itertools.product(range(1, 4), [2, 0, 0, 1]):
        assert route(dispatcher, [topic] * 100 + [9] * 30 * turn) == homes[topic]


def test_the_longest_prefix_wins_and_a_shared_middle_or_another_salt_is_none():
    dispatcher = with_replicas(2)
    assert route(dispatcher, [1] * 32 + [3] * 320, finishes=False) == 0
    assert route(dispatcher, [1] * 32 + [2] * 160) == 1
    assert route(dispatcher, [1] * 32 + [3] * 160) == 0
    assert route(dispatcher, [4] * 32 + [3] * 320) == 1
    assert route(dispatcher, [1] * 32 + [3] * 320, salt=b"other") == 1


def test_a_popular_prefix_spills_over_and_then_the_load_stays_even():
    dispatcher = with_replicas(2)
    chosen = [route(dispatcher, [1] * 1000 + [x], finishes=False) for x in range(100)]
    assert (chosen[:17], chosen.count(0)) == ([0] * 16 + [1], 50)


@pytest.mark.parametrize(("num_pages", "is_remembered"), [(100, True), (20, False), (0, False)])
def test_a_prompt_is_remembered_as_long_as_the_cache_could_hold_it(num_pages, is_remembered):
    dispatcher = with_replicas(1, num_pages)
    route(dispatcher, [1] * 320)
    route(dispatcher, [2] * 320, finishes=False)
    dispatcher.add_worker(1, Capacity({}, 16, num_pages, 1))
    assert (route(dispatcher, [1] * 320) == 0) == is_remembered


def test_a_newcomer_has_nothing_cached():
    dispatcher = with_replicas(2)
    assert route(dispatcher, [1] * 320) == 0
    dispatcher.lose_worker(0, "died")
    assert route(dispatcher, [1] * 160) == 1
    dispatcher.add_worker(0, Capacity({}, 16, 1000, 1))
    assert route(dispatcher, [1] * 320) == 1


def test_with_no_replica_requests_wait_and_can_be_cancelled_and_counts_are_kept():
    dispatcher = with_replicas(1)
    dispatcher.add([Request(id, [id], 9, Sampling()) for id in (5, 6)])
    first, _ = submission_of(dispatcher, 0).ids
    dispatcher.accept(
        0, Report(VERSION, [Entry(first, 0, "text", [4], [0.0])], load=Load(1, 1, 3, 2))
    )
    assert dispatcher.lose_worker(0, "died") == []
    assert dispatcher.load == Load(num_waiting=2, num_preemptions=2, num_restarts=1)
    dispatcher.cancel([6])
    dispatcher.add_worker(0, Capacity({}, 16, 1000, 1))
    (resumed,) = submission_of(dispatcher, 0).read(None)
    assert (list(resumed.prompt), list(resumed.answered)) == ([5], [4])


def test_a_quarantined_request_waits_until_its_replica_has_dropped_all_else():
    dispatcher = with_replicas(3)
    route(dispatcher, [1], finishes=False)
    dispatcher.lose_worker(0, "died")
    assert len(commands_of(dispatcher, 1)) == 1
    assert route(dispatcher, [2], finishes=False) == 2
    dispatcher.lose_worker(1, "died")
    assert [type(x) for x in commands_of(dispatcher, 2)] == [Cancel]
    dispatcher.accept(2, Report(VERSION, load=Load(num_running=1)))  # from before the cancellation
    assert commands_of(dispatcher, 2) == []
    dispatcher.accept(2, Report(VERSION))
    ((alone,),) = (x.read(None) for x in commands_of(dispatcher, 2))
    assert list(alone.prompt) == [1]
    assert [x.request_id for x in dispatcher.lose_worker(2, "died")] == [next(_ids) - 2]


def test_other_requests_go_on_elsewhere_while_one_runs_alone():
    dispatcher = with_replicas(4)
    route(dispatcher, [1], finishes=False)
    dispatcher.lose_worker(0, "died")
    commands_of(dispatcher, 1)
    dispatcher.lose_worker(1, "died")
    assert list(submission_of(dispatcher, 2).read(None)[0].prompt) == [1]
    assert [route(dispatcher, [2], finishes=False) for _ in range(3)] == [3, 3, 3]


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
    dispatcher, running, updates, coming = PrefixDispatcher(), {}, [], list(calls)
    for _ in range(20_000):
        if not (coming or dispatcher.load.num_waiting or dispatcher.load.num_running):
            return updates, dispatcher.load
        if coming and chance.random() < 0.5:
            dispatcher.add(coming.pop(0))
        index = chance.randrange(NUM_REPLICAS)
        if index not in running:
            if chance.random() < 0.3:
                engine = make_engine(loaded[index].backend, OPTIONS, loaded[index].drafter)
                running[index] = (
                    engine,
                    EngineCore(engine, Modalities(), builder.grammars, AtOnce()),
                )
                dispatcher.add_worker(
                    index, Capacity({}, 16, loaded[index].backend.cache.num_pages, 1)
                )
            continue
        engine, core = running[index]
        for command in commands_of(dispatcher, index):
            core.apply(command)
        report = core.step()
        if dies({job for job, _ in engine.scheduler.owners}):
            del running[index]
            updates += dispatcher.lose_worker(index, "died")
        else:
            updates += dispatcher.accept(index, report)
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
