"""The "push" strategy's workspace and channel, from set-up to teardown. Each step of set-up is a vote."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import Lock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from engine_plugin.errors import CollectiveError, SetupError
from engine_plugin.kernels._channel import Channel, HandshakeSpec
from engine_plugin.memory._workspace import Workspace
from engine_plugin.strategies._endpoint import _GOODBYE_TIMEOUT_S, SELF_TEST_TIMEOUT_S, Endpoint
from engine_plugin.ulysses import _selftest
from engine_plugin.ulysses._kernel import PushKernel, all_specs
from engine_plugin.ulysses._route import Route
from engine_plugin.ulysses._streams import Work, is_capturing

_log = logging.getLogger("tpfuse")

# An endpoint keeps its channels until it closes, so those that have lost their user serve the next one.
_spare_channels: WeakKeyDictionary[Endpoint, list[Channel]] = WeakKeyDictionary()


class Push:
    """Construction is collective. On every rank alike, it raises `SetupError` or joins the endpoint."""

    def __init__(
        self, endpoint: Endpoint, device: torch.device, max_sms: int | None, workspace_bytes: int | None
    ) -> None:
        launcher, theirs = endpoint.dispatcher.launcher, endpoint.workspace
        if endpoint.fallback_reason or launcher is None or theirs is None or endpoint.channel is None:
            raise SetupError(endpoint.fallback_reason or "no peer memory joins all the ranks")
        bootstrap = self._bootstrap = endpoint.bootstrap
        self._device, self._spares = device, _spare_channels.setdefault(endpoint, [])
        self._is_captured = False  # a graph may then use the workspace for as long as the communicator lives
        self._is_dropped_somewhere = False  # as of the last vote, so it is equal on all ranks
        self._is_suspended = self._is_dropped = self._is_closed = False
        self._last_failure: CollectiveError | None = None
        self._changing = Lock()  # keeps the garbage collector from freeing what is being changed
        # A block that waits holds its SM. The other half lets a collective on another stream make progress.
        sms = min(max_sms or max(launcher.sms // 2, 1), launcher.sms)
        size, timeout_s = workspace_bytes or theirs.size, endpoint.channel.timeout_s

        def load() -> None:
            self._channel = self._spares.pop() if self._spares else endpoint.open_channel(timeout_s)
            undo.callback(self._spares.append, self._channel)
            self._restart(SELF_TEST_TIMEOUT_S)
            self.kernel = PushKernel(self._channel, bootstrap.size, sms, size)
            specs = all_specs(bootstrap.size)
            self._channel.runtime.load(specs if self._channel.runtime.loads_ahead else _selftest.specs(specs))
            self._channel.runtime.load([HandshakeSpec(bootstrap.size)])

        with ExitStack() as undo:
            bootstrap.step("compiling the all-to-all", load)
            self._workspace = Workspace(bootstrap, endpoint.driver, size, theirs.transport)
            undo.callback(self._workspace.close)
            self._empty_workspace()
            _selftest.run(bootstrap, self.kernel, self._channel, device)
            bootstrap.step("resetting the channel", partial(self._restart, timeout_s))
            self._empty_workspace()
            undo.pop_all()
        endpoint.attach(self)

    def _restart(self, timeout_s: float) -> None:
        self._channel.restart()
        self._channel.set_timeout(timeout_s)

    def _empty_workspace(self) -> None:
        attach = partial(self._channel.attach, self._workspace.addresses, self._workspace.size)
        self._bootstrap.step("emptying the all-to-all's workspace", attach)

    def prepare(self, x: Tensor, route: Route, table: Tensor, fp8: bool, capturing: bool) -> Work:
        if self._is_dropped_somewhere:
            raise RuntimeError("a peer has dropped its side of this Ulysses object")
        self._is_captured |= capturing
        return self.kernel.prepare(x, route, table, fp8)

    def failure(self) -> CollectiveError | None:
        return self._last_failure if self._is_closed else self._channel.failure()

    def suspend(self) -> None:
        def free_memory() -> None:
            self._bootstrap.step("finishing the last transfers", self._channel.runtime.synchronize)
            self._is_suspended = True
            self._workspace.suspend()

        if self._workspace.can_suspend:
            self._unless_dropped(free_memory)

    def resume(self) -> None:
        def restore_memory() -> None:
            self._workspace.resume()
            self._empty_workspace()
            self._is_suspended = False

        if self._is_suspended:
            self._unless_dropped(restore_memory)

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
        self._is_dropped = not self._is_captured
        if self._is_dropped and not is_capturing(self._device) and self._changing.acquire(blocking=False):
            try:
                self._close(says_goodbye=False)
            finally:
                self._changing.release()

    def close(self) -> None:
        """A peer that goes on learns of it at its next transfer, well before the deadline."""
        with self._changing:
            self._close(says_goodbye=True)

    def _close(self, says_goodbye: bool) -> None:
        if self._is_closed:
            return
        try:
            self._channel.runtime.synchronize()
            self._last_failure = self._channel.failure()
            if self._last_failure:
                _log.error("%s", self._last_failure)
            elif says_goodbye and not self._is_suspended:
                self._channel.set_timeout(min(self._channel.timeout_s, _GOODBYE_TIMEOUT_S))
                self._channel.handshake(self._bootstrap.size, closing=True).start()
                self._channel.runtime.synchronize()
        finally:
            self._is_closed = True
            self._workspace.close()
            self._spares.append(self._channel)
