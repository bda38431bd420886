"""The kernels of all-gather and reduce-scatter, and their launches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from engine_plugin.collectives._algorithms import ALGORITHMS, SHARD_STRATEGY
from engine_plugin.collectives._chunks import (
    PLAIN_PUSH_CLASSES,
    SizeClass,
    cut,
    launch_config,
    rows_in_workspace,
)
from engine_plugin.jit import _abi
from engine_plugin.jit._kernel import DTYPES, Kernel, LaunchConfig, class_name, entry_point
from engine_plugin.runtime._header import Header
from engine_plugin.runtime._launcher import Launcher

GATHER, SCATTER = "all_gather", "reduce_scatter"

_SIZE_CLASSES = {
    "gather_push": PLAIN_PUSH_CLASSES,
    "scatter_push": PLAIN_PUSH_CLASSES,
    # The smallest workspace holds a row of this width from each rank.
    "gather_raw": (SizeClass(launch_config(256, 4, loops=True), math.inf),),
}


class ShardSpec(NamedTuple):
    exchange: str  # a header in csrc/gather_scatter/
    dtype: torch.dtype
    world: int
    launch_config: LaunchConfig

    def kernel(self) -> Kernel:
        return entry_point(
            f"tpfuse_{self.exchange}_{DTYPES[self.dtype].lower()}",
            (f"gather_scatter/{self.exchange}",),
            f"gather_scatter<Spec, {class_name(self.exchange)}<Spec>>",
            "ShardParams",
            self.world,
            self.launch_config,
            {"Dtype": DTYPES[self.dtype], "Hidden": 0},
        )


def _exchange_for(method: str, dtype: torch.dtype) -> tuple[str, torch.dtype]:
    """A gather does no arithmetic, so one dtype's kernels serve all."""
    if method == SCATTER:
        return "scatter_push", dtype
    return "gather_push" if dtype in DTYPES else "gather_raw", torch.float32


def shard_specs(world: int) -> list[ShardSpec]:
    calls = [(GATHER, torch.float32), (GATHER, torch.uint8), *((SCATTER, dtype) for dtype in DTYPES)]
    exchanges = [_exchange_for(*call) for call in calls]
    return [
        ShardSpec(name, dtype, world, config)
        for name, dtype in exchanges
        for config, _ in _SIZE_CLASSES[name]
    ]


class ShardKernel:
    """The launches that move shards of `runs` runs, each of `run_packs` (csrc/gather_scatter/shards.cuh)."""

    def __init__(
        self,
        launcher: Launcher,
        method: str,
        dtype: torch.dtype,
        runs: int,
        run_packs: int,
        shape: Sequence[int],
        dim: int,
        counted_bytes: int,
    ) -> None:
        """The ranks compare `shape` and `dim`."""
        exchange, moved = _exchange_for(method, dtype)
        slot = launcher.strategies.index(SHARD_STRATEGY)
        header = Header.of(method, slot, dtype, math.prod(shape), (dtype, tuple(shape), dim))
        rows_that_fit = partial(rows_in_workspace, launcher, ALGORITHMS[SHARD_STRATEGY], exchange)
        cuts = cut(
            _SIZE_CLASSES[exchange], launcher.sms, runs * run_packs, 0, rows_that_fit, header, counted_bytes
        )
        self._launches = [
            launcher.prepare(
                ShardSpec(exchange, moved, launcher.world, each.launch_config),
                each.grid,
                _abi.ShardArgs(run_packs=max(run_packs, 1), chunk=each.chunk),  # the kernel divides by it
                each.header,
                each.counted_bytes,
            )
            for each in cuts
        ]

    def run(self, x: int, out: int, alarm: int = 0) -> None:
        """Takes addresses. A gather fails if the word at `alarm` is set."""
        for launch in self._launches:
            args = launch.args
            args.input, args.output, args.alarm = x, out, alarm
            launch.start()
