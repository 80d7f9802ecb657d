"""Which replicas the server uses. They have real workers here, and are called without Ray."""

import asyncio
import contextlib
import gc
import json
import queue
import threading
from dataclasses import replace

import msgspec
import psutil
import pytest

from lockstep import LockstepError, ModelError, OptionError
from lockstep.base.errors import BackendLostError
from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.engine.request import Request, Sampling
from lockstep.integrations.ray.placing import most_on_a_node
from lockstep.integrations.ray.replica import Replica
from lockstep.integrations.ray.supervisor import ReplicaSupervisor
from lockstep.loading.blueprint import follow_recipe, read_blueprint
from lockstep.loading.model import load_backend
from lockstep.runtime.workers import supervisor
from lockstep.runtime.workers.messages import Cancel, Submit
from support.serving import PATIENCE, eventually

OPTIONS = EngineOptions(threads=1, kv_cache_size=1 << 20)
REQUEST = Request(1, [5, 6, 7], 20, Sampling(temperature=1.0, seed=3))


class Node:
    """Its workers load with `changes` to their options, as on a machine of another kind."""

    def __init__(self, **changes):
        self.replica, self.changes = Replica(), changes
        self.is_dead = False
        self.has_room = threading.Event()
        self.has_room.set()
        self.num_sends = 0

    async def start(self, recipe):
        await asyncio.to_thread(self.has_room.wait, PATIENCE)
        if self.is_dead:
            raise BackendLostError("died")
        name, options, *rest = json.loads(recipe)
        recipe = json.dumps([name, options | self.changes, *rest])
        self.session = await self.replica.start(recipe, 600)
        self.loop = asyncio.get_running_loop()
        return self

    async def send(self, message):
        self.num_sends += 1
        return await self.replica.send(self.session, message)

    async def receive(self, is_awaited):
        if isinstance(result := await self.replica.receive(self.session, is_awaited), str):
            raise BackendLostError(result)
        return result

    def kill(self):
        self.replica.stop()

    def crash(self):
        self.loop.call_soon_threadsafe(self.kill)


@pytest.fixture(scope="module")
def blueprint(tiny_model):
    return read_blueprint(tiny_model("llama"), OPTIONS)


@contextlib.contextmanager
def supervisor_of(blueprint, *nodes):
    opened = ReplicaSupervisor([node.start for node in nodes], blueprint, lambda: None)
    with contextlib.closing(opened):
        opened.ready.result(PATIENCE)
        yield opened


def answer(engine, *requests):
    steps, updates = queue.SimpleQueue(), []
    engine.submit(requests, steps.put)
    while sum(x.is_final for x in updates) < len(requests):
        updates += steps.get(timeout=PATIENCE)
    return [[t for x in updates if x.request_id == r.id for t in x.tokens] for r in requests]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"quantize": "q8"}, "one fingerprint"), ({"kv_cache_size": 1 << 19}, "a KV cache of")],
)
def test_a_newcomer_that_does_not_suit_is_never_used(blueprint, caplog, changes, cause):
    good, other = Node(), Node()
    many = [replace(REQUEST, id=id) for id in range(4)]
    with supervisor_of(blueprint, good, other) as engine:
        before = answer(engine, *many)
        assert (good.num_sends, other.num_sends, len(before[0])) == (1, 1, 20)
        other.changes = changes
        other.crash()
        eventually(lambda: "replica 1 could not load" in caplog.text)
        assert answer(engine, *many) == before
    assert (other.num_sends, cause in caplog.text) == (1, True)


def test_no_command_is_kept_once_it_is_sent_or_its_worker_is_lost(blueprint):
    """One may hold a whole adapter, and a server's collector seldom runs."""

    def count_kept():
        return sum(type(x) is Submit for x in gc.get_objects())

    async def refuse_and_crash(message):
        del node.send
        node.crash()
        return False

    gc.collect()
    gc.disable()
    try:
        with supervisor_of(blueprint, node := Node()) as engine:
            before, expected = count_kept(), answer(engine, REQUEST)
            assert count_kept() == before
            node.send = refuse_and_crash
            assert answer(engine, replace(REQUEST, id=2)) == expected
            assert count_kept() == before
    finally:
        gc.enable()


def test_the_smallest_cache_sets_the_limits_and_two_fingerprints_do_not_start(blueprint):
    with supervisor_of(blueprint, Node(), Node(kv_cache_size=1 << 19)) as engine:
        capacity = engine.ready.result().capacity
    assert capacity.num_pages == (1 << 19) // capacity.page_bytes
    with (
        pytest.raises(ModelError, match="must have one fingerprint"),
        supervisor_of(blueprint, Node(), Node(quantize="q8")),
    ):
        pass


def test_a_model_that_a_node_lacks_is_named(blueprint):
    with (
        pytest.raises(ModelError, match="there is no folder '/absent/model'"),
        supervisor_of(replace(blueprint, name="/absent/model"), Node()),
    ):
        pass


def test_the_engine_stops_when_no_replica_can_start_again(blueprint, monkeypatch):
    monkeypatch.setattr(supervisor, "_BACKOFF_SECONDS", [0] * 6)
    node = Node()
    with supervisor_of(blueprint, node) as engine:
        node.is_dead = True
        node.crash()
        eventually(lambda: engine.why_stopped)
        with pytest.raises(LockstepError, match="no worker can be started again: replica 0 died"):
            answer(engine, REQUEST)


def test_with_no_replica_it_is_unhealthy_until_there_is_one(blueprint):
    node = Node()
    with supervisor_of(blueprint, node) as engine:
        assert engine.is_healthy
        node.has_room.clear()
        node.crash()
        eventually(lambda: not engine.is_healthy)
        node.has_room.set()
        eventually(lambda: engine.is_healthy)
        assert engine.load.num_restarts == 1
        assert not node.replica._workers[node.session]._is_loading  # which would answer nothing


def test_tenants_share_the_memory_and_a_successor_needs_none_to_be_free(blueprint, monkeypatch):
    def kv_bytes(recipe):
        backend = load_backend(follow_recipe(recipe))
        return backend.cache.num_pages * backend.page_bytes

    monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 1 << 30)
    placed = (replace(blueprint, memory_share=MemoryShare(n)) for n in (1, 4))
    alone, shared = (kv_bytes(x.recipe(kv_cache_size=None)) for x in placed)
    assert round(alone / shared, 2) == 4
    monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 300 << 20)
    with pytest.raises(OptionError, match="does not fit"):
        kv_bytes(blueprint.recipe(kv_cache_size=alone))
    assert kv_bytes(blueprint.recipe_for_successor(alone)) == alone
    assert [most_on_a_node([4, 16], n, x) for n, x in [(9, 4), (2, 4), (2, 32)]] == [4, 2, 1]


def test_a_replica_takes_no_commands_for_an_old_worker_nor_any_number_for_a_slow_one(blueprint):
    replica, message = Replica(), msgspec.msgpack.encode([Cancel([1] * 100_000)])
    others = set(psutil.Process().children())

    async def check():
        try:
            old = await replica.start(blueprint.recipe(), 600)
            late = asyncio.create_task(replica.receive(old, True))
            await asyncio.sleep(0)
            new = await replica.start(blueprint.recipe(), 600)
            assert [await late, await replica.receive(old, True)] == ["was replaced"] * 2
            while not await replica.receive(new, True):
                pass
            (worker,) = set(psutil.Process().children()) - others
            worker.suspend()
            assert [await replica.send(x, message) for x in (old, new)] == [False, True]
            assert not all([await replica.send(new, message) for _ in range(200)])
        finally:
            replica.stop()

    asyncio.run(check())
