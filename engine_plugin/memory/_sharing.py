"""Passing a chunk or a multicast object to another process, as a file descriptor or a fabric handle."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from engine_plugin.distributed._descriptors import fetched, serving
from engine_plugin.memory._driver import Driver, DriverError, Sharing

_IMEX = (
    "the likely cause is IMEX: fabric handles need the same channel in /dev/nvidia-caps-imex-channels "
    "open to every rank, and nvidia-imex running on every host"
)


@contextmanager
def explaining_refusals(sharing: Sharing) -> Iterator[None]:
    """Without IMEX the driver says no more than "not permitted"."""
    try:
        yield
    except DriverError as error:
        if sharing != "fabric" or "OUT_OF_MEMORY" in str(error):
            raise
        raise DriverError(f"{error} ({_IMEX})") from None


def require_permitted(driver: Driver, sharing: Sharing) -> None:
    with explaining_refusals(sharing):
        driver.release(driver.create(driver.granularity(sharing), sharing))


def export_handle(driver: Driver, sharing: Sharing, handle: int, exported: ExitStack) -> bytes:
    """What a peer passes to `import_handle`. It is valid while the handle is held and `exported` is open."""
    if sharing == "fabric":
        with explaining_refusals(sharing):
            return driver.export_fabric(handle)
    fd = driver.export_fd(handle)
    exported.callback(os.close, fd)
    return exported.enter_context(serving([fd]))


def import_handle(driver: Driver, sharing: Sharing, shareable: bytes) -> int:
    if sharing == "fabric":
        with explaining_refusals(sharing):
            return driver.import_fabric(shareable)
    with fetched(shareable, [0]) as [fd]:
        return driver.import_fd(fd)
