"""A rank's place among the processes that share a model, each with its own card.

Orders and figures travel over socket pairs, and tensors through torch.distributed. The ranks find
each other through a file, and whatever listens does so on the loopback interface.
"""

import contextlib
import datetime
import os
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import torch
from torch import Tensor, distributed

from lockstep.backends.cuda.device import Device
from lockstep.engine.limits import MAX_RUNNING

_NCCL_SETTINGS = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
_PATIENCE = datetime.timedelta(minutes=10)  # for a rank that is still compiling
_EXIT_SECONDS = 2  # from a broken link to the news of how the rank ended


class Team:
    def __init__(self, rank: int = 0, size: int = 1, links: Sequence[Connection] = ()) -> None:
        """The first rank has a link to each of the others, and they have one to it."""
        self.rank, self.size, self._links = rank, size, links
        self.device = Device(rank, size)
        self.why_lost: str | None = None
        self._is_lost = threading.Event()
        self._group: Any = None
        self._gather_bytes = 0
        self._shares: Tensor  # this rank's, and then all of them
        self._picks = self.device.zeros(MAX_RUNNING, dtype=torch.int32)

    def connect(self, meeting_place: int) -> None:
        """Takes the descriptor of a file that all ranks have."""
        self.collect(0)  # a rank that failed to start is noticed here at once
        store = distributed.FileStore(f"/proc/self/fd/{meeting_place}", self.size)
        if self.device.place.type == "cuda":
            os.environ.update(_NCCL_SETTINGS)
            kind = distributed.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = distributed.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = _PATIENCE
        self._group = kind(store, self.rank, self.size, options)
        self.broadcast(self._picks, 1)  # NCCL takes its memory at the first use

    def tell(self, message: object) -> None:
        if self._links:
            data = msgspec.msgpack.encode(message)
            for link in self._links:
                link.send_bytes(data)

    def hear(self) -> bytes:
        return self._links[0].recv_bytes()

    def collect(self, value: Any) -> list[Any]:
        """Returns each rank's value, once all have given theirs."""
        if self.rank:
            self.tell(value)
            return msgspec.msgpack.decode(self.hear(), type=list)
        values = [value, *(msgspec.msgpack.decode(link.recv_bytes()) for link in self._links)]
        self.tell(values)
        return values

    def broadcast(self, picks: Tensor | None, count: int) -> Tensor:
        """Returns the first rank's picks."""
        tokens = (self._picks if picks is None else picks)[:count]
        if self._group:
            self._group.broadcast([tokens]).wait()
        return tokens

    def plan_gather(
        self, own: range, max_rows: int, dtype: torch.dtype
    ) -> Callable[[Tensor], None]:
        """Returns a function that fills in the columns that other ranks computed."""
        bounds = self.collect([own.start, own.stop])
        widest = max(stop - start for start, stop in bounds)
        self._gather_bytes = max(self._gather_bytes, max_rows * widest * 4)

        def gather(rows: Tensor) -> None:
            size = len(rows) * widest * dtype.itemsize
            sent = self._shares[:size]
            received = self._shares[self._gather_bytes :][: self.size * size]
            sent.view(dtype).view(-1, widest)[:, : len(own)] = rows[:, own.start : own.stop]
            self._group._allgather_base(received, sent).wait()
            shares = received.view(dtype).view(self.size, -1, widest)
            for rank, (start, stop) in enumerate(bounds):
                if rank != self.rank:
                    rows[:, start:stop] = shares[rank, :, : stop - start]

        return gather

    def take_gather_buffers(self) -> None:
        self._shares = self.device.zeros((1 + self.size) * self._gather_bytes, dtype=torch.uint8)

    def abandon(self, why: str) -> None:
        """Stops NCCL from waiting for a rank that has gone. Any thread may call it."""
        self.why_lost = self.why_lost or why
        self._is_lost.set()
        if self._group and self.device.place.type == "cuda":
            with contextlib.suppress(RuntimeError):
                self._group.abort()

    def find_loss(self) -> str | None:
        """Returns why a rank was lost, if one was. It waits briefly for that news."""
        self._is_lost.wait(_EXIT_SECONDS if self.size > 1 else 0)
        return self.why_lost
