"""One rank's side of a group: what it owns, from opening the device to teardown."""

import logging
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Literal, Protocol

import torch

from engine_plugin._cache import Cache
from engine_plugin._files import cache_folder
from engine_plugin._version import __version__
from engine_plugin.config import Config
from engine_plugin.errors import CollectiveError, SetupError, Unsupported
from engine_plugin.kernels._channel import Channel
from engine_plugin.kernels._runtime import open_runtime
from engine_plugin.kernels._sources import source_hash
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._driver import open_driver
from engine_plugin.memory._symmetric import SymmetricMemory
from engine_plugin.memory._topology import Topology
from engine_plugin.memory._workspace import Workspace
from engine_plugin.strategies._admission import Admission
from engine_plugin.strategies._backend import Backend
from engine_plugin.strategies._dispatcher import Dispatcher
from engine_plugin.strategies._exchanges import HIERARCHICAL
from engine_plugin.strategies._graphs import Graphs
from engine_plugin.strategies._islands import Islands
from engine_plugin.strategies._launcher import Launcher
from engine_plugin.strategies._paths import find_paths
from engine_plugin.strategies._plan import Plan, place_of
from engine_plugin.strategies._planner import Planner
from engine_plugin.strategies._shards import Shards
from engine_plugin.strategies._symmetric import SymmetricInputs
from engine_plugin.strategies._trial import Trials
from engine_plugin.strategies._tuner import Progress

_log = logging.getLogger("tpfuse")

# The ranks have just voted and nothing is left to compile, so only a dead link takes this long.
SELF_TEST_TIMEOUT_S = 5.0
_GOODBYE_TIMEOUT_S = 2.0


class Companion(Protocol):
    """Something with a channel and a workspace of its own, which shares a communicator's fate."""

    def failure(self) -> CollectiveError | None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None: ...


class Endpoint:
    def __init__(
        self,
        bootstrap: Bootstrap,
        device: torch.device,
        config: Config,
        backend: Backend,
        role: Literal["group", "island", "trial"] = "group",
        turned_off: dict[str, str] | None = None,
    ) -> None:
        self.bootstrap, self.config, self._role = bootstrap, config, role
        self._turned_off = turned_off
        self.topology: Topology | None = None
        self.channel: Channel | None = None
        self.workspace: Workspace | None = None
        self.islands: Islands | None = None
        self.plan: Plan | None = None
        self.plan_origin = ""
        self.refused: dict[str, str] = {}
        self.fallback_reason = ""  # why everything goes to the backend
        self._is_suspended = False
        self._symmetric: SymmetricInputs | None = None
        self._channels: list[Channel] = []
        self._companions: list[Companion] = []
        self.owned = ExitStack()
        try:
            with bootstrap.section():
                self._set_up(device, backend)
        except BaseException:
            self.owned.close()
            raise
        if self.fallback_reason and bootstrap.size > 1:
            self._warn(f"tpfuse leaves every allreduce to the backend: {self.fallback_reason}")

    def _warn(self, message: str) -> None:
        if self.bootstrap.rank == 0 and self._role == "group":
            _log.warning("%s", message)

    @property
    def transport(self) -> str:
        workspace = self._connected.workspace
        return "none" if workspace is None else workspace.transport

    @property
    def peer_channel(self) -> Channel | None:
        """The one whose calls can fail."""
        return self._connected.channel

    @property
    def was_captured(self) -> bool:
        """Whether a graph may hold addresses of this endpoint's."""
        return self.dispatcher.was_captured or any(each.runtime.was_captured for each in self._channels)

    @property
    def _connected(self) -> "Endpoint":
        """The endpoint that has this rank's workspace."""
        return self if self.islands is None else self.islands.inner

    def _set_up(self, device: torch.device, backend: Backend) -> None:
        bootstrap, config = self.bootstrap, self.config
        self.dispatcher = Dispatcher(device, backend, config.deterministic)
        self.dispatcher.compression_min_bytes = config.compression_min_bytes
        self.shards = Shards(self.dispatcher, bootstrap.size)
        self.graphs = Graphs(self.dispatcher, None)
        versions = {"version": __version__, "kernel source": source_hash(), "device type": device.type}
        options = config.model_dump(exclude={"plan", "cache_dir"}) | {
            "whether a plan is set": config.plan is not None
        }
        bootstrap.agree("their tpfuse and its options", versions | options)
        self.fallback_reason = self._open_device(device) or Admission(self).run()
        if self.fallback_reason:
            self.plan = None
            self.dispatcher.adopt((), None)
        else:
            self.plan, self.plan_origin = self._planner().choose(self.plan, self.refused)
            self.dispatcher.adopt(self.dispatcher.admitted, self.plan)
            self.start_afresh()
            self.shards.admit(self.shards.is_admitted)
        self.set_timeout(config.timeout_s)
        for channel in self._channels:
            channel.runtime.was_captured = False  # the tuner's graphs are gone
        self.dispatcher.methods.clear()
        self.dispatcher.fallbacks.clear()
        for counter in (self.dispatcher.backend_traffic, self.graphs.counts):
            counter.subtract(counter.copy())

    def _open_device(self, device: torch.device) -> str:
        """Get as far as running local kernels. Returns why that failed, if it did."""
        bootstrap, config = self.bootstrap, self.config
        if device.type == "cpu" and not config.emulate:
            return "the device is a CPU, and emulate is off"

        def open_channel() -> Channel:
            self.driver = open_driver(device, config.emulate)
            self.owned.callback(self.driver.close)
            return self.open_channel(SELF_TEST_TIMEOUT_S)

        try:
            channel = bootstrap.step("opening the device", open_channel)
            self.paths = find_paths(bootstrap, self.driver, config, self._turned_off)
        except SetupError as error:
            self.owned.close()
            self._channels.clear()
            return str(error)
        topology = self.topology = self.paths.topology
        self.refused |= self.paths.turned_off
        for reason in self.paths.turned_off.values():
            if reason not in topology.reason or place_of(topology) == "islands":  # else the fallback says it
                self._warn(f"tpfuse: {reason}")
        # On a shared GPU each rank has two kernels resident: one running, and its early-launched successor.
        share = (
            topology.sms
            if topology.ranks_per_gpu == 1
            else max(topology.sms // (2 * topology.ranks_per_gpu), 1)
        )
        sms = min(config.max_sms or share, topology.sms)
        self.channel = channel
        self.dispatcher.launcher = Launcher(
            channel,
            bootstrap.rank,
            bootstrap.size,
            sms,
            topology.arch,
            config.workspace_bytes,
            config.compression,
        )
        return ""

    def open_channel(self, timeout_s: float) -> Channel:
        """Local. A channel that is ordered apart from all others, and is closed with the endpoint."""
        device, early = self.dispatcher.device, self.config.dependent_launch
        runtime = open_runtime(self._cache("kernels"), self.driver, device, early)
        self.owned.callback(runtime.close)
        channel = Channel(runtime, self.driver, self.bootstrap.rank, timeout_s)
        self.owned.callback(channel.close)
        self._channels.append(channel)
        return channel

    def require_trial(self, path: str, transport: str) -> None:
        """Collective. Raises `SetupError` unless this path may be tried in this process."""
        if self._role == "trial":
            return
        assert self.channel is not None and self.dispatcher.launcher is not None
        trials = Trials(
            self.bootstrap,
            self.dispatcher.device,
            self.config,
            self.driver.facts,
            self.channel.runtime.identity,
            self.dispatcher.launcher.sms,
            self._cache("trials"),
        )
        try:
            trials.require_passed(path, transport)
        except SetupError as error:
            self._warn(f"tpfuse goes on without {path}: {error}")
            raise

    def attach(self, companion: Companion) -> None:
        self._companions.append(companion)
        self.owned.callback(companion.close)

    def failure(self) -> CollectiveError | None:
        """Reads only host memory."""
        # Every call asks, so this is kept quick.
        if self.channel is not None and self.channel.status.failure:
            return self.channel.failure()
        for companion in self._companions:
            if failure := companion.failure():
                return failure
        return None

    def set_timeout(self, seconds: float) -> None:
        for channel in self._channels:
            channel.set_timeout(seconds)
        if self.islands is not None:
            self.islands.inner.set_timeout(seconds)

    def require_room(self, what: str, wanted: int) -> None:
        if wanted > (free := self.driver.free_bytes()):
            raise MemoryError(
                f"{what} is {wanted >> 20} MiB, but the GPU has {free >> 20} MiB of free memory"
            )

    def handshake(self, times: int = 1, closing: bool = False) -> float:
        """Returns the seconds that one took."""
        assert self.dispatcher.launcher is not None and self.channel is not None
        start = time.perf_counter()
        for _ in range(times):
            self.channel.handshake(self.bootstrap.size, closing).start()
        self.channel.runtime.synchronize()
        if failure := self.channel.failure():
            raise failure
        return (time.perf_counter() - start) / times

    def start_afresh(self) -> None:
        """Collective. Forget all calls and failures. No rank sends until all are empty."""
        if self.islands is not None:
            self.islands.inner.start_afresh()
            self.bootstrap.step("clearing the alarm", self.islands.hierarchy.clear_alarm)
            return
        assert self.channel is not None
        self.bootstrap.step("finishing the last calls", self.channel.runtime.synchronize)
        self.bootstrap.step("resetting the channel", self.channel.restart)
        self._empty_workspace()

    def _empty_workspace(self) -> None:
        assert self.channel is not None and self.workspace is not None
        workspace = self.workspace
        attach = partial(
            self.channel.attach, workspace.addresses, workspace.size, workspace.multicast_address
        )
        self.bootstrap.step("emptying the workspace", attach)

    def _planner(self) -> Planner:
        assert self.topology is not None
        return Planner(
            self.bootstrap,
            self.config,
            self.topology,
            self.dispatcher,
            self.graphs,
            self.transport,
            self._cache("plans"),
            self._connected.handshake,
            self.set_timeout,
            self.require_room,
        )

    def tune(self, thorough: bool = False, progress: Progress | None = None) -> Plan:
        """Collective. Time the strategies here and now."""
        if self.fallback_reason or self.config.emulate:
            raise SetupError(
                f"there is nothing to time: {self.fallback_reason or 'the emulator says nothing of speed'}"
            )
        with self.bootstrap.section():
            return self._planner().tune(thorough, progress)

    def symmetric(self) -> SymmetricInputs:
        if self.workspace is None:
            why = self.fallback_reason or (self.topology and self.topology.reason)
            raise Unsupported(f"symmetric memory needs ranks that all reach each other's memory, but {why}")
        if self._symmetric is None:
            memory = SymmetricMemory(self.bootstrap, self.driver, self.dispatcher.device, self.transport)
            self.owned.callback(memory.close)
            self._symmetric = self.dispatcher.symmetric = SymmetricInputs(self.bootstrap, memory)
        return self._symmetric

    def traffic(self) -> dict[str, tuple[int, int]]:
        """Each admitted strategy's calls and bytes."""
        if self.islands is not None:
            return {HIERARCHICAL: self.islands.traffic()}
        counts = {} if self.channel is None else self.channel.counts()
        return {name: counts[name] for name in self.dispatcher.admitted}

    def _cache(self, name: str) -> Cache:
        return Cache(cache_folder(self.config.cache_dir) / name)

    def suspend(self) -> None:
        """Collective. Graph buffers are let go too, since what is mapped at their addresses may change."""
        with self.bootstrap.section():
            self.graphs.release_all()
            for companion in self._companions:
                companion.suspend()
            if self.workspace is not None and self.workspace.can_suspend:
                assert self.channel is not None
                self.bootstrap.step("finishing the last calls", self.channel.runtime.synchronize)
                self._is_suspended = True
                self.workspace.suspend()

    def resume(self) -> None:
        with self.bootstrap.section():
            for companion in self._companions:
                companion.resume()
            if self.workspace is not None and self._is_suspended:
                self.workspace.resume()
                self._empty_workspace()
                self._is_suspended = False  # only now, so that a second try empties the workspace too

    def close(self) -> None:
        """Needs no peer. Those that still run learn of it at their next call, well before its deadline."""
        with self.owned:
            self.owned.callback(self.graphs.close)
            if self.channel is None:
                return
            self.channel.runtime.synchronize()
            if failure := self.channel.failure():
                _log.error("%s", failure)
            elif self.workspace is not None and not self._is_suspended:
                # A peer that answers has finished its last call, so it no longer reads this rank's memory.
                self.channel.set_timeout(min(self.channel.timeout_s, _GOODBYE_TIMEOUT_S))
                with suppress(CollectiveError):
                    self.handshake(closing=True)
