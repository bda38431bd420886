"""The launch configurations that a kernel is compiled for, from few tokens to many.

With few tokens a call is one chain of latencies, which is shortest when each warp has a scheduler to itself:
so a row is spread thinly over SMs. With many, each thread needs several loads in flight. Where flags guard
the data, few large blocks are best, because each block pays for its own system-scope releases.
"""

import math
from functools import cache

from engine_plugin.collectives._algorithms import LOCAL, algorithms
from engine_plugin.collectives._chunks import (
    MOST_CONTROL_WARPS,
    PLAIN_PUSH_CLASSES,
    THREADS_PER_SM,
    SizeClass,
    launch_config,
    paced,
)
from engine_plugin.collectives.all_reduce._spec import EpilogueSpec, Signature
from engine_plugin.jit._kernel import WARP, LaunchConfig

_LARGEST_CLUSTER = 8
# With this many threads per SM, the registers hold this many experts' packs and no more.
_LEAN_THREADS_PER_SM = 1024
_MOST_LEAN_EXPERTS = 8
# With more blocks per SM, a mid-sized MoE push with one pack per thread spills registers.
_MOST_ONE_PACK_BLOCKS = 4
_MOST_PACKS = 8


@cache  # Each new token count asks again.
def size_classes(
    signature: Signature, exchange: str, has_clusters: bool, in_host_memory: bool = False
) -> list[SizeClass]:
    exchanges = exchange != LOCAL
    has_barrier = exchanges and algorithms(in_host_memory)[exchange].has_barrier
    # The link limits a paced grid, so two packs per thread are enough.
    is_paced = exchanges and algorithms(in_host_memory)[exchange].is_paced
    if is_paced and not signature.hidden:
        bulk = paced(launch_config(256, 2, loops=True))
        return [bulk] if has_barrier else [PLAIN_PUSH_CLASSES[0], bulk]
    if not signature.hidden:
        return (
            [SizeClass(launch_config(512, 4, loops=True), math.inf)] if has_barrier else [*PLAIN_PUSH_CLASSES]
        )

    spans = math.ceil(signature.row_packs / WARP)

    def cover(blocks_per_row: int, packs: int, **options: bool) -> LaunchConfig:
        """The smallest block that covers its share of a row."""
        while (
            warps := math.ceil(spans / (blocks_per_row * packs))
        ) * WARP > THREADS_PER_SM and packs < _MOST_PACKS:
            packs *= 2
        return launch_config(warps * WARP, packs, math.ceil(spans / (warps * packs)), **options)

    bulk = paced(cover(1, 2, loops=True)) if is_paced else SizeClass(cover(1, 4, loops=True), math.inf)
    if has_barrier:
        return [bulk] if is_paced else [SizeClass(cover(1, 2, loops=True), 4096), bulk]
    widest = (
        min(_LARGEST_CLUSTER, math.ceil(spans / 2))
        if has_clusters or not signature.epilogue.normalizes
        else 1
    )
    thin = [
        SizeClass(cover(widest, 1, control_warp=exchanges), 256),
        SizeClass(cover(min(widest, 2), 1, control_warp=exchanges), 512),
        SizeClass(cover(min(widest, 2), 2, control_warp=exchanges), 1024),
    ]
    if is_paced:
        del thin[1:]
    elif exchanges and signature.prologue.kind != "tensor":
        # A push holds two rows, and with four packs per thread the experts' loads would spill.
        bulk = SizeClass(cover(1, 2, loops=True), math.inf)
        is_lean = 0 < signature.prologue.top_k <= _MOST_LEAN_EXPERTS
        # A thread sums its packs one after the other, so twice the threads finish sooner than two packs each.
        single = thin[1].launch_config
        blocks = _LEAN_THREADS_PER_SM // single.threads
        if is_lean and single.packs == 1 and blocks <= _MOST_ONE_PACK_BLOCKS:
            thin[2] = SizeClass(single._replace(blocks_per_sm=blocks), 1024)
        # Where blocks share an SM, fewer loads in flight free the registers to start the next kernel early.
        roomy = thin[0].launch_config
        blocks = min(_LEAN_THREADS_PER_SM // roomy.block, MOST_CONTROL_WARPS)
        if is_lean and blocks > roomy.blocks_per_sm:
            thin[:1] = SizeClass(roomy, 128), SizeClass(roomy._replace(blocks_per_sm=blocks), 256)
    return [*(size_class for size_class in thin if size_class.launch_config.packs <= 2), bulk]


def peer_launch_configs(
    signature: Signature, exchange: str, has_clusters: bool, in_host_memory: bool = False
) -> list[LaunchConfig]:
    """Every launch configuration that a call with this header may have, whichever options its rank passes."""
    prologue, epilogue = signature.prologue, signature.epilogue
    top_ks = (1, _MOST_LEAN_EXPERTS + 1) if prologue.kind == "moe_finalize" else (0,)
    epilogues = (
        [epilogue]
        if epilogue == EpilogueSpec()
        else [EpilogueSpec(bias=True), EpilogueSpec(weight=signature.dtype)]
    )
    peers = [
        signature._replace(prologue=prologue._replace(top_k=k), epilogue=each)
        for k in top_ks
        for each in epilogues
    ]
    classes = [
        size_class
        for peer in peers
        for size_class in size_classes(peer, exchange, has_clusters, in_host_memory)
    ]
    return list(dict.fromkeys(size_class.launch_config for size_class in classes))
