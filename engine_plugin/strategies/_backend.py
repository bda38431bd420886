"""The "backend" strategy: the process group's own collectives, or, in a subclass, an engine's."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin import reference

# Bounds the memory that an exact sum takes: this many values from each rank at a time.
_EXACT_CHUNK = 1 << 23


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
        """The backend only moves the data, and every rank adds it up in rank order."""
        total = torch.empty_like(x)
        for part, result in zip(
            x.view(-1).split(_EXACT_CHUNK), total.view(-1).split(_EXACT_CHUNK), strict=True
        ):
            parts = part.new_empty(self.world, len(part))
            dist.all_gather(list(parts), part, group=self.group)
            result.copy_(reference.all_reduce(list(parts)))
        return total
