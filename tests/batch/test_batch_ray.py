"""`lockstep batch --ray`, which starts Ray only in a network namespace of its own."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from support.batches import LONG, command, mixed_lines, run, write
from support.ray_cluster import HEAD, processes_inside, run_isolated, start_cluster

LINES = mixed_lines(96)
NAME = "--served-model-name", "tiny"


def eventually(condition):
    deadline = time.monotonic() + 300  # Ray is slow to start
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def replicas():
    found = []
    for process in processes_inside():
        with contextlib.suppress(psutil.Error):
            if "lockstep.runtime.workers" in " ".join(process.cmdline()):
                found.append(process.parent())
    return found


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    """From one process."""
    folder = tmp_path_factory.mktemp("whole")
    source = write(folder / "in", LINES)
    assert (
        run(tiny_model("llama"), source, folder / "out", "--threads", 1, *NAME)[0] == 5
    )  # two fail
    return (folder / "out").read_bytes()


def kill_replicas_and_then_the_command(model, folder):
    os.chdir(folder)
    # The long line has a block to itself, so that all before it are written.
    source, target = write("in", [*LINES, LONG]), write(Path("out"), [])
    flags = "--ray", "local", "--replicas", 2, *NAME
    with subprocess.Popen(command(os.path.relpath(model), source, target, *flags)) as process:
        try:
            eventually(lambda: process.poll() is not None or len(replicas()) == 2)
            eventually(lambda: process.poll() is not None or target.stat().st_size > 0)
            assert process.poll() is None
            for replica in (first := replicas()):
                with contextlib.suppress(psutil.NoSuchProcess):  # Ray lets an idle one go
                    replica.kill()
            eventually(lambda: set(replicas()) - set(first))
            eventually(lambda: target.read_bytes().count(b"\n") == len(LINES))
        finally:
            process.kill()
    eventually(lambda: not processes_inside())


def test_replicas_that_die_write_the_bytes_of_one_process(tiny_model, tmp_path, whole):
    run_isolated(kill_replicas_and_then_the_command, tiny_model("llama"), tmp_path)
    assert (tmp_path / "out").read_bytes() == whole


def run_on_a_cluster(commands):
    start_cluster(num_cpus=1)
    outcomes = [run(*arguments, "--ray", HEAD) for arguments in commands]
    eventually(lambda: not replicas())
    assert not any("Traceback" in words for _, words in outcomes), outcomes
    return [(status, words.splitlines()[-1]) for status, words in outcomes]  # after Ray's own


def test_a_cluster_goes_on_with_an_output_or_says_why_it_cannot(tiny_model, tmp_path, whole):
    target = tmp_path / "out"
    target.write_bytes(b"".join(whole.splitlines(keepends=True)[:21])[:-30])
    arguments = [tiny_model("llama"), write(tmp_path / "in", LINES), target]
    refused, resumed = run_isolated(
        run_on_a_cluster, [[*arguments, "--kv-cache-size", "1"], arguments]
    )
    assert (refused[0], resumed[0], target.read_bytes()) == (1, 5, whole)
    assert refused[1].startswith("error: on a replica, kv_cache_size must hold")
    assert resumed[1].startswith(f"error: 96 records in {target}, 20 of them from before;")
