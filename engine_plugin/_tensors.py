"""Making sure that a caller's tensor has its values at its address, which is all that a kernel sees of it."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from engine_plugin import _torch


def in_memory(name: str, tensor: object) -> Tensor:
    """A plain, detached tensor whose memory holds the values of `tensor`, and is its own where possible.

    It waits for the result of a functional collective, and writes out a negated, conjugated or zero tensor.
    A meta tensor passes, so compare devices too. Call it on real tensors only, not while tracing.

    Raises:
        TypeError: Naming the argument and its type, if it has no values in dense memory of its own.
    """
    tensor = unwrapped(name, tensor)
    if _torch.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def unwrapped(name: str, tensor: object) -> Tensor:
    """As `in_memory`, but never a copy, so that writing to the result writes to `tensor`."""
    tensor = _torch.awaited(require_dense(name, tensor))
    if kind := type(tensor).__name__ if is_lazy(tensor) else _torch.wrapper_kind(tensor):
        advice = "; pass its to_local()" if hasattr(tensor, "to_local") else ""
        raise TypeError(f"{name} must be a tensor with memory of its own, not a {kind}{advice}")
    tensor = (tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)).detach()
    needed, held = (
        tensor.storage_offset() * tensor.itemsize + extent(tensor),
        tensor.untyped_storage().nbytes(),
    )
    if tensor.numel() and held < needed:
        raise TypeError(
            f"{name} is a Tensor whose storage was freed or shrunk: it needs {needed} bytes, and has {held}"
        )
    return tensor


def require_dense(name: str, tensor: object) -> Tensor:
    """The part of the check that also holds while tracing."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a dense tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, not a {kind} {type(tensor).__name__}")
    return tensor


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
