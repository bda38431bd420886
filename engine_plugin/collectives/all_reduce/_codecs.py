"""What the compressed allreduce computes, in plain torch, and how far that can be from the sum."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine_plugin import reference

BLOCK = 64  # adjacent values of a row that share a scale
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class Codec(NamedTuple):
    bits: float  # on the wire for each value, scales included
    largest: float | None  # the code that a block's peak is scaled to; None if there are no scales
    error: float  # of one coding at most, as a share of the block's peak


CODECS = {
    "fp16": Codec(16, None, 2**-11),
    "fp8": Codec(8.5, 448, 1 / 28),
    "int8": Codec(8.5, 127, 1 / 254),
    "int6": Codec(6.5, 31, 1 / 62),
    "int4": Codec(4.5, 7, 1 / 14),
}


def row_width(shape: Sequence[int]) -> int:
    return shape[-1] if shape else 1


def saves_bytes(codec: str, dtype: torch.dtype, width: int = BLOCK) -> bool:
    """Whether rows of `width` values are smaller coded. No other call is ever coded."""
    return (width + row_padding(codec, width)) * CODECS[codec].bits < width * dtype.itemsize * 8


def row_padding(codec: str, width: int) -> int:
    """The zeros that fill a row's last block, so that no two rows share a scale."""
    return 0 if CODECS[codec].largest is None else -width % BLOCK


def all_reduce(parts: Sequence[Tensor], codec: str) -> Tensor:
    """A row is the last dimension."""
    if not saves_bytes(codec, parts[0].dtype, row_width(parts[0].shape)):
        return reference.all_reduce(parts)
    total = torch.zeros_like(parts[0], dtype=torch.float32)
    for part in parts:
        total += _as_received(part.float(), codec)
    return _as_received(total, codec).to(parts[0].dtype)


def _as_received(values: Tensor, codec: str) -> Tensor:
    largest = CODECS[codec].largest
    if largest is None:
        return values.half().float()
    width = values.shape[-1]
    blocks = pad(values, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
    peak = blocks.abs().amax(-1, keepdim=True)
    # torch would multiply by the reciprocal of a plain number.
    scale = (
        (peak / torch.full_like(peak, largest)).clamp(min=_SMALLEST_SCALE).where(peak.isfinite(), torch.nan)
    )
    scaled = blocks * (1 / scale)
    # An integer has no negative zero.
    codes = scaled.to(torch.float8_e4m3fn).float() if codec == "fp8" else scaled.round() + 0.0
    return torch.mul(codes, scale).flatten(-2)[..., :width]
