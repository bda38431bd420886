"""Freeing memory only once every peer has let go of it, without ever waiting long for a peer.

CUDA does not define freeing IPC memory that a peer has open, or unbinding memory that a late peer may still
store to through a multicast address. So each rank adds one to a counter in the process group's store when it
lets go. Until the count is complete, later calls try again. If a peer has died, the memory is kept until
this process ends.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from engine_plugin.common._torch import Store

_POLL_S = 0.005
_STORE_TIMEOUT_S = 0.5


@dataclass
class _Pending:
    store: Store
    key: str
    ranks: int
    free: Callable[[], None]
    uncounted: int = 1  # this rank, until the store has been told
    count: int = 0
    has_lost_store: bool = False
    request: threading.Thread | None = None

    def is_due(self) -> bool:
        # From a thread, since a store whose process is stopped answers nothing for many minutes.
        if self.request is None or not self.request.is_alive():
            self.request = threading.Thread(target=self._ask, name="tpfuse-deferred-free", daemon=True)
            try:
                self.request.start()
            except RuntimeError:  # Python 3.12 starts no thread in an exit handler
                self.has_lost_store = True
                return False
            self.request.join(_STORE_TIMEOUT_S)
        return self.count >= self.ranks

    def _ask(self) -> None:
        amount, self.uncounted = self.uncounted, 0
        try:
            self.count = self.store.add(self.key, amount)
        except RuntimeError:
            self.has_lost_store = True


# Finalizers call in here, on any thread and between any two lines, so there is no lock.
_pending: deque[_Pending] = deque()


def free_after_peers(store: Store, key: str, ranks: int, free: Callable[[], None], wait_s: float) -> None:
    """Say that this rank has let go, and call `free` once all have said so under the same key."""
    entry, deadline = _Pending(store, key, ranks, free), time.monotonic() + wait_s
    while not entry.is_due() and not entry.has_lost_store and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    _pending.append(entry)
    free_due()


def free_due() -> None:
    """Free what the peers have let go of by now. Not for use during a graph capture."""
    with suppress(IndexError):  # another thread has emptied the queue
        for _ in range(len(_pending)):
            entry = _pending.popleft()
            if entry.count >= entry.ranks or (not entry.has_lost_store and entry.is_due()):
                entry.free()
            elif not entry.has_lost_store:
                _pending.append(entry)
