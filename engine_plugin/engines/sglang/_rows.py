"""An MoE layer's output before its experts' rows are added up."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from sglang.srt.layers.layer_boundary.fusions.moe_finalize import MoeDeferredFinalize
from sglang.srt.layers.layer_boundary.layout import SumGroup, _sum_group
from sglang.srt.layers.layer_boundary.output import DeferredFinalize
from torch import Tensor

from engine_plugin.engines.sglang._state import communicator_of


class ExpertRows(DeferredFinalize, frozen=True):  # type: ignore[misc,call-arg]
    """Takes the place of the summed output between the runner and the next layer, as SGLang's handoffs do.

    It supports the few operations that the MoE blocks apply to that output. It is not a tensor, so any other
    operation raises. An unwritten tensor would silently give wrong tokens.
    """

    group: Any
    rows: Tensor
    index: Tensor
    weights: Tensor | None = None
    shared: Tensor | None = None
    scale: float = 1.0

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.index.shape[0], self.rows.shape[1]))

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype

    def complete(self) -> Tensor:
        """For any consumer but a fused norm. The sum has the same bits as in the fused kernel."""
        communicator = communicator_of(self.group)
        assert communicator is not None
        return communicator.moe_finalize(
            self.rows, self.index, self.weights, shared=self.shared, routed_scale=self.scale
        )

    def contiguous(self) -> "ExpertRows":
        return self

    def view(self, *shape: Any) -> "ExpertRows":
        wanted = shape[0] if isinstance(shape[0], Sequence) else shape
        return self._if(tuple(wanted) == self.shape, f"view them as {tuple(wanted)}")

    def __getitem__(self, where: Any) -> "ExpertRows":
        return self._if(where == (..., slice(self.shape[1])), f"index them with {where}")

    def __add__(self, shared: Tensor) -> "ExpertRows":
        fits = self.shared is None and (shared.shape, shared.dtype) == (self.shape, self.dtype)
        return replace(self._if(fits, "add more than one shared expert to them"), shared=shared)

    def _if(self, allowed: bool, action: str) -> "ExpertRows":
        if not allowed:
            raise RuntimeError(
                f"tpfuse holds an MoE layer's rows unsummed, and this model wants to {action}. "
                'Set "fuse_moe": false.'
            )
        return self


def expert_rows_in(handoff: Any) -> ExpertRows | None:
    """Ours, or that of SGLang's `flashinfer_trtllm` runner."""
    if isinstance(handoff, ExpertRows):
        return handoff
    if type(handoff) is not MoeDeferredFinalize:
        return None
    return ExpertRows(
        _sum_group(SumGroup.MOE_OUTPUT),
        handoff.routed_output,
        handoff.permuted_indices,
        handoff.expert_weights,
        handoff.gated_shared_output,
    )
