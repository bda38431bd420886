"""Which part of the input goes to each peer, and where each peer's part lands in the output."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from engine_plugin.collectives.all_to_all._layout import Layout

Direction = Literal["to_heads", "to_tokens"]

_MOST_ROUTES = 256


class Box(NamedTuple):
    """The `Box` of csrc/all_to_all/route.cuh. A cell is one head of one token."""

    first_token: int
    tokens: int
    first_head: int
    heads: int
    cells_before: int

    @property
    def cells(self) -> int:
        return self.tokens * self.heads

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(1, self.first_token, self.tokens).narrow(2, self.first_head, self.heads)


class Route:
    """One direction of one layout, as one rank sees it."""

    def __init__(self, layout: Layout, direction: Direction, rank: int) -> None:
        self.layout, self.direction = layout, direction
        tokens, heads = layout.tokens[rank], layout.heads[rank]
        outside = (
            (layout.batch, tokens, sum(layout.heads), layout.head_size),
            [Box(0, tokens, first, count, first * tokens) for first, count in _runs(layout.heads)],
        )
        inside = (
            (layout.batch, sum(layout.tokens), heads, layout.head_size),
            [Box(first, count, 0, heads, first * heads) for first, count in _runs(layout.tokens)],
        )
        ends = (outside, inside) if direction == "to_heads" else (inside, outside)
        (self.x_shape, self.sent), (self.out_shape, self.received) = ends
        # Of any message between any two ranks, so all ranks agree on it.
        self.most_rows = layout.batch * max(layout.tokens) * max(layout.heads)
        self.prepared: dict[object, Any] = {}  # what a strategy keeps from one call to the next
        self._table: Tensor | None = None

    def table(self, device: torch.device, capturing: bool) -> Tensor:
        """The `Route` of csrc/all_to_all/route.cuh, in the order of the current stream."""
        if self._table is None:
            numbers = [*itertools.chain(*self.sent, *self.received), *self.out_shape[:3]]
            if capturing:
                # A capture cannot copy from pageable memory, and what it writes is not there until a replay.
                return torch.stack([torch.full((), n, dtype=torch.int32, device=device) for n in numbers])
            self._table = torch.tensor(numbers, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
        return self._table


class Routes:
    """The routes that were used last, and all whose tables a graph may read."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._recent: dict[tuple[Layout, Direction], Route] = {}
        self._captured: set[Route] = set()

    def get(self, layout: Layout, direction: Direction, capturing: bool) -> Route:
        key = layout, direction
        known = self._recent.pop(key, None)
        route = self._recent[key] = known or Route(layout, direction, self._rank)
        if len(self._recent) > _MOST_ROUTES:
            del self._recent[next(iter(self._recent))]
        if capturing:
            self._captured.add(route)
        return route


def _runs(counts: Sequence[int]) -> list[tuple[int, int]]:
    """Where each count starts, and the count."""
    return list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
