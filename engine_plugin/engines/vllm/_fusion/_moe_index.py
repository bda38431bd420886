"""The row index for experts that write route (t, k) to row `t * top_k + k`.

vLLM builds it anew at every call, with one kernel, or five under expert parallelism. That would cost more
launches than the fusion saves. Here it takes none, or one.
"""

import torch
from vllm.triton_utils import tl, triton

_BLOCK = 1024

# From the shortest to the longest. CUDA graphs hold these addresses, so no table is ever dropped.
_tables: dict[torch.device, list[torch.Tensor]] = {}


def route_index(expert_ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """`[tokens, top_k]` row numbers, with -1 where the expert is on another rank. Not to be written to."""
    routes = expert_ids.numel()
    if expert_map is None:
        return _count_to(routes, expert_ids.device).view(expert_ids.shape)
    index = torch.empty(expert_ids.shape, dtype=torch.int32, device=expert_ids.device)
    _local_routes[(triton.cdiv(routes, _BLOCK),)](expert_ids.contiguous(), expert_map, index, routes, _BLOCK)
    return index


def _count_to(end: int, device: torch.device) -> torch.Tensor:
    # Made at the first forward pass: memory taken while the weights load is discarded by a deep sleep.
    tables = _tables.setdefault(device, [])
    if not tables or len(tables[-1]) < end:
        table = torch.arange(triton.next_power_of_2(end), dtype=torch.int32, device=device)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return table[:end]  # Filled only when this graph replays, so of no use to any other call.
        tables.append(table)
    return tables[-1][:end]


@triton.jit(do_not_specialize=["routes"])  # type: ignore[untyped-decorator]
def _local_routes(
    expert_ids: tl.tensor, expert_map: tl.tensor, index: tl.tensor, routes: tl.tensor, block: tl.constexpr
) -> None:
    route = tl.program_id(0) * block + tl.arange(0, block)
    # The router marks a padding token with expert -1.
    expert = tl.load(expert_ids + route, mask=route < routes, other=-1)
    local = tl.load(expert_map + expert, mask=expert >= 0, other=-1)
    tl.store(index + route, tl.where(local >= 0, route, -1), mask=route < routes)
