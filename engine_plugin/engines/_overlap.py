"""From how many tokens an engine splits a step in two, so that one half computes while the other sums.

Halves make smaller GEMMs and twice the launches, so small steps lose, and over a fast link all may.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch

from engine_plugin.communicator import Communicator
from engine_plugin.engines._options import EngineOptions
from engine_plugin.tuning._timer import median_seconds

UNMEASURED_MIN_TOKENS = 1024

_FEWEST_TIMED, _MOST_TIMED = 128, 8192  # tokens
_LEAST_SPEED_UP = 1.03  # more than the timer's noise
_ROUNDS = 3
_RESOLUTION = 0.05  # of the threshold

Step = Callable[[int, bool], object]  # takes a count of tokens, and whether to split them
Clock = Callable[[Callable[[], object]], float]  # the seconds that one call of its argument takes


def clock_for(device: torch.device) -> Clock | None:
    """Only a GPU's times mean anything."""
    return (lambda run: median_seconds(run, _ROUNDS)[0]) if device.type == "cuda" else None


def choose_min_tokens(
    communicator: Communicator, options: EngineOptions, step: Step, max_tokens: int, logger: logging.Logger
) -> int | None:
    """Collective. The same answer on all ranks, which is None if no step should be split. Rank 0 logs it.

    Args:
        step: Collective. Runs the engine's work for that many tokens, as it would while serving.
        max_tokens: The most tokens in one step.
    """
    tokens: int | None
    if options.overlap_min_tokens is not None:
        tokens, basis = options.overlap_min_tokens, "set by overlap_min_tokens"
    # Splitting changes how GEMMs round, so a timing would let results differ from one start to the next.
    elif options.deterministic or (clock := clock_for(communicator.device)) is None:
        tokens, basis = UNMEASURED_MIN_TOKENS, "not measured"
    else:
        tokens, speed_ups = _measure(communicator, step, max_tokens, clock)
        basis = "measured: " + ", ".join(f"{gain:.2f}x at {size}" for size, gain in sorted(speed_ups.items()))
    if tokens is not None and tokens > max_tokens:
        tokens, basis = None, f"a step has at most {max_tokens} tokens, and the threshold is {tokens}"
    if communicator.rank == 0:
        split = "no step" if tokens is None else f"steps of {tokens} tokens or more"
        logger.info("tpfuse: overlap splits %s (%s)", split, basis)
    return tokens


def _measure(
    communicator: Communicator, step: Step, max_tokens: int, clock: Clock
) -> tuple[int | None, dict[int, float]]:
    """Halves the largest step until splitting loses, and then bisects. Also returns each size's speed-up."""
    speed_ups: dict[int, float] = {}

    def wins(tokens: int) -> bool:
        own = [clock(partial(step, tokens, split)) for split in (False, True)]
        whole, halves = map(max, zip(*communicator._endpoint.bootstrap.gather(own), strict=True))
        speed_ups[tokens] = whole / halves
        return speed_ups[tokens] >= _LEAST_SPEED_UP

    tokens = min(max_tokens, _MOST_TIMED)
    if not wins(tokens):
        return None, speed_ups
    losing = None
    while True:
        fewer = tokens // 2 if losing is None else (losing + tokens) // 2
        if fewer < _FEWEST_TIMED or tokens - fewer < max(tokens * _RESOLUTION, 2):
            return tokens, speed_ups
        tokens, losing = (fewer, losing) if wins(fewer) else (tokens, fewer)


def suggest_overlap(communicator: Communicator, logger: logging.Logger) -> None:
    """Rank 0 logs a line if the link is slow. Call it where overlap is off, and the engine would allow it."""
    if communicator.rank != 0 or (paths := communicator._endpoint.connection.paths) is None:
        return
    if paths.topology.in_host_memory or paths.topology.kind in ("pcie", "none"):
        logger.info(
            "tpfuse: not all of these GPUs are joined by NVLink, so long prompts wait for the link. "
            'The option "overlap": true runs their allreduces beside compute, where that is faster.'
        )
