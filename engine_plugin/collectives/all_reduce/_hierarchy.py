"""Allreduce over islands of peer memory: scatter inside each, the backend between them, gather inside."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine_plugin.collectives.gather_scatter._kernel import GATHER, SCATTER, ShardKernel
from engine_plugin.common._tensors import packed
from engine_plugin.jit._kernel import PACK_BYTES
from engine_plugin.runtime._backend import Backend
from engine_plugin.runtime._launcher import Launcher

_SHARD_BYTES = 4 << 20  # larger messages go in chunks
_REMEMBERED_SIZES = 1024


class Hierarchy:
    """With L ranks per island, a rank gives the backend 1/L of the message, plus 16 bytes.

    Those 16 bytes are a failure flag, the alarm. They stay zero until a kernel fails and makes them NaN.
    The backend's sum carries that to every island, so none mistakes a failed island's data for a result.

    Args:
        launcher: Of this rank's island.
        between: Joins the ranks that have the same place in their islands.
    """

    def __init__(self, launcher: Launcher, between: Backend, device: torch.device) -> None:
        self.launcher, self.between = launcher, between
        with torch.inference_mode(False):
            self._buffer = torch.zeros(PACK_BYTES + _SHARD_BYTES, dtype=torch.uint8, device=device)
        self._chunk_bytes = _SHARD_BYTES * launcher.world
        self._kernels = lru_cache(_REMEMBERED_SIZES)(self._make_kernels)
        launcher.set_alarm(self._buffer[:PACK_BYTES])

    def all_reduce(self, x: Tensor) -> Tensor:
        """`x` is contiguous, and of a dtype that the kernels take."""
        self.launcher.runtime.enter_stream()
        ragged = -x.nbytes % (PACK_BYTES * self.launcher.world) // x.itemsize
        whole = packed(pad(x.view(-1), (0, ragged)) if ragged else x)
        total = torch.empty_like(whole)
        alarm = self._buffer.data_ptr()
        for start in range(0, max(whole.nbytes, 1), self._chunk_bytes):
            shard_bytes = min(whole.nbytes - start, self._chunk_bytes) // self.launcher.world
            scatter, gather = self._kernels(x.dtype, x.shape, shard_bytes, start == 0)
            scatter.run(whole.data_ptr() + start, alarm + PACK_BYTES)
            self.between.all_reduce_in_place(self._buffer[: PACK_BYTES + shard_bytes].view(x.dtype))
            gather.run(alarm + PACK_BYTES, total.data_ptr() + start, alarm)
        return total[: x.numel()].view(x.shape) if ragged else total

    def _make_kernels(
        self, dtype: torch.dtype, shape: torch.Size, shard_bytes: int, is_first: bool
    ) -> tuple[ShardKernel, ShardKernel]:
        packs, counted_bytes = shard_bytes // PACK_BYTES, shape.numel() * dtype.itemsize * is_first
        return (
            ShardKernel(self.launcher, SCATTER, dtype, 1, packs, shape, 0, counted_bytes),
            ShardKernel(self.launcher, GATHER, dtype, 1, packs, shape, 0, 0),
        )
