"""A large eager call over host memory, against plain copies of the bytes that it must move."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from benchmarks.peers._contenders import Call
from engine_plugin.cli._ranks import Rank
from engine_plugin.cli.bench._cases import Case, Outputs

CALLS = 21  # In one round.


def plain_copies(x: torch.Tensor) -> Call:
    """This rank copies the message out and another in, both at once. At two ranks, that is the traffic."""
    sent, received = (torch.zeros(x.shape, dtype=x.dtype, pin_memory=True) for _ in range(2))
    target, main, side = torch.empty_like(x), torch.cuda.current_stream(), torch.cuda.Stream()

    def call() -> Outputs:
        side.wait_stream(main)
        with torch.cuda.stream(side):
            sent.copy_(x, non_blocking=True)
        target.copy_(received, non_blocking=True)
        main.wait_stream(side)
        return ()

    return call


def eager_rows(
    rank: Rank, case: Case, calls: Mapping[tuple[str, str], Call], rounds: int
) -> Iterator[dict[str, Any]]:
    """`calls` are by library and variant. They take turns, and each is timed on its slowest rank."""
    results: dict[tuple[str, str], list[list[tuple[float, bool]]]] = {name: [] for name in calls}
    for _ in range(rounds):
        case.change_data()
        for name, call in calls.items():
            results[name].append(rank.gather(_time(rank, case, call)))
    for (library, variant), by_round in results.items():
        us = statistics.median(max(us for us, _ in by_rank) for by_rank in by_round)
        right = all(right for by_rank in by_round for _, right in by_rank)
        yield {"library": library, "variant": variant, "us": us, "right": right}


def _time(rank: Rank, case: Case, call: Call) -> tuple[float, bool]:
    """The mean from a common start. A median would hide that ranks' plain copies take turns on the link."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    rank.settle()
    start.record()
    for _ in range(CALLS):
        outputs = call()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / CALLS, not outputs or case.is_right(outputs, exact=False)
