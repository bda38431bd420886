"""The tuner's clock on a GPU: back-to-back calls between events, in a graph or eagerly."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from engine_plugin.collectives.all_reduce._dispatcher import Dispatcher
from engine_plugin.collectives.all_reduce._selftest import NORM_SCALARS
from engine_plugin.tuning._examples import Examples
from engine_plugin.tuning._timer import capture, median_seconds
from engine_plugin.tuning._tuner import Candidate, MakeStopwatch


def stopwatch_for(device: torch.device) -> MakeStopwatch | None:
    """Only a GPU's times mean anything."""
    return GpuStopwatch if device.type == "cuda" else None


class GpuStopwatch:
    def __init__(self, dispatcher: Dispatcher, examples: Examples, rounds: int) -> None:
        self._dispatcher, self._examples, self._rounds = dispatcher, examples, rounds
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
                ("graph", self._dispatcher.context.backend.capture),
                ("registered", self._dispatcher.context.graphs.capture),
            ):
                if not (in_mode := [candidate for candidate in candidates if candidate[0] == mode]):
                    continue
                with surround() as captured:
                    for candidate in in_mode:
                        batches[candidate] = capture(partial(run, candidate[1]), pool)
                if mode == "registered":
                    cleanup.callback(captured.release)  # type: ignore[attr-defined]
            return [
                [self._seconds(batches[c], is_eager=c[0] == "eager") / calls for c in candidates]
                for _ in range(passes)
            ]

    def _seconds(self, batch: Callable[[], None], is_eager: bool) -> float:
        return median_seconds(batch, self._rounds, self._stream, head_start=not is_eager)[0]
