"""The server that is soaked, and what can be seen of it from outside."""

import contextlib
import http.client
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

_PATIENCE_SECONDS = 60


class Usage(NamedTuple):
    memory: float  # MiB, resident and the process's own
    descriptors: int
    threads: int

    @classmethod
    def of(cls, process: psutil.Process) -> "Usage":
        memory = process.memory_info()
        return cls((memory.rss - memory.shared) / 2**20, process.num_fds(), process.num_threads())


class Target:
    def __init__(self, process: psutil.Popen, banner: str) -> None:
        self.server = process
        self.port = int(re.findall(r"listening +http://127.0.0.1:(\d+)", banner)[0])
        self.endpoint = re.findall(r"stream +(tcp://\S+)", banner)[0]

    @property
    def worker(self) -> psutil.Process:
        """Waits for one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for child in self.server.children():
                with contextlib.suppress(psutil.Error):
                    if "lockstep.runtime.workers.main" in child.cmdline():
                        return child
            time.sleep(0.1)
        sys.exit("the server has no worker")

    def metric(self, name: str, **patterns: str) -> float:
        """The sum over those labels that match."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        (family,) = (x for x in text_string_to_metric_families(text) if x.name == name)
        return sum(
            sample.value
            for sample in family.samples
            if all(re.fullmatch(x, sample.labels[label]) for label, x in patterns.items())
        )

    def share_of_a_core(self, seconds: float) -> float:
        """What the server and all its processes use together, during that time."""
        processes = [self.server, *self.server.children(recursive=True)]
        before = sum(sum(x.cpu_times()[:2]) for x in processes)
        time.sleep(seconds)
        return (sum(sum(x.cpu_times()[:2]) for x in processes) - before) / seconds

    def stop(self) -> int:
        self.server.terminate()
        return self.server.wait(_PATIENCE_SECONDS)


@contextlib.contextmanager
def serving(arguments: Sequence[str], log: Path) -> Iterator[Target]:
    command = [sys.executable, "-m", "lockstep", "serve", *arguments]
    command += ["--host", "127.0.0.1", "--port", "0", "--stream-bind", "tcp://127.0.0.1:0"]
    with (
        log.open("w") as file,
        psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=file) as server,
    ):
        try:
            while not re.search("listening .*\n", banner := log.read_text()):
                if server.poll() is not None:
                    sys.exit(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield Target(server, banner)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()
