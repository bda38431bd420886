"""The shapes of block and team that a kernel is compiled for, from few tokens to many.

With few tokens a call is one chain of latencies, which is shortest when each warp has a scheduler to itself:
so a row is spread thinly over SMs. With many, each thread needs several loads in flight. Where flags guard
the data, few large blocks are best, because each block pays for its own system-scope releases.
"""

import math
from typing import NamedTuple

from engine_plugin.kernels._spec import WARP, Geometry, Signature, SinkSpec
from engine_plugin.strategies._exchanges import KERNELS, LOCAL, SHARD_EXCHANGES

_LARGEST_CLUSTER = 8
# Up to this many threads an SM, each can have the registers to hold a pack from all ranks and all experts.
_THREADS_PER_SM = 512
# With twice the threads, the registers hold this many experts' packs and no more.
_LEAN_THREADS_PER_SM = 1024
_MOST_LEAN_EXPERTS = 8
# A steward's registers count too, which tells in the smallest blocks.
_MOST_STEWARDS = 6
_MOST_PACKS = 8


class Rung(NamedTuple):
    geometry: Geometry
    packs_per_sm: float  # it is for messages up to this size


def ladder(signature: Signature, exchange: str, has_clusters: bool) -> list[Rung]:
    """A call takes the first rung that is meant for its size and fits. The last takes any size."""
    exchanges = exchange != LOCAL
    meets = exchanges and KERNELS[exchange].meets
    if not signature.hidden:
        if meets:
            # The smallest workspace holds a row of the narrower kind from each rank.
            return [Rung(_geometry(256 if exchange in SHARD_EXCHANGES else 512, 4, loops=True), math.inf)]
        return [
            Rung(_geometry(128, 1, steward=True), 256),
            Rung(_geometry(256, 2, steward=True), 1024),
            Rung(_geometry(256, 4, loops=True), math.inf),
        ]

    spans = math.ceil(signature.row_packs / WARP)

    def cover(team: int, packs: int, **options: bool) -> Geometry:
        """The smallest block that covers its share of a row."""
        while (warps := math.ceil(spans / (team * packs))) * WARP > _THREADS_PER_SM and packs < _MOST_PACKS:
            packs *= 2
        return _geometry(warps * WARP, packs, math.ceil(spans / (warps * packs)), **options)

    bulk = Rung(cover(1, 4, loops=True), math.inf)
    if meets:
        return [Rung(cover(1, 2, loops=True), 4096), bulk]
    widest = (
        min(_LARGEST_CLUSTER, math.ceil(spans / 2)) if has_clusters or not signature.sink.normalizes else 1
    )
    thin = [
        Rung(cover(widest, 1, steward=exchanges), 256),
        Rung(cover(min(widest, 2), 2, steward=exchanges), 1024),
    ]
    if exchanges and signature.source.kind != "tensor":
        # A push holds two rows, and with four packs a thread the experts' loads would spill.
        bulk = Rung(cover(1, 2, loops=True), math.inf)
        # Where blocks share an SM, fewer loads in flight pay for room to start the next kernel early.
        roomy = thin[0].geometry
        blocks = min(_LEAN_THREADS_PER_SM // roomy.block, _MOST_STEWARDS)
        if blocks > roomy.blocks_per_sm and 0 < signature.source.top_k <= _MOST_LEAN_EXPERTS:
            thin[:1] = Rung(roomy, 128), Rung(roomy._replace(blocks_per_sm=blocks), 256)
    return [*(rung for rung in thin if rung.geometry.packs <= 2), bulk]


def peer_geometries(signature: Signature, exchange: str, has_clusters: bool) -> list[Geometry]:
    """Every geometry that a call with this header may have, whichever options its rank passes."""
    source, sink = signature.source, signature.sink
    top_ks = (1, _MOST_LEAN_EXPERTS + 1) if source.kind == "moe_finalize" else (0,)
    sinks = [sink] if sink == SinkSpec() else [SinkSpec(bias=True), SinkSpec(weight=signature.dtype)]
    peers = [signature._replace(source=source._replace(top_k=k), sink=each) for k in top_ks for each in sinks]
    rungs = [rung for peer in peers for rung in ladder(peer, exchange, has_clusters)]
    return list(dict.fromkeys(rung.geometry for rung in rungs))


def _geometry(
    threads: int, packs: int, team: int = 1, loops: bool = False, steward: bool = False
) -> Geometry:
    blocks_per_sm = min(max(_THREADS_PER_SM // threads, 1), _MOST_STEWARDS if steward else 16)
    return Geometry(threads, packs, team, blocks_per_sm, loops, steward)
