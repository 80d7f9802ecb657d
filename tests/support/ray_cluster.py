"""Runs the part of a test that starts Ray, in a network namespace that has only loopback.

Ray listens on all interfaces, and asks cloud metadata addresses unless its HOME holds
ray_bootstrap_config.yaml. So no test may start it in any other way.
"""

import contextlib
import ctypes
import fcntl
import importlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HEAD = "127.0.0.1:6379"

_TIMEOUT = 900  # seconds
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_CHILD_SUBREAPER = 36


def run_isolated(function, *arguments):
    """Calls a module's function in a new process there. Arguments and result travel as JSON.

    Paths arrive as strings. Whatever the function leaves running is killed.
    """
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    assert shutil.which("unshare"), "Ray's tests need unshare, from util-linux"
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True, check=False)
    assert trial.returncode == 0, f"Ray's tests need a network namespace: {trial.stderr}"
    # Not under TMPDIR, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Ray's many processes do little but import, and the collector finds nothing in that.
        Path(home, "sitecustomize.py").write_text("import gc; gc.set_threshold(100_000)")
        variables = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or they starve on a busy machine
            "PYTHONPATH": os.pathsep.join([home, *filter(None, sys.path)]),
        }
        call = [_network_of(os.getpid()), function.__module__, function.__name__, arguments]
        command = [*unshare, sys.executable, "-m", __name__, json.dumps(call, default=os.fspath)]
        with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL) as process:
            try:
                status = process.wait(_TIMEOUT)
            finally:
                process.terminate()
        assert status == 0, f"{function.__name__} failed; see the captured output"
        return json.loads(Path(home, "result.json").read_text())


def start_cluster(num_cpus):
    """For the isolated function: a head at HEAD, without the processes that Lockstep never uses."""
    head = f"start --head --num-cpus={num_cpus} --object-store-memory=100000000"
    head += " --include-dashboard=false --include-log-monitor=false --no-monitor"
    for line in ("get-auth-token --generate", head):  # the token goes into the private HOME
        command = [sys.executable, "-m", "ray.scripts.scripts", *line.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def processes_inside():
    """For the isolated function: all that it started, and they in turn, that are still alive."""
    found = []
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _network_of(process_id):
    return str(Path(f"/proc/{process_id}/ns/net").readlink())


def _main(outer_network, module, name, arguments):
    assert _network_of(os.getpid()) != outer_network, "this is not a new network namespace"
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    assert [name for name, x in psutil.net_if_stats().items() if "up" in x.flags] == ["lo"]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # orphans stay in sight
    if (child := os.fork()) == 0:
        result = getattr(importlib.import_module(module), name)(*arguments)
        Path.home().joinpath("result.json").write_text(json.dumps(result))
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("timed out"))
    try:
        # As init would: Ray's workers take a zombie for a living raylet.
        while (ended := os.wait())[0] != child:
            pass
        sys.exit(os.waitstatus_to_exitcode(ended[1]))
    finally:
        while left := psutil.Process().children(recursive=True):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            os.wait()


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
