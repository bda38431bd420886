"""Triton kernels that pack a tensor for the backend's all-to-all and unpack what comes back.

E4M3 and bf16 are converted by integer arithmetic, as in csrc/common/minifloat.cuh. Triton has no E4M3 before
sm_89, and its interpreter rounds both formats in ways of its own.
"""

# mypy: disable-error-code="import-untyped, untyped-decorator"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_plugin.collectives.all_to_all._reference import SMALLEST_SCALE
from engine_plugin.collectives.all_to_all._route import Box

_PROGRAM_VALUES = 4096
_BOX_FIELDS = tl.constexpr(len(Box._fields))
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


def move(tensor: Tensor, wire: Tensor, table: Tensor, boxes: Sequence[Box], packs: bool, fp8: bool) -> None:
    """Copy every box to its rows of the wire, or back. Unless it is coded, the tensor holds integers."""
    arguments, constants = launch_arguments(tensor, wire, table, len(boxes), packs, fp8)
    most_rows = len(tensor) * max(box.cells for box in boxes)
    move_rows[triton.cdiv(most_rows, constants["ROWS"]), len(boxes)](*arguments, **constants)


def launch_arguments(
    tensor: Tensor, wire: Tensor, table: Tensor, world: int, packs: bool, fp8: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    is_bf16, head_size = tensor.dtype == torch.bfloat16, tensor.shape[3]
    words = wire if fp8 else wire.view(tensor.dtype)
    columns = triton.next_power_of_2(head_size)
    if not fp8:  # Only a scale needs its whole row at once.
        columns = min(columns, _PROGRAM_VALUES)
    arguments = (
        tensor.view(torch.int16) if is_bf16 else tensor,
        words,
        wire.view(torch.float32) if fp8 else words,
        table,
        len(tensor),
        *tensor.stride(),
    )
    return arguments, {
        "FIRST_BOX": 0 if packs else world,
        "PACKS": packs,
        "FP8": fp8,
        "BF16": is_bf16,
        "HEAD_SIZE": head_size,
        "WIRE_ROW": words.shape[1],
        "COLUMNS": columns,
        "ROWS": max(_PROGRAM_VALUES // columns, 1),
    }


@triton.jit
def move_rows(
    tensor: tl.tensor,
    wire: tl.tensor,
    wire_floats: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    column_stride: tl.tensor,
    FIRST_BOX: tl.constexpr,
    PACKS: tl.constexpr,
    FP8: tl.constexpr,
    BF16: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIRE_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    box = table + (FIRST_BOX + tl.program_id(1)) * _BOX_FIELDS
    tokens, heads = tl.load(box + 1), tl.load(box + 3)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    has_row = row < batch * tokens * heads
    # An empty box has no row, but its lanes divide all the same.
    tokens, heads = tl.maximum(tokens, 1), tl.maximum(heads, 1)
    item = (row // heads // tokens).to(tl.int64)
    token = (tl.load(box) + row // heads % tokens).to(tl.int64)
    head = (tl.load(box + 2) + row % heads).to(tl.int64)
    tensor_rows = tensor + item * batch_stride + token * token_stride + head * head_stride
    wire_row = tl.load(box + 4).to(tl.int64) * batch + row
    scales = wire_floats + (wire_row + 1) * (WIRE_ROW // 4) - 1
    for first_column in tl.static_range(0, HEAD_SIZE, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        mask = has_row[:, None] & (column < HEAD_SIZE)
        in_tensor = tensor_rows[:, None] + column.to(tl.int64) * column_stride
        on_wire = wire + wire_row[:, None] * WIRE_ROW + column
        if PACKS:
            values = tl.load(in_tensor, mask, other=0)
            if FP8:
                values, scale = _encode(_widen(values, BF16))
                tl.store(scales, scale, has_row)
            tl.store(on_wire, values, mask)
        else:
            values = tl.load(on_wire, mask, other=0)
            if FP8:
                values = _from_e4m3(values) * tl.load(scales, has_row, other=0)[:, None]
                if BF16:
                    values = _to_bf16_bits(values)
            tl.store(in_tensor, values.to(tensor.dtype.element_ty), mask)


@triton.jit
def _widen(values: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _encode(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # On the bits of magnitudes, so that a NaN is not hidden.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1).to(tl.float32, bitcast=True)
    scale = tl.div_rn(largest, 448.0)
    scale = tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)
    return _to_e4m3(values * tl.div_rn(1.0, scale)[:, None]), scale


@triton.jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    signed = values.to(tl.int32, bitcast=True)
    bits = tl.minimum(signed & 0x7FFFFFFF, 0x43E00000)  # 448
    # Adding 2^14 rounds a subnormal to a whole number of steps, left in the low bits.
    subnormal = (bits.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    code = tl.where(bits < (121 << 23), subnormal, normal) | ((signed >> 24) & 0x80)
    return tl.where((signed & 0x7FFFFFFF) > 0x7F800000, 0x7F, code).to(tl.uint8)


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """By way of fp16, whose subnormals line up with E4M3's, 256 times smaller."""
    wide = codes.to(tl.int32)
    half = tl.where((wide & 0x7F) == 0x7F, 0x7FFF, ((wide & 0x7F) << 7) | ((wide & 0x80) << 8))
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _to_bf16_bits(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FFF, rounded)
