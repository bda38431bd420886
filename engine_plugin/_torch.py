"""The private names of torch that the operations need. Each is there in torch 2.11 to 2.15."""

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def keep_in_order(op: OpOverload) -> None:
    """Make the compiler run every call of `op`, in program order among all the ops marked here.

    The calls are chained by one effect token, so none is dropped, merged or moved past another. The op's
    schema must neither mutate nor alias. In a functionalized graph it appears inside `with_effects`.
    """
    torch.library._register_effectful_op(op, EffectType.ORDERED)
    # For the passes that run on a graph that has no tokens yet.
    torch.fx.node.has_side_effect(op)


def awaited(tensor: Tensor) -> Tensor:
    """The result of one of torch's functional collectives, once it has arrived. Any other tensor as it is."""
    while isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor


def wrapper_kind(tensor: Tensor) -> str:
    """What kind of tensor this is, if it only stands for values that are kept elsewhere or nowhere."""
    keys = torch._C._dispatch_keys(tensor)
    if keys.has(DispatchKey.Python):
        return type(tensor).__name__
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or keys.has(DispatchKey.Functionalize):
        return "tensor wrapped by a torch.func transform"
    return ""


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd makes these: they read as zeros, and have no memory."""
    return bool(tensor._is_zerotensor())
