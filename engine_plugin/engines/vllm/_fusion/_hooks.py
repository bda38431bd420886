"""The hooks of the fusions. Each is set once per process, and does nothing without a communicator."""

import copy
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.utility.noop_elimination import NoOpEliminationPass
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader import utils as loader

import engine_plugin._ops  # noqa: F401  (a graph from the compile cache calls these ops by name)
from engine_plugin.communicator import Communicator
from engine_plugin.engines._hooks import around, missing_patch_points, replace_everywhere
from engine_plugin.engines._options import EngineOptions
from engine_plugin.engines.vllm._deferral import is_compiled
from engine_plugin.engines.vllm._state import logger, options_of, tp_communicator

from . import (
    QUANT_HELPER,
    QUANT_HELPER_MODULE,
    QUANT_HELPER_PATCH_POINT,
    _helpers,
    _moe,
    _uncompiled,
    why_fusion_is_off,
)
from ._moe_support import adopt_layers
from ._pass import NormFusionPass


@dataclass
class _Enabled:
    norm: bool = False
    moe: bool = False
    vllm_config: Any = None


_enabled = _Enabled()


def install(vllm_config: Any, options: EngineOptions, undo: ExitStack) -> None:
    split_at = vllm_config.compilation_config.splitting_ops or ()
    kept = why_fusion_is_off(vllm_config)
    _enabled.norm = options.fuse_norm and not kept
    _enabled.moe = options.fuse_moe and not kept and not any("vllm::moe_forward" in op for op in split_at)
    _enabled.vllm_config = vllm_config
    _set_hooks()
    # On stock, ranks with different ranges would not all call FlashInfer.
    compilation = vllm_config.compilation_config
    endpoints = copy.copy(compilation.compile_ranges_endpoints)
    undo.callback(setattr, compilation, "compile_ranges_endpoints", endpoints)
    _drop_flashinfers_range(vllm_config)


@functools.cache
def _set_hooks() -> None:
    PostGradPassManager.configure = _with_our_pass(PostGradPassManager.configure)
    MoERunner.forward = _moe.wrap_forward(MoERunner.forward)
    around(VllmConfig, "_set_compile_ranges", _set_compile_ranges)
    loader.finalize_model_weights = _then_adopt(loader.finalize_model_weights)
    for name, weight_bias in (
        ("vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm", 0.0),
        ("vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm", 1.0),
    ):
        replace_everywhere(
            name, functools.partial(_helpers.wrap_norm, lookup=_norm_communicator, weight_bias=weight_bias)
        )


@functools.cache
def _replace_quant_helper() -> None:
    # The start-up check covers this for Qwen3.5 itself, but cannot foresee a drafter or a derived model.
    if problems := missing_patch_points([QUANT_HELPER_PATCH_POINT]):
        logger.warning("tpfuse: %s, so its calls are left to vLLM", *problems)
    else:
        replace_everywhere(
            QUANT_HELPER, functools.partial(_helpers.wrap_norm_quant, lookup=_norm_communicator)
        )


def _set_compile_ranges(original: Callable[..., None], vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    """Each copy of the config, such as a drafter's, recomputes the compile ranges."""
    original(vllm_config, *args, **kwargs)
    _drop_flashinfers_range(vllm_config)


def _drop_flashinfers_range(vllm_config: Any) -> None:
    """vLLM compiles a model twice, the second time for the batches that its own allreduce fusion can take.

    Our pass leaves it nothing, so the two graphs are the same.
    """
    compilation, model = vllm_config.compilation_config, vllm_config.model_config
    if not (_enabled.norm and compilation.pass_config.fuse_allreduce_rms and options_of(vllm_config)):
        return
    max_bytes = compilation.pass_config.flashinfer_max_size(vllm_config.parallel_config.tensor_parallel_size)
    if max_bytes is None or model is None:
        return
    max_tokens = max_bytes // (model.get_hidden_size() * model.dtype.itemsize)
    if max_tokens in compilation.compile_ranges_endpoints[:-1]:
        compilation.compile_ranges_endpoints.remove(max_tokens)


def _norm_communicator() -> Communicator | None:
    return tp_communicator() if _enabled.norm else None


def _with_our_pass(configure: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(configure)
    def configure_and_add(manager: Any, config: Any) -> None:
        configure(manager, config)
        comm = _norm_communicator()
        if comm is not None and options_of(config) is not None:
            # Ahead of vLLM's fusions, which would match the same nodes. They still run on the rest.
            position = int(any(isinstance(first, NoOpEliminationPass) for first in manager.passes[:1]))
            manager.passes.insert(position, NormFusionPass(get_tp_group().unique_name, comm.name))

    return configure_and_add


def _then_adopt(finalize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(finalize)
    def finalize_and_adopt(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        finalize(model, *args, **kwargs)
        adopt(model)

    return finalize_and_adopt


def adopt(model: torch.nn.Module) -> None:
    """Finish the set-up for a loaded model, which has imported its helpers and chosen its experts."""
    if _enabled.norm and QUANT_HELPER_MODULE in sys.modules:
        _replace_quant_helper()
    if _enabled.moe and (comm := tp_communicator()) is not None:
        adopt_layers(model, comm)
    if _norm_communicator() is not None and not is_compiled(_enabled.vllm_config, model):
        _uncompiled.adopt(model)
