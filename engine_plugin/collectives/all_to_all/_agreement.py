"""Making sure that the ranks have one layout: found from their shards, or given to each by its caller."""

import hashlib

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin.collectives.all_to_all._layout import HeadSplit, Layout, split_heads
from engine_plugin.distributed._bootstrap import Bootstrap, by_rank

_REMEMBERED_LAYOUTS = 4096


class Agreement:
    def __init__(self, bootstrap: Bootstrap, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._bootstrap, self._group = bootstrap, group
        # Through a backend for CPU tensors, the host need not wait for the GPU.
        self._device = torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else device
        # Only an exchange that succeeded changes this, so it is equal on all ranks.
        self._agreed: set[Layout] = set()

    def layout(self, x: Tensor, heads: HeadSplit) -> Layout:
        batch, tokens, all_heads, head_size = x.shape
        text = f"[{batch}, tokens, {all_heads}, {head_size}] of {x.dtype} with heads={heads!r}"
        lengths = self._exchange(tokens, text, "x: the ranks disagree on more than tokens")
        counts = split_heads(all_heads, self._bootstrap.size, heads)
        layout = Layout(batch=batch, tokens=lengths, heads=counts, head_size=head_size, dtype=x.dtype)
        self._remember(layout)
        return layout

    def confirm(self, layout: Layout) -> None:
        """Compare a layout with the peers', unless the ranks have agreed on it before."""
        if layout not in self._agreed:
            self._exchange(0, repr(layout), "layout: the ranks disagree")
            self._remember(layout)

    def _exchange(self, tokens: int, text: str, complaint: str) -> tuple[int, ...]:
        """One small all-gather, of the lengths and a digest of all else. Texts follow if those differ."""
        digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
        # Gloo fills its outputs on a thread of its own, which may not write to inference tensors.
        with torch.inference_mode(False):
            gathered = torch.empty(self._bootstrap.size, 2, dtype=torch.int64, device=self._device)
            own = torch.tensor([tokens, digest], device=self._device)
            dist.all_gather(list(gathered), own, group=self._group)
        lengths, digests = gathered.T.tolist()
        if len(set(digests)) > 1:
            raise ValueError(f"{complaint}: {by_rank(self._bootstrap.gather(text))}")
        return tuple(lengths)

    def _remember(self, layout: Layout) -> None:
        if len(self._agreed) >= _REMEMBERED_LAYOUTS:
            self._agreed.clear()
        self._agreed.add(layout)
