"""Every name in SGLang that the adapter hooks or calls, and what to do when one has moved."""

from typing import Any

from engine_plugin._version import __version__
from engine_plugin.engines._hooks import members, missing_seams, refuse_or_warn
from engine_plugin.engines._options import EngineOptions
from engine_plugin.engines.sglang._state import logger

TESTED_VERSIONS = ("1.0.1",)

SCHEDULER_MODULE = "sglang.srt.managers.scheduler"
_BOUNDARY = "sglang.srt.layers.layer_boundary"

_UNSUPPORTED = {
    "use_ray": "its Ray workers load no plugins",
    "elastic_ep_backend": "ranks cannot leave or join a communicator",
    "cuda_graph_persistence": "a saved graph would point into an earlier workspace",
}

LOADER_SEAMS = ("sglang.srt.plugins.hook_registry:HookRegistry.apply_hooks",)
START_SEAMS = (
    "sglang.srt.distributed.bootstrap:init_parallel_runtime",
    *members("sglang.srt.server_args:ServerArgs.", "check_server_args", *_UNSUPPORTED),
)
SCHEDULER_SEAMS = members(
    f"{SCHEDULER_MODULE}:Scheduler.",
    "_emits_output_at_grammar_barrier",
    "get_init_info",
    "get_internal_state",
    "on_idle",
    "process_batch_result",
    "run_batch",
    "run_event_loop",
)
SEAMS = (
    *LOADER_SEAMS,
    *START_SEAMS,
    *SCHEDULER_SEAMS,
    *members(
        "sglang.srt.server_args:ServerArgs.",
        "enable_deterministic_inference",
        "enable_memory_saver",
        "enable_metrics",
        "enable_torch_compile",
        "enable_two_batch_overlap",
        "rl_on_policy_target",
        "training_free_loop",
    ),
    *members(
        "sglang.srt.distributed.parallel_state:GroupCoordinator.",
        "_all_reduce_out_place",
        "_can_use_flashinfer_allreduce",
        "_flashinfer_allreduce",
        "all_reduce",
        "destroy",
        "get_available_pynccl_comm",
        "graph_capture",
    ),
    *members(
        "sglang.srt.runtime_context:",
        "get_exec",
        "get_model",
        "get_observability",
        "get_parallel",
        "get_schedule",
    ),
    "sglang.srt.environ:envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    "sglang.srt.layers.dp_attention:require_mlp_tp_gather",
    "sglang.srt.managers.schedule_batch:ScheduleBatch.forward_iter",
)
FUSION_SEAMS = (
    *members(
        f"{_BOUNDARY}.construction:", "attn_input_fusions", "ffn_input_fusions", "StagePlan.variant_for"
    ),
    *members(f"{_BOUNDARY}.contracts:", "BatchVariant.ORDINARY", "ExitFacts.single_sum", "FfnInputFusion"),
    *members(f"{_BOUNDARY}.layout:", "_sum_group", "SumGroup.ATTN_TP", "SumGroup.MOE_OUTPUT", "SumGroup.TP"),
    *members(f"{_BOUNDARY}.output:", "DeferredFinalize.complete", "UnreducedOutput.complete_sum"),
    *members(f"{_BOUNDARY}.stage:StageBoundary.", "exit", "finish"),
    *members(
        f"{_BOUNDARY}.fusions.moe_finalize:MoeDeferredFinalize.",
        "expert_weights",
        "gated_shared_output",
        "permuted_indices",
        "routed_output",
    ),
    *members("sglang.srt.layers.layernorm:", "GemmaRMSNorm", "RMSNorm"),
    "sglang.srt.layers.moe.moe_runner.runner:MoeRunner.run",
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:moe_combine_topk",
    "sglang.srt.layers.moe.token_dispatcher.standard:StandardCombineInput",
    "sglang.srt.model_executor.model_runner:ModelRunner.load_model",
)


def check_seams(*, fusion: bool = True) -> list[str]:
    """One line for each name that the installed SGLang lacks. This imports SGLang, but starts no engine."""
    return missing_seams([SCHEDULER_MODULE]) or missing_seams((*SEAMS, *(FUSION_SEAMS if fusion else ())))


def give_way(options: EngineOptions, problems: list[str]) -> None:
    import sglang

    message = f"tpfuse {__version__} cannot hook SGLang {sglang.__version__}: {'; '.join(problems)}"
    refuse_or_warn(message, f"Use SGLang {TESTED_VERSIONS[-1]}", options.on_incompatible, logger)


def unsupported_flags(arguments: Any) -> list[str]:
    return [
        f"--{name.replace('_', '-')}, since {why}"
        for name, why in _UNSUPPORTED.items()
        if getattr(arguments, name)
    ]


def give_way_to_flags(options: EngineOptions, flags: list[str]) -> None:
    message = f"tpfuse cannot serve SGLang with {'; or with '.join(flags)}"
    refuse_or_warn(message, "Leave that out", options.on_incompatible, logger)
