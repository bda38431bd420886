"""Sharing memory that someone else allocated: find what holds a buffer, export it, and map a peer's."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from engine_plugin.distributed._descriptors import fetched, serving
from engine_plugin.memory._driver import Allocation, Driver, DriverError

# What may go wrong with one region, and leave the others usable.
REFUSALS = (DriverError, OSError)

Buffer = tuple[int, int]  # address, bytes


@dataclass(frozen=True)
class IpcRegion:
    """One ordinary allocation."""

    buffer_id: int
    handle: bytes


@dataclass(frozen=True)
class ChunkRegion:
    """Adjacent physical chunks, as in torch's expandable segments, and where to fetch their descriptors."""

    sizes: tuple[int, ...]
    server: bytes
    first_descriptor: int


Region = IpcRegion | ChunkRegion
Place = tuple[int, int]  # which region, and the offset in it


def export(
    driver: Driver, buffers: Iterable[Buffer], exported: ExitStack
) -> tuple[list[Region], dict[Buffer, Place]]:
    """The regions that hold `buffers`, and the place of each buffer that could be exported.

    Peers can map the regions until `exported` is closed.
    """
    fds: list[int] = []
    server = b""
    regions: list[Region] = []
    places: dict[Buffer, Place] = {}
    for run, held in _runs(driver, buffers):
        with suppress(*REFUSALS):
            if run[0].is_chunk:
                server = server or exported.enter_context(serving(fds))
                first = len(fds)
                fds += _export_chunks(driver, run, exported)
                regions.append(ChunkRegion(tuple(chunk.size for chunk in run), server, first))
            else:
                regions.append(IpcRegion(run[0].buffer_id, driver.export_ipc(run[0].base)))
            places |= {buffer: (len(regions) - 1, buffer[0] - run[0].base) for buffer in held}
    return regions, places


def _runs(driver: Driver, buffers: Iterable[Buffer]) -> list[tuple[list[Allocation], list[Buffer]]]:
    """Group buffers by the allocation, or the run of chunks that they tie together, that holds them.

    Going by address, the driver is asked about each allocation once. Freed buffers are left out.
    """
    runs: list[tuple[list[Allocation], list[Buffer]]] = []
    for address, size in sorted(set(buffers)):
        with suppress(DriverError):
            if not runs or address >= runs[-1][0][-1].end:
                runs.append(([driver.allocation_at(address)], []))
            run, held = runs[-1]
            while run[-1].end < address + size:
                following = driver.allocation_at(run[-1].end)
                if not (run[-1].is_chunk and following.is_chunk):
                    raise DriverError("the buffer runs past the end of its allocation")
                run.append(following)
            held.append((address, size))
    return [(run, held) for run, held in runs if held]


def _export_chunks(driver: Driver, chunks: Sequence[Allocation], exported: ExitStack) -> list[int]:
    fds = []
    with ExitStack() as opened:
        for chunk in chunks:
            handle = driver.retain(chunk.base)
            opened.callback(driver.release, handle)
            fds.append(driver.export_fd(handle))
            opened.callback(os.close, fds[-1])
        exported.push(opened.pop_all())
    return fds


class Importer:
    """Maps the peers' regions into this process."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # By rank and buffer id, since a peer's address may be freed and handed out again.
        self._opened: dict[tuple[int, int], int] = {}
        self._users: Counter[tuple[int, int]] = Counter()

    def map(self, rank: int, region: Region) -> tuple[int, ExitStack]:
        """The region's address here, and what to close to drop it."""
        with ExitStack() as mapping:
            if isinstance(region, IpcRegion):
                address = self._open(rank, region, mapping)
            else:
                address = self._map_chunks(region, mapping)
            return address, mapping.pop_all()

    def _open(self, rank: int, region: IpcRegion, mapping: ExitStack) -> int:
        key = rank, region.buffer_id
        if key not in self._opened:
            self._opened[key] = self._driver.open_ipc(region.handle)
        self._users[key] += 1
        mapping.callback(self._close, key)
        return self._opened[key]

    def _close(self, key: tuple[int, int]) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self._driver.close_ipc(self._opened.pop(key))

    def _map_chunks(self, region: ChunkRegion, mapping: ExitStack) -> int:
        # Mapped afresh each time: an allocator may put another chunk at the same address.
        driver, total = self._driver, sum(region.sizes)
        base = address = driver.reserve(total)
        mapping.callback(driver.unreserve, base, total)
        first = region.first_descriptor
        with fetched(region.server, range(first, first + len(region.sizes))) as fds:
            for fd, size in zip(fds, region.sizes, strict=True):
                handle = driver.import_fd(fd)
                mapping.callback(driver.release, handle)
                driver.map(address, size, handle)
                mapping.callback(driver.unmap, address, size)
                address += size
        driver.set_access(base, total)
        return base
