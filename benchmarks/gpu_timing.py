"""Times work on the device, and measures the card's own limits."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.testing

IS_GPU = torch.cuda.is_available()  # without one, the figures only show that the code runs
DEVICE = torch.device("cuda" if IS_GPU else "cpu")


class Limits(NamedTuple):
    bytes_per_second: float  # the memory's clock rate times its width, which nothing can exceed
    multiplies_per_second: float  # of cuBLAS, in bf16


def seconds_of(launch: Callable[[], object], num_repeats: int = 1) -> float:
    """Returns the median time of one call among so many in a graph, without the host's share."""
    started = time.perf_counter()
    launch()
    if not IS_GPU:
        return time.perf_counter() - started
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(num_repeats):
            launch()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return milliseconds / 1000 / num_repeats


def measure_limits() -> Limits:
    size = 8192 if IS_GPU else 64
    a, b, product = torch.randn(3, size, size, dtype=torch.bfloat16, device=DEVICE)
    return Limits(
        triton.testing.get_dram_gbps() * 1e9 if IS_GPU else 1e9,
        size**3 / seconds_of(lambda: torch.mm(a, b.T, out=product), 4),
    )
