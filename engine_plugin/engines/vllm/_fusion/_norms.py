"""Gives a pending allreduce to the norm that reads it: one of vLLM's two layers, or a model's own."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from engine_plugin.engines import _pending
from engine_plugin.engines._hooks import replace_everywhere
from engine_plugin.engines.vllm._state import logger

from ._norm_comparison import Form, form_of

# From a layer and the arguments of its call. None if our kernels cannot take that call's place.
FindForm = Callable[[Any, tuple[Any, ...], dict[str, Any]], Form | None]


def adopt(model: Module) -> None:
    _hook_vllms_norms()
    for layer in model.modules():
        if not isinstance(layer, RMSNorm | GemmaRMSNorm) and _may_be_a_norm(layer):
            _hook_own_norm(type(layer))  # type: ignore[arg-type]


@functools.cache
def _hook_vllms_norms() -> None:
    # Given a residual, the first is free to overwrite its input, and its CUDA kernel does.
    _hook(RMSNorm, _unless_changed(RMSNorm, Form(weight_bias=0.0, consumes=True)))
    _hook(GemmaRMSNorm, _unless_changed(GemmaRMSNorm, Form(weight_bias=1.0)))
    replace_everywhere(
        "vllm.model_executor.layers.fusion.quant_activation:get_input_quant_key", _hide_while_pending
    )


def _unless_changed(kind: Any, form: Form) -> FindForm:
    def find_form(layer: Any, *_: Any) -> Form | None:
        own = type(layer)
        is_usual = (
            own.forward_native is kind.forward_native
            and own.forward_cuda is kind.forward_cuda
            and getattr(layer, "variance_size_override", None) is None
            and getattr(layer, "has_weight", True)
        )
        return form if is_usual else None

    return find_form


def _hide_while_pending(get_key: Callable[[Module], Any]) -> Callable[[Module], Any]:
    """A model asks for a linear layer's format in order to quantise inside a norm kernel of its own.

    Told of none, as under LoRA, it calls its plain norm, and the layer quantises. Our kernel can do both.
    """

    @functools.wraps(get_key)
    def get_input_quant_key(layer: Module) -> Any:
        return None if not is_dynamo_compiling() and _pending.awaits_norm() else get_key(layer)

    return get_input_quant_key


def _eps_of(layer: Any) -> Any:
    return getattr(layer, "variance_epsilon" if hasattr(layer, "variance_epsilon") else "eps", None)


def _may_be_a_norm(layer: Module) -> bool:
    tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
    return tensors.keys() == {"weight"} and tensors["weight"].dim() == 1 and isinstance(_eps_of(layer), float)


@functools.cache
def _hook_own_norm(kind: type[Module]) -> None:
    def find_form(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form | None:
        x, residual = args[0], _residual_in(args, kwargs)
        options = *args[2:], *(value for name, value in kwargs.items() if name != "residual")
        # A subclass has a hook of its own, which has seen this call already.
        if type(layer) is not kind or any(each is not None and each is not False for each in options):
            return None
        forms: dict[object, Form | None] = vars(layer).setdefault("tpfuse_forms", {})
        key = x.dtype, len(x.shape), type(residual), len(args), *kwargs
        if key not in forms and _pending.is_watching():
            forms[key] = _compare(layer, args, kwargs)
        return forms.get(key)

    _hook(kind, find_form)


def _compare(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form | None:
    """It needs no vote: a site waits only if it has led to a norm on every rank."""
    x, residual = args[0], _residual_in(args, kwargs)
    if not (_may_be_a_norm(layer) and isinstance(residual, Tensor | None)):
        return None

    def call(weight: Tensor, *inputs: Tensor) -> Any:
        # On a copy, since a layer may keep what it derives from its weight.
        other = copy.deepcopy(layer, {id(layer.weight): torch.nn.Parameter(weight, requires_grad=False)})
        if residual is None or len(args) > 1:
            return other.forward(*inputs, *args[len(inputs) :], **kwargs)
        return other.forward(inputs[0], **kwargs | {"residual": inputs[1]})

    try:
        return form_of(call, x, layer.weight, _eps_of(layer), residual is not None)  # type: ignore[arg-type]
    except Exception as error:  # a model's code can raise anything
        logger.warning("tpfuse: %s is not fused, since it raised %r", type(layer).__name__, error)
        return None


def _residual_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("residual")


def _hook(kind: Any, find_form: FindForm) -> None:
    stock = kind.forward

    @functools.wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or not (args and _pending.wants_norm(args[0]))
            or (form := find_form(layer, args, kwargs)) is None
        ):
            return stock(layer, *args, **kwargs)
        own = functools.partial(stock, layer, *args, **kwargs)
        return _pending.norm(own, args[0], _residual_in(args, kwargs), layer.weight, _eps_of(layer), *form)

    kind.forward = forward
