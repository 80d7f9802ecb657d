"""A soak is rounds of load, each followed by a rest in which the server is examined."""

import http.client
import random
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clients import STAGES, Client, Fault
from questions import PASSING_ADAPTERS, Question
from target import Target, Usage

from lockstep.stream import StreamError

# Above the level after warm-up. Pools start their threads and processes only when they need them.
MAX_GROWTH = Usage(memory=16, descriptors=4, threads=3)
MAX_IDLE_SHARE = 0.02  # of one core
# A third death in one round could be blamed on a request, which would then rightly fail.
KILLS_IN_A_ROUND = 2

_BEHAVIOURS = {"answered": 13, "read slowly": 2, "left": 3, "refused": 2, "adapted": 0.2}
_SETTLING_SECONDS = 10  # the stream may take two to notice that a client has left
_IDLE_SECONDS = 2
_MAX_SHOWN = 3  # faults of one check


class Soak:
    def __init__(
        self, target: Target, questions: Sequence[Question], num_clients: int, folder: Path
    ) -> None:
        """The folder has the adapters, and a copy of the model."""
        self._target, self._questions, self._folder = target, questions, folder
        self._trainer = Client(target.port, target.endpoint, num_clients)
        self._clients = [Client(target.port, target.endpoint, seed) for seed in range(num_clients)]
        self._expected: list[Any] = []
        self._counting = threading.Lock()
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.num_kills = 0
        self.levels: dict[str, Usage] = {}  # after warm-up
        self.growth: dict[str, Usage] = {}  # the most since
        self.idle_share = 0.0  # the most

    def check(self, holds: bool, name: str, details: str) -> None:
        if not holds:
            with self._counting:
                self.faults[name] += 1
                if self.faults[name] <= _MAX_SHOWN:
                    print(f"FAULT, {name}: {details}", flush=True)

    def ask_each_alone(self) -> None:
        client = self._clients[0]
        self._expected = [client.ask(question, is_alone=True) for question in self._questions]

    def load(self, seconds: float, *, with_kills: bool, with_update: bool) -> None:
        start, is_over = time.monotonic(), threading.Event()
        with ThreadPoolExecutor(len(self._clients)) as pool:
            futures = [pool.submit(self._keep_acting, x, is_over) for x in self._clients]
            try:
                for moment in self._moments_to_kill(seconds) if with_kills else []:
                    time.sleep(max(0, start + moment - time.monotonic()))
                    (worker := self._target.worker).kill()
                    worker.wait()
                    self.num_kills += 1
                if with_update:  # to the same weights, so that no answer may change
                    self._trainer.update_weights(self._folder / "model")
                time.sleep(max(0, start + seconds - time.monotonic()))
            finally:
                is_over.set()
        for future in futures:
            future.result()

    def rest(self, *, are_warm: Sequence[str]) -> str:
        """Gives what it saw. Processes that `are_warm` must not grow from now on."""
        target, deadline = self._target, time.monotonic() + _SETTLING_SECONDS
        gauges = ["kv_cache_usage_ratio", "answers_running", "answers_waiting"]
        while any((held := {x: target.metric(f"lockstep_{x}") for x in gauges}).values()):
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
        self.check(not any(held.values()), "pages", f"at rest there are {held}")
        # An adapter that was unloaded is freed with the next request.
        self._trainer.ask(self._questions[0])
        self._trainer.close()
        time.sleep(0.5)
        share = target.share_of_a_core(_IDLE_SECONDS)
        self.idle_share = max(self.idle_share, share)
        self.check(round(share, 6) <= MAX_IDLE_SHARE, "idle", f"{share:.1%} of a core at rest")
        facts = [f"pages {held[gauges[0]]:.2%}", f"idle {share:.1%}"]
        for name, process in {"server": target.server, "worker": target.worker}.items():
            usage = Usage.of(process)
            facts.append("{} {:.1f} MiB, {} fds, {} threads".format(name, *usage))
            if name in are_warm:
                self._check_flat(name, usage)
        return "; ".join(facts)

    def _check_flat(self, name: str, usage: Usage) -> None:
        level = self.levels.setdefault(name, usage)
        growth = Usage(*(now - then for now, then in zip(usage, level, strict=True)))
        self.growth[name] = Usage(*map(max, growth, self.growth.get(name, growth)))
        for what, more, most in zip(Usage._fields, growth, MAX_GROWTH, strict=True):
            self.check(more <= most, f"{name} {what}", f"grew by {more:.4g}; the bound is {most}")

    def _moments_to_kill(self, seconds: float) -> list[float]:
        chance = random.Random(self.num_kills)
        return sorted(chance.uniform(0.1, 0.9) * seconds for _ in range(KILLS_IN_A_ROUND))

    def _keep_acting(self, client: Client, is_over: threading.Event) -> None:
        while not is_over.is_set():
            (behaviour,) = client.chance.choices(list(_BEHAVIOURS), list(_BEHAVIOURS.values()))
            try:
                self._act(client, behaviour)
            except Fault as fault:
                self.check(False, *fault.args)
            except (OSError, http.client.HTTPException, StreamError) as error:
                self.check(False, "cut answer", repr(error))
                client.close()
            else:
                with self._counting:
                    self.counts[behaviour] += 1
        client.close()

    def _act(self, client: Client, behaviour: str) -> None:
        number = client.chance.randrange(len(self._questions))
        question = self._questions[number]
        if behaviour == "refused":
            client.ask_badly()
        elif behaviour == "adapted":
            client.try_adapter(self._folder / client.chance.choice(PASSING_ADAPTERS))
        elif behaviour == "left":
            client.leave(question, client.chance.choice(STAGES))
        else:
            answer = client.ask(question, is_slow=behaviour == "read slowly")
            if answer != (expected := self._expected[number]):
                where = _first_difference(answer, expected)
                raise Fault("changed answer", f"question {number} ({question.kind}){where}")


def _first_difference(ours: Any, alone: Any) -> str:
    if isinstance(ours, list) and isinstance(alone, list):
        ours, alone = dict(enumerate(ours)), dict(enumerate(alone))
    if isinstance(ours, dict) and isinstance(alone, dict):
        key = next(x for x in ours | alone if ours.get(x, ...) != alone.get(x, ...))
        return f" {key}{_first_difference(ours.get(key, ...), alone.get(key, ...))}"
    return f" is {ours!r:.200}, and alone {alone!r:.200}"
