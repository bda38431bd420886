"""Makes vLLM use the fused operations: a compiler pass, the MoE hand-over and the eager helpers."""

from typing import Any

from engine_plugin.engines._options import EngineOptions

_MOE = "vllm.model_executor.layers.fused_moe"

SEAMS = (
    "vllm.compilation.passes.inductor_pass:InductorPass.hash_source",
    "vllm.compilation.passes.pass_manager:PostGradPassManager.configure",
    "vllm.compilation.passes.utility.noop_elimination:NoOpEliminationPass",
    "vllm.ir.ops:fused_add_rms_norm",
    "vllm.ir.ops:rms_norm",
    "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm",
    "vllm.model_executor.layers.fusion.quant_activation:QuantizedActivation",
    "vllm.model_executor.model_loader.utils:finalize_model_weights",
    "vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm",
    "vllm.utils.torch_utils:LayerNameType",
    "vllm.utils.torch_utils:_resolve_layer_name",
    f"{_MOE}.modular_kernel:FusedMoEExperts.post_gemm2_hook",
    f"{_MOE}.modular_kernel:FusedMoEKernel.supports_deferred_moe_finalize",
    f"{_MOE}.moe_output:route_major_moe_output",
    f"{_MOE}.runner.moe_runner:MoERunner._encode_layer_name",
    f"{_MOE}.runner.moe_runner:MoERunner._forward_impl",
    f"{_MOE}.runner.moe_runner:get_layer_from_name",
)


def install(vllm_config: Any, options: EngineOptions) -> None:
    """Call in each worker, once the tensor-parallel communicator exists and before the model is built."""
    # Imported late, so that a vLLM without one of `SEAMS` fails the check of those, and not an import.
    from . import _hooks

    _hooks.install(vllm_config, options)
