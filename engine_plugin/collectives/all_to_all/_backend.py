"""The "backend" strategy: pack, the process group's all-to-all, unpack.

The wire is bytes: one message after another, each its rows in order. An FP8 row is its codes, padded to a
multiple of four bytes, and then its scale.
"""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine_plugin.collectives.all_to_all import _reference
from engine_plugin.collectives.all_to_all._reference import SCALE_BYTES
from engine_plugin.collectives.all_to_all._route import Box, Route
from engine_plugin.collectives.all_to_all._streams import Work

# Takes what `torch.distributed.all_to_all_single` does: the output, the input, and the split of each.
AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], object]


def prepare(all_to_all: AllToAll, x: Tensor, route: Route, table: Tensor, fp8: bool, capturing: bool) -> Work:
    batch, _, _, head_size = route.x_shape
    row_bytes = _reference.coded_bytes(head_size) if fp8 else head_size * x.itemsize
    sent, received = ([batch * box.cells * row_bytes for box in end] for end in (route.sent, route.received))
    outgoing, incoming = (x.new_empty(sum(sizes), dtype=torch.uint8) for sizes in (sent, received))
    out = x.new_empty(route.out_shape)
    use_triton = _can_use_triton(x, route, fp8, capturing)

    def move(tensor: Tensor, wire: Tensor, packs: bool) -> None:
        boxes = route.sent if packs else route.received
        if not tensor.numel():
            return
        if use_triton:
            from engine_plugin.collectives.all_to_all import _triton

            _triton.move(tensor, wire.view(-1, row_bytes), table, boxes, packs, fp8)
        else:
            (_pack if packs else _unpack)(tensor, wire.view(-1, row_bytes), boxes, fp8)

    def launch() -> None:
        move(x, outgoing, packs=True)
        all_to_all(incoming, outgoing, received, sent)
        move(out, incoming, packs=False)

    return Work(out, launch)


def _can_use_triton(x: Tensor, route: Route, fp8: bool, capturing: bool) -> bool:
    """Triton compiles for each kind of input, which a capture must not. Torch's copies give the same bits."""
    if x.itemsize > 8 or not _has_triton() or not (x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        return False
    kind = "triton", fp8, x.stride(), x.data_ptr() % 16
    if not capturing:
        route.prepared[kind] = True
    return kind in route.prepared


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _pack(x: Tensor, wire: Tensor, boxes: Sequence[Box], fp8: bool) -> None:
    for part, rows in _messages(x, wire, boxes):
        if fp8:
            codes, scale = _reference.encode(part)
            rows[..., : x.shape[3]] = codes.view(torch.uint8)
            rows[..., -SCALE_BYTES:].view(torch.float32).copy_(scale)
        else:
            rows.view(x.dtype).copy_(part)


def _unpack(out: Tensor, wire: Tensor, boxes: Sequence[Box], fp8: bool) -> None:
    for part, rows in _messages(out, wire, boxes):
        if fp8:
            codes = rows[..., : out.shape[3]].view(torch.float8_e4m3fn)
            part.copy_(_reference.decode(codes, rows[..., -SCALE_BYTES:].view(torch.float32), out.dtype))
        else:
            part.copy_(rows.view(out.dtype))


def _messages(tensor: Tensor, wire: Tensor, boxes: Sequence[Box]) -> list[tuple[Tensor, Tensor]]:
    """Each message that is not empty: in the tensor, and on the wire."""
    batch = len(tensor)
    return [
        (box.of(tensor), rows.unflatten(0, (batch, box.tokens, box.heads)))
        for box, rows in zip(boxes, wire.split([batch * box.cells for box in boxes]), strict=True)
        if box.cells
    ]
