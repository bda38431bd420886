"""How the ranks share a `[batch, tokens, heads, head_size]` tensor."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

HeadSplit = Literal["uneven", "padded"] | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Equal on every rank, and good for any number of calls. `Ulysses.layout` makes one and checks that.

    Attributes:
        tokens: How many tokens each rank holds outside attention, by rank.
        heads: How many heads each rank holds inside it, by rank.
    """

    batch: int
    tokens: tuple[int, ...]
    heads: tuple[int, ...]
    head_size: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        for name in ("batch", "head_size"):
            object.__setattr__(self, name, _count(name, getattr(self, name)))
        for name in ("tokens", "heads"):
            object.__setattr__(self, name, _counts(name, getattr(self, name)))
        if not self.tokens or len(self.tokens) != len(self.heads):
            raise ValueError(f"tokens and heads need one count per rank, not {self.tokens} and {self.heads}")
        if not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {self.dtype!r}")


def checked_head_split(heads: Any) -> HeadSplit:
    if not isinstance(heads, str):
        return _counts("heads", heads)
    if heads not in ("uneven", "padded"):
        raise ValueError(f"heads must be 'uneven', 'padded' or a count for each rank, not {heads!r}")
    return "uneven" if heads == "uneven" else "padded"


def split_heads(total: int, world: int, how: HeadSplit) -> tuple[int, ...]:
    if how == "uneven":
        return tuple(total // world + (rank < total % world) for rank in range(world))
    if how == "padded":
        share = -(-total // world)
        return tuple(min(share, max(total - rank * share, 0)) for rank in range(world))
    counts = _counts("heads", how)
    if len(counts) != world or sum(counts) != total:
        raise ValueError(f"heads must be {world} counts that add up to x's {total} heads, not {counts}")
    return counts


def _counts(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a count for each rank, not {values!r}")
    return tuple(_count(name, value) for value in values)


def _count(name: str, value: Any) -> int:
    try:
        # `index` would make a constant of a symbolic size, which under Dynamo passes for an int.
        count: int = value if type(value) in (int, torch.SymInt) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {value!r} is not an integer") from None
    if count < 0:
        raise ValueError(f"{name}: {count} is negative")
    return count
