"""Puts every rank on GPU 0, each on SMs of its own, so that vLLM keeps its own allreduce kernels."""

import functools
import importlib.util
from types import SimpleNamespace
from typing import Any

from vllm.utils import flashinfer
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tools.shared_gpu.memory import shared_buffers
from tools.shared_gpu.streams import confine

from . import one_gpu

HAS_FLASHINFER = importlib.util.find_spec("flashinfer") is not None


def adjust(arguments: Any) -> None:
    arguments.attention_backend = "TRITON_ATTN"
    passes = arguments.compilation_config.pass_config
    if not isinstance(passes.fuse_allreduce_rms, bool):  # each release marks an unset value in its own way
        passes.fuse_allreduce_rms = HAS_FLASHINFER


def apply() -> None:
    one_gpu.apply()
    # vLLM then uses only FlashInfer's allreduce. Its other kernels would take minutes to compile.
    flashinfer._flashinfer_nvcc_path = lambda: None
    flashinfer.has_flashinfer.cache_clear()
    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_confined_device(wrapper: Any) -> None:
        from vllm.distributed.device_communicators import custom_all_reduce

        confine(wrapper.worker.rank, wrapper.vllm_config.parallel_config.world_size)
        custom_all_reduce._can_p2p = lambda *_: True  # A GPU is not its own peer.
        if HAS_FLASHINFER:
            importlib.import_module("flashinfer.comm.trtllm_ar").SymmDeviceMemory = _flashinfer_buffers
        init_device(wrapper)

    WorkerWrapperBase.init_device = init_confined_device


def _flashinfer_buffers(buf_size: int, **_: Any) -> SimpleNamespace:
    """FlashInfer's own allocation asks for RDMA-capable memory. CUDA IPC needs less of the machine."""
    from vllm.distributed import get_tp_group

    addresses = shared_buffers(buf_size, group=get_tp_group().cpu_group)
    return SimpleNamespace(get_buffer_ptrs_host=lambda: addresses)
