"""Times work on the device."""

import statistics
import time
from collections.abc import Callable

import torch

IS_GPU = torch.cuda.is_available()  # without one, the figures only show that the code runs
DEVICE = torch.device("cuda" if IS_GPU else "cpu")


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
