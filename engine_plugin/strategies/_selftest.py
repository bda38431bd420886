"""The test that admits a strategy: attributes can lie, so it must give the right bits on this very group."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine_plugin import _codecs, reference
from engine_plugin.kernels._kernel import DTYPES
from engine_plugin.kernels._spec import EpilogueSpec, Signature
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._symmetric import storage_at
from engine_plugin.strategies._dispatcher import ALL_REDUCE, Dispatcher
from engine_plugin.strategies._exchanges import COMPRESSED, EXCHANGES, SHARD_STRATEGY
from engine_plugin.strategies._operation import Inputs, Request, Scalars
from engine_plugin.strategies._shard_kernel import GATHER, SCATTER
from engine_plugin.strategies._shards import Shards

HIDDEN = 4096
NORM = Request("all_reduce_norm", ("residual", "norm"))
NORM_SCALARS = Scalars(eps=1e-6)
NORM_SIGNATURE = Signature(
    torch.bfloat16,
    HIDDEN,
    epilogue=EpilogueSpec(frozenset(NORM.outputs), residual=True, weight=torch.bfloat16),
)
# No block covers a row of this size exactly, so some threads must hold back their stores.
RAGGED_SIGNATURE = NORM_SIGNATURE._replace(hidden=2880)
PLAIN_SIGNATURES = tuple(map(Signature, DTYPES))

_GUARD_VALUES, _GUARD = 512, -77.0  # on each side of an output
_SENTINEL = -1  # as an int32

Test = Callable[[str], None]  # Collective. It takes the name of its steps, and raises SetupError if it fails.


class _Case(NamedTuple):
    request: Request
    inputs: Inputs
    expected: dict[str, Tensor]


class SelfTest:
    """Calls of a size for each shape of kernel, with other data each time, so that stale data shows.

    Rows and messages are ragged, and each of the two buffers serves ever larger calls. A stray store shows in
    the guard values round an output, or in the part of the workspace that no call should have changed.

    Each `prepare` method does all that takes time, so that no rank compiles while its peers' short deadline
    runs. It returns the test itself.
    """

    def __init__(self, bootstrap: Bootstrap, dispatcher: Dispatcher) -> None:
        assert dispatcher.launcher is not None
        self._bootstrap, self._rank = bootstrap, bootstrap.rank
        self._dispatcher, self._launcher = dispatcher, dispatcher.launcher
        self._cases = cache(self._make_cases)

    def prepare(self, strategy: str) -> Test:
        # Small whole numbers add up to the same bits in any order.
        is_exact = strategy in EXCHANGES and EXCHANGES[strategy].exact
        is_coded = strategy == COMPRESSED
        cases = self._cases(not (is_exact or is_coded), is_coded)
        run = partial(self._run, cases, strategy)
        if strategy not in EXCHANGES:
            return partial(self._bootstrap.step, action=run)
        for request, inputs, _ in cases:
            signature = RAGGED_SIGNATURE if request is NORM else Signature(inputs.x.dtype)
            self._launcher.launches(signature, strategy, inputs.x.shape)
        largest = max(case.inputs.x.nbytes for case in cases)
        # A pull stages its input as it is. Codes have a layout of their own.
        staged_bytes = None if is_coded else largest * EXCHANGES[strategy].has_barrier

        def test(name: str) -> None:
            # The votes keep the peers' stores apart from this rank's own look at its workspace.
            self._bootstrap.step(name, self._fill_pull_buffers)
            self._bootstrap.step(name, run)
            self._bootstrap.step(name, partial(self._check_buffers, staged_bytes))

        return test

    def prepare_shards(self, shards: Shards) -> Test:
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
                _compare(method, inputs[0], result.cpu(), wanted)

        return partial(self._bootstrap.step, action=run)

    def _make_cases(self, is_whole: bool, is_coded: bool) -> list[_Case]:
        rank, world, sms, device = (
            self._rank,
            self._launcher.world,
            self._launcher.sms,
            self._dispatcher.device,
        )
        add = partial(_codecs.all_reduce, codec=self._launcher.codec) if is_coded else reference.all_reduce
        cases: list[_Case] = []

        def draw(tokens: int, width: int, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
            noise = _noise(tokens + world + 2, width)
            noise = (noise.round() if is_whole else noise).to(dtype)
            return noise, [noise[start : start + tokens] for start in range(world + 1)]

        def add_plain(parts: list[Tensor]) -> None:
            cases.append(_Case(ALL_REDUCE, Inputs(parts[rank].to(device)), {"sum": add(parts)}))

        if is_coded and not self._launcher.compresses(torch.bfloat16):
            for tokens in (1, sms + 1, 3 * sms + 1):
                add_plain(draw(tokens, 700, torch.float32)[1][1:])
            return cases
        add_plain(draw(1, 1000, torch.float16)[1][1:])
        add_plain(draw(1, 700, torch.float32)[1][1:])
        for tokens in (1, sms + 1, 3 * sms + 1):
            noise, parts = draw(tokens, RAGGED_SIGNATURE.hidden, torch.bfloat16)
            residual, weight = -noise[-tokens:], noise[-1]
            fused = reference.sink(add(parts[1:]), residual, weight, NORM_SCALARS.eps)
            inputs = Inputs(
                parts[rank + 1].to(device), residual=residual.to(device), weight=weight.to(device)
            )
            add_plain(parts[:-1])
            cases.append(_Case(NORM, inputs, {name: getattr(fused, name) for name in NORM.outputs}))
        return cases

    def _run(self, cases: list[_Case], strategy: str) -> None:
        def guarded(like: Tensor) -> Tensor:
            size = like.numel() + 2 * _GUARD_VALUES
            return torch.full((size,), _GUARD, dtype=like.dtype, device=self._dispatcher.device)

        inside = slice(_GUARD_VALUES, -_GUARD_VALUES)
        buffers = [{name: guarded(wanted) for name, wanted in case.expected.items()} for case in cases]
        for (request, inputs, _), own in zip(cases, buffers, strict=True):
            out = {name: buffer[inside].view_as(inputs.x) for name, buffer in own.items()}
            self._dispatcher.run(request, inputs, NORM_SCALARS, out, strategy)
        self._finish()
        for (request, inputs, expected), own in zip(cases, buffers, strict=True):
            for name, wanted in expected.items():
                result = own[name].cpu()
                _compare(request.method, inputs.x, result[inside], wanted.flatten())
                if not torch.equal(result, pad(wanted.flatten(), (_GUARD_VALUES,) * 2, value=_GUARD)):
                    raise ArithmeticError(
                        f"{request.method} of shape {list(inputs.x.shape)} wrote outside its output"
                    )

    def _buffers(self) -> Tensor:
        """This rank's two push buffers and two pull buffers, one a row."""
        start, size = self._launcher.channel.buffers
        storage = storage_at(start, 4 * size, self._dispatcher.device)
        return torch.empty(0, dtype=torch.int32, device=storage.device).set_(storage).view(4, -1)

    def _fill_pull_buffers(self) -> None:
        self._buffers()[2:].fill_(_SENTINEL)
        self._finish()

    def _check_buffers(self, staged_bytes: int | None) -> None:
        """A push empties every slot that it filled. A later call would take what is left for data."""
        buffers = self._buffers()
        untouched = [*buffers[:2], *(() if staged_bytes is None else buffers[2:, staged_bytes // 4 :])]
        if any(
            len(words) and torch.stack(words.aminmax()).tolist() != [_SENTINEL] * 2 for words in untouched
        ):
            raise ArithmeticError("a call wrote outside its message in the workspace")

    def _finish(self) -> None:
        self._launcher.channel.runtime.synchronize()
        if failure := self._launcher.channel.failure():
            raise failure


def _noise(*shape: int) -> Tensor:
    """The same on every rank."""
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.bfloat16)


def _compare(method: str, x: Tensor, result: Tensor, wanted: Tensor) -> None:
    if not torch.equal(result, wanted):
        raise ArithmeticError(f"{method} of shape {list(x.shape)} gave wrong values")
