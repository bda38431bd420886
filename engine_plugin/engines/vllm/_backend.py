"""vLLM's own collectives, as the "backend" strategy."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import vllm
from vllm.distributed.device_communicators.flashinfer_all_reduce import destroy_fi_ar_workspace
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as fused

from engine_plugin.runtime._backend import Backend

_PATHS = ("fi_ar_comm", "fi_pcie_ipc_ar_comm", "ca_comm", "symm_mem_comm", "pynccl_comm")
_SWITCHES = ("NCCL_", "VLLM_ALLREDUCE_", "VLLM_FLASHINFER_ALLREDUCE_", "VLLM_NCCL_", "VLLM_USE_NCCL_")


class StockBackend(Backend):
    """Create this before patching the group's device communicator: it saves the original methods."""

    def __init__(self, group: Any, vllm_config: Any) -> None:
        super().__init__(group.device_group)
        self._stock = group.device_communicator
        self._stock_all_reduce = self._stock.all_reduce
        self._stock_all_gather, self._stock_reduce_scatter = (
            self._stock.all_gather,
            self._stock.reduce_scatter,
        )
        self._on_gpu = group.device.type == "cuda"
        self._fuses = self._on_gpu and bool(
            self._enabled("fi_ar_comm") or vllm_config.compilation_config.pass_config.fuse_allreduce_rms
        )
        self.capturable = self.capturable or self._enabled("pynccl_comm")

    def identity(self) -> object:
        paths = [name for name in _PATHS if self._enabled(name)]
        switches = sorted(item for item in os.environ.items() if item[0].startswith(_SWITCHES))
        return vllm.__version__, type(self._stock).__qualname__, paths, self._fuses, switches

    def _enabled(self, name: str) -> bool:
        path = getattr(self._stock, name, None)
        return path is not None and not path.disabled

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        # vLLM's CPU communicator sums in place.
        total: torch.Tensor = self._stock_all_reduce(x if self._on_gpu else x.clone())
        return total

    def all_gather(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        whole: torch.Tensor = self._stock_all_gather(x, dim)
        return whole

    def reduce_scatter(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        share: torch.Tensor = self._stock_reduce_scatter(x, dim)
        return share

    def all_reduce_norm(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not self._fuses or weight.dtype != x.dtype:
            return None
        # FlashInfer's call leaves the new residual in its input.
        new_residual = x.clone().view(-1, x.shape[-1])
        usable, max_tokens = fused._can_use_flashinfer(new_residual, self._stock.world_size)
        if not usable:
            return None
        norm = torch.empty_like(new_residual)
        fused.flashinfer_trtllm_fused_allreduce_norm(
            allreduce_in=new_residual,
            residual=residual.contiguous().view_as(norm),
            rms_gamma=weight.contiguous(),
            rms_eps=eps,
            norm_out=norm,
            pattern_code=fused._AR_RESIDUAL_RMS_NORM,
            world_size=self._stock.world_size,
            max_token_num=max_tokens,
            launch_with_pdl=True,
            fp32_acc=True,
        )
        return norm.view_as(x), new_residual.view_as(x)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in ("ca_comm", "fi_pcie_ipc_ar_comm"):
                if self._enabled(name):
                    stack.enter_context(getattr(self._stock, name).capture())
            yield

    def forget_tuning(self) -> None:
        """Collective. FlashInfer sizes its one workspace by the first call, which must be the model's."""
        if self._fuses:
            torch.cuda.synchronize()
            dist.barrier(self._stock.cpu_group)
            destroy_fi_ar_workspace()
            if self._enabled("fi_ar_comm"):
                self._stock.fi_ar_comm.max_num_tokens = 0
