"""The GPU timer of the tuner and the benchmarks: back-to-back runs between events, eager or in a graph."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import torch

from engine_plugin.common._torch import spin_gpu

_T = TypeVar("_T")
_CYCLES_PER_GRAPH_LAUNCH = 200_000


def capture(run: Callable[[], _T], pool: Any = None) -> Callable[[], _T]:
    """Record `run` in a CUDA graph. The function returned replays it, and returns the graph's outputs."""
    # torch.cuda.graph would move to a stream of its own, and so off this rank's SMs.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        outputs = run()
    finally:
        graph.capture_end()

    def replay() -> _T:
        graph.replay()
        return outputs

    return replay


def median_seconds(
    run: Callable[[], _T], rounds: int, stream: torch.cuda.Stream | None = None, head_start: bool = False
) -> tuple[float, _T]:
    """The median time of `rounds` runs, and the last one's outputs. An untimed run first aligns the ranks.

    Args:
        stream: The current stream, if the caller has it. That makes recording an event quicker.
        head_start: Stall the GPU first, for a graph that may take longer to launch than to run.
    """
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    if head_start:
        spin_gpu(_CYCLES_PER_GRAPH_LAUNCH * len(marks))
    for mark in marks:
        outputs = run()
        mark.record(stream)
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks)) / 1e3, outputs
