"""The meaning of the all-to-all and of its FP8 form, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine_plugin.collectives.all_to_all._layout import Layout
from engine_plugin.reference import _e4m3, _fp8_scale

# With this floor no subnormal fp32 value decides a result.
SMALLEST_SCALE = 2.0**-100
SCALE_BYTES = 4


def coded_bytes(head_size: int) -> int:
    """The least that a head takes as FP8: its codes, padded to a multiple of four bytes, and its scale."""
    return head_size + -head_size % SCALE_BYTES + SCALE_BYTES


def fp8_saves_bytes(layout: Layout) -> bool:
    """Where it does not, a call that allows FP8 sends its values as they are."""
    return len(layout.tokens) > 1 and coded_bytes(layout.head_size) < layout.head_size * layout.dtype.itemsize


def encode(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and an fp32 scale for each row of the last dimension."""
    values = x.float()
    scale = _fp8_scale(values, SMALLEST_SCALE)
    return _e4m3(values * (torch.ones_like(scale) / scale)), scale


def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.float() * scale).to(dtype)


def through_fp8(x: Tensor) -> Tensor:
    return decode(*encode(x), x.dtype) if x.numel() else x


def to_heads(shards: Sequence[Tensor], layout: Layout, fp8: bool = False) -> list[Tensor]:
    """From every rank's input, every rank's output."""
    return _reshard(torch.cat(list(shards), dim=1), layout.heads, 2, fp8 and fp8_saves_bytes(layout))


def to_tokens(shards: Sequence[Tensor], layout: Layout, fp8: bool = False) -> list[Tensor]:
    return _reshard(torch.cat(list(shards), dim=2), layout.tokens, 1, fp8 and fp8_saves_bytes(layout))


def _reshard(whole: Tensor, sizes: Sequence[int], dim: int, fp8: bool) -> list[Tensor]:
    return [part.contiguous() for part in (through_fp8(whole) if fp8 else whole).split(list(sizes), dim)]
