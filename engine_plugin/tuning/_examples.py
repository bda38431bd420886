"""The calls that the tuner times."""

from functools import partial

import torch

from engine_plugin.collectives.all_reduce._dispatcher import ALL_REDUCE, Dispatcher
from engine_plugin.collectives.all_reduce._operation import Inputs, Request
from engine_plugin.collectives.all_reduce._selftest import NORM, NORM_SIGNATURE
from engine_plugin.collectives.all_reduce._spec import PrologueSpec

HIDDEN = 4096
# Models that need more ranks than this tend to have wide rows, and a pull is faster on those, byte for byte.
_MOST_RANKS_OF_NARROW_MODELS = 4
_WIDE_HIDDEN = 2 * HIDDEN
_TOP_K = 8
_MOE = NORM._replace(method="moe_finalize_norm")
_MOE_SIGNATURE = NORM_SIGNATURE._replace(
    prologue=PrologueSpec("moe_finalize", _TOP_K, weights=torch.float32, shared=True)
)


class Examples:
    def __init__(self, dispatcher: Dispatcher, world: int) -> None:
        self._dispatcher, self._generator = dispatcher, torch.Generator(dispatcher.device)
        self._widths = [HIDDEN]
        wide = NORM_SIGNATURE._replace(hidden=_WIDE_HIDDEN)
        if (
            world > _MOST_RANKS_OF_NARROW_MODELS
            and dispatcher.launches
            and dispatcher.launches.fits(wide, dispatcher.algorithms)
        ):
            self._widths.append(_WIDE_HIDDEN)

    def load(self) -> None:
        """Compile all their kernels, so that no rank does while its peers wait in a call."""
        kinds = (NORM_SIGNATURE, _MOE_SIGNATURE)
        self._dispatcher.load(*(kind._replace(hidden=hidden) for kind in kinds for hidden in self._widths))

    def make(self, kind: str, tokens: int) -> tuple[Request, Inputs]:
        """A message of `tokens * HIDDEN` values, in the widest rows that divide it."""
        device, values = self._dispatcher.device, tokens * HIDDEN
        hidden = max(width for width in self._widths if values % width == 0)
        rows = values // hidden
        noise = partial(torch.randn, generator=self._generator, device=device, dtype=torch.bfloat16)
        x = noise(rows, hidden)
        if kind == "plain":
            return ALL_REDUCE, Inputs(x)
        inputs = Inputs(x, residual=noise(rows, hidden), weight=noise(hidden))
        if kind == "fused":
            return NORM, inputs
        index = torch.arange(rows * _TOP_K, dtype=torch.int32, device=device).view(rows, _TOP_K)
        weights = noise(rows, _TOP_K, dtype=torch.float32)
        return _MOE, inputs._replace(x=noise(index.numel(), hidden), choices=index, weights=weights, shared=x)
