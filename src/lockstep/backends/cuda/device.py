"""The card that a rank runs on or, with TRITON_INTERPRET=1, the CPU in its place."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels.launching import IS_INTERPRETED
from lockstep.base import machine
from lockstep.base.errors import OptionError

_LEAST_CAPABILITY = (8, 0)


class Device:
    def __init__(self, rank: int = 0, num_ranks: int = 1) -> None:
        self.place = torch.device("cpu")
        self.name, self.architecture = "Triton's interpreter", "interpreter"
        if IS_INTERPRETED:
            return
        if (count := torch.cuda.device_count()) == 0:
            raise OptionError(f"device is cuda, but torch {torch.__version__} sees no GPU")
        if count < num_ranks:
            cards = "1 GPU" if count == 1 else f"{count} GPUs"
            raise OptionError(f"tp is {num_ranks}, but torch sees {cards}")
        self.place = torch.device("cuda", rank)
        torch.cuda.set_device(self.place)
        capability = torch.cuda.get_device_capability()
        self.name, self.architecture = torch.cuda.get_device_name(), "sm_{}{}".format(*capability)
        if capability < _LEAST_CAPABILITY:
            raise OptionError(f"device cuda needs sm_80 or later, and {self.name} is older")
        shared = torch.cuda.get_device_properties(self.place).shared_memory_per_block_optin
        tiles.CARD = tiles.Card(10 * capability[0] + capability[1], shared)

    def free_bytes(self) -> int:
        if IS_INTERPRETED:
            return machine.available_memory()
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(self.place)[0])

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def copy_of(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.place)

    def upload(self, array: NDArray[Any], target: torch.Tensor) -> None:
        """Copies without waiting. torch keeps the pinned copy until the device has read it."""
        source = torch.from_numpy(array)
        staged = source if IS_INTERPRETED else source.pin_memory()
        target[: len(array)].copy_(staged, non_blocking=True)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays `work`, which has run before and allocates nothing."""
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # freeing an earlier model's graph would spoil the capture
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                work()
        finally:
            if was_collecting:
                gc.enable()
        return lambda: graph.replay()

    def wait(self) -> None:
        if not IS_INTERPRETED:
            torch.cuda.current_stream(self.place).synchronize()

    def is_broken(self) -> bool:
        """Returns whether a kernel has faulted, after which every call of the process fails."""
        try:
            self.wait()
        except RuntimeError:
            return True
        return False
