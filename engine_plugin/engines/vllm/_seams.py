"""Every name in vLLM that the adapter hooks or calls, and what to do when one has moved."""

from typing import Any

from engine_plugin._version import __version__
from engine_plugin.engines._hooks import members, missing_seams, refuse_or_warn
from engine_plugin.engines._options import EngineOptions
from engine_plugin.engines.vllm import _fusion
from engine_plugin.engines.vllm._state import logger, store_options

TESTED_VERSIONS = ("0.35.0",)

WORKER_MODULE = "vllm.v1.worker.worker_base"

CONFIG_SEAMS = ("vllm.config:VllmConfig.__post_init__",)
WORKER_SEAMS = members(f"{WORKER_MODULE}:WorkerWrapperBase.", "init_device", "initialize_from_config")
SEAMS = (
    *CONFIG_SEAMS,
    *WORKER_SEAMS,
    *members(
        "vllm.v1.worker.gpu_worker:Worker.",
        "compile_or_warm_up_model",
        "determine_available_memory",
        "execute_model",
        "sample_tokens",
    ),
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output",
    *members(
        "vllm.distributed.parallel_state:",
        "GroupCoordinator.all_reduce",
        "GroupCoordinator.graph_capture",
        "get_pp_group",
        "get_tp_group",
        "model_parallel_is_initialized",
    ),
    *members(
        "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator.",
        "all_gather",
        "all_reduce",
        "checkpoint_prepare",
        "checkpoint_restore",
        "destroy",
        "reduce_scatter",
        "resume",
        "suspend",
    ),
    "vllm.distributed.device_communicators.flashinfer_all_reduce:destroy_fi_ar_workspace",
    *members(
        "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:",
        "_AR_RESIDUAL_RMS_NORM",
        "_can_use_flashinfer",
        "flashinfer_trtllm_fused_allreduce_norm",
    ),
    "vllm.config:ModelConfig.enable_cumem_allocator",
    "vllm.envs:VLLM_BATCH_INVARIANT",
    "vllm.v1.metrics.prometheus:get_prometheus_registry",
)


def check_seams(*, fusion: bool = True) -> list[str]:
    """One line for each name that the installed vLLM lacks. This imports vLLM, but starts no engine."""
    return missing_seams(["vllm"]) or missing_seams((*SEAMS, *(_fusion.SEAMS if fusion else ())))


def give_way(vllm_config: Any, options: EngineOptions, problems: list[str]) -> None:
    """Stop start-up, or turn the plugin off if the user prefers that."""
    import vllm

    message = f"tpfuse {__version__} cannot hook vLLM {vllm.__version__}: {'; '.join(problems)}"
    refuse_or_warn(message, f"Use vLLM {TESTED_VERSIONS[-1]}", options.on_incompatible, logger)
    store_options(vllm_config, None)
