"""The "backend" strategy: the process group's own collectives, or, in a subclass, an engine's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin import reference
from engine_plugin.common._tensors import flat_bytes
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._groups import subgroup

# Bounds the memory that an exact sum takes: this many values at a time.
_EXACT_CHUNK = 1 << 25


class Call(NamedTuple):
    """A whole allreduce, with its prologue and its epilogue. All tensors but the MoE rows are contiguous."""

    x: Tensor  # the MoE rows if there is an index, and the experts' outputs if there are only weights
    index: Tensor | None  # type: ignore[assignment]
    weights: Tensor | None
    shared: Tensor | None
    bias: Tensor | None
    pre_weight: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    quant_scale: Tensor | None
    layer_scale: Tensor | None
    routed_scale: float
    eps: float
    weight_bias: float
    outputs: frozenset[str]  # of "sum", "residual", "norm" and "quant"
    quant: str
    layout: str
    out: Mapping[str, Tensor]  # the caller's buffers, which save a copy if they are used
    consumes: bool  # whether x, shared and residual may be overwritten even if they are not in `out`
    branch_scale: float = 1.0
    padding: int = 0  # zeros after each row of the norm and of the codes

    @property
    def is_usual(self) -> bool:
        """Whether its epilogue has no step besides the residual, one norm and quantisation."""
        has_operands = not (self.bias is self.pre_weight is self.layer_scale is None)
        return not has_operands and self.branch_scale == 1 and not self.padding


class Backend:
    # An engine builds its paths as it warms up, so tuning waits until it asks. Its ranks all use the same
    # epilogue in a call, so `run` is offered whole calls, and the plan may have a table for each epilogue.
    in_engine = False

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.world = dist.get_world_size() if group is None else group.size()
        self.capturable = self.world == 1 or "nccl" in dist.get_backend_config(group)

    def identity(self) -> object:
        """What decides this backend's speed. A tuned plan is reused only while it stays the same."""
        return type(self).__qualname__, torch.__version__

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, in a tensor of its own. `x` is contiguous."""
        total = x.clone()
        self.all_reduce_in_place(total)
        return total

    def all_reduce_in_place(self, x: Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(x, group=self.group)

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        """As bytes, since no backend knows every dtype."""
        shards = x.new_empty((self.world, *x.shape))
        if x.numel():
            self._gather_bytes(flat_bytes(shards), flat_bytes(x))
        return shards.movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def _gather_bytes(self, whole: Tensor, shard: Tensor) -> None:
        dist.all_gather(list(whole.view(self.world, -1)), shard, group=self.group)

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        shards = self._shards_of(x, dim)
        total = torch.empty_like(shards[0])
        if total.numel():
            dist.reduce_scatter(total, list(shards), group=self.group)
        return total

    def exact_reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        """The backend only moves the data, which is then added in rank order."""
        shards = self._shards_of(x, dim)
        received = torch.empty_like(shards)
        dist.all_to_all_single(received, shards, group=self.group)
        return reference.all_reduce(list(received))

    def _shards_of(self, x: Tensor, dim: int) -> Tensor:
        return torch.unflatten(x, dim, (self.world, x.shape[dim] // self.world)).movedim(dim, 0).contiguous()

    def run(self, call: Call) -> reference.NormResult | None:
        """The engine's own best way to do the whole call. None leaves it to `all_reduce` and our kernels.

        All ranks must decline alike. A declined MoE call is offered again once its prologue is done.
        """
        return None

    def message_memory(self) -> AbstractContextManager[object]:
        """The tuner allocates a message inside this, as the engine does the output of a GEMM."""
        return nullcontext()

    def capture(self) -> AbstractContextManager[object]:
        """What the backend's calls need around the capture of a graph that is only timed, and then freed."""
        return nullcontext()

    @contextmanager
    def among(self, members: Sequence[int], device: torch.device) -> Iterator["Backend"]:
        """Collective. A backend for each part of a partition of the ranks; `members` is this rank's part."""
        with subgroup(Bootstrap(self.group, device), members, device) as part:
            yield Backend(part.group)

    def exact_all_reduce(self, x: Tensor) -> Tensor:
        """Each rank adds up one shard, for all to collect."""
        total = torch.empty_like(x)
        for start in range(0, x.numel(), _EXACT_CHUNK):
            part = x.view(-1)[start : start + _EXACT_CHUNK]
            shards = torch.nn.functional.pad(part, (0, -len(part) % self.world))
            sums = self.all_gather(self.exact_reduce_scatter(shards, 0), 0)
            total.view(-1)[start : start + len(part)] = sums[: len(part)]
        return total


class NoBackend(Backend):
    """For a process that has no process group, and only compiles or tests kernels."""

    def __init__(self) -> None:
        self.capturable = False
