"""Blocks of pinned host memory that every rank's GPU reaches.

Each block is an anonymous file, so it needs no room in /dev/shm, and goes with the last process that maps it.
"""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._descriptors import fetched, serving
from engine_plugin.memory._driver import Driver
from engine_plugin.memory._pages import NO_ACCESS, READ_WRITE, libc, map_pages

_NODES, _MEMINFO = Path("/sys/devices/system/node"), Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")  # in a container, its own


def share_host_memory(bootstrap: Bootstrap, driver: Driver, size: int, held: ExitStack) -> tuple[int, ...]:
    """Collective. Each rank's block as this GPU sees it, at a fixed stride. Closing `held` lets them go."""
    stride = size + -size % mmap.PAGESIZE
    total = stride * bootstrap.size

    def allocate() -> bytes:
        _require_room(total)
        fd = exported.enter_context(_new_block(stride, driver.facts.numa_node))
        return exported.enter_context(serving([fd]))

    def map_all() -> int:
        base = map_pages(None, total, NO_ACCESS)
        held.callback(libc.munmap, base, total)
        for rank, server in enumerate(servers):
            with fetched(server, [0]) as [fd]:
                map_pages(base + rank * stride, stride, READ_WRITE, fd)
        return base

    def register() -> int:
        # As one range: the driver chooses the device address, and separate ranges would lose the stride.
        address = driver.register_host(base, total)
        held.callback(driver.unregister_host, base)
        return address

    with ExitStack() as exported:
        servers = bootstrap.exchange("host workspace: allocate", allocate)
        base = bootstrap.step("host workspace: map", map_all)
    first = bootstrap.step("host workspace: register", register)
    return tuple(range(first, first + total, stride))


@contextmanager
def _new_block(size: int, numa_node: int) -> Iterator[int]:
    def allocate_pages() -> None:
        # A page comes from the node of the CPU that allocates it. Unlike mbind, this needs no capability.
        with suppress(OSError):  # the container has none of that node's CPUs
            if cpus := [int(path.name[3:]) for path in _NODES.glob(f"node{numa_node}/cpu[0-9]*")]:
                os.sched_setaffinity(0, cpus)
        # Now, since a page that is missing at its first use is a SIGBUS.
        os.posix_fallocate(fd, 0, size)

    fd = os.memfd_create("tpfuse-host-workspace")
    try:
        with ThreadPoolExecutor(1) as thread:  # so that the caller's affinity stays as it is
            thread.submit(allocate_pages).result()
        yield fd
    finally:
        os.close(fd)


def _require_room(size: int) -> None:
    """Out of memory, Linux would sooner kill a process than fail the allocation."""
    rooms = []
    with suppress(OSError, KeyError):
        rooms.append(_figures(_MEMINFO)["MemAvailable:"] << 10)
    with suppress(OSError, KeyError, ValueError):  # no cgroup v2, or a limit of "max"
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        figures = _figures(_CGROUP / "memory.stat")
        rooms.append(limit - used + figures["active_file"] + figures["inactive_file"])
    if size > (room := min(rooms, default=size)):
        raise MemoryError(
            f"the workspaces take {size >> 20} MiB, but {room >> 20} MiB of host memory is free"
        )


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
