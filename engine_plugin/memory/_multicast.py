"""A multicast address range: through NVSwitch, an access to it reaches the same offset on every rank."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.errors import SetupError
from engine_plugin.memory._driver import Driver, DriverError, Sharing
from engine_plugin.memory._sharing import explaining_refusals, export_handle, import_handle

_CREATOR = 0
# The driver gives this error while Fabric Manager stalls, which has been seen to last about seven seconds.
_TRANSIENT = "CUDA_ERROR_SYSTEM_NOT_READY"
RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0, 4.0)


class Multicast:
    """Construction only reserves `address`, which is not mapped until `connect`.

    Both are collective. If one raises, it does so on every rank, and gives back what it took.
    """

    def __init__(self, bootstrap: Bootstrap, driver: Driver, chunk_size: int, sharing: Sharing) -> None:
        self._bootstrap, self._driver = bootstrap, driver
        self._chunk_size, self._sharing = chunk_size, sharing
        self.address = 0
        self._reservation, self._connection = ExitStack(), ExitStack()
        # The object and its range take no memory, so they get the recommended alignment, which can be large.
        alignment = max(bootstrap.exchange("multicast: check", self._check))
        self._size = chunk_size + -chunk_size % alignment

        def reserve() -> None:
            self.address = driver.reserve(self._size, alignment)
            reservation.callback(driver.unreserve, self.address, self._size)

        with ExitStack() as reservation:
            self._step("reserve", reserve)
            self._reservation = reservation.pop_all()

    def connect(self, chunk: int) -> None:
        """`chunk` is the handle of this rank's memory, which must outlive the connection."""
        for delay_s in RETRY_DELAYS_S:
            try:
                return self._connect(chunk)
            except SetupError as error:
                if _TRANSIENT not in str(error):  # All ranks have the same message, so all try again.
                    raise
            time.sleep(delay_s)
        return self._connect(chunk)

    def _connect(self, chunk: int) -> None:
        bootstrap, driver, sharing = self._bootstrap, self._driver, self._sharing
        handle = 0

        def keep(taken: int) -> None:
            nonlocal handle
            handle = taken
            connection.callback(driver.release, handle)

        def create() -> bytes:
            if bootstrap.rank != _CREATOR:
                return b""
            with explaining_refusals(sharing):
                keep(driver.create_multicast(bootstrap.size, self._size, sharing))
            return export_handle(driver, sharing, handle, exported)

        def join() -> None:
            if bootstrap.rank != _CREATOR:
                keep(import_handle(driver, sharing, shareable))

        def bind() -> None:
            driver.bind(handle, chunk, self._chunk_size)
            connection.callback(driver.unbind, handle, self._chunk_size)

        def map_range() -> None:
            driver.map(self.address, self._size, handle)
            connection.callback(driver.unmap, self.address, self._size)
            driver.set_access(self.address, self._size)

        with ExitStack() as connection:
            with ExitStack() as exported:
                shareable = bootstrap.exchange("multicast: create", create)[_CREATOR]
                self._step("import", join)
            # Binding and mapping block until every device is added, with no deadline. Hence this vote.
            self._step("add the device", lambda: driver.add_device(handle))
            self._step("bind", bind)
            self._step("map", map_range)
            self._connection = connection.pop_all()

    def disconnect(self) -> None:
        """Local. The address stays reserved."""
        self._connection.close()

    def close(self) -> None:
        """Local, and safe to repeat."""
        self.address = 0
        with self._reservation:
            self.disconnect()

    def _step(self, step: str, action: Callable[[], None]) -> None:
        self._bootstrap.step(f"multicast: {step}", action)

    def _check(self) -> int:
        """Returns the recommended granularity."""
        devices = self._bootstrap.size
        if devices < 2:
            raise ValueError("multicast needs at least two ranks")
        if not self._driver.facts.multicast:
            raise DriverError("the GPU does not support multicast")
        minimum, recommended = self._driver.multicast_granularities(devices, self._chunk_size, self._sharing)
        if self._chunk_size % minimum:
            raise DriverError(f"{self._chunk_size} bytes cannot be bound in granules of {minimum}")
        return recommended
