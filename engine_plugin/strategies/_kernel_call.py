"""One operation's launches, ready but for a call's addresses and scalars. This is the eager hot path."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from engine_plugin._formats import Layout
from engine_plugin._torch import allocator
from engine_plugin.kernels._channel import Launch
from engine_plugin.kernels._spec import PACK_BYTES
from engine_plugin.strategies import _buffers
from engine_plugin.strategies._buffers import Outputs
from engine_plugin.strategies._operation import Inputs, Operation

_FIRST_OUTPUT = len(Inputs._fields)
_NOWHERE = torch.device("meta")


class Registry(Protocol):
    def claim(self, address: int, size: int, allowed: bool, /) -> tuple[int, int] | None:
        """A number for the ranks to compare, and the address of a table row that locates their inputs."""


class KernelCall:
    def __init__(self, operation: Operation, launches: list[Launch], device: torch.device) -> None:
        self._operation, self._launches = operation, launches
        self._addresses: Any = launches[0].addresses if launches else {}
        self._places, self._x_rows = operation.places, operation.x_rows
        self._is_ragged = operation.nbytes % PACK_BYTES != 0
        self._has_scales = any(place == _buffers.SCALE for place, _ in operation.layouts)
        self._outputs = [
            (place, layout.shape, layout.empty(_NOWHERE).stride(), layout.dtype)
            for place, layout in operation.layouts
        ]
        self._gpu: int | None = device.index

    def run(
        self,
        inputs: Sequence[Any],
        scalars: Sequence[float],
        given: Outputs | None = None,
        registry: Registry | None = None,
    ) -> Outputs:
        """Writes to those `given` buffers that it can. With a registry, peers may read the input itself.

        The inputs are contiguous.
        """
        x = inputs[0]
        if self._is_ragged and x.nbytes % PACK_BYTES:
            return self._call_padded(x, scalars, registry)
        addresses = self._addresses
        for place in self._places:
            address = addresses[place] = inputs[place].data_ptr()
            if address % PACK_BYTES:
                return self.run(
                    [None if t is None else _buffers.packed(t) for t in inputs], scalars, given, registry
                )

        results: Outputs = (
            [None, None, None, None, None]
            if given is None
            else _buffers.writable(self._operation, Inputs(*inputs), given)
        )
        empty = allocator(self._gpu)
        for place, shape, stride, dtype in self._outputs:
            if (result := results[place]) is None:
                result = results[place] = empty(shape, stride, dtype)
            addresses[_FIRST_OUTPUT + place] = result.data_ptr()
        strides = result.stride() if self._has_scales else (0, 0)  # type: ignore[union-attr]

        row = None
        if registry is not None:
            # Peers may still be reading the input while this rank writes its outputs.
            allowed = not any(result is not None and _buffers.overlap(result, x) for result in results)
            row = registry.claim(x.data_ptr(), x.nbytes, allowed)
        for chunk in self._launches:
            if chunk.addresses is not addresses:
                chunk.addresses[:] = addresses
            chunk.start(scalars, self._x_rows, strides, row)
        return results

    def _call_padded(self, x: Tensor, scalars: Sequence[float], registry: Registry | None) -> Outputs:
        """Kernels move whole packs, so a message with a ragged end is summed in a longer copy."""
        longer = x.new_zeros(x.numel() + -x.nbytes % PACK_BYTES // x.itemsize)
        total = longer[: x.numel()].view(x.shape).copy_(x.detach())
        self.run(Inputs(longer), scalars, [longer, None, None, None, None], registry)
        return [total, None, None, None, None]


class PaddedRowsCall(KernelCall):
    """A plain allreduce, through a copy whose rows each end in `padding` zeros."""

    def __init__(
        self, operation: Operation, launches: list[Launch], device: torch.device, padding: int
    ) -> None:
        self._width, self._padding = operation.shape[-1], padding
        shape = torch.Size((*operation.shape[:-1], self._width + padding))
        layouts = [(0, Layout(tuple(shape), operation.signature.dtype))]
        super().__init__(replace(operation, shape=shape, layouts=layouts), launches, device)

    def run(
        self,
        inputs: Sequence[Any],
        scalars: Sequence[float],
        given: Outputs | None = None,
        registry: Registry | None = None,
    ) -> Outputs:
        wider = torch.nn.functional.pad(inputs[0].detach(), (0, self._padding)).contiguous()
        super().run(Inputs(wider), scalars, [wider, None, None, None, None])
        return [wider[..., : self._width].contiguous(), None, None, None, None]
