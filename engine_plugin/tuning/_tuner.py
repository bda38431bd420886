"""Timing the admitted strategies and the backend, and making a plan of the winners."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, product
from typing import Protocol

import torch

from engine_plugin.collectives._algorithms import ALGORITHMS, BACKEND
from engine_plugin.collectives.all_reduce._dispatcher import Dispatcher
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.tuning._examples import HIDDEN, Examples
from engine_plugin.tuning._plan import KINDS, MODES, Plan, Rules

Candidate = tuple[str, str]  # a mode and a strategy
Progress = Callable[[int, int], None]
_Times = Mapping[str, float]  # at one size, by strategy

_ROW_BYTES = HIDDEN * torch.bfloat16.itemsize
_QUICK_TOKENS = tuple(2**power for power in range(13))  # 8 KiB to 32 MiB
# To 128 MiB. They are even, so that the stopwatch can pair them into wide rows.
_THOROUGH_TOKENS = (1, *sorted({2 * round(2 ** (power / 2)) for power in range(27)}))
# A strategy keeps the next size unless another is this much faster, so that noise does not fragment the plan.
_MARGIN = 1.02
# A disturbance only ever adds time, and one that decided a size would stay in the cached plan.
_PASSES = 2
# A one-shot this many times slower than its two-shot is no longer timed: larger messages only widen the gap.
_PRUNING_RATIO = 2.0
_TWO_SHOT = {
    row.has_barrier: row.name for row in ALGORITHMS.values() if row.hops == 2 and row.needs == "peer memory"
}
_TWO_SHOT_OF = {row.name: _TWO_SHOT[row.has_barrier] for row in ALGORITHMS.values() if row.hops == 1}


class Stopwatch(Protocol):
    def __call__(
        self, kind: str, tokens: int, candidates: Sequence[Candidate], passes: int
    ) -> list[list[float]]:
        """Collective. This rank's seconds per call: for each pass, for each candidate."""


MakeStopwatch = Callable[[Dispatcher, Examples, int], Stopwatch]  # the last is the number of rounds


def scratch_bytes(thorough: bool) -> int:
    """Enough for the inputs and outputs of the largest call, eager and in graphs."""
    return 24 * (_THOROUGH_TOKENS if thorough else _QUICK_TOKENS)[-1] * _ROW_BYTES


def tune(
    bootstrap: Bootstrap,
    stopwatch: Stopwatch,
    strategies: Mapping[str, Sequence[str]],
    topology: str,
    thorough: bool = False,
    progress: Progress | None = None,
) -> Plan:
    """Collective. `strategies` says which may run in each mode. All ranks get the same times and plan."""
    sizes = _THOROUGH_TOKENS if thorough else _QUICK_TOKENS

    def best_pass(kind: str, tokens: int, candidates: list[Candidate]) -> dict[Candidate, float]:
        by_rank = bootstrap.exchange("tuning", lambda: stopwatch(kind, tokens, candidates, _PASSES))
        on_slowest_rank = torch.tensor(by_rank, dtype=torch.float64, device="cpu").amax(0)
        return dict(zip(candidates, on_slowest_rank.amin(0).tolist(), strict=True))

    def eagerly(kind: str, tokens: int, in_graph: _Times) -> _Times:
        """Our kernels all cost the host the same, which would hide their differences. So one is timed."""
        kernels = {name: time for name, time in in_graph.items() if name != BACKEND}
        if BACKEND not in strategies["eager"]:
            return kernels
        best = min(kernels, key=kernels.__getitem__)
        ours, theirs = best_pass(kind, tokens, [("eager", best), ("eager", BACKEND)]).values()
        return {name: time * ours / kernels[best] for name, time in kernels.items()} | {BACKEND: theirs}

    # The peers never read experts' rows in place.
    captured = {
        kind: ("graph", "registered") if strategies["registered"] and kind != "moe" else ("graph",)
        for kind in KINDS
    }
    timings: dict[tuple[str, str], list[_Times]] = defaultdict(list)
    for kind_number, kind in enumerate(KINDS):
        running = [(mode, name) for mode in captured[kind] for name in strategies[mode]]
        for size_number, tokens in enumerate(sizes):
            # Registration changes nothing for a push or the backend, so those are timed once.
            same_as = {
                c: c if c[1] in ALGORITHMS and ALGORITHMS[c[1]].reads_in_place else ("graph", c[1])
                for c in running
            }
            measured = best_pass(kind, tokens, list(dict.fromkeys(same_as.values())))
            times = {candidate: measured[timed] for candidate, timed in same_as.items()}
            for mode in captured[kind]:
                timings[kind, mode].append({c[1]: time for c, time in times.items() if c[0] == mode})
            timings[kind, "eager"].append(eagerly(kind, tokens, timings[kind, "graph"][-1]))
            running = [c for c in running if not _is_pruned(c, times)]
            if progress is not None:
                progress(kind_number * len(sizes) + size_number + 1, len(KINDS) * len(sizes))
    rules = {
        (kind, mode): _rules(sizes, timings[kind, mode] or timings[kind, "graph"])
        for kind, mode in product(KINDS, MODES)
    }
    return Plan(bootstrap.size, topology, rules)


def _winner(times: _Times, last_winner: str | None) -> str:
    def with_margin(name: str) -> float:
        return times[name] / (_MARGIN if name == last_winner else 1)

    return min(times, key=with_margin)


def _is_pruned(candidate: Candidate, times: Mapping[Candidate, float]) -> bool:
    mode, name = candidate
    two_shot = times.get((mode, _TWO_SHOT_OF.get(name, "")), math.inf)
    return times[candidate] > _PRUNING_RATIO * two_shot


def _rules(sizes: Sequence[int], timings: Sequence[_Times]) -> Rules:
    """A winner serves up to where its times, joined by a straight line, cross those of the next winner."""
    rules, winner = [], _winner(timings[0], None)
    for (small, at_small), (large, at_large) in pairwise(zip(sizes, timings, strict=True)):
        if (successor := _winner(at_large, winner)) != winner:
            lead = max(at_small[successor] - at_small[winner], 0)
            lag = at_large[winner] - at_large[successor]
            tokens = small + (large - small) * lead / (lead + lag)
            rules.append((tokens * _ROW_BYTES // 1024 * 1024, winner))
            winner = successor
    return (*rules, (math.inf, winner))
