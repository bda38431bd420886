"""Runs unmodified vLLM where it was not meant to run: on a CPU, or with all ranks on one GPU.

This is for tests and examples, and is no part of the installed package. Start vLLM with the variables of
`environment()`; it then finds `register` through the dist-info beside this package. Nothing here replaces
what tpfuse hooks, so the order in which vLLM loads its plugins does not matter.
"""

import functools
import importlib
import os
from pathlib import Path
from typing import Any, Literal

SWITCH = "TPFUSE_VLLM_SHIMS"

Machine = Literal["cpu", "one_gpu", "own_sms"]

_COMMON = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_SHARED_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",  # NCCL 2.30 and later; see VLLM_NCCL_SO_PATH
    "NCCL_NVLS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a forked worker crashes at its first CUDA call
}
_BY_MACHINE = {
    "cpu": {
        "CUDA_VISIBLE_DEVICES": "",  # vLLM keeps Triton without a driver only when this is empty
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "0",  # probing for vector units takes each rank seconds
        "TRITON_INTERPRET": "1",
        "VLLM_CPU_CI_ENV": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1800",  # with no warm-up, the first step compiles the model
        "VLLM_TARGET_DEVICE": "cpu",
    },
    "one_gpu": {
        **_SHARED_GPU,
        "NCCL_MAX_CTAS": "4",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    },
    "own_sms": {
        **_SHARED_GPU,
        "NCCL_MAX_CTAS": "16",
        "VLLM_FLASHINFER_ALLREDUCE_BACKEND": "trtllm",  # the other needs multicast
    },
}


def environment(machine: Machine) -> dict[str, str]:
    """The variables to add to those of a process that will import vLLM."""
    search_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {
        **_COMMON,
        **_BY_MACHINE[machine],
        SWITCH: machine,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }


def one_gpu_options(ranks: int, sms: int) -> dict[str, Any]:
    """tpfuse's options for `ranks` that share all `sms` of a GPU.

    While the other ranks wait in a call, the last one must still run its GEMM, which may need several idle
    SMs for a cluster. Each waiting block can land on another SM, so they get half of the SMs between them.
    """
    from engine_plugin.collectives._chunks import MOST_BLOCKS_PER_SM  # stock engines load this package too

    waiting = max(ranks - 1, 1)
    return {
        "max_sms": max(sms // (2 * waiting * MOST_BLOCKS_PER_SM), 1),
        "dependent_launch": False,  # a GEMM that started early could take every SM while it waited
        "tune": False,  # timings beside other ranks would give another plan on each run
    }


@functools.cache
def register() -> None:
    machine = os.environ.get(SWITCH)
    if not machine:
        return
    if machine not in _BY_MACHINE:
        raise ValueError(f"{SWITCH} must be one of {', '.join(_BY_MACHINE)}, not {machine!r}")
    from vllm.engine.arg_utils import EngineArgs

    shim = importlib.import_module(f"{__name__}.{machine}")
    shim.apply()
    if machine == "cpu":
        importlib.import_module(f"{__name__}.cpu_speed").apply()
    create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def create_adjusted_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if arguments.moe_backend in ("auto", None):
            arguments.moe_backend = "triton"
        if machine != "own_sms":
            arguments.disable_custom_all_reduce = True  # its grids must not share SMs with another rank's
        if arguments.tensor_parallel_size * arguments.pipeline_parallel_size > 1:
            # Left to choose, vLLM would count the GPUs and refuse.
            arguments.distributed_executor_backend = arguments.distributed_executor_backend or "mp"
        shim.adjust(arguments)
        return create_engine_config(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = create_adjusted_config
