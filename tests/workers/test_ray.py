"""`lockstep serve --ray` on real Ray processes. Each `run_isolated` that starts Ray is slow."""

import contextlib
import os
import queue
import random
import subprocess
import sys
import threading
import time

import psutil
import pytest
import requests

from lockstep import OptionError
from lockstep.integrations.ray.cluster import connect
from support import effort
from support.command import COMMAND, started
from support.crashing import QUESTIONS, ask, clients, descendants, is_gone, metric
from support.ray_cluster import HEAD, processes_inside, run_isolated, start_cluster
from support.serving import PATIENCE, eventually


@pytest.fixture(scope="module")
def expected(_server):
    """From one process, with no speculation."""
    return {name: ask(_server.url, name) for name in QUESTIONS}


class Log:
    def __init__(self, server):
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[server.stderr], daemon=True).start()

    def wait_for(self, words):
        """Ray takes long to start a process on a busy machine."""
        while words not in (line := self._lines.get(timeout=2 * PATIENCE)):
            pass
        return line

    def _read(self, stream):
        for line in stream:
            if " 200 " not in line:
                print(line, end="", flush=True)
                self._lines.put(line)


def replicas():
    found = []
    for process in processes_inside():
        with contextlib.suppress(psutil.Error):
            found += [process] if "ServeReplica" in " ".join(process.cmdline()) else []
    return sorted(found, key=lambda process: process.pid)


def cached_tokens(url, prompt):
    body = {"prompt": prompt, "max_tokens": 1}
    usage = requests.post(url + "/v1/completions", json=body, timeout=PATIENCE).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def as_asked(expected):
    """JSON made lists of the pairs."""
    return {name: tuple(x) if name in ("sampled", "speculative") else x for name, x in expected}


def check_prefixes_meet_their_caches(url):
    topics = [[topic] * 160 for topic in range(10, 15)]
    assert [cached_tokens(url, [*topic, 1]) for topic in topics] == [0] * 5
    assert [cached_tokens(url, [*topic, 2]) for topic in topics] == [160] * 5


def check_batches_are_not_capped(url):
    body = {"prompt": "x", "max_tokens": 690, "ignore_eos": True, "stream": True, "n": 128}
    with requests.post(url + "/v1/completions", json=body, stream=True, timeout=PATIENCE):
        eventually(lambda: metric(url, "lockstep_answers_running") == 128)
    eventually(lambda: metric(url, "lockstep_answers_running") == 0)


def kill_replicas_of_a_local_instance(model, expected, num_rounds):
    options = ["--port", 0, "--ray", "local", "--replicas", 2, "--speculate", "ngram"]
    chance = random.Random(6)
    with started(model, *options) as (server, url, banner):
        log = Log(server)
        assert "2 on a local Ray instance" in banner
        check_prefixes_meet_their_caches(url)
        check_batches_are_not_capped(url)
        with clients(url, as_asked(expected)) as wait_for_answers:
            for victim in ["worker", "replica"] * num_rounds:
                wait_for_answers()
                time.sleep(chance.uniform(0, 0.2))
                replica = chance.choice(replicas())
                (worker,) = descendants(replica, "runtime.workers.main")
                (replica if victim == "replica" else worker).kill()
                log.wait_for("died" if victim == "replica" else "was ended by signal 9")
                wait_for_answers(then_slowly=True)
                log.wait_for("is ready")
                assert is_gone(worker)

            wait_for_answers()
            hung = chance.choice(replicas())
            hung.suspend()
            log.wait_for("did not answer for 10 s")
            wait_for_answers(then_slowly=True)
            hung.resume()
            log.wait_for("is ready")
            wait_for_answers()
        assert metric(url, "lockstep_accepted_tokens_total") > 0
        assert metric(url, "lockstep_worker_restarts_total") == 2 * num_rounds + 1
        server.kill()
        eventually(lambda: not processes_inside())


def test_replicas_share_the_work_and_die_with_no_bit_changed(tiny_model, expected):
    arguments = tiny_model("llama"), list(expected.items()), effort.count(1, 2)
    run_isolated(kill_replicas_of_a_local_instance, *arguments)


def leave_a_cluster(model, expected):
    start_cluster(num_cpus=2)
    for address, end in [(HEAD, "terminate"), ("auto", "kill")]:
        # It takes both of the cluster's CPUs, so the second needs those of the first.
        with started(model, "--port", 0, "--ray", address, "--tp", 2) as (server, url, banner):
            Log(server)
            assert "2 threads in 2 ranks" in banner
            assert ask(url, "sampled") == as_asked(expected)["sampled"]
            (replica,) = replicas()
            doomed = [replica, *replica.children(recursive=True)]
            getattr(server, end)()
            assert (server.wait(PATIENCE), len(doomed)) == (0 if end == "terminate" else -9, 3)
            eventually(lambda: all(map(is_gone, doomed)))  # noqa: B023
    with connect(HEAD):
        from ray import serve

        eventually(lambda: not serve.status().applications)


def test_no_replica_on_a_cluster_outlives_the_server(tiny_model, expected):
    run_isolated(leave_a_cluster, tiny_model("llama"), list(expected.items()))


def start_badly(model, lines):
    def outcome(line):
        command = [*COMMAND, "--port", "0", *line.replace("MODEL", model).split()]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, done.stderr

    return list(map(outcome, lines))


def test_a_bad_start_is_one_line(tiny_model):
    causes = {
        "MODEL --replicas 2": "--replicas needs --ray",
        "MODEL --ray local --replicas 0": "replicas must be an integer from 1",
        "MODEL --ray ray://127.0.0.1:10001": "--ray must be local, auto or the HOST:PORT",
        f"MODEL --ray {HEAD}": "no Ray cluster answers at 127.0.0.1:6379",
        "MODEL --ray auto": "cannot join the Ray cluster at auto",
        "MODEL/absent --ray local": "there is no folder",
        "MODEL --ray local --device cuda": "--ray gives its replicas no GPU",
        "--script MODEL --ray local": "leave out --ray",
    }
    outcomes = run_isolated(start_badly, tiny_model("llama"), list(causes))
    for (status, message), cause in zip(outcomes, causes.values(), strict=True):
        assert (status, message.count("\n"), cause in message) == (1, 1, True), message


def test_the_address_in_the_environment_is_checked_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", {"RAY_ADDRESS": "ray://127.0.0.1:10001"})
    with pytest.raises(OptionError, match="HOST:PORT of a cluster's head"), connect("auto"):
        pass


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(OptionError, match=r"its \[ray\] extra"), connect("auto"):
        pass
