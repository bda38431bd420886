"""Puts every rank on GPU 0, each on SMs of its own, so that SGLang keeps its custom allreduce. Needs nvcc."""

import functools
import importlib
import threading
from typing import Any
from unittest import mock

import sgl_kernel
import torch
import tvm_ffi
from sglang.kernels.ops.communication import all_reduce
from sglang.kernels.ops.layernorm import norm
from sglang.srt.distributed import bootstrap
from sglang.srt.distributed.device_communicators import custom_all_reduce_v2, symm_workspace
from sglang.srt.runtime_context import get_exec, get_parallel

from tools.shared_gpu.memory import bytes_at, shared_buffers
from tools.shared_gpu.streams import confine

from . import one_gpu

_HAS_KERNELS = not getattr(sgl_kernel, "IS_STAND_IN", False)


def apply() -> None:
    init_groups = bootstrap._init_parallel_groups

    def init_confined_groups(**arguments: Any) -> None:
        parallel = get_parallel()
        rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
        _fit_custom_all_reduce(confine(rank, parallel.pp_size * parallel.tp_size))
        init_groups(**arguments)
        # SGLang would go on with NCCL, and the comparison would flatter tpfuse.
        started = not getattr(get_parallel().tp_group.ca_comm, "disabled", True)
        if not started and not get_exec().comm.disable_custom_all_reduce:
            raise RuntimeError("SGLang's custom allreduce did not start; its warning above says why")

    bootstrap._init_parallel_groups = init_confined_groups
    if not _HAS_KERNELS:
        _use_jit_kernels()
    one_gpu.apply()


def compile_in_background(ranks: int, hidden: int) -> None:
    """Fill SGLang's kernel cache all at once. The ranks would compile these one after another."""
    torch.cuda.get_device_properties(0)  # The first query is not thread-safe.
    # Only the ranks use the libraries, and two threads that register their types at once corrupt the heap.
    tvm_ffi.load_module = mock.MagicMock()
    builds = [
        all_reduce._init_ipc_manager,
        all_reduce._init_communicator,
        functools.partial(all_reduce.get_all_reduce_module, torch.bfloat16, ranks),
    ]
    for mode in () if _HAS_KERNELS else (norm.RMSNormMode.PLAIN, norm.RMSNormMode.FUSED_ADD):
        builds.append(functools.partial(norm.precompile_rmsnorm, hidden, torch.bfloat16, mode, False))
    for build in builds:
        threading.Thread(target=build, daemon=True).start()


def _fit_custom_all_reduce(sms: int) -> None:
    """It launches a block for each SM of the whole GPU, and its blocks wait for those of its peers."""
    communicator = custom_all_reduce_v2.CustomAllReduceV2
    communicator.__init__ = functools.partialmethod(
        communicator.__init__, max_push_blocks=sms, max_pull_blocks=sms
    )
    custom_all_reduce_v2.can_use_custom_all_reduce_with_nvlink = lambda **_: True
    symm_workspace._allocate_symmetric_memory = _allocate_shared


def _allocate_shared(nbytes: int, device: torch.device, group: Any, multinode: bool = False) -> Any:
    """torch's symmetric memory refuses two ranks on one device."""
    slabs = [bytes_at(address, nbytes) for address in shared_buffers(nbytes, group=group)]
    return slabs, slabs, 0  # The owner, each rank's buffer, and no multicast address.


def _use_jit_kernels() -> None:
    """Where SGLang has a kernel in source form, and the torch or Triton one in `no_kernels` will not do."""
    from sglang.kernels.ops.moe import moe_align
    from sglang.srt.layers import layernorm
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    # In torch, stock's norm would take ten kernels where it really takes one.
    layernorm._jit_rmsnorm_family_available = norm.is_supported_rmsnorm_hidden_size
    layernorm.RMSNorm._resolve_forward_method = lambda op: op.forward_cuda
    # The Triton kernel sorts only 64 rows. The last argument is for expert parallelism.
    alignment = importlib.import_module(fused_moe.moe_align_block_size.__module__)
    alignment.sgl_moe_align_block_size = lambda *arguments: moe_align.moe_align_block_size(*arguments[:-1])
