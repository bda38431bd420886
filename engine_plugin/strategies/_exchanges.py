"""The strategies that are one kernel. Each one's protocol is in csrc/exchange/, under the same name."""

from collections.abc import Callable
from typing import NamedTuple

from engine_plugin._formats import round_up
from engine_plugin.kernels._kernel import WARP

BACKEND = "backend"
HIERARCHICAL = "hierarchical"
COMPRESSED = "compressed"
LOCAL = "none"  # the kernel with no exchange, which runs around the backend


class Exchange(NamedTuple):
    # How many rows fit in one buffer, from the buffer's packs, a row's packs and the number of ranks.
    rows_that_fit: Callable[[int, int, int], int]
    has_barrier: bool = False  # flags guard its data, which is otherwise its own flag
    pulls: bool = False  # it can read the peers' inputs in place
    multicasts: bool = False
    exact: bool = True


def _one_copy(buffer: int, row: int, world: int) -> int:
    return buffer // row


def _a_copy_for_each_rank(buffer: int, row: int, world: int) -> int:
    return buffer // (round_up(row, WARP) * world)


def _two_halves_of_whole_spans(buffer: int, row: int, world: int) -> int:
    return (buffer // 2 - world * WARP) // round_up(row, WARP)


EXCHANGES = {
    "one_shot_push": Exchange(_a_copy_for_each_rank),
    "two_shot_push": Exchange(_two_halves_of_whole_spans),
    "one_shot_pull": Exchange(_one_copy, has_barrier=True, pulls=True),
    "two_shot_pull": Exchange(_one_copy, has_barrier=True, pulls=True),
    "multicast_push": Exchange(_a_copy_for_each_rank, multicasts=True),
    "switch_reduce": Exchange(_one_copy, has_barrier=True, multicasts=True, exact=False),
    COMPRESSED: Exchange(_two_halves_of_whole_spans, has_barrier=True, exact=False),
}
STRATEGIES = (*EXCHANGES, HIERARCHICAL, BACKEND)

# All-gather and reduce-scatter. They are one-shot pushes, and are admitted and counted with that strategy.
SHARD_STRATEGY = "one_shot_push"


def usable_exchanges(
    multicast: bool = False, compression: bool = False, only_exact: bool = False
) -> tuple[str, ...]:
    return tuple(
        name
        for name, exchange in EXCHANGES.items()
        if (multicast or not exchange.multicasts)
        and (compression or name != COMPRESSED)
        and (exchange.exact or not only_exact)
    )
