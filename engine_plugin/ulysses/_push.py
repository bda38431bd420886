"""The "push" strategy's workspace and channel, from set-up to teardown. Each step of set-up is a vote."""

import logging
from functools import partial

import torch

from engine_plugin.errors import CollectiveError, SetupError
from engine_plugin.memory._workspace import Workspace
from engine_plugin.strategies._endpoint import _GOODBYE_TIMEOUT_S, SELF_TEST_TIMEOUT_S, Endpoint
from engine_plugin.ulysses import _selftest
from engine_plugin.ulysses._kernel import PushKernel, all_specs
from engine_plugin.ulysses._layout import Layout
from engine_plugin.ulysses._route import Route

_log = logging.getLogger("tpfuse")


class Push:
    """Construction is collective. On every rank alike, it raises `SetupError` or joins the endpoint."""

    def __init__(self, endpoint: Endpoint, device: torch.device, max_sms: int | None) -> None:
        launcher, theirs = endpoint.dispatcher.launcher, endpoint.workspace
        if endpoint.fallback_reason or launcher is None or theirs is None or endpoint.channel is None:
            raise SetupError(endpoint.fallback_reason or "no peer memory joins all the ranks")
        bootstrap = self._bootstrap = endpoint.bootstrap
        self._is_suspended = False
        # A block that waits holds its SM. The other half lets a collective on another stream make progress.
        sms = min(max_sms or max(launcher.sms // 2, 1), launcher.sms)

        def load() -> None:
            self._channel = endpoint.open_channel(SELF_TEST_TIMEOUT_S)
            self.kernel = PushKernel(self._channel, bootstrap.size, sms, theirs.size)
            specs = all_specs(bootstrap.size)
            self._channel.runtime.load(specs if self._channel.runtime.loads_ahead else _selftest.specs(specs))
            nothing = (0,) * bootstrap.size
            empty = Layout(batch=0, tokens=nothing, heads=nothing, head_size=0, dtype=torch.uint8)
            self._empty_table = Route(empty, "to_heads", bootstrap.rank).table(device, capturing=False)

        bootstrap.step("compiling the all-to-all", load)
        self._workspace = Workspace(bootstrap, endpoint.driver, theirs.size, theirs.transport)
        try:
            self._empty_workspace()
            _selftest.run(bootstrap, self.kernel, self._channel, device)
            bootstrap.step("resetting the channel", self._channel.restart)
            self._empty_workspace()
        except BaseException:
            self._workspace.close()
            raise
        self._channel.set_timeout(endpoint.channel.timeout_s)
        endpoint.attach(self)

    def _empty_workspace(self) -> None:
        attach = partial(self._channel.attach, self._workspace.addresses, self._workspace.size)
        self._bootstrap.step("emptying the all-to-all's workspace", attach)

    def failure(self) -> CollectiveError | None:
        return self._channel.failure()

    def suspend(self) -> None:
        if self._workspace.can_suspend:
            self._bootstrap.step("finishing the last transfers", self._channel.runtime.synchronize)
            self._is_suspended = True
            self._workspace.suspend()

    def resume(self) -> None:
        if self._is_suspended:
            self._workspace.resume()
            self._empty_workspace()
            self._is_suspended = False

    def close(self) -> None:
        """A peer that goes on learns of it at its next transfer, well before the deadline."""
        try:
            self._channel.runtime.synchronize()
            if failure := self.failure():
                _log.error("%s", failure)
            elif not self._is_suspended:
                self._channel.set_timeout(min(self._channel.timeout_s, _GOODBYE_TIMEOUT_S))
                self.kernel.say_goodbye(self._empty_table)
                self._channel.runtime.synchronize()
        finally:
            self._workspace.close()
