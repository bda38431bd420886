"""Every name in SGLang that the adapter hooks or calls, and what to do when one has moved."""

from typing import Any

from engine_plugin._version import __version__
from engine_plugin.engines._hooks import members, missing_patch_points, refuse_or_warn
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

_LOAD_MODEL = "sglang.srt.model_executor.model_runner:ModelRunner.load_model(self)"
_PREFILL_FORWARD = (
    "sglang.srt.model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner._run_forward"
)

LOADER = ("sglang.srt.plugins.hook_registry:HookRegistry.apply_hooks()",)
START = (
    "sglang.srt.distributed.bootstrap:init_parallel_runtime",
    *members("sglang.srt.server_args:ServerArgs.", "check_server_args(self)", *_UNSUPPORTED),
)
SCHEDULER = members(
    f"{SCHEDULER_MODULE}:Scheduler.",
    "_emits_output_at_grammar_barrier(self)",
    "get_init_info(self)",
    "on_idle(self)",
    "process_batch_result(self, batch, *args)",
    "run_batch(self, batch, *args)",
    "run_event_loop(self)",
)
PATCH_POINTS = (
    *LOADER,
    *START,
    *SCHEDULER,
    *members(
        "sglang.srt.server_args:ServerArgs.",
        "enable_deterministic_inference",
        "enable_memory_saver",
        "enable_metrics",
        "enable_symm_mem",
        "enable_torch_compile",
        "enable_two_batch_overlap",
        "flashinfer_allreduce_fusion_backend",
        "max_prefill_tokens",
        "rl_on_policy_target",
        "training_free_loop",
        "watchdog_timeout",
    ),
    *members(
        "sglang.srt.distributed.parallel_state:GroupCoordinator.",
        "_all_reduce_out_place(self, input_, outplace_all_reduce_method, ...)",
        "_can_use_flashinfer_allreduce(self, input_, ...)",
        "_flashinfer_allreduce(self, input_, ...)",
        "all_gather_into_tensor(self, output, input, ...)",
        "all_reduce(self, input_)",
        "destroy(self)",
        "get_available_pynccl_comm(self, ...)",
        "graph_capture(self, stream=, ...)",
    ),
    *members(
        "sglang.srt.runtime_context:",
        "get_device(...)",
        "get_exec(...)",
        "get_model(...)",
        "get_observability(...)",
        "get_parallel(...)",
        "get_schedule(...)",
        "max_prefill_buffer_tokens(...)",
    ),
    *members(
        "sglang.srt.model_executor.runner.base_runner:BaseRunner.", "model_context(self, ...)", "warmup(self)"
    ),
    "sglang.srt.distributed.device_communicators.custom_all_reduce_v2:"
    "CustomAllReduceV2.custom_all_reduce(self, input)",
    "sglang.srt.distributed.device_communicators.pynccl_allocator:"
    "use_symmetric_memory(group_coordinator, disabled=, ...)",
    "sglang.srt.layers.flashinfer_comm_fusion:is_flashinfer_allreduce_unavailable(...)",
    "sglang.srt.environ:envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    "sglang.srt.layers.dp_attention:require_mlp_tp_gather(...)",
    "sglang.srt.managers.schedule_batch:ScheduleBatch.forward_iter",
    "sglang.srt.managers.scheduler_components.internal_state:"
    "SchedulerInternalStateController.get_internal_state(self, recv_req)",
)
FUSION = (
    *members(
        f"{_BOUNDARY}.construction:",
        "attn_input_fusions(plan, *args)",
        "ffn_input_fusions(plan)",
        "StagePlan.variant_for(self, forward_batch, ...)",
    ),
    *members(
        f"{_BOUNDARY}.contracts:",
        "BatchVariant.ORDINARY",
        "EdgeContract.arriving_plain_add",
        "ExitFacts.single_sum",
        "FfnInputFusion(completes=, run=, preserves_residual=, ...)",
        "OutputContract.transform",
        "StageKind.FFN",
    ),
    # SGLang calls our candidates as it calls these two of its own.
    *members(
        f"{_BOUNDARY}.fusions.allreduce:",
        "fused_attn_input(plan, owed, residual, forward_batch, post_residual_addition, "
        "fuses_quant=, keep_bf16=)",
        "fused_ffn_input(plan, hidden_states, residual, forward_batch, use_attn_tp_group=)",
    ),
    *members(
        f"{_BOUNDARY}.layout:",
        "_sum_group(group, ...)",
        "SumGroup.ATTN_TP",
        "SumGroup.MOE_OUTPUT",
        "SumGroup.TP",
    ),
    *members(f"{_BOUNDARY}.output:", "DeferredFinalize.complete(self)", "UnreducedOutput.complete_sum"),
    *members(
        f"{_BOUNDARY}.stage:StageBoundary.",
        "exit(self, forward_batch, update_context=, ...)",
        "finish(self, hidden_states, forward_batch, update_context=)",
    ),
    *members(
        f"{_BOUNDARY}.fusions.moe_finalize:MoeDeferredFinalize.",
        "expert_weights",
        "gated_shared_output",
        "permuted_indices",
        "routed_output",
    ),
    f"{_BOUNDARY}.residual.add_norm:flashinfer_ar_fusion_applies(batch_size, ...)",
    *members(
        "sglang.srt.layers.layernorm:",
        "_fp8_static_input_scale(linear, ...)",
        "Gemma3RMSNorm",
        "GemmaRMSNorm.forward_with_allreduce_fusion(self, x, residual, use_attn_tp_group=, ...)",
        "RMSNorm._quant_linear",
        "RMSNorm.forward_with_allreduce_fusion(self, x, residual, use_attn_tp_group=, ...)",
    ),
    "sglang.srt.layers.moe:post_experts_reduction_group(...)",
    "sglang.srt.layers.moe:post_experts_sum_is_one_all_reduce(...)",
    *members(
        "sglang.srt.layers.moe.moe_runner.flashinfer_trtllm:",
        "finalize_flashinfer_trtllm_deferred_output(deferred_output, shared_output, ...)",
        "FlashInferTrtllmDeferredFinalizeOutput(gemm2_out=, expert_weights=, expanded_idx_to_permuted_idx=, "
        "top_k=, ...)",
    ),
    *members(
        "sglang.kernels.ops.elementwise.elementwise:",
        "fused_gate_sigmoid_mul(hidden_states, gate_weight, shared_output)",
        "fused_gate_sigmoid_mul_add(hidden_states, gate_weight, shared_output, final_hidden_states)",
    ),
    "sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE",
    "sglang.srt.layers.moe.moe_runner.runner:MoeRunner.run",
    "sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph:is_in_tc_piecewise_cuda_graph(...)",
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:moe_combine_topk(intermediate_cache3=, "
    "out_hidden_states=, routed_scaling_factor=, no_combine=, use_fused_moe_sum_all_reduce=, out_slice=, "
    "_use_intermediate=)",
    "sglang.srt.layers.moe.token_dispatcher.standard:StandardCombineInput(hidden_states=, ...)",
    "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph:"
    "BreakableCUDAGraphCapture.end_current_segment(self)",
    _LOAD_MODEL,
)
# Without one of these no step is split, and all else works.
OVERLAP = (
    *FUSION,
    "sglang.srt.layers.linear:RowParallelLinear",
    "sglang.srt.layers.radix_attention:RadixAttention",
    "sglang.srt.model_executor.forward_batch_info:ForwardMode.is_extend_without_speculative(self)",
    "sglang.srt.model_executor.runner.prefill_cuda_graph_runner:"
    "PrefillCudaGraphRunner.can_run_graph(self, forward_batch)",
    "sglang.srt.runtime_context:get_lora(...)",
)
# Without one of these, only the layer boundaries' sums are fused, and only with static FP8.
WATCHING = (
    *members(
        "sglang.srt.distributed.parallel_state:GroupCoordinator.",
        "all_gather",
        "reduce_scatter_tensor",
    ),
    *members(
        f"{_BOUNDARY}.residual.",
        "add_norm:NormQuantReadout",
        "add_norm:NormReadout",
        "post_norm:PlainReadout",
    ),
    f"{_BOUNDARY}.residual.stream:ResidualStream.pending",
    *members(
        "sglang.srt.model_executor.forward_batch_info:ForwardBatch.",
        "contains_mm_inputs(self)",
        "residual_stream",
    ),
    "sglang.srt.model_executor.runner.prefill_cuda_graph_runner:"
    "PrefillCudaGraphRunner.execute(self, forward_batch, *args)",
    f"{_PREFILL_FORWARD}(self, forward_batch, *args)",
)
# Without one of these there is no report of what is fused, and all else works.
COUNTING = (
    f"{_BOUNDARY}.construction:StagePlan.variant_for(self, forward_batch, ...)",
    f"{_BOUNDARY}.contracts:BatchVariant.ORDINARY",
    f"{_BOUNDARY}.layout:_sum_group(group, ...)",
    f"{_BOUNDARY}.output:UnreducedOutput.group",
    *members(
        f"{_BOUNDARY}.residual.stream:", "Contribution.owed", "DeclaredSum.group", "ResidualStream.pending"
    ),
    f"{_BOUNDARY}.stage:StageBoundary.prepare(self, hidden_states, forward_batch, cache=)",
    "sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding",
    *members(
        "sglang.srt.model_executor.forward_batch_info:",
        "ForwardBatch",
        "ForwardMode.is_decode(self, ...)",
        "ForwardMode.is_idle(self, ...)",
        "ForwardMode.is_target_verify(self, ...)",
    ),
    _PREFILL_FORWARD,
    "sglang.srt.runtime_context:get_lora(...)",
    _LOAD_MODEL,
)
# Without one of these no weight is prefetched, and all else works.
PREFETCH = (
    "sglang.srt.compilation.torch_compile_decoration:patch_model(model, *args)",
    _PREFILL_FORWARD,
    _LOAD_MODEL,
)


def check_patch_points(*, fusion: bool = True) -> list[str]:
    """One line for each name that SGLang lacks or has changed. This imports SGLang, but starts no engine."""
    # If that module cannot be imported, one line gives the cause.
    failed_import = missing_patch_points([f"{SCHEDULER_MODULE}:Scheduler"])
    return failed_import or missing_patch_points((*PATCH_POINTS, *(FUSION if fusion else ())))


def refuse_or_disable(options: EngineOptions, problems: list[str]) -> None:
    import sglang

    message = f"tpfuse {__version__} cannot hook SGLang {sglang.__version__}: {'; '.join(problems)}"
    refuse_or_warn(message, f"Use SGLang {TESTED_VERSIONS[-1]}", options.on_incompatible, logger)


def unsupported_flags(arguments: Any) -> list[str]:
    return [
        f"--{name.replace('_', '-')}, since {why}"
        for name, why in _UNSUPPORTED.items()
        if getattr(arguments, name)
    ]


def refuse_or_disable_for_flags(options: EngineOptions, flags: list[str]) -> None:
    message = f"tpfuse cannot serve SGLang with {'; or with '.join(flags)}"
    refuse_or_warn(message, "Leave that out", options.on_incompatible, logger)
