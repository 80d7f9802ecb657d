"""Threads and memory follow what the process may use, and an idle pool sleeps."""

import os
import re
import time
from pathlib import Path

import pytest

from lockstep import LLM, SamplingParams, _native
from lockstep.backends.cpu import self_check
from lockstep.base.machine import available_memory, default_num_threads

V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "5:memory:/app\n3:cpu,cpuacct:/app\n"}


def make_root(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith(("proc", "sys")) else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (
            {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": "0,4" for i in (0, 4)},
            7,
        ),
        (V2 | {"pod/app/cpu.max": "max 100000\n"}, 8),
        (V2 | {"pod/app/cpu.max": "350000 100000\n"}, 3),
        (V2 | {"pod/app/cpu.max": "50000 100000\n"}, 1),
        (V2 | {"pod/app/cpu.max": "600000 100000\n", "pod/cpu.max": "200000 100000\n"}, 2),
        (V2 | {"cpu.max": "400000 100000\n"}, 4),
        (V1 | {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        (V1 | {"cpu/app/cpu.cfs_quota_us": "-1\n", "cpu/app/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_follow_affinity_cores_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert default_num_threads(make_root(tmp_path, files)) == expected


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"pod/memory.max": "9000\n", "pod/memory.stat": "anon 2000\nfile 6000\n"},
        V1
        | {
            "memory/app/memory.limit_in_bytes": "9000\n",
            "memory/app/memory.stat": "total_rss 2000",
        },
    ],
)
def test_memory_follows_the_cgroups_limit(tmp_path, files):
    assert available_memory(make_root(tmp_path, files)) == 7000


@pytest.mark.parametrize("cache", [_native.Format.f16, _native.Format.q8])
def test_kernels_that_differ_from_the_reference_are_passed_over(monkeypatch, caplog, cache):
    *others, best = _native.available_isas()
    formats = frozenset(_native.Format)
    assert self_check.best_sound_isa(best, formats, cache) == best
    # Either would hide a difference.
    assert not re.search("nan|inf", self_check._outcome("scalar", formats, cache))
    outcome = self_check._outcome
    monkeypatch.setattr(
        self_check, "_outcome", lambda isa, *rest: outcome(isa, *rest) + "!" * (isa == best)
    )
    assert self_check.best_sound_isa(best, formats, cache) == (others or [best])[-1]
    assert (f"the {best} kernels differ" in caplog.text) == bool(others)


def test_nothing_after_the_chosen_set_is_listed_since_that_would_ask_for_amx(
    tiny_model, monkeypatch
):
    real, listed = _native.available_isas, set()
    assert [real(name) for name in real()] == [real()[: i + 1] for i in range(len(real()))]
    monkeypatch.setattr(_native, "available_isas", lambda *x: listed.update(real(*x)) or real(*x))
    LLM(tiny_model("llama"), isa="scalar").close()
    assert listed == {"scalar"}


def test_an_idle_pool_sleeps_and_a_closed_one_is_gone(tiny_model):
    tasks = Path("/proc/self/task")

    def comes_true(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    def state_of(task):
        return (task / "stat").read_text().rpartition(")")[2].split()[0]

    folder = tiny_model("llama")
    before = set(tasks.iterdir())
    with LLM(folder, threads=4) as llm:
        ours = set(tasks.iterdir()) - before
        assert len(ours) == 4  # the engine's thread and three workers
        llm.generate([5, 6], SamplingParams(max_tokens=5))
        assert comes_true(lambda: {state_of(task) for task in ours} == {"S"})
    assert comes_true(lambda: not any(task.exists() for task in ours))
