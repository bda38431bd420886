"""The calls that the push kernel must get right on a group before it serves that group."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine_plugin.kernels._channel import Channel
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.ulysses import _reference
from engine_plugin.ulysses._kernel import AllToAllSpec, PushKernel
from engine_plugin.ulysses._layout import Layout
from engine_plugin.ulysses._route import Direction, Route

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


def specs(among: Sequence[AllToAllSpec]) -> list[AllToAllSpec]:
    """The kernels that it runs."""
    return [spec for spec in among if spec.coded in (None, _DTYPE)]


def run(bootstrap: Bootstrap, kernel: PushKernel, channel: Channel, device: torch.device) -> None:
    """Collective. All of torch's work comes before the vote, so that only a dead link misses the deadline."""
    calls = bootstrap.step("preparing the all-to-all's self-test", partial(_draw, bootstrap, device))

    def check() -> None:
        works = [kernel.prepare(x, route, route.table(device, False), fp8) for route, fp8, x, _ in calls]
        for work in works:
            work.launch()
        channel.runtime.synchronize()
        if failure := channel.failure():
            raise failure
        for work, call in zip(works, calls, strict=True):
            if not torch.equal(work.out.cpu(), call.expected):
                raise RuntimeError(f"{call.route.direction}{' as FP8' * call.fp8} gave wrong values")

    bootstrap.step("the self-test of the all-to-all", check)


def _draw(bootstrap: Bootstrap, device: torch.device) -> list[_Call]:
    rank, ranks = bootstrap.rank, range(bootstrap.size)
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
