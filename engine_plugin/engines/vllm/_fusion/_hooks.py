"""Where the fusions enter vLLM. Each hook is set once a process, and does nothing without a communicator."""

import collections
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.utility.noop_elimination import NoOpEliminationPass
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader import utils as loader
from vllm.platforms import current_platform

import engine_plugin._ops  # noqa: F401  (a graph from the compile cache calls these ops by name)
from engine_plugin.communicator import Communicator
from engine_plugin.engines._options import EngineOptions
from engine_plugin.engines.vllm._state import logger, options_of, tp_communicator

from . import _helpers, _moe
from ._moe_support import why_not
from ._pass import NormFusionPass

Wrap = Callable[[Any], Any]


@dataclass
class _Enabled:
    norm: bool = False
    moe: bool = False


_enabled = _Enabled()


def install(vllm_config: Any, options: EngineOptions) -> None:
    split_at = vllm_config.compilation_config.splitting_ops or ()
    # Both settings give vLLM's allreduce op a second job, which a fused op would not do.
    kept = vllm_config.parallel_config.use_ubatching or "vllm::all_reduce" in split_at
    if kept:
        logger.info(
            "tpfuse: no fusion, since micro-batching or splitting_ops needs each allreduce on its own"
        )
    _enabled.norm = options.fuse_norm and not kept
    _enabled.moe = options.fuse_moe and not kept and not any("vllm::moe_forward" in op for op in split_at)
    manager = pkgutil.resolve_name(current_platform.get_pass_manager_cls())
    if _enabled.norm and not issubclass(manager, PostGradPassManager):
        raise RuntimeError(
            f"tpfuse cannot add its compiler pass to {manager.__name__}, this platform's pass manager. "
            'Set "fuse_norm": false to run without it.'
        )
    _set_hooks()


@functools.cache
def _set_hooks() -> None:
    PostGradPassManager.configure = _with_our_pass(PostGradPassManager.configure)
    MoERunner.forward = wrapped(MoERunner.forward, _moe.wrap_forward)
    loader.finalize_model_weights = _then_adopt(loader.finalize_model_weights)
    _replace("vllm.model_executor.layers.fused_moe.moe_output:route_major_moe_output", _moe.wrap_route_major)
    for name, weight_bias in (
        ("vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm", 0.0),
        ("vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm", 1.0),
    ):
        _replace(
            name, functools.partial(_helpers.wrap_norm, lookup=_norm_communicator, weight_bias=weight_bias)
        )


@functools.cache
def _replace_quant_helper(module: str) -> None:
    wrap = functools.partial(_helpers.wrap_norm_quant, lookup=_norm_communicator)
    _replace(f"{module}:fused_allreduce_gemma_rms_norm_quant", wrap)


def _replace(name: str, wrap: Wrap) -> None:
    """Wrap the function "module:name", there and in every module that has imported it by name."""
    home, _, attribute = name.partition(":")
    stock = getattr(importlib.import_module(home), attribute)
    ours = wrapped(stock, wrap)
    for module in list(sys.modules.values()):
        # Not `vars`, which would make a lazily imported module load.
        names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        if names.get(attribute) is stock:
            names[attribute] = ours


def wrapped(stock: Callable[..., Any], wrap: Wrap) -> Any:
    """`wrap(stock)`, unless `stock` has arguments that the wrapper does not know and so would drop."""
    ours = wrap(stock)
    known = list(inspect.signature(ours, follow_wrapped=False).parameters)
    theirs = inspect.signature(stock).parameters
    # Another plugin's wrapper may pass everything on.
    passes_on = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in theirs.values())
    if list(theirs) != known and not passes_on:
        raise RuntimeError(
            f"tpfuse cannot hook {stock.__qualname__}: it takes ({', '.join(theirs)}), "
            f"not ({', '.join(known)}). "
            'Set "fuse_norm" and "fuse_moe" to false to run without the fusions.'
        )
    return ours


def _norm_communicator() -> Communicator | None:
    return tp_communicator() if _enabled.norm else None


def _with_our_pass(configure: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(configure)
    def configure_and_add(manager: Any, config: Any) -> None:
        configure(manager, config)
        comm = _norm_communicator()
        if comm is not None and options_of(config) is not None:
            # Ahead of vLLM's fusions, which would take the nodes. They still get all that ours leaves.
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
    # Importing this helper imports all of Qwen3.5, so it is wrapped only where a model did.
    if (module := "vllm.models.qwen3_5.nvidia.ops.fused_allreduce_norm_quant") in sys.modules:
        _replace_quant_helper(module)
    if not _enabled.moe or tp_communicator() is None:
        return
    verdicts: collections.Counter[str | None] = collections.Counter()
    for runner in model.modules():
        if isinstance(runner, MoERunner):
            reason = why_not(runner, get_tp_group().world_size)
            _moe.hand_over(runner, reason is None)
            verdicts[reason] += 1
    for reason, layers in verdicts.items():
        if reason is None:
            logger.info("tpfuse: %d MoE layers finalize inside the allreduce", layers)
        else:
            logger.info("tpfuse: %d MoE layers finalize before the allreduce: %s", layers, reason)
