"""SGLang's own collectives, as the "backend" strategy."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import sglang
import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.flashinfer_comm_fusion import is_flashinfer_allreduce_unavailable
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from engine_plugin.engines._graph_inputs import reading_kept_memory
from engine_plugin.reference import NormResult
from engine_plugin.runtime._backend import Backend, Call

_PATHS = ("ca_comm", "pcie_ipc_comm", "pymscclpp_comm", "torch_symm_mem_comm", "pynccl_comm")


class StockBackend(Backend):
    """Create this before patching the group: it saves the original methods."""

    in_engine = True

    def __init__(self, group: Any) -> None:
        super().__init__(group.device_group)
        self.coordinator = group
        self.stock_all_reduce: Callable[[Tensor], Tensor] = group.all_reduce
        self._stock_all_gather = group.all_gather_into_tensor
        self._stock_capture = group.graph_capture
        self.capturable = self.capturable or group.get_available_pynccl_comm() is not None
        self.fusions: Callable[[Call], NormResult | None] = lambda call: None  # set once there is a model

    def identity(self) -> object:
        group, settings = self.coordinator, get_exec().comm
        paths = {
            name: (type(path).__qualname__, getattr(path, "disabled", False), getattr(path, "max_numel", 0))
            for name in _PATHS
            if (path := getattr(group, name, None)) is not None
        }
        switches = sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith("NCCL_") or (name.startswith("SGLANG_") and "REDUCE" in name)
        )
        flashinfer = (
            not is_flashinfer_allreduce_unavailable() and settings.flashinfer_allreduce_fusion_backend
        )
        return sglang.__version__, paths, flashinfer, settings.enable_symm_mem, switches

    def run(self, call: Call) -> NormResult | None:
        """Only for the tuner. In a model, the adapter declines a call and SGLang's own code goes on."""
        if not call.consumes:
            return None
        if call.index is None and call.weights is None and call.bias is None and call.outputs == {"sum"}:
            return NormResult(self.stock_all_reduce(call.x), None, None, None, None)
        return self.fusions(call)

    def all_reduce(self, x: Tensor) -> Tensor:
        # The public `all_reduce` may sum in place. These are what it calls under torch.compile.
        group = self.coordinator
        total: Tensor = (
            group._flashinfer_allreduce(x)
            if group._can_use_flashinfer_allreduce(x)
            else group._all_reduce_out_place(x, "auto")
        )
        return total

    def _gather_bytes(self, whole: Tensor, shard: Tensor) -> None:
        """In a graph, SGLang's gather uses its own NCCL communicator, and not torch's group."""
        self._stock_all_gather(whole, shard)

    def message_memory(self) -> AbstractContextManager[object]:
        """With `--enable-symm-mem`, memory that is registered with NCCL."""
        group = self.coordinator
        context: AbstractContextManager[object] = use_symmetric_memory(
            group, disabled=group.get_available_pynccl_comm() is None
        )
        return context

    @contextmanager
    def capture(self) -> Iterator[None]:
        group = self.coordinator
        with (
            reading_kept_memory(group.ca_comm, group.device),
            self._stock_capture(stream=torch.cuda.current_stream()),
        ):
            yield
