"""Which replicas the server uses. They have real workers here, and are called without Ray."""

import asyncio
import contextlib
import json
import queue
import threading
from dataclasses import replace

import msgspec
import pytest

from lockstep import LockstepError, ModelError, OptionError
from lockstep.base.errors import BackendLostError
from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.engine.request import Request, Sampling
from lockstep.integrations.ray import front
from lockstep.integrations.ray.placing import most_on_a_node
from lockstep.integrations.ray.replica import Replica
from lockstep.loading.blueprint import follow_recipe, read_blueprint
from lockstep.loading.model import load_backend
from lockstep.runtime.workers import restarts
from lockstep.runtime.workers.messages import Cancel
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

    async def start(self, recipe, step_timeout):
        await asyncio.to_thread(self.has_room.wait, PATIENCE)
        name, options, *rest = json.loads(recipe)
        recipe = json.dumps([name, options | self.changes, *rest])
        return await self.call("start", recipe, step_timeout)

    async def call(self, method, *arguments):
        if self.is_dead:
            raise BackendLostError("died")
        self.num_sends += method == "send"
        return await asyncio.to_thread(getattr(self.replica, method), *arguments)


@pytest.fixture(scope="module")
def blueprint(tiny_model):
    return read_blueprint(tiny_model("llama"), OPTIONS)


@contextlib.contextmanager
def front_of(blueprint, *nodes):
    opened = front.Front(nodes, blueprint, 600, lambda: [node.replica.stop() for node in nodes])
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
    with front_of(blueprint, good, other) as engine:
        before = answer(engine, *many)
        assert (good.num_sends, other.num_sends, len(before[0])) == (1, 1, 20)
        other.changes = changes
        other.replica.stop()
        eventually(lambda: "replica 1 is of no use" in caplog.text)
        assert answer(engine, *many) == before
    assert (other.num_sends, cause in caplog.text) == (1, True)


def test_the_smallest_cache_sets_the_limits_and_two_fingerprints_do_not_start(blueprint):
    with front_of(blueprint, Node(), Node(kv_cache_size=1 << 19)) as engine:
        capacity = engine.ready.result().capacity
    assert capacity.num_pages == (1 << 19) // capacity.page_bytes
    with (
        pytest.raises(ModelError, match="must have one fingerprint"),
        front_of(blueprint, Node(), Node(quantize="q8")),
    ):
        pass


def test_a_model_that_a_node_lacks_is_named(blueprint):
    with (
        pytest.raises(ModelError, match="there is no folder '/absent/model'"),
        front_of(replace(blueprint, name="/absent/model"), Node()),
    ):
        pass


def test_the_engine_stops_when_no_replica_can_start_again(blueprint, monkeypatch):
    monkeypatch.setattr(restarts, "_PAUSES_SECONDS", [0] * 6)
    node = Node()
    with front_of(blueprint, node) as engine:
        node.is_dead = True
        eventually(lambda: engine.why_stopped)
        with pytest.raises(LockstepError, match="no replica can be started again: replica 0 died"):
            answer(engine, REQUEST)


def test_with_no_replica_it_is_unhealthy_until_there_is_one(blueprint):
    node = Node()
    with front_of(blueprint, node) as engine:
        assert engine.is_healthy
        node.has_room.clear()
        node.replica.stop()
        eventually(lambda: not engine.is_healthy)
        node.has_room.set()
        eventually(lambda: engine.is_healthy)
        assert engine.load.num_restarts == 1
        assert node.replica._worker.ready  # one that is still loading answers nothing


def test_tenants_share_the_memory_and_a_successor_needs_none_to_be_free(blueprint, monkeypatch):
    def kv_bytes(recipe):
        backend = load_backend(follow_recipe(recipe))
        return backend.num_pages * backend.page_bytes

    monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 1 << 30)
    placed = (replace(blueprint, memory_share=MemoryShare(n)) for n in (1, 4))
    alone, shared = (kv_bytes(x.recipe(kv_cache_size=None)) for x in placed)
    assert round(alone / shared, 2) == 4
    monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 300 << 20)
    with pytest.raises(OptionError, match="does not fit"):
        kv_bytes(blueprint.recipe(kv_cache_size=alone))
    assert kv_bytes(blueprint.recipe_for_successor(alone)) == alone
    assert [most_on_a_node([4, 16], n, x) for n, x in [(9, 4), (2, 4), (2, 32)]] == [4, 2, 1]


def test_a_replica_takes_no_orders_for_an_old_worker_nor_any_number_for_a_slow_one(blueprint):
    replica, orders = Replica(), msgspec.msgpack.encode([Cancel([1])] * 50)
    try:
        old, new = (replica.start(blueprint.recipe(), 600) for _ in range(2))
        assert [replica.send(x, orders) for x in (old, new, new, new)] == [False, True, True, False]
        assert msgspec.msgpack.decode(replica.receive(old, True)) == {"how_lost": "was replaced"}
    finally:
        replica.stop()
