"""The server's worker and its ranks, as real processes that are killed, stopped or made to fail."""

import functools
import io
import os
import random
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
import zmq

from lockstep.base.processes import TICK_SECONDS
from lockstep.base.progress import progress_bar
from lockstep.runtime.workers.process import WorkerProcess
from support import effort
from support.command import started
from support.crashing import QUESTIONS, ask, clients, descendants, is_gone, metric
from support.serving import PATIENCE, eventually, frames

WORKER, RANK = "runtime.workers.main", "loading.ranks"
RESTARTS, GENERATED = "lockstep_worker_restarts_total", "lockstep_generated_tokens_total"

# Python runs this at the start of each process. It gives the back end a fault for one prompt.
FAULTY_BACKEND = """
import os, sys
if "lockstep.runtime.workers.main" in sys.orig_argv:
    from lockstep.backends.cpu.backend import CpuBackend
    sound = CpuBackend.run
    def run(self, plan):
        if any(list(s.tokens[:3]) == [7, 8, 9] and len(s.tokens) == 6 for s in plan.segments):
            {fault}
        return sound(self, plan)
    CpuBackend.run = run
"""
# Likewise: once a file exists, new workers are of another version.
NO_PAUSES = """
from lockstep.runtime.workers import supervisor

supervisor._BACKOFF_SECONDS = [0] * 3
"""
UPGRADE = """
import os, sys
if "lockstep.runtime.workers.main" in sys.orig_argv and os.path.exists(__file__ + ".upgraded"):
    from lockstep import _native
    _native.ARITHMETIC_VERSION += 1
"""


@pytest.fixture(scope="module")
def expected(_server):
    """From one process, with no speculation."""
    return {name: ask(_server.url, name) for name in QUESTIONS}


def complete(url, **body):
    return requests.post(url + "/v1/completions", json=body, timeout=PATIENCE)


def test_kills_of_workers_and_ranks_change_nothing(tiny_model, expected):
    options = ["--port", 0, "--tp", 2, "--threads", 2, "--speculate", "ngram"]
    chance, all_kills = random.Random(6), effort.count(8, 20)
    with (
        started(tiny_model("llama"), *options, drains_log=True) as (server, url, _),
        clients(url, expected) as wait_for_answers,
    ):
        wait_for_answers()
        for num_kills in range(1, all_kills + 1):
            time.sleep(chance.uniform(0, 0.05))
            (victim,) = descendants(server, chance.choice([WORKER, RANK]))
            victim.kill()
            eventually(lambda: metric(url, RESTARTS) == num_kills)  # noqa: B023
            if num_kills % 2:  # the next kill meets answers that were resumed
                before = metric(url, GENERATED)
                eventually(lambda: metric(url, GENERATED) > before)  # noqa: B023
            else:
                wait_for_answers()
        assert metric(url, "lockstep_accepted_tokens_total") > 0
        assert metric(url, RESTARTS) == all_kills


@pytest.mark.parametrize("module", [WORKER, RANK])
def test_a_process_that_stands_still_is_replaced(tiny_model, expected, module):
    with started(tiny_model("llama"), "--port", 0, "--tp", 2) as (server, url, _):
        (victim,) = descendants(server, module)
        victim.suspend()
        assert ask(url, "sampled") == expected["sampled"]
        eventually(lambda: is_gone(victim))
        assert "stood still for 5 s; starting another" in server.stderr.readline()


def test_a_hang_is_noticed_though_its_client_has_left(tiny_model):
    with started(tiny_model("llama"), "--port", 0, "--step-timeout", 2) as (server, url, _):
        (worker,) = descendants(server, WORKER)
        worker.suspend()
        with requests.post(
            url + "/v1/completions", json={"prompt": [1], "stream": True}, stream=True
        ):
            eventually(lambda: metric(url, "lockstep_answers_waiting") == 1)
        eventually(lambda: metric(url, RESTARTS) >= 1)


def test_the_engine_outlasts_a_shortage_of_descriptors(tiny_model, tmp_path):
    """As when too many clients connect."""
    body = {"prompt": [1], "max_tokens": 5, "seed": 1, "ignore_eos": True, "stream": True}
    with (
        started(tiny_model("llama"), "--port", 0, TMPDIR=tmp_path) as (server, url, _),
        requests.Session() as session,
    ):
        post = functools.partial(session.post, url + "/v1/completions", json=body, timeout=PATIENCE)
        undisturbed = post()
        (worker,) = descendants(server, WORKER)
        worker.suspend()
        answer = post(stream=True)
        process = psutil.Process(server.pid)
        usual = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
        time.sleep(3 * TICK_SECONDS)
        worker.kill()
        line = next(line for line in server.stderr if "Too many open files" in line)
        process.rlimit(psutil.RLIMIT_NOFILE, usual)
        assert "starting another" in line
        eventually(lambda: descendants(server, WORKER))
        (worker,) = descendants(server, WORKER)
        worker.suspend()
        process.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))  # again, as the two are to meet
        worker.resume()
        eventually(lambda: len(worker.net_connections("unix")) > 1)  # it inherits one
        time.sleep(TICK_SECONDS)
        process.rlimit(psutil.RLIMIT_NOFILE, usual)
        got, wanted = ([x["choices"] for x in frames(r)[:-1]] for r in (answer, undisturbed))
    assert "".join(x["text"] for (x,) in got) == "".join(x["text"] for (x,) in wanted)
    assert (got[-1][0]["finish_reason"], list(tmp_path.iterdir())) == ("length", [])


@pytest.mark.parametrize(
    ("fault", "options", "cause"),
    [
        ("os.kill(os.getpid(), 9)", [], "was ended by signal 9"),
        ("while True: pass", ["--step-timeout", 2], "more than 2 s for a step (--step-timeout)"),
    ],
)
def test_a_request_that_ends_every_worker_fails_alone(
    tiny_model, tmp_path, expected, fault, options, cause
):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_BACKEND.format(fault=fault))
    arguments = [tiny_model("llama"), "--port", 0, *options]
    with (
        started(*arguments, PYTHONPATH=tmp_path, drains_log=True) as (_, url, _),
        clients(url, expected) as wait_for_answers,
    ):
        failed = complete(url, prompt=[7, 8, 9], max_tokens=9, ignore_eos=True)
        wait_for_answers()
    assert (failed.status_code, cause in failed.json()["error"]["message"]) == (500, True)


def test_a_worker_may_die_while_it_is_idle_or_loading(tiny_model, expected):
    with started(tiny_model("llama"), "--port", 0) as (server, url, _):
        for num_kills in range(1, 4):
            eventually(lambda: descendants(server, WORKER))
            descendants(server, WORKER)[0].kill()
            eventually(lambda: metric(url, RESTARTS) == num_kills)  # noqa: B023
        assert requests.get(url + "/health", timeout=PATIENCE).status_code == 200
        assert ask(url, "constrained") == expected["constrained"]


def test_other_weights_never_take_over_an_answer_and_the_server_exits(model_copy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_PAUSES)
    with started(model_copy, "--port", 0, PYTHONPATH=tmp_path) as (server, url, _):
        weights = model_copy / "model.safetensors"
        data = weights.read_bytes()
        weights.unlink()
        weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        descendants(server, WORKER)[0].kill()
        response = complete(url, prompt="x")
        assert server.wait(PATIENCE) == 1
    assert response.status_code == 503
    assert "have changed since they were first read" in response.json()["error"]["message"]


def test_it_recovers_when_the_models_folder_is_back(model_copy, expected):
    def health():
        return requests.get(url + "/health", timeout=PATIENCE).status_code

    with started(model_copy, "--port", 0) as (server, url, _):
        away = model_copy.rename(model_copy.with_name("away"))
        descendants(server, WORKER)[0].kill()
        eventually(lambda: health() == 503)
        away.rename(model_copy)
        assert ask(url, "constrained") == expected["constrained"]
        assert health() == 200


def test_other_arithmetic_never_takes_over_an_answer(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(UPGRADE)
    with started(tiny_model("llama"), "--port", 0, PYTHONPATH=tmp_path) as (server, _, _):
        (tmp_path / "sitecustomize.py.upgraded").touch()
        descendants(server, WORKER)[0].kill()
        assert "was ended by signal 9" in server.stderr.readline()
        assert select.select([server.stderr], [], [], PATIENCE)[0]
        assert "must have one fingerprint, but one's arithmetic" in server.stderr.readline()


def test_a_bar_leaves_the_cursor_visible_since_its_worker_may_be_killed(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal)
    with progress_bar("Loading", 2):
        drawn = terminal.getvalue()
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_server(tiny_model, tmp_path, number):
    scratch = tmp_path / ("longer than a socket's path may be " * 4)
    scratch.mkdir()
    with started(tiny_model("llama"), "--port", 0, "--tp", 2, TMPDIR=scratch) as (server, url, _):
        ask(url, "constrained")
        children = psutil.Process(server.pid).children(recursive=True)
        assert {*descendants(server, WORKER), *descendants(server, RANK)} <= set(children) != set()
        shared = [Path(f"/proc/{child.pid}/maps").read_text() for child in children]
        descendants(server, RANK)[0].suspend()  # so that it could not even notice
        server.send_signal(number)
        eventually(lambda: all(map(is_gone, children)))
    assert not any("/dev/shm" in maps or "SYSV" in maps for maps in shared)
    assert list(scratch.iterdir()) == []


def test_nothing_is_on_disk_even_before_the_worker_has_answered(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    worker = WorkerProcess(600)
    try:
        assert list(tmp_path.iterdir()) == []
        assert worker.socket.poll(1000 * PATIENCE, zmq.POLLOUT)
    finally:
        worker.kill()


def test_a_signal_to_every_process_still_lets_answers_finish(tiny_model, expected):
    """As a service manager sends it."""
    with (
        started(tiny_model("llama"), "--port", 0) as (server, url, _),
        ThreadPoolExecutor() as pool,
    ):
        (worker,) = descendants(server, WORKER)
        worker.suspend()
        answer = pool.submit(ask, url, "sampled")
        eventually(lambda: metric(url, "lockstep_answers_waiting") == 2)
        for process_id in (worker.pid, server.pid):
            os.kill(process_id, signal.SIGTERM)
        worker.resume()
        assert (answer.result(), server.wait(PATIENCE)) == (expected["sampled"], 0)
        assert "starting another" not in server.stderr.read()
