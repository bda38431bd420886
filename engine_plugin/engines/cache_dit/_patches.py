"""Where cache-dit and diffusers start their all-to-alls, and what takes their place.

cache-dit has attention backends of its own, and passes the others on to diffusers.
"""

import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin.engines._hooks import around_until, members
from engine_plugin.engines.cache_dit._attention import Attention, Wait
from engine_plugin.engines.cache_dit._groups import require_active

_SENDER = "cache_dit.distributed.core._distributed_primitives:_All2AllComm"
_PRIMITIVES = "cache_dit.distributed.core._distributed_primitives"
_CACHE_DIT_CONFIG = "cache_dit.distributed.core._modeling_parallel:_ContextParallelConfig"
_DISPATCH = "diffusers.models.attention_dispatch"
_DIFFUSERS_CONFIG = "diffusers.models._modeling_parallel:ContextParallelConfig"

CACHE_DIT_PATCH_POINTS = (
    *members(f"{_SENDER}.", "group", "_q_impl", "_k_impl", "_v_impl", "_o_impl", "_lse_impl"),
    *members(f"{_SENDER}.", "__init__(self, _cp_config)", "group_aligned_gqa_head_splits"),
    f"{_SENDER}.all_gather_tensor_dim(self, x, dim)",
    f"{_SENDER}.send_group_aligned_gqa_qkv(self, query, key, value, attn_mask)",
    f"{_PRIMITIVES}:_all_to_all_single_o_custom_heads(x, group, head_split_sizes, local_sequence_length)",
    f"{_CACHE_DIT_CONFIG}.setup",
)
DIFFUSERS_PATCH_POINTS = (
    *members(f"{_DISPATCH}:", "_all_to_all_single(x, group)", "ulysses_anything_metadata(query, *args)"),
    *members(f"{_DISPATCH}:all_to_all_single_any_", "qkv_async(x, group)", "o_async(x, group)"),
    f"{_DIFFUSERS_CONFIG}.setup",
)


def patch_cache_dit(undo: ExitStack) -> None:
    _patch(undo, _CACHE_DIT_CONFIG, "setup", _set_up_mesh)
    _patch(undo, _SENDER, "__init__", _begin_attention)
    _patch(undo, _SENDER, "send_group_aligned_gqa_qkv", _send_grouped_inputs)
    _patch(undo, _PRIMITIVES, "_all_to_all_single_o_custom_heads", _send_grouped_output)


def patch_diffusers(undo: ExitStack) -> None:
    _patch(undo, _DIFFUSERS_CONFIG, "setup", _set_up_mesh)
    _patch(undo, _DISPATCH, "_all_to_all_single", _send_equal_parts)
    _patch(undo, _DISPATCH, "ulysses_anything_metadata", _begin_uneven_attention)
    _patch(undo, _DISPATCH, "all_to_all_single_any_qkv_async", _send_uneven_input)
    _patch(undo, _DISPATCH, "all_to_all_single_any_o_async", _send_uneven_output)


def _patch(undo: ExitStack, owner_name: str, name: str, hook: Callable[..., Any]) -> None:
    around_until(undo, pkgutil.resolve_name(owner_name), name, hook)


def _set_up_mesh(original: Callable[..., None], cp_config: Any, *args: Any, **kwargs: Any) -> None:
    original(cp_config, *args, **kwargs)
    require_active().hold_for(cp_config._ulysses_mesh)


def _begin_attention(original: Callable[..., None], sender: Any, _cp_config: Any) -> None:
    original(sender, _cp_config)
    if not torch.compiler.is_compiling():  # a mesh that was copied or put in by hand has had no set-up
        require_active().hold_for(_cp_config._ulysses_mesh)
    attention = Attention(sender.group, bool(_cp_config.ulysses_anything))
    fp8 = bool(_cp_config.ulysses_float8)
    # As in cache-dit, keys and the log-sum-exp never travel as FP8.
    sender._q_impl = partial(_send_input, attention, "query", fp8)
    sender._k_impl = partial(_send_input, attention, "key", False)
    sender._v_impl = partial(_send_input, attention, "key", fp8)
    sender._o_impl = partial(_send_output, attention, fp8)
    sender._lse_impl = partial(_send_output, attention, False)


def _send_input(
    attention: Attention, role: str, fp8: bool, x: Tensor, _group: object, **_metadata: int
) -> Wait:
    return attention.send_input(role, x, fp8)


def _send_output(
    attention: Attention, fp8: bool, x: Tensor, group: dist.ProcessGroup, **metadata: Any
) -> Wait:
    heads = metadata.get("NUM_QO_HEAD") or x.shape[2] * group.size()
    return attention.send_output(x, metadata.get("Q_S_LOCAL", 0), heads, fp8)


def _send_grouped_inputs(
    _original: object, sender: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> tuple[Any, ...]:
    query_heads, key_heads = sender.group_aligned_gqa_head_splits(query.shape[2], key.shape[2])
    attention = Attention(sender.group, any_length=True)
    inputs = ("query", query, query_heads), ("key", key, key_heads), ("key", value, key_heads)
    waits = [attention.send_input(role, x, split=heads) for role, x, heads in inputs]
    results = [wait() for wait in waits]
    mask = None if attn_mask is None else sender.all_gather_tensor_dim(attn_mask, dim=1)
    return *results, mask, query_heads, query.shape[1]


def _send_grouped_output(
    _original: object,
    x: Tensor,
    group: dist.ProcessGroup,
    head_split_sizes: list[int],
    local_sequence_length: int,
) -> Tensor:
    attention = Attention(group, any_length=True)
    return attention.send_output(x, local_sequence_length, sum(head_split_sizes), split=head_split_sizes)()


def _send_equal_parts(_original: object, x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """`x[r]` goes to rank r. Each rank's part is seen as one head, whose tokens are the part's rows."""
    rows = x.flatten(1, -2).transpose(0, 1).unsqueeze(0)
    return Attention(group, any_length=False).send_input("query", rows)().view(x.shape)


def _begin_uneven_attention(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    """diffusers passes the result to every transfer of one attention, so they share this list."""
    return {**original(*args, **kwargs), "tpfuse_attention": []}


def _attention_of(group: dist.ProcessGroup, metadata: dict[str, Any]) -> Attention:
    shared: list[Attention] = metadata.get("tpfuse_attention", [])
    if not shared:
        shared.append(Attention(group, any_length=True))
    return shared[0]


def _send_uneven_input(_original: object, x: Tensor, group: dist.ProcessGroup, **metadata: Any) -> Wait:
    attention = _attention_of(group, metadata)
    return attention.send_input(attention.next_role, x)


def _send_uneven_output(_original: object, x: Tensor, group: dist.ProcessGroup, **metadata: Any) -> Wait:
    return _send_output(_attention_of(group, metadata), False, x, group, **metadata)
