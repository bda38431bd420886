"""How each of vLLM's expert backends is stopped after its second GEMM, and where its rows then are.

Some call vLLM's `post_gemm2_hook`. For the others, the function that would finalize is replaced for the
length of one call. Both ways leave the GEMMs as they are.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput

from engine_plugin.engines._hooks import around_until, missing_patch_points

from ._moe_index import route_index, unmasked_route_index


class Rows(NamedTuple):
    """The first arguments of `moe_finalize`."""

    rows: Tensor
    index: Tensor  # type: ignore[assignment]
    weights: Tensor | None


class Receiver:
    """Holds the rows of one call. Its methods stand in for the functions that `_BACKENDS` names."""

    def __init__(self, expert_parallel: bool) -> None:
        self.rows: Rows | None = None
        self._expert_parallel = expert_parallel

    def post_gemm2_hook(self, unfinalized: UnfinalizedMoEOutput, _output: Tensor) -> None:
        self.rows = Rows(
            unfinalized.gemm2_permuted, unfinalized.expanded_idx_to_permuted_idx, unfinalized.expert_weights
        )

    def route_major_output(
        self, _stock: Any, routes: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
    ) -> UnfinalizedMoEOutput:
        rows = routes.view(topk_ids.numel(), routes.shape[-1])
        return UnfinalizedMoEOutput(rows, topk_weights, route_index(topk_ids, expert_map), route_major=True)

    def permuted_output(
        self,
        _stock: Any,
        rows: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        permuted_idx: Tensor,
    ) -> UnfinalizedMoEOutput:
        return UnfinalizedMoEOutput(rows, topk_weights, route_index(topk_ids, expert_map, permuted_idx))

    def moe_sum(
        self, _stock: Any, _experts: Any, rows: Tensor, _output: Tensor, topk_ids: Tensor, expert_map: Any
    ) -> None:
        """The router's weights are in these rows already, from the input or from the second GEMM."""
        self.rows = Rows(rows.view(-1, rows.shape[-1]), route_index(topk_ids, expert_map), None)

    def deepgemm_unpermute(
        self,
        _stock: Any,
        a: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        inv_perm: Tensor,
        expert_map: Tensor | None,
        output: Tensor,
    ) -> None:
        self.rows = Rows(a, route_index(topk_ids, expert_map, inv_perm), topk_weights)

    def cute_dsl_unpermute(
        self, _stock: Any, permuted_input: Tensor, expanded_idx_to_permuted_idx: Tensor, **call: Any
    ) -> None:
        """The rows are in the order of the routes. The map only marks, with -1, those of other ranks."""
        weights = call["topk_scales"]
        if self._expert_parallel:
            index = route_index(expanded_idx_to_permuted_idx.view(weights.shape), None, masked=True)
        else:
            index = unmasked_route_index(weights.shape, weights.device)
        self.rows = Rows(permuted_input, index, weights)

    def trtllm_moe(self, stock: Callable[..., Any], **call: Any) -> Tensor:
        """Returns what its caller takes for the finalized output, which nobody then reads."""
        rows, weights, index = stock(**call | {"do_finalize": False, "output": None})
        routes = len(call["hidden_states"]), call["top_k"]
        weights = None if call.get("use_routing_scales_on_input") else weights.view(routes)
        self.rows = Rows(rows, index.view(routes), weights)
        output: Tensor | None = call.get("output")
        return rows.new_empty(routes[0], rows.shape[1]) if output is None else output

    def reduce_grouped(
        self,
        stock: Callable[..., Any],
        x: Tensor,
        indx: Tensor | None,
        out: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """It ends both of OpenAI's GEMMs. Only the second has an index. Split-K would leave more to sum."""
        if indx is None or len(x) > 1:
            return stock(x, indx, out, *args, **kwargs)
        self.rows = Rows(x.view(-1, x.shape[-1]), indx, None)
        return out, None


class ExpertBackend(NamedTuple):
    replaced: tuple[tuple[str, Callable[..., Any]], ...] = ()  # patch points, and the methods of `Receiver`
    has_hook: bool = False  # whether it calls `post_gemm2_hook`
    is_autotuned: bool = False  # by FlashInfer


_EXPERTS = "vllm.model_executor.layers.fused_moe.experts."
_ROUTE_MAJOR = ":route_major_moe_output(routes, topk_weights, topk_ids, expert_map)"
_PERMUTED = ":permuted_moe_output(rows, topk_weights, topk_ids, expert_map, permuted_idx)"
_MOE_SUM = ".moe_sum(self, input, output, topk_ids, expert_map)"
_IS_AUTOTUNING = "vllm.utils.flashinfer:is_flashinfer_autotuning()"

_TRITON_SUM = f"{_EXPERTS}triton_moe:TritonExperts{_MOE_SUM}", Receiver.moe_sum
_DEEPGEMM = (
    f"{_EXPERTS}deep_gemm_moe:"
    "deepgemm_unpermute_and_reduce(a, topk_ids, topk_weights, inv_perm, expert_map, output)",
    Receiver.deepgemm_unpermute,
)
_CUTE_DSL = (
    "flashinfer.fused_moe.cute_dsl.sm90_fused_moe:"
    "moe_unpermute(permuted_input, output, expanded_idx_to_permuted_idx, topk_scales, *args)",
    Receiver.cute_dsl_unpermute,
)
_OPENAI = ExpertBackend(
    (("triton_kernels.matmul_ogs:reduce_grouped(x, indx, out, *args)", Receiver.reduce_grouped),)
)
_TRTLLM_HOOK = ExpertBackend(has_hook=True, is_autotuned=True)

# vLLM's own kernel and hook, which need no comparison at start-up.
TRITON_HOOK = ExpertBackend(
    ((f"{_EXPERTS}triton_moe{_ROUTE_MAJOR}", Receiver.route_major_output),), has_hook=True
)


def _trtllm(*functions: str) -> ExpertBackend:
    replaced = tuple((f"{name}(do_finalize=, output=, *args)", Receiver.trtllm_moe) for name in functions)
    return ExpertBackend(replaced, is_autotuned=True)


# Exact classes: a subclass may weight or sum its rows in some other way.
_BACKENDS = {
    "triton_moe.TritonExperts": ExpertBackend((_TRITON_SUM,)),
    "marlin_moe.MarlinExperts": ExpertBackend(
        ((f"{_EXPERTS}marlin_moe:MarlinExperts{_MOE_SUM}", Receiver.moe_sum),)
    ),
    "fused_humming_moe.HummingIndexedExperts": ExpertBackend(
        ((f"{_EXPERTS}fused_humming_moe{_ROUTE_MAJOR}", Receiver.route_major_output),), has_hook=True
    ),
    "fused_humming_moe.HummingGroupedExperts": ExpertBackend(
        ((f"{_EXPERTS}fused_humming_moe{_PERMUTED}", Receiver.permuted_output),), has_hook=True
    ),
    "deep_gemm_moe.DeepGemmExperts": ExpertBackend((_DEEPGEMM,)),
    "deep_gemm_moe.DeepGemmFP4Experts": ExpertBackend((_DEEPGEMM,)),
    "triton_deep_gemm_moe.TritonOrDeepGemmExperts": ExpertBackend((_DEEPGEMM, _TRITON_SUM)),
    "gpt_oss_triton_kernels_moe.OAITritonExperts": _OPENAI,
    "gpt_oss_triton_kernels_moe.OAITritonMxfp4ExpertsMonolithic": _OPENAI,
    "flashinfer_cutedsl_sm90_moe.FlashInferCuteDSLSm90Experts": ExpertBackend(
        (_CUTE_DSL,), is_autotuned=True
    ),
    "trtllm_bf16_moe.TrtLlmBf16ExpertsModular": _TRTLLM_HOOK,
    "trtllm_bf16_moe.TrtLlmBf16ExpertsMonolithic": _TRTLLM_HOOK,
    "trtllm_nvfp4_moe.TrtLlmNvFp4ExpertsModular": _TRTLLM_HOOK,
    "trtllm_nvfp4_moe.TrtLlmNvFp4ExpertsMonolithic": _TRTLLM_HOOK,
    "trtllm_mxfp4_moe.TrtLlmMxfp4ExpertsModular": _TRTLLM_HOOK,
    "trtllm_mxfp4_moe.TrtLlmMxfp4Mxfp8ExpertsModular": _TRTLLM_HOOK,
    "trtllm_mxfp4_moe.TrtLlmMxfp4ExpertsMonolithic": _trtllm("flashinfer:trtllm_fp4_block_scale_moe"),
    "trtllm_fp8_moe.TrtLlmFp8ExpertsModular": _trtllm(
        "flashinfer.fused_moe:trtllm_fp8_block_scale_routed_moe"
    ),
    "trtllm_fp8_moe.TrtLlmFp8ExpertsMonolithic": _trtllm(
        "flashinfer.fused_moe:trtllm_fp8_block_scale_moe",
        "flashinfer.fused_moe:trtllm_fp8_per_tensor_scale_moe",
    ),
    "trtllm_mxint4_moe.TrtLlmMxint4ExpertsMonolithic": _trtllm(
        "flashinfer.fused_moe:trtllm_mxint4_block_scale_moe"
    ),
}


def experts_of(runner: Any) -> Any:
    """The object that runs a layer's GEMMs. vLLM replaces it when it reloads the weights."""
    method = runner.routed_experts.quant_method
    return method if method.moe_kernel is None else method.moe_kernel.fused_experts


def backend_of(runner: Any) -> ExpertBackend | None:
    experts = experts_of(runner)
    name = f"{type(experts).__module__}.{type(experts).__qualname__}".removeprefix(_EXPERTS)
    # Triton's hook refuses weights on the input, and for block FP8 it turns off the GEMM that uses TMA.
    if name == "triton_moe.TritonExperts" and not (
        runner.routed_experts.apply_router_weight_on_input or experts.block_shape
    ):
        return TRITON_HOOK
    return _BACKENDS.get(name)


def missing_names(backend: ExpertBackend) -> list[str]:
    """What the installed libraries lack. Only a model that uses a backend may import its library."""
    patch_points = [patch_point for patch_point, _ in backend.replaced]
    return missing_patch_points([*patch_points, *[_IS_AUTOTUNING] * backend.is_autotuned])


def is_autotuning(backend: ExpertBackend) -> bool:
    return backend.is_autotuned and getattr(*_locate(_IS_AUTOTUNING))()


@contextmanager
def receiving(runner: Any, backend: ExpertBackend) -> Iterator[Receiver]:
    """Inside, the layer's experts give their rows to the receiver, and leave their output unwritten."""
    receiver, experts = Receiver(runner.moe_config.ep_size > 1), experts_of(runner)
    with ExitStack() as undo:
        for patch_point, method in backend.replaced:
            around_until(undo, *_locate(patch_point), functools.partial(method, receiver))
        if backend.has_hook:
            undo.callback(setattr, experts, "post_gemm2_hook", None)
            experts.post_gemm2_hook = receiver.post_gemm2_hook
        yield receiver


@functools.cache
def _locate(patch_point: str) -> tuple[Any, str]:
    module, _, path = patch_point.partition("(")[0].partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name
