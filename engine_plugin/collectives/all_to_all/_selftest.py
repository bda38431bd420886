"""The calls that the push kernel must get right on a group before it serves that group."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine_plugin.collectives.all_to_all import _reference
from engine_plugin.collectives.all_to_all._kernel import PushKernel
from engine_plugin.collectives.all_to_all._layout import Layout
from engine_plugin.collectives.all_to_all._route import Direction, Route
from engine_plugin.runtime._selftest_runner import Output, SelfTest

_DTYPE = torch.bfloat16
# Each set of slots is used a second time, for other data, so that a stale read shows.
_CALLS: tuple[tuple[Direction, bool], ...] = (
    ("to_heads", False),
    ("to_tokens", True),
    ("to_tokens", False),
    ("to_heads", False),
)


class _Call(NamedTuple):
    route: Route
    fp8: bool
    x: Tensor
    expected: Tensor


def prepare(kernel: PushKernel, rank: int, world: int, device: torch.device) -> SelfTest:
    calls = _draw(rank, world, device)
    works = [kernel.prepare(x, route, route.table(device, False), fp8) for route, fp8, x, _ in calls]

    def launch() -> list[Output]:
        for work in works:
            work.launch()
        return [
            Output(call.route.direction + " as FP8" * call.fp8, work.out, call.expected)
            for work, call in zip(works, calls, strict=True)
        ]

    return SelfTest(launch)


def _draw(rank: int, world: int, device: torch.device) -> list[_Call]:
    ranks = range(world)
    tokens, heads = tuple(3 + r % 3 for r in ranks), tuple(2 - r % 2 for r in ranks)
    layout = Layout(batch=2, tokens=tokens, heads=heads, head_size=32, dtype=_DTYPE)
    generator = torch.Generator().manual_seed(0)
    calls = []
    for direction, fp8 in _CALLS:
        routes = [Route(layout, direction, r) for r in ranks]
        shards = [torch.randn(r.x_shape, generator=generator, device="cpu").to(_DTYPE) for r in routes]
        expected = getattr(_reference, direction)(shards, layout, fp8)[rank]
        calls.append(_Call(routes[rank], fp8, shards[rank].to(device), expected))
    return calls
