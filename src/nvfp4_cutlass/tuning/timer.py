"""Times GPU calls with a cold L2 cache and no host overhead."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch

from ..kernels.base.call import BYTES_PER_WEIGHT, Problem
from ..runtime.memory import ceil_div

Name = TypeVar("Name")

_COLD_BYTES = 300_000_000  # several times any L2 cache
_MOST_COPIES = 256


def weight_bytes(problem: Problem) -> int:
    p = problem
    rows = p.weight_rows + p.n if p.top_k else p.n
    return int((p.groups or p.batch) * rows * p.k * BYTES_PER_WEIGHT[p.weights])


def copies_for(size: int) -> int:
    """Returns how many copies of the weights to rotate through, so that none is still in L2."""
    return min(_MOST_COPIES, max(2, ceil_div(_COLD_BYTES, size)))


def _capture(
    calls: Iterable[Callable[[int], object]], count: int
) -> Iterator[torch.cuda.CUDAGraph]:
    """Yields for each call a graph of call(0), ..., call(count - 1). They share scratch memory."""
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    for call in calls:
        call(0)  # compiles and loads
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also empty the allocator's cache, which takes far longer.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin(pool)
            try:
                for index in range(count):
                    call(index)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        yield graph


def time_calls(
    contenders: Mapping[Name, Callable[[int], object]], count: int, rounds: int = 9
) -> dict[Name, float]:
    """Returns each contender's median microseconds for a call, over indices 0 to count - 1.

    Contenders take turns and rest for as long as they ran, because a GPU under sustained load
    lowers its clock.
    """
    graphs = dict(zip(contenders, _capture(contenders.values(), count), strict=True))
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(rounds):
        for name, graph in graphs.items():
            # The first replay keeps the GPU busy while the host queues the one that is timed.
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            milliseconds = start.elapsed_time(end)
            samples[name].append(milliseconds * 1e3 / count)
            time.sleep(2 * milliseconds / 1e3)
    for graph in graphs.values():
        graph.reset()
    # Nothing reuses a dead graph's memory, and a capture that runs short cannot free it.
    torch.cuda.empty_cache()
    return {name: statistics.median(times) for name, times in samples.items()}
