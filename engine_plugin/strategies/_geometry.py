"""The shapes of block and team that a kernel is compiled for, from few tokens to many."""

from engine_plugin.kernels._spec import WARP, Geometry, Signature

_LARGEST_BLOCK = 1024


def ladder(signature: Signature, exchange: str, world: int, has_clusters: bool) -> list[Geometry]:
    """A call takes the first of these whose grid fits on the SMs at once. The last loops, so it always does."""
    if not signature.hidden:
        if exchange.endswith("pull"):
            return [Geometry(512, 2, 1, 2, True)]
        return [Geometry(128, 1, 1, 2, False), Geometry(512, 1, 1, 2, False), Geometry(512, 2, 1, 2, True)]
    spans = -(-signature.row_packs // WARP)
    bulk = for_row(spans, 1, 2, _LARGEST_BLOCK, True)
    if exchange.endswith("pull") or not (has_clusters or not signature.sink.normalizes):
        return [bulk]
    return [for_row(spans, min(8, -(-spans // 4)), 1, 256, False), for_row(spans, 2, 1, 1024, False), bulk]


def for_row(spans: int, team: int, packs: int, threads_per_sm: int, loops: bool) -> Geometry:
    """The smallest block that covers its share of a row."""
    while (threads := -(-spans // (team * packs)) * WARP) > _LARGEST_BLOCK:
        packs *= 2
    return Geometry(threads, packs, team, min(max(threads_per_sm // threads, 1), 16), loops)
