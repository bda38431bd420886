"""The test that admits a strategy: attributes can lie, so it must give the right bits on this very group."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from engine_plugin import _codecs, reference
from engine_plugin.kernels._spec import DTYPES, Signature, SinkSpec
from engine_plugin.strategies._dispatcher import ALL_REDUCE, Dispatcher
from engine_plugin.strategies._exchanges import COMPRESSED, EXCHANGES, SHARD_STRATEGY
from engine_plugin.strategies._operation import Inputs, Request, Scalars
from engine_plugin.strategies._shards import GATHER, SCATTER, Shards

# The tuner times this same norm, so both use the same kernels.
HIDDEN = 4096
NORM = Request("all_reduce_norm", ("residual", "norm"))
NORM_SCALARS = Scalars(eps=1e-6)
NORM_SIGNATURE = Signature(
    torch.bfloat16, HIDDEN, sink=SinkSpec(frozenset(NORM.outputs), residual=True, weight=torch.bfloat16)
)
PLAIN_SIGNATURES = tuple(map(Signature, DTYPES))

_Case = tuple[Request, Inputs, list[Tensor | None]]


class SelfTest:
    """Calls of a size for each shape of kernel, with other data each time, so that stale data shows.

    Each `prepare` method does all that takes time, so that no rank compiles while its peers' short deadline
    runs. It returns the test itself, which is collective.
    """

    def __init__(self, rank: int, dispatcher: Dispatcher) -> None:
        assert dispatcher.launcher is not None
        self._rank, self._dispatcher, self._launcher = rank, dispatcher, dispatcher.launcher
        self._cases = cache(self._make_cases)

    def prepare(self, strategy: str) -> Callable[[], None]:
        # Small whole numbers add up to the same bits in any order.
        is_exact = strategy in EXCHANGES and EXCHANGES[strategy].exact
        is_coded = strategy == COMPRESSED
        cases = self._cases(not (is_exact or is_coded), is_coded)
        for request, inputs, _ in cases if strategy in EXCHANGES else ():
            signature = NORM_SIGNATURE if request is NORM else Signature(inputs.x.dtype)
            self._launcher.launches(signature, strategy, inputs.x.shape)
        return partial(self._run, cases, strategy)

    def prepare_shards(self, shards: Shards) -> Callable[[], None]:
        world, rank = self._launcher.world, self._rank
        parts = list(_noise(world, 3, world, 72).unbind())
        codes = [part.view(torch.int16) for part in parts]
        cases = [
            (GATHER, parts, torch.cat(parts, 1)),
            (GATHER, codes, torch.cat(codes, 1)),
            (SCATTER, parts, reference.all_reduce(parts)[:, rank, None]),
        ]
        calls = [
            (method, inputs[rank].to(self._dispatcher.device), 1, SHARD_STRATEGY)
            for method, inputs, _ in cases
        ]
        for call in calls:
            shards.route(*call)

        def run() -> None:
            results = [shards.run(*call) for call in calls]
            self._finish()
            for (method, inputs, wanted), result in zip(cases, results, strict=True):
                _compare(method, inputs[0], [result], [wanted])

        return run

    def _make_cases(self, is_whole: bool, is_coded: bool) -> list[_Case]:
        rank, world, sms, device = (
            self._rank,
            self._launcher.world,
            self._launcher.sms,
            self._dispatcher.device,
        )
        add = partial(_codecs.all_reduce, codec=self._launcher.codec) if is_coded else reference.all_reduce
        cases: list[_Case] = []
        for tokens in (1, sms + 1, 2 * sms + 1):
            noise = _noise(tokens + world + 2, HIDDEN)
            noise = noise.round() if is_whole else noise
            parts = [noise[start : start + tokens] for start in range(world + 1)]
            residual, weight = -noise[-tokens:], noise[-1]
            fused = reference.sink(add(parts[1:]), residual, weight, NORM_SCALARS.eps)
            norm_inputs = Inputs(
                parts[rank + 1].to(device), residual=residual.to(device), weight=weight.to(device)
            )
            cases += [
                (ALL_REDUCE, Inputs(parts[rank].to(device)), [add(parts[:-1])]),
                (NORM, norm_inputs, [fused.residual, fused.norm]),
            ]
        return cases

    def _run(self, cases: list[_Case], strategy: str) -> None:
        outputs = [
            self._dispatcher.run(request, inputs, NORM_SCALARS, None, strategy)
            for request, inputs, _ in cases
        ]
        self._finish()
        for (request, inputs, expected), results in zip(cases, outputs, strict=True):
            _compare(request.method, inputs.x, [result for result in results if result is not None], expected)

    def _finish(self) -> None:
        self._launcher.channel.runtime.synchronize()
        if failure := self._launcher.channel.failure():
            raise failure


def _noise(*shape: int) -> Tensor:
    """The same on every rank."""
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.bfloat16)


def _compare(method: str, x: Tensor, results: Sequence[Tensor], expected: Sequence[Tensor | None]) -> None:
    for result, wanted in zip(results, expected, strict=True):
        if wanted is None or not torch.equal(result.cpu(), wanted):
            raise ArithmeticError(f"{method} of shape {list(x.shape)} gave wrong values")
