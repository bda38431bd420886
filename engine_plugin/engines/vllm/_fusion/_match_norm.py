"""Finding the residual add and the RMSNorm that follow a collective."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import vllm.ir.ops  # noqa: F401  (registers torch.ops.vllm_ir)
from torch.fx import Node

from ._graph import (
    aten,
    before_float,
    before_reshapes,
    has_width,
    known_at,
    operand,
    readers,
    results,
    same_sizes,
    value,
)

_RMS_NORM = torch.ops.vllm_ir.rms_norm.default
_ADD_RMS_NORM = torch.ops.vllm_ir.fused_add_rms_norm.default


@dataclass(frozen=True)
class NormSite:
    """The arguments of one fused call, and the nodes that its outputs stand for."""

    weight: Node
    weight_bias: float
    eps: float
    norm: list[Node]
    residual: Node | None = None
    new_residual: list[Node] = field(default_factory=list)
    pre_weight: Node | None = None


def find_norm(collective: Node) -> NormSite | None:
    """The longest chain of steps after `collective` that one kernel can take."""
    site = _add_then_norm(collective, collective)
    if site is not None:
        return site
    first = _norm_of(collective, collective)
    if first is None:
        return None
    # Models like Gemma 2 normalise the branch, add the residual, and normalise again.
    second = _add_then_norm(first.norm[0], collective)
    if (
        second is not None
        and len(list(readers(first.norm[0]))) == 1
        and (second.eps, second.weight_bias) == (first.eps, first.weight_bias)
        and value(second.weight).dtype == value(first.weight).dtype
    ):
        return replace(second, pre_weight=first.weight)
    return first


def _norm_of(x: Node, collective: Node) -> NormSite | None:
    for node in readers(x):
        if node.target is _RMS_NORM and before_reshapes(node.args[0]) is x:
            site = _site(node, node.args[1:], [node], collective)
            if site is not None:
                return site
    return None


def _add_then_norm(branch: Node, collective: Node) -> NormSite | None:
    for node in readers(branch):
        if node.target is _ADD_RMS_NORM:
            site, new_residual = _site(node, node.args[2:], results(node, 0), collective), results(node, 1)
        elif node.target is aten.add.Tensor and not node.kwargs:
            site, new_residual = _norm_of(node, collective), [node]
        else:
            continue
        residual = _other_term(node, branch)
        if site is not None and residual is not None and known_at(collective, residual):
            return replace(site, residual=residual, new_residual=new_residual)
    return None


def _other_term(add: Node, branch: Node) -> Node | None:
    """What `add` adds to `branch`, unless that broadcasts or changes the dtype."""
    left, right = add.args[:2]
    if not isinstance(left, Node) or not isinstance(right, Node) or not torch.is_tensor(value(right)):
        return None
    if value(left).dtype != value(right).dtype or not same_sizes(value(left).shape, value(right).shape):
        return None
    return right if before_reshapes(left) is branch else left if before_reshapes(right) is branch else None


def _site(call: Node, options: tuple[Any, ...], norm: list[Node], collective: Node) -> NormSite | None:
    weight, eps, *variance_size = options
    if weight is None or any(size is not None for size in variance_size) or not isinstance(eps, float):
        return None
    # Gemma's `weight.float() + 1` would be a kernel of its own once the norm is gone.
    centred = operand(weight, aten.add.Tensor, 1.0) if value(weight).dtype == torch.float32 else None
    weight, weight_bias = (weight, 0.0) if centred is None else (before_float(centred), 1.0)
    x = value(collective)
    rows: Any = call.args[0]
    if (
        has_width(rows, x.shape[-1])
        and same_sizes(value(weight).shape, x.shape[-1:])
        and value(weight).dtype in (x.dtype, torch.float32)
        and known_at(collective, weight)
    ):
        return NormSite(weight, weight_bias, eps, norm)
    return None
