"""The private names of torch that the operations need. Each is there in torch 2.11 to 2.15."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import DispatchKey, _TorchDispatchModeKey
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # of shape, strides and dtype

# What Inductor's generated code allocates with. It skips torch's dispatcher, most of an allocation's cost.
_empty_on_current_gpu: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# Ask this before `is_tracing`, since it is much quicker.
count_dispatch_modes = torch._C._len_torch_dispatch_stack


def keep_in_order(op: OpOverload) -> None:
    """Make the compiler run every call of `op`, in program order among all the ops marked here.

    The calls are chained by one effect token, so none is dropped, merged or moved past another. The op's
    schema must neither mutate nor alias. In a functionalized graph it appears inside `with_effects`.
    """
    torch.library._register_effectful_op(op, EffectType.ORDERED)
    # For the passes that run on a graph that has no tokens yet.
    torch.fx.node.has_side_effect(op)
    torch.library.register_torch_dispatch(op, FakeTensorMode, _trace_ordered)


def _trace_ordered(mode: FakeTensorMode, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    """Prepares Inductor when an op is traced, so that a process that compiles none is left as it was."""
    if config := sys.modules.get("torch._inductor.config"):
        # This goes into the cache keys, which otherwise match graphs from when the op had no token.
        config.unsafe_marked_cacheable_functions["tpfuse.keep_in_order"] = "1"
    if lowering := sys.modules.get("torch._inductor.lowering"):
        lowering.lowerings.setdefault(op, partial(_lower_in_order, lowering, op))
        # Inductor's tokens never leave the graph, but it would cache no graph that has one.
        torch.ops.higher_order.with_effects._cacheable = True
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _lower_in_order(lowering: Any, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.15 the scheduler never sees the tokens' edges, and reorders calls to save memory."""
    graph = lowering.V.graph
    first = len(graph.operations)
    result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    if (previous := graph.effectful_ops.get(EffectType.ORDERED)) is not None:
        for operation in graph.operations[first:]:
            graph.additional_buffer_deps[operation.get_operation_name()].add(previous.get_name())
    return result


def is_tracing() -> bool:
    """Whether tensors are being faked or calls recorded, as by `torch.export` and `make_fx`."""
    keys = _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.PROXY
    return any(torch._C._get_dispatch_mode(key) is not None for key in keys)


def is_known(condition: bool | torch.SymBool) -> bool:
    """A condition on sizes. While tracing, it is false if only the data can tell."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def assume_same_shape(a: Tensor, b: Tensor) -> None:
    """Sizes that only the data can tell are taken to be equal, and compared when the graph runs."""
    for ours, theirs in zip(a.shape, b.shape, strict=True):
        torch._check(ours == theirs)


def allocator(gpu: int | None) -> Allocator:
    """The quickest way to make a tensor on that GPU, or on the CPU, until torch's current device changes."""
    if gpu is not None and gpu == torch._C._cuda_getDevice():
        return _empty_on_current_gpu
    return partial(_empty_on, "cpu" if gpu is None else torch.device("cuda", gpu))


def _empty_on(
    device: torch.device | str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    # Inside a torch.func transform, even a new tensor would be a wrapper.
    with torch._C._DisableFuncTorch():
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def awaited(tensor: Tensor) -> Tensor:
    """The result of one of torch's functional collectives, once it has arrived. Any other tensor as it is."""
    # Importing that module takes a second, and nobody has such a tensor without it.
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        return cast(Tensor, tensor.trigger_wait())
    return tensor


def wrapper_kind(tensor: Tensor) -> str:
    """What kind of tensor this is, if it only stands for values that are kept elsewhere or nowhere."""
    keys = torch._C._dispatch_keys(tensor)
    if keys.has(DispatchKey.Python):
        return type(tensor).__name__
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or keys.has(DispatchKey.Functionalize):
        return "Tensor that a torch.func transform has wrapped"
    return ""


def share_storage(a: Tensor, b: Tensor) -> bool:
    """It also works on fake tensors."""
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd makes these: they read as zeros, and have no memory."""
    return bool(tensor._is_zerotensor())


def is_known_contiguous(tensor: Tensor) -> bool:
    """While tracing, it adds no guard, and is false if only the data can tell."""
    return bool(torch._prims_common.is_contiguous_or_false(tensor))


def schema_arguments(function: Any) -> list[torch.Argument] | None:
    """The arguments of a torch op. None for any other function."""
    return function._schema.arguments if hasattr(function, "_schema") else None


def spin_gpu(cycles: int) -> None:
    """Keep the current stream busy for that many clock cycles."""
    torch.cuda._sleep(cycles)
