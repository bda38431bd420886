"""Makes cache-dit's Ulysses context parallelism use `engine_plugin.ulysses`; see docs/ulysses.md."""

import importlib.metadata
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin.communicator import Communicator
from engine_plugin.config import Config
from engine_plugin.engines._hooks import around, members, missing_seams, untested_version
from engine_plugin.ulysses import Layout, Ulysses
from engine_plugin.ulysses._layout import HeadSplit, split_heads

__all__ = ["check", "disable", "enable"]

_TESTED = ("1.5.3",)
_PRIMITIVES = "cache_dit.distributed.core._distributed_primitives"
_SEAMS = (
    *members(
        f"{_PRIMITIVES}:_All2AllComm.", "group", "_q_impl", "_k_impl", "_v_impl", "_o_impl", "_lse_impl"
    ),
    *members(f"{_PRIMITIVES}:_all_to_all_single_", "qkv_custom_heads", "o_custom_heads"),
)

_log = logging.getLogger("tpfuse")
_Wait = Callable[[], Tensor]


def enable(config: Config | None = None, *, lengths_repeat: bool = False) -> None:
    """Call it on every rank, before the first forward pass. That pass makes a communicator for each group.

    Args:
        lengths_repeat: A promise, for the modes that allow uneven lengths: whenever one rank's shard has a
            shape that it had before, so does every rank's, as at that time. Lengths are then exchanged once
            for each shape, not in every attention. Breaking it leaves the ranks in different collectives.
    """
    global _adapter
    if not isinstance(config, Config | None):
        raise TypeError(f"config must be a Config, not {type(config).__name__}")
    if not isinstance(lengths_repeat, bool):
        raise TypeError(f"lengths_repeat must be True or False, not {lengths_repeat!r}")
    if _adapter is not None:
        raise RuntimeError("tpfuse is already enabled in cache-dit; call disable() first")
    if problems := missing_seams(_SEAMS):
        raise RuntimeError(f"tpfuse needs cache-dit 1.5 (pip install 'cache-dit>=1.5,<1.6'): {problems[0]}")
    if warning := untested_version("cache-dit", importlib.metadata.version("cache_dit"), _TESTED):
        _log.warning("%s", warning)
    # The tuner times allreduces, and this makes none.
    _adapter = _Adapter((config or Config()).model_copy(update={"tune": False}), lengths_repeat)


def check() -> None:
    """Wait for the GPU, and raise `CollectiveError` if any transfer so far has failed."""
    for group in _adapter.groups.values() if _adapter else ():
        group.comm.check()


def disable() -> None:
    """Give cache-dit its own all-to-all back, and close the communicators. Call it on every rank."""
    global _adapter
    adapter, _adapter = _adapter, None
    if adapter is not None:
        adapter.close()


class _Group:
    def __init__(self, comm: Communicator, lengths_repeat: bool) -> None:
        self.comm, self.ulysses = comm, Ulysses(comm)
        self._known: dict[object, tuple[int, ...]] | None = {} if lengths_repeat else None

    def exchange_lengths(self, role: str, x: Tensor, heads: HeadSplit) -> tuple[int, ...]:
        """The role keeps a query and a key apart that have one length here, and two on another rank."""
        if self._known is None:
            return self.ulysses.layout(x, heads).tokens
        if (key := (role, x.shape)) not in self._known:
            self._known[key] = self.ulysses.layout(x, heads).tokens
        return self._known[key]

    def layout(self, x: Tensor, tokens: Sequence[int], heads: int, split: HeadSplit) -> Layout:
        counts = split_heads(heads, self.comm.world_size, split)
        return Layout(batch=len(x), tokens=tuple(tokens), heads=counts, head_size=x.shape[3], dtype=x.dtype)


class _Attention:
    """The transfers of one attention. Its output has the query's lengths, and its value the key's."""

    def __init__(self, group_of: Callable[[Tensor], _Group], any_length: bool) -> None:
        self._group_of, self._any_length = group_of, any_length
        self._lengths: dict[str, tuple[int, ...]] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def send_input(self, role: str, fp8: bool, x: Tensor, _group: object, **_metadata: int) -> _Wait:
        group = self._group_of(x)
        if not self._any_length:
            tokens = (x.shape[1],) * group.comm.world_size
        elif role == "key" and role in self._lengths:  # the second of a key and a value, in either order
            tokens = self._lengths.pop(role)
        else:
            tokens = self._lengths[role] = group.exchange_lengths(role, x, "padded")
        return group.ulysses.to_heads(x, group.layout(x, tokens, x.shape[2], "padded"), fp8=fp8).wait

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def send_output(self, fp8: bool, x: Tensor, _group: object, **metadata: int) -> _Wait:
        group = self._group_of(x)
        world = group.comm.world_size
        heads = metadata.get("NUM_QO_HEAD") or x.shape[2] * world
        tokens = self._lengths.get("query") if self._any_length else (x.shape[1] // world,) * world
        if tokens is None:
            tokens = group.exchange_lengths("query", _result_of(x, metadata["Q_S_LOCAL"], heads), "padded")
        return group.ulysses.to_tokens(x, group.layout(x, tokens, heads, "padded"), fp8=fp8).wait


class _Adapter:
    def __init__(self, config: Config, lengths_repeat: bool) -> None:
        self._config, self._lengths_repeat = config, lengths_repeat
        self.groups: dict[dist.ProcessGroup, _Group] = {}
        self._owned = ExitStack()
        primitives = importlib.import_module(_PRIMITIVES)
        for owner, name, hook in (
            (primitives._All2AllComm, "__init__", self._begin_attention),
            (primitives, "_all_to_all_single_qkv_custom_heads", self._send_grouped_input),
            (primitives, "_all_to_all_single_o_custom_heads", self._send_grouped_output),
        ):
            self._owned.callback(setattr, owner, name, getattr(owner, name))
            around(owner, name, torch.compiler.disable(hook))

    def close(self) -> None:
        self._owned.close()

    def _group(self, group: dist.ProcessGroup, x: Tensor) -> _Group:
        if group not in self.groups:
            comm = self._owned.enter_context(Communicator(group, x.device, self._config))
            self.groups[group] = _Group(comm, self._lengths_repeat)
            if comm.rank == 0:
                strategy = self.groups[group].ulysses.strategies[0]
                _log.info("tpfuse serves cache-dit's all-to-all on %d ranks by %s", comm.world_size, strategy)
        return self.groups[group]

    def _begin_attention(self, original: Callable[..., None], sender: Any, _cp_config: Any) -> None:
        original(sender, _cp_config)
        attention = _Attention(partial(self._group, sender.group), bool(_cp_config.ulysses_anything))
        fp8 = bool(_cp_config.ulysses_float8)
        # As in cache-dit, keys and the log-sum-exp never travel as FP8.
        sender._q_impl = partial(attention.send_input, "query", fp8)
        sender._k_impl = partial(attention.send_input, "key", False)
        sender._v_impl = partial(attention.send_input, "key", fp8)
        sender._o_impl = partial(attention.send_output, fp8)
        sender._lse_impl = partial(attention.send_output, False)

    def _send_grouped_input(
        self, _original: object, x: Tensor, group: dist.ProcessGroup, head_split_sizes: list[int]
    ) -> Tensor:
        ours = self._group(group, x)
        tokens = ours.exchange_lengths("grouped", x, head_split_sizes)
        return ours.ulysses.to_heads(x, ours.layout(x, tokens, x.shape[2], head_split_sizes)).wait()

    def _send_grouped_output(
        self,
        _original: object,
        x: Tensor,
        group: dist.ProcessGroup,
        head_split_sizes: list[int],
        local_sequence_length: int,
    ) -> Tensor:
        ours, heads = self._group(group, x), sum(head_split_sizes)
        tokens = ours.exchange_lengths(
            "grouped", _result_of(x, local_sequence_length, heads), head_split_sizes
        )
        return ours.ulysses.to_tokens(x, ours.layout(x, tokens, heads, head_split_sizes)).wait()


def _result_of(x: Tensor, tokens: int, heads: int) -> Tensor:
    """The shape and dtype of what `to_tokens` will return."""
    return x.new_empty(len(x), tokens, heads, x.shape[3], device="meta")


_adapter: _Adapter | None = None
