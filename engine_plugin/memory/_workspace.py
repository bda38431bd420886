"""A block of device memory on every rank, mapped into all of them."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._descriptors import fetched, serving
from engine_plugin.memory._driver import Driver, DriverError

TRANSPORTS = ("vmm", "ipc")

_MIB = 1 << 20
# CUDA IPC shares whole blocks of this size, so a smaller allocation would expose its neighbours.
_IPC_BLOCK = 2 * _MIB

Value = TypeVar("Value")


class Workspace:
    """`addresses[r]` is rank r's block as this process sees it. New blocks hold garbage.

    Construction is collective. If it raises, it does so on every rank, and holds nothing.
    """

    def __init__(self, bootstrap: Bootstrap, driver: Driver, size: int, transport: str) -> None:
        bootstrap.agree("the workspace", {"size": size, "transport": transport})
        if transport not in TRANSPORTS:
            raise ValueError(f"transport: expected one of {', '.join(TRANSPORTS)}, got {transport!r}")
        if size <= 0:
            raise ValueError(f"size: a workspace needs at least one byte, got {size}")
        self._bootstrap, self._driver = bootstrap, driver
        self.size, self.transport = size, transport
        self.can_suspend = transport == "vmm"
        self.suspended = False
        self.addresses: tuple[int, ...] = ()
        self._reservation, self._memory = ExitStack(), ExitStack()
        try:
            if transport == "vmm":
                self._step("reserve", self._reserve)
                self._share_chunks()
            else:
                self._share_by_ipc()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Local, and safe to repeat. A block lives on until the last peer that maps it has let go."""
        self.addresses = ()
        with self._reservation:
            self._memory.close()

    def suspend(self) -> None:
        """Collective. Free the memory and keep the addresses. No kernel may be using it."""
        self._step("prepare to suspend", self._require_suspendable)
        self.suspended = True
        self._step("suspend", self._memory.close)

    def resume(self) -> None:
        """Collective. Put new memory at the same addresses. After a failure it can be tried again."""
        self._step("prepare to resume", self._require_suspendable)
        if self.suspended:
            self._share_chunks()
            self.suspended = False

    def _require_suspendable(self) -> None:
        if not self.addresses:
            raise RuntimeError("the workspace is closed")
        if not self.can_suspend:
            raise RuntimeError("CUDA IPC cannot keep addresses while their memory is freed")

    def _name(self, step: str) -> str:
        return f"{self.transport} workspace: {step}"

    def _step(self, step: str, action: Callable[[], Value]) -> Value:
        return self._bootstrap.step(self._name(step), action)

    def _require_room(self) -> None:
        if self.size > (free := self._driver.free_bytes()):
            raise DriverError(
                f"a workspace of {self.size / _MIB:,.0f} MiB is larger than "
                f"the {free / _MIB:,.0f} MiB of free memory on the GPU"
            )

    def _reserve(self) -> None:
        self._require_room()
        self._stride = self.size + -self.size % self._driver.granularity()
        total = self._stride * self._bootstrap.size
        base = self._driver.reserve(total)
        self._reservation.callback(self._driver.unreserve, base, total)
        self.addresses = tuple(range(base, base + total, self._stride))

    def _share_chunks(self) -> None:
        driver, own_rank = self._driver, self._bootstrap.rank
        handles: dict[int, int] = {}

        def keep(rank: int, handle: int) -> None:
            memory.callback(driver.release, handle)
            handles[rank] = handle

        def allocate() -> None:
            self._require_room()
            keep(own_rank, driver.create(self._stride))

        def export() -> bytes:
            fd = driver.export_fd(handles[own_rank])
            exported.callback(os.close, fd)
            return exported.enter_context(serving([fd]))

        def import_peers() -> None:
            for rank, server in enumerate(servers):
                if rank != own_rank:
                    with fetched(server, [0]) as [fd]:
                        keep(rank, driver.import_fd(fd))

        def map_all() -> None:
            for rank, address in enumerate(self.addresses):
                driver.map(address, self._stride, handles[rank])
                memory.callback(driver.unmap, address, self._stride)
                driver.set_access(address, self._stride)

        with ExitStack() as memory:
            self._step("allocate", allocate)
            with ExitStack() as exported:
                servers = self._bootstrap.exchange(self._name("export"), export)
                self._step("import", import_peers)
            self._step("map", map_all)
            self._memory = memory.pop_all()

    def _share_by_ipc(self) -> None:
        driver = self._driver

        def allocate() -> int:
            self._require_room()
            address = driver.allocate(self.size + -self.size % _IPC_BLOCK)
            self._memory.callback(driver.free, address)
            return address

        def address_of(rank: int) -> int:
            if rank == self._bootstrap.rank:
                return own
            address = driver.open_ipc(handles[rank])
            self._memory.callback(driver.close_ipc, address)
            return address

        own = self._step("allocate", allocate)
        handles = self._bootstrap.exchange(self._name("export"), lambda: driver.export_ipc(own))
        self.addresses = self._step("import", lambda: tuple(map(address_of, range(len(handles)))))
