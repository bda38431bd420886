"""Finding the layout of a tensor from every rank's shard of it."""

import hashlib

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin.memory._bootstrap import Bootstrap, by_rank
from engine_plugin.ulysses._layout import HeadSplit, Layout, split_heads


class Agreement:
    def __init__(self, bootstrap: Bootstrap, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._bootstrap, self._group = bootstrap, group
        # Through a backend for CPU tensors, the host need not wait for the GPU.
        self._device = torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else device

    def layout(self, x: Tensor, heads: HeadSplit) -> Layout:
        """One small all-gather, of the lengths and a digest of all else. Texts follow if those differ."""
        batch, tokens, all_heads, head_size = x.shape
        text = f"[{batch}, tokens, {all_heads}, {head_size}] of {x.dtype} with heads={heads!r}"
        digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
        # Gloo fills its outputs on a thread of its own, which may not write to inference tensors.
        with torch.inference_mode(False):
            gathered = torch.empty(self._bootstrap.size, 2, dtype=torch.int64, device=self._device)
            own = torch.tensor([tokens, digest], device=self._device)
            dist.all_gather(list(gathered), own, group=self._group)
        lengths, digests = gathered.T.tolist()
        if len(set(digests)) > 1:
            raise ValueError(
                f"x: the ranks disagree on more than tokens: {by_rank(self._bootstrap.gather(text))}"
            )
        counts = split_heads(all_heads, self._bootstrap.size, heads)
        return Layout(batch=batch, tokens=tuple(lengths), heads=counts, head_size=head_size, dtype=x.dtype)
