"""The strategies that are one kernel. Each one's protocol is in csrc/exchange/, under the same name."""

from collections.abc import Callable
from typing import NamedTuple

from engine_plugin._formats import round_up
from engine_plugin.kernels._spec import WARP

BACKEND = "backend"
LOCAL = "none"  # the kernel with no exchange, which runs around the backend


class Exchange(NamedTuple):
    pulls: bool
    # How many rows fit in one buffer, from the buffer's packs, a row's packs and the number of ranks.
    rows_that_fit: Callable[[int, int, int], int]


def _one_copy(buffer: int, row: int, world: int) -> int:
    return buffer // row


def _a_copy_for_each_rank(buffer: int, row: int, world: int) -> int:
    return buffer // (round_up(row, WARP) * world)


def _two_halves_of_whole_spans(buffer: int, row: int, world: int) -> int:
    return (buffer // 2 - world * WARP) // round_up(row, WARP)


EXCHANGES = {
    "one_shot_push": Exchange(pulls=False, rows_that_fit=_a_copy_for_each_rank),
    "two_shot_push": Exchange(pulls=False, rows_that_fit=_two_halves_of_whole_spans),
    "one_shot_pull": Exchange(pulls=True, rows_that_fit=_one_copy),
    "two_shot_pull": Exchange(pulls=True, rows_that_fit=_one_copy),
}
STRATEGIES = (*EXCHANGES, BACKEND)
