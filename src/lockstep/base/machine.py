"""Finds how many threads, how much memory and which instruction sets this process may use."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from lockstep import _native
from lockstep.base.checks import shown
from lockstep.base.errors import OptionError


def choose_isa(wanted: str | None) -> str:
    is_name = isinstance(wanted, str) and wanted.isascii()
    available = _native.available_isas(str(wanted) if is_name else "")
    if wanted is None:
        return available[-1]
    if wanted not in available:
        raise OptionError(
            f"isa must be one of {', '.join(available)} on this CPU, not {shown(wanted)}"
        )
    return wanted


def default_num_threads(root: Path = Path("/")) -> int:
    """Returns the physical cores in the affinity mask, or the cgroup's quota if that is less.

    A thread beyond the quota gets the whole group throttled, and the others then wait for it.
    """
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    cores = {
        _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    limits = [len(cores)]
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or version_1).partition(" ")
        if quota.isdigit() and period.isdigit():
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def has_usable_gpus(count: int) -> bool:
    """Another process asks, so that this one neither loads torch nor holds a card."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    code = "from lockstep.backends.cuda.device import Device\n"
    code += f"exit(Device(0, {count}).place.type != 'cuda')"
    return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True).returncode == 0


def numa_nodes(root: Path = Path("/")) -> dict[int, set[int]]:
    """Returns the CPUs that this thread may use, by each NUMA node that has any."""
    allowed, nodes = os.sched_getaffinity(0), {}
    for path in sorted((root / "sys/devices/system/node").glob("node[0-9]*/cpulist")):
        runs = [[*map(int, run.split("-"))] for run in _read(path).split(",") if run]
        if cpus := allowed & {cpu for run in runs for cpu in range(run[0], run[-1] + 1)}:
            nodes[int(path.parent.name.removeprefix("node"))] = cpus
    return nodes


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that can be had without swapping or passing the cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # Cached files count as usage too, but the kernel drops them when it must.
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            limits.append(int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(0, min(limits))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of those above it, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
