"""Every kind of child process is ended when it stands still, and no request is blamed for that."""

import os
import signal
import threading

import psutil
import pytest

from lockstep import LLM, GenerationError, SamplingParams
from lockstep.base import processes
from lockstep.base.errors import BackendLostError
from lockstep.text.grammars import trial
from support.serving import eventually


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(processes, "STILL_SECONDS", 1)


def follows(server, word, padding=0):
    """A long grammar fills the pipe to the helper, so that even sending it waits."""
    lark = f'start: "{word}"\n//' + " " * padding
    answer = server.post("/v1/completions", prompt="a", structured_outputs={"grammar": lark})
    return answer.json()["choices"][0]["text"] == word


@pytest.mark.parametrize("padding", [0, 250_000])
def test_a_stopped_grammar_helper_is_replaced(server, padding):
    assert follows(server, f"a{padding}")
    os.kill(stopped := trial._idle[-1].child.pid, signal.SIGSTOP)
    assert follows(server, f"b{padding}", padding)
    assert not psutil.pid_exists(stopped)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_helper_that_is_killed_in_a_job_is_not_blamed_on_the_grammar(server, number):
    assert follows(server, f"a{number}")
    helper = psutil.Process(trial._idle[-1].child.pid)
    helper.suspend()
    num_idle = len(trial._idle)

    def kill():
        eventually(lambda: len(trial._idle) < num_idle)
        helper.send_signal(number)
        if number != signal.SIGKILL:
            helper.resume()

    threading.Thread(target=kill).start()
    assert follows(server, f"b{number}")


def test_without_any_helper_the_server_is_unavailable(server, monkeypatch):
    def refuse(*_, **__):
        raise BackendLostError("cannot start a process: no memory")

    monkeypatch.setattr(trial, "_idle", [])
    monkeypatch.setattr(trial, "Child", refuse)
    assert server.post("/v1/completions", prompt="a", guided_regex="unseen").status_code == 503


def test_a_stopped_rank_fails_the_call_and_does_not_hang_it(tiny_model):
    before = set(psutil.Process().children())
    with LLM(tiny_model("llama"), tp=2, threads=2) as llm:
        (rank,) = set(psutil.Process().children()) - before
        rank.suspend()
        with pytest.raises(GenerationError, match="rank 1 stood still"):
            llm.generate("The", SamplingParams(max_tokens=2))
