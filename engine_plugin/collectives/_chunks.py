"""Picking a launch configuration for a message, and cutting it into chunks that fit the workspace."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from engine_plugin.collectives._algorithms import Algorithm
from engine_plugin.errors import Unsupported
from engine_plugin.jit import _abi
from engine_plugin.jit._kernel import LaunchConfig
from engine_plugin.runtime._header import Header
from engine_plugin.runtime._launcher import Launcher

# Up to this many threads per SM, each can have the registers to hold a pack from all ranks and all experts.
THREADS_PER_SM = 512
# A control warp's registers count too, which matters in the smallest blocks.
MOST_CONTROL_WARPS = 6
MOST_BLOCKS_PER_SM = 16
# A paced grid takes a quarter of the message at a time, within these bounds. With fewer packs, a PCIe 5
# link idles during the round trips of a row's steps. More measured no faster, and delay the first read.
_FEWEST_PACED_PACKS, _MOST_PACED_PACKS = 8192, 32768


class SizeClass(NamedTuple):
    launch_config: LaunchConfig
    packs_per_sm: float  # it is for messages up to this size


class Cut(NamedTuple):
    """One launch of a message."""

    launch_config: LaunchConfig
    grid: int
    chunk: _abi.Chunk
    header: Header
    counted_bytes: int


def launch_config(
    threads: int, packs: int, blocks_per_row: int = 1, loops: bool = False, control_warp: bool = False
) -> LaunchConfig:
    most = MOST_CONTROL_WARPS if control_warp else MOST_BLOCKS_PER_SM
    blocks_per_sm = min(max(THREADS_PER_SM // threads, 1), most)
    return LaunchConfig(threads, packs, blocks_per_row, blocks_per_sm, loops, control_warp)


def paced(config: LaunchConfig) -> SizeClass:
    """A paced grid is small, so each thread can have twice the registers."""
    return SizeClass(config._replace(blocks_per_sm=max(config.blocks_per_sm // 2, 1)), math.inf)


# For a message with no rows of its own, pushed into Lamport buffers.
PLAIN_PUSH_CLASSES = (
    SizeClass(launch_config(128, 1, control_warp=True), 256),
    SizeClass(launch_config(256, 2, control_warp=True), 1024),
    SizeClass(launch_config(256, 4, loops=True), math.inf),
)


def rows_in_workspace(launcher: Launcher, algorithm: Algorithm, exchange: str, row_packs: int) -> int:
    """The most rows of one launch. `exchange` names the kernel in the error if not even one fits."""
    rows = algorithm.rows_that_fit(launcher.buffer_packs, row_packs, launcher.world)
    if rows < 1:
        raise Unsupported(f"{exchange} cannot fit one row in the workspace; raise workspace_bytes")
    return rows


def cut(
    classes: Sequence[SizeClass],
    sms: int,
    packs: int,
    row_packs: int,
    rows_that_fit: Callable[[int], int],
    header: Header,
    counted_bytes: int,
    is_paced: bool = False,
    most_blocks: int = _abi.MAX_BLOCKS,
) -> Iterator[Cut]:
    """Even an empty message has one chunk, so that the ranks compare their headers.

    It takes the first class that is meant for its size and whose blocks are sure to be resident together. The
    last class takes any size. With a `row_packs` of 0, a row is as wide as a block.
    """
    for config, packs_per_sm in classes:
        width = row_packs or config.threads * config.packs
        rows, blocks = max(-(-packs // width), 1), min(sms * config.blocks_per_sm, most_blocks)
        if packs <= packs_per_sm * sms and (config.loops or rows * config.blocks_per_row <= blocks):
            break
    if is_paced and config.loops:
        at_a_time = min(max(packs // 4, _FEWEST_PACED_PACKS), _MOST_PACED_PACKS)
        blocks = min(blocks, -(-at_a_time // width) * config.blocks_per_row)
    chunks = -(-rows // rows_that_fit(width))
    for number in range(chunks):
        first, end = rows * number // chunks, rows * (number + 1) // chunks
        grid = min(end - first, max(blocks // config.blocks_per_row, 1)) * config.blocks_per_row
        yield Cut(
            config,
            grid,
            _abi.Chunk(packs, first, end - first, rows, grid),
            header._replace(digest=Header.digest_of(header.digest, config, first, end)),
            0 if number else counted_bytes,
        )
