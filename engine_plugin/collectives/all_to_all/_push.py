"""The "push" strategy of the all-to-all: a peer link of its own, which may be dropped at any moment."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from threading import Lock

from torch import Tensor

from engine_plugin.collectives.all_to_all import _selftest
from engine_plugin.collectives.all_to_all._kernel import PushKernel
from engine_plugin.collectives.all_to_all._route import Route
from engine_plugin.collectives.all_to_all._streams import Work
from engine_plugin.errors import CollectiveError
from engine_plugin.runtime import _selftest_runner
from engine_plugin.runtime._connect import Connection
from engine_plugin.runtime._device import is_capturing
from engine_plugin.runtime._peer_link import PeerLink


class Push:
    """Construction is collective. If it raises `SetupError`, it does so on every rank, and holds nothing."""

    def __init__(self, connection: Connection, max_sms: int | None, workspace_bytes: int | None) -> None:
        theirs, device = connection.link, connection.device.torch_device
        bootstrap = self._bootstrap = theirs.bootstrap
        self._device = device
        self.was_captured = False  # a graph may then use the workspace for as long as the communicator lives
        self._is_dropped_somewhere = False  # as of the last vote, so it is equal on all ranks
        self._is_dropped = self._is_closed = False
        self._last_failure: CollectiveError | None = None
        self._changing = Lock()  # keeps the garbage collector from freeing what is being changed
        # A block that waits holds its SM. The other half lets a collective on another stream make progress.
        sms = min(max_sms or max(theirs.sms // 2, 1), theirs.sms)
        size, transport = workspace_bytes or theirs.workspace.size, theirs.workspace.transport
        with ExitStack() as owned:
            open_runtime = connection.device.open_runtime
            runtime = bootstrap.step(
                "opening the device", lambda: owned.enter_context(closing(open_runtime()))
            )
            link = self._link = PeerLink(bootstrap, theirs.driver, runtime, sms, size, transport)
            owned.callback(link.close)
            kernel = self.kernel = bootstrap.step("compiling the all-to-all", lambda: PushKernel(link))
            test = bootstrap.step(
                "preparing the all-to-all's self-test",
                lambda: _selftest.prepare(kernel, link.rank, link.world, device),
            )
            _selftest_runner.run(bootstrap, link, device, "the all-to-all", test)
            link.reset()
            link.set_timeout(theirs.timeout_s)
            self._owned = owned.pop_all()

    def prepare(self, x: Tensor, route: Route, table: Tensor, fp8: bool, capturing: bool) -> Work:
        if self._is_dropped_somewhere:
            raise RuntimeError("a peer has dropped its side of this Ulysses object")
        self.was_captured |= capturing
        return self.kernel.prepare(x, route, table, fp8)

    def failure(self) -> CollectiveError | None:
        return self._last_failure if self._is_closed else self._link.failure()

    def set_timeout(self, seconds: float) -> None:
        with self._changing:
            if not self._is_closed:
                self._link.set_timeout(seconds)

    def suspend(self) -> None:
        if self._link.workspace.can_suspend:
            self._unless_dropped(self._link.suspend)

    def resume(self) -> None:
        if self._link.is_suspended:
            self._unless_dropped(self._link.resume)

    def _unless_dropped(self, collective: Callable[[], None]) -> None:
        """Each rank collects its garbage at a time of its own, so the ranks vote on whether to run it."""
        with self._changing:
            if not self._is_dropped_somewhere:
                self._is_dropped_somewhere = any(self._bootstrap.gather(self._is_dropped))
            if not self._is_dropped_somewhere:
                collective()
        if self._is_dropped:
            self.drop()

    def drop(self) -> None:
        """Free the workspace of a `Ulysses` that is gone. It needs no peer, and may run at any moment.

        Once this rank's last transfer has ended, no peer writes to it. Where freeing is not safe now, it is
        left to the next `suspend` or to `close`.
        """
        self._is_dropped = not self.was_captured
        if self._is_dropped and not is_capturing(self._device) and self._changing.acquire(blocking=False):
            try:
                self._close(notifies_peers=False)
            finally:
                self._changing.release()

    def close(self) -> None:
        """A peer that goes on learns of it at its next transfer, well before the deadline."""
        with self._changing:
            self._close(notifies_peers=True)

    def _close(self, notifies_peers: bool) -> None:
        if self._is_closed:
            return
        with self._owned:
            self._link.runtime.synchronize()
            self._last_failure, self._is_closed = self._link.failure(), True
            self._link.finish(notifies_peers)
