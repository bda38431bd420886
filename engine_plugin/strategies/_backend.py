"""The "backend" strategy: the process group's own collectives, or, in a subclass, an engine's."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin import reference

# Bounds the memory that an exact sum takes: this many values at a time.
_EXACT_CHUNK = 1 << 25


class Backend:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.world = dist.get_world_size(group)
        self.capturable = self.world == 1 or "nccl" in dist.get_backend_config(group)

    def identity(self) -> object:
        """What decides this backend's speed. A tuned plan is reused only while it stays the same."""
        return type(self).__qualname__, torch.__version__

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, in a tensor of its own. `x` is contiguous."""
        total = x.clone()
        if self.world > 1:
            dist.all_reduce(total, group=self.group)
        return total

    def all_reduce_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        """The norm and the new residual, if the backend has a fused call that takes these."""
        return None

    def capture(self) -> AbstractContextManager[object]:
        """What the backend's calls need around a graph capture."""
        return nullcontext()

    def exact_all_reduce(self, x: Tensor) -> Tensor:
        """The backend only moves the data. Each rank adds up one shard, in rank order, for all to collect."""
        total = torch.empty_like(x)
        for start in range(0, x.numel(), _EXACT_CHUNK):
            part = x.view(-1)[start : start + _EXACT_CHUNK]
            shards = torch.nn.functional.pad(part, (0, -len(part) % self.world)).view(self.world, -1)
            received = torch.empty_like(shards)
            dist.all_to_all_single(received, shards, group=self.group)
            dist.all_gather(list(received), reference.all_reduce(list(received)), group=self.group)
            total.view(-1)[start : start + len(part)] = received.view(-1)[: len(part)]
        return total
