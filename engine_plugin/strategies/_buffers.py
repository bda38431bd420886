"""Getting a call's tensors into the form that kernels take: contiguous, and on 16 bytes.

A tensor that is not goes through a local copy, so no rank's addresses or strides decide anything shared.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import torch
from torch import Tensor

from engine_plugin._formats import BLOCK_SCALED
from engine_plugin.kernels._spec import PACK_BYTES
from engine_plugin.strategies._operation import OUTPUTS, Inputs, Operation, require

Outputs = list[Tensor | None]  # by place in OUTPUTS

SCALE = OUTPUTS.index("scale")

_Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # of shape, strides and dtype
# What Inductor's generated code allocates with. It skips torch's dispatcher, most of an allocation's cost.
_empty_on_current_gpu: _Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocator(gpu: int | None) -> _Allocator:
    """The quickest way to make a tensor on that GPU, or on the CPU, until torch's current device changes."""
    if gpu is not None and gpu == torch._C._cuda_getDevice():
        return _empty_on_current_gpu
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def check_out(
    operation: Operation, out: Mapping[str, Tensor], device: torch.device, is_named: bool
) -> Outputs:
    """The caller's buffers, by place. A call with one output takes `out` itself, not a mapping."""
    layouts = {OUTPUTS[place]: layout for place, layout in operation.layouts}
    if not isinstance(out, Mapping):
        raise TypeError(f"out must map output names to tensors, not be a {type(out).__name__}")
    for output, tensor in out.items():
        name = f"out[{output!r}]" if is_named else "out"
        if output not in layouts:
            raise ValueError(f"{name} is not among this call's outputs: {', '.join(layouts)}")
        require(name, tensor, device, (layouts[output].dtype,), layouts[output].shape)
        if not tensor.is_contiguous() and any(
            n > 1 and s == 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise ValueError(f"{name} is an expanded view, whose elements share memory")
    for (first, a), (second, b) in combinations(out.items(), 2):
        if a.is_contiguous() and b.is_contiguous() and overlap(a, b):
            raise ValueError(f"out[{first!r}] and out[{second!r}] overlap")
    return [out.get(output) for output in OUTPUTS]


def packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % PACK_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def writable(operation: Operation, inputs: Inputs, given: Outputs) -> Outputs:
    """Those of the caller's buffers that a kernel can write. The others get a copy of its result."""
    # A thread reads these just where it writes, so an output may be exactly one of them.
    elementwise = [
        inputs.residual,
        inputs.shared,
        inputs.x if operation.signature.source.kind == "tensor" else None,
    ]

    def is_writable(place: int, tensor: Tensor) -> bool:
        takes_strides = place == SCALE and operation.signature.sink.quant not in BLOCK_SCALED
        if not takes_strides and (not tensor.is_contiguous() or tensor.data_ptr() % PACK_BYTES):
            return False
        return all(
            other is None
            or not overlap(tensor, other)
            or (any(other is candidate for candidate in elementwise) and _is_same_memory(tensor, other))
            for other in inputs
        )

    return [
        tensor if tensor is not None and is_writable(place, tensor) else None
        for place, tensor in enumerate(given)
    ]


def deliver(results: Sequence[Tensor | None], given: Outputs) -> Outputs:
    return [
        result if buffer is None or buffer is result or result is None else buffer.copy_(result)
        for result, buffer in zip(results, given, strict=True)
    ]


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the two tensors' extents meet. Interleaved views count as meeting."""
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


def _end(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.dtype) == (b.data_ptr(), b.shape, b.dtype)
