"""The test that admits a strategy: attributes can lie, so it must give the right bits on this very group."""

import torch
from torch import Tensor

from engine_plugin import reference
from engine_plugin.kernels._spec import DTYPES, Signature, SinkSpec
from engine_plugin.strategies._dispatcher import ALL_REDUCE, Dispatcher
from engine_plugin.strategies._operation import Inputs, Request, Scalars

# The tuner times this same norm, so both use the same kernels.
HIDDEN = 4096
NORM = Request("all_reduce_norm", ("residual", "norm"))
NORM_SCALARS = Scalars(eps=1e-6)
NORM_SIGNATURE = Signature(
    torch.bfloat16, HIDDEN, sink=SinkSpec(frozenset(NORM.outputs), residual=True, weight=torch.bfloat16)
)
PLAIN_SIGNATURES = tuple(map(Signature, DTYPES))


class SelfTest:
    """Calls of a size for each shape of kernel, with other data each time, so that stale data shows."""

    def __init__(self, rank: int, world: int, sms: int, device: torch.device) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        self._cases: list[tuple[Request, Inputs, list[Tensor | None]]] = []
        for tokens in (1, sms + 1, 2 * sms + 1):
            noise = torch.randn(
                tokens + world + 2, HIDDEN, generator=generator, device="cpu", dtype=torch.bfloat16
            )
            parts = [noise[start : start + tokens] for start in range(world + 1)]
            residual, weight = -noise[-tokens:], noise[-1]
            plain = reference.all_reduce(parts[:-1])
            fused = reference.sink(reference.all_reduce(parts[1:]), residual, weight, NORM_SCALARS.eps)
            norm_inputs = Inputs(
                parts[rank + 1].to(device), residual=residual.to(device), weight=weight.to(device)
            )
            self._cases += [
                (ALL_REDUCE, Inputs(parts[rank].to(device)), [plain]),
                (NORM, norm_inputs, [fused.residual, fused.norm]),
            ]

    def run(self, dispatcher: Dispatcher, strategy: str) -> None:
        assert dispatcher.launcher is not None
        outputs = [
            dispatcher.run(request, inputs, NORM_SCALARS, None, strategy)
            for request, inputs, _ in self._cases
        ]
        dispatcher.launcher.channel.runtime.synchronize()
        if failure := dispatcher.launcher.channel.failure():
            raise failure
        for (request, inputs, expected), results in zip(self._cases, outputs, strict=True):
            for result, wanted in zip((r for r in results if r is not None), expected, strict=True):
                if wanted is None or not torch.equal(result.cpu(), wanted):
                    raise ArithmeticError(
                        f"{request.method} of shape {list(inputs.x.shape)} gave wrong values"
                    )

    def compile(self, dispatcher: Dispatcher, strategy: str) -> None:
        """So that no rank compiles while its peers' short deadline runs."""
        assert dispatcher.launcher is not None
        for request, inputs, _ in self._cases:
            signature = NORM_SIGNATURE if request is NORM else Signature(inputs.x.dtype)
            dispatcher.launcher.launches(signature, strategy, inputs.x.shape)
