"""The tuner's clock on a GPU: back-to-back calls between events, in a graph or eagerly."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch

from engine_plugin.strategies._dispatcher import Dispatcher
from engine_plugin.strategies._examples import Examples
from engine_plugin.strategies._graphs import Graphs
from engine_plugin.strategies._selftest import NORM_SCALARS
from engine_plugin.strategies._tuner import Candidate

_CYCLES_TO_LAUNCH_A_GRAPH = 200_000


class GpuStopwatch:
    def __init__(self, dispatcher: Dispatcher, graphs: Graphs, examples: Examples, rounds: int) -> None:
        self._dispatcher, self._graphs, self._examples, self._rounds = dispatcher, graphs, examples, rounds
        # The default stream cannot be captured. Any other is kept, since it may be tied to this rank's SMs.
        current = torch.cuda.current_stream(dispatcher.device)
        self._stream = current if current.cuda_stream else torch.cuda.Stream(dispatcher.device)

    def __call__(
        self, kind: str, tokens: int, candidates: Sequence[Candidate], passes: int
    ) -> list[list[float]]:
        with torch.cuda.device(self._dispatcher.device), torch.cuda.stream(self._stream):
            try:
                return self._measure(kind, tokens, candidates, passes)
            finally:
                torch.cuda.empty_cache()

    def _measure(
        self, kind: str, tokens: int, candidates: Sequence[Candidate], passes: int
    ) -> list[list[float]]:
        request, inputs = self._examples.make(kind, tokens)
        calls = 32 if tokens <= 32 else 16 if tokens <= 512 else 4

        def run(strategy: str, times: int = calls) -> None:
            for _ in range(times):
                self._dispatcher.run(request, inputs, NORM_SCALARS, None, strategy)

        for _, strategy in candidates:
            run(strategy, 1)
        self._stream.synchronize()
        batches: dict[Candidate, Callable[[], None]] = {c: partial(run, c[1]) for c in candidates}
        pool = torch.cuda.graph_pool_handle()
        with ExitStack() as cleanup:
            for mode, surround in (
                ("graph", self._dispatcher.backend.capture),
                ("registered", self._graphs.capture),
            ):
                if not (in_mode := [candidate for candidate in candidates if candidate[0] == mode]):
                    continue
                with surround() as captured:
                    for candidate in in_mode:
                        graph = torch.cuda.CUDAGraph()
                        graph.capture_begin(pool, capture_error_mode="thread_local")
                        try:
                            run(candidate[1])
                        finally:
                            graph.capture_end()
                        batches[candidate] = graph.replay
                if mode == "registered":
                    cleanup.callback(captured.release)  # type: ignore[attr-defined]
            return [
                [self._seconds(batches[c], is_eager=c[0] == "eager") / calls for c in candidates]
                for _ in range(passes)
            ]

    def _seconds(self, batch: Callable[[], None], is_eager: bool) -> float:
        # The first batch only brings the ranks into step.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(self._rounds + 1)]
        if not is_eager:
            # A graph of small calls can take longer to launch than to run, so the host gets a head start.
            torch.cuda._sleep(_CYCLES_TO_LAUNCH_A_GRAPH * len(marks))
        for mark in marks:
            batch()
            mark.record(self._stream)
        self._stream.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))) / 1e3
