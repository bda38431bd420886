"""One rank's side of a group, from set-up to teardown. Every step of set-up ends in a vote."""

import logging
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

import torch
import yaml

from engine_plugin._cache import Cache, key_of
from engine_plugin._files import cache_folder
from engine_plugin._version import __version__
from engine_plugin.config import Config
from engine_plugin.errors import CollectiveError, SetupError
from engine_plugin.kernels._abi import MAX_RANKS
from engine_plugin.kernels._channel import Channel
from engine_plugin.kernels._runtime import open_runtime
from engine_plugin.kernels._sources import source_hash
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._driver import open_driver
from engine_plugin.memory._registration import GraphRegistry
from engine_plugin.memory._topology import Topology, discover
from engine_plugin.memory._workspace import TRANSPORTS, Workspace
from engine_plugin.strategies import _tuner
from engine_plugin.strategies._backend import Backend
from engine_plugin.strategies._dispatcher import Dispatcher
from engine_plugin.strategies._exchanges import BACKEND, EXCHANGES
from engine_plugin.strategies._graphs import Graphs
from engine_plugin.strategies._launcher import Launcher
from engine_plugin.strategies._plan import FORMAT, Plan
from engine_plugin.strategies._selftest import NORM_SIGNATURE, PLAIN_SIGNATURES, SelfTest
from engine_plugin.strategies._stopwatch import GpuStopwatch

_log = logging.getLogger("tpfuse")

# The ranks have just voted and nothing is left to compile, so only a dead link takes this long.
SELF_TEST_TIMEOUT_S = 5.0
_TUNING_TIMEOUT_S = 60.0
_GOODBYE_TIMEOUT_S = 2.0
# Ranks that share a GPU without MPS take turns of milliseconds, and their timings say nothing.
_SLOWEST_TUNABLE_HANDSHAKE_S = 1e-3


class Companion(Protocol):
    """Something with a channel and a workspace of its own, which shares a communicator's fate."""

    def failure(self) -> CollectiveError | None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None: ...


class Endpoint:
    def __init__(self, bootstrap: Bootstrap, device: torch.device, config: Config, backend: Backend) -> None:
        self.bootstrap, self.config = bootstrap, config
        self.dispatcher = Dispatcher(device, backend, config.deterministic)
        self.graphs = Graphs(self.dispatcher, None)
        self.topology: Topology | None = None
        self.channel: Channel | None = None
        self.workspace: Workspace | None = None
        self.plan: Plan | None = None
        self.plan_origin = ""
        self.refused: dict[str, str] = {}
        self.fallback_reason = ""  # why everything goes to the backend
        self._is_suspended = False
        self._channels: list[Channel] = []
        self._companions: list[Companion] = []
        self._owned = ExitStack()
        try:
            self._set_up(device)
        except BaseException:
            self._owned.close()
            raise

    def _set_up(self, device: torch.device) -> None:
        bootstrap, config = self.bootstrap, self.config
        versions = {"version": __version__, "kernel source": source_hash(), "device type": device.type}
        options = config.model_dump(exclude={"plan", "cache_dir"}) | {
            "whether a plan is set": config.plan is not None
        }
        bootstrap.agree("their tpfuse and its options", versions | options)
        self.fallback_reason = self._open_device(device) or self._connect()
        if self.fallback_reason:
            self.plan = None
            self.dispatcher.adopt((), None)
            if bootstrap.rank == 0 and bootstrap.size > 1:
                _log.warning("tpfuse leaves every allreduce to the backend: %s", self.fallback_reason)
        else:
            self._choose_plan()
            self._start_afresh()
        if self.channel is not None:
            self.channel.set_timeout(config.timeout_s)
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
            self._owned.callback(self.driver.close)
            return self.open_channel(SELF_TEST_TIMEOUT_S)

        try:
            channel = bootstrap.step("opening the device", open_channel)
            topology = self.topology = discover(bootstrap, self.driver)
        except SetupError as error:
            self._owned.close()
            self._channels.clear()
            return str(error)
        # On a shared GPU each rank has two kernels resident: one running, and its early-launched successor.
        share = (
            topology.sms
            if topology.ranks_per_gpu == 1
            else max(topology.sms // (2 * topology.ranks_per_gpu), 1)
        )
        sms = min(config.max_sms or share, topology.sms)
        self.channel = channel
        self.dispatcher.launcher = Launcher(
            channel, bootstrap.rank, bootstrap.size, sms, topology.arch, config.workspace_bytes
        )
        return ""

    def open_channel(self, timeout_s: float) -> Channel:
        """Local. A channel that is ordered apart from all others, and is closed with the endpoint."""
        device, early = self.dispatcher.device, self.config.dependent_launch
        runtime = open_runtime(self._cache("kernels"), self.driver, device, early)
        self._owned.callback(runtime.close)
        channel = Channel(runtime, self.driver, self.bootstrap.rank, timeout_s)
        self._owned.callback(channel.close)
        self._channels.append(channel)
        return channel

    def attach(self, companion: Companion) -> None:
        self._companions.append(companion)
        self._owned.callback(companion.close)

    def failure(self) -> CollectiveError | None:
        """Reads only host memory."""
        parts = filter(None, (self.channel, *self._companions))
        return next(filter(None, (part.failure() for part in parts)), None)

    def set_timeout(self, seconds: float) -> None:
        for channel in self._channels:
            channel.set_timeout(seconds)

    def _connect(self) -> str:
        """Get as far as admitted strategies. Returns why there are none, if so."""
        bootstrap, config, dispatcher = self.bootstrap, self.config, self.dispatcher
        assert self.topology is not None and dispatcher.launcher is not None
        if not 1 < bootstrap.size <= MAX_RANKS:
            return f"the kernels take 2 to {MAX_RANKS} ranks, not {bootstrap.size}"
        if self.topology.kind == "none" or config.transport == "none":
            return self.topology.reason or "transport is 'none'"
        bootstrap.step(
            "checking workspace_bytes", partial(self._require_room, "workspace_bytes", config.workspace_bytes)
        )
        if config.plan is not None:
            self.plan = bootstrap.step(
                "reading the plan", partial(Plan.from_file, config.plan, bootstrap.size, self.topology.kind)
            )
            bootstrap.agree("the plan", {"its hash": self.plan.hash})

        def compile_kernels(sms: int) -> SelfTest:
            dispatcher.load(*PLAIN_SIGNATURES, NORM_SIGNATURE)
            test = SelfTest(bootstrap.rank, bootstrap.size, sms, dispatcher.device)
            for exchange in EXCHANGES:
                test.compile(dispatcher, exchange)
            return test

        dispatcher.adopt(tuple(EXCHANGES), None)
        try:
            test = bootstrap.step("compiling the kernels", partial(compile_kernels, dispatcher.launcher.sms))
        except SetupError as error:
            dispatcher.launcher = None
            return str(error)
        if not any(
            map(self._try_transport, TRANSPORTS if config.transport == "auto" else [config.transport])
        ):
            return "; ".join(self.refused.values())
        for exchange in EXCHANGES:
            try:
                bootstrap.step(f"the self-test of {exchange}", partial(test.run, dispatcher, exchange))
            except SetupError as error:
                self.refused[exchange] = str(error)
                self._start_afresh()
        dispatcher.adopt(tuple(name for name in EXCHANGES if name not in self.refused), None)
        if not dispatcher.exchanges:
            self._drop_workspace()
            return "; ".join(self.refused.values())
        self._open_registry()
        return ""

    def _require_room(self, what: str, wanted: int) -> None:
        if wanted > (free := self.driver.free_bytes()):
            raise MemoryError(
                f"{what} is {wanted >> 20} MiB, but the GPU has {free >> 20} MiB of free memory"
            )

    def _try_transport(self, transport: str) -> bool:
        try:
            self.workspace = Workspace(self.bootstrap, self.driver, self.config.workspace_bytes, transport)
            self._owned.callback(self.workspace.close)
            self._start_afresh()
            self.bootstrap.step(f"{transport} workspace: reaching the peers", self._handshake)
        except SetupError as error:
            self.refused[transport] = str(error)
            self._drop_workspace()
        return self.workspace is not None

    def _drop_workspace(self) -> None:
        assert self.channel is not None
        if self.workspace is not None:
            self.workspace.close()
        self.workspace = None
        self.channel.restart()

    def _handshake(self, times: int = 1, closing: bool = False) -> float:
        """Returns the seconds that one took."""
        assert self.dispatcher.launcher is not None and self.channel is not None
        start = time.perf_counter()
        for _ in range(times):
            self.dispatcher.launcher.handshake(closing)
        self.channel.runtime.synchronize()
        if failure := self.channel.failure():
            raise failure
        return (time.perf_counter() - start) / times

    def _start_afresh(self) -> None:
        """Collective. Forget all calls and failures. No rank sends until all are empty."""
        assert self.channel is not None
        self.bootstrap.step("finishing the last calls", self.channel.runtime.synchronize)
        self.bootstrap.step("resetting the channel", self.channel.restart)
        self._empty_workspace()

    def _empty_workspace(self) -> None:
        assert self.channel is not None and self.workspace is not None
        self.bootstrap.step(
            "emptying the workspace",
            partial(self.channel.attach, self.workspace.addresses, self.workspace.size),
        )

    def _open_registry(self) -> None:
        def open_registry() -> GraphRegistry:
            registry = GraphRegistry(self.bootstrap, self.driver)
            self._owned.callback(registry.close)
            return registry

        if self.config.register_graph_buffers:
            try:
                self.graphs.registry = self.bootstrap.step("allocating the graph table", open_registry)
            except SetupError as error:
                self.refused["graph registration"] = str(error)

    def _choose_plan(self) -> None:
        assert self.topology is not None
        dispatcher = self.dispatcher
        if dispatcher.backend.capturable:
            # NCCL connects at its first call, which must not fall inside a capture.
            try:
                ones = partial(torch.ones, 8, dtype=torch.bfloat16, device=dispatcher.device)
                message = self.bootstrap.step("making a message", ones)
                self.bootstrap.step("trying the backend", partial(dispatcher.backend.all_reduce, message))
            except SetupError as error:
                self.refused[BACKEND], dispatcher.backend_competes = str(error), False
        self.plan_origin = "pinned"
        if self.plan is None and self.config.tune and not self.config.emulate:
            try:
                self.plan, self.plan_origin = self._tuned_plan(), "tuned"
            except SetupError as error:
                self.refused["tuning"] = str(error)
        if self.plan is None:
            self.plan, self.plan_origin = Plan.built_in(self.bootstrap.size, self.topology.kind), "built-in"
        dispatcher.adopt(dispatcher.exchanges, self.plan)

    def _tuned_plan(self) -> Plan | None:
        """Rank 0's cached plan for this machine, or a new one."""
        bootstrap, dispatcher, topology = self.bootstrap, self.dispatcher, self.topology
        assert topology is not None and dispatcher.launcher is not None and self.workspace is not None
        options = self.config.model_dump(include={"workspace_bytes", "dependent_launch"})
        backend = dispatcher.backend.identity() if dispatcher.backend_competes else None
        facts = (
            __version__,
            source_hash(),
            topology,
            bootstrap.size,
            dispatcher.launcher.sms,
            self.workspace.transport,
        )
        name = f"plan-v{FORMAT}-{key_of(*facts, self._contenders(), options, backend)}"
        cache = self._cache("plans")
        if (text := bootstrap.gather(cache.read(name) if bootstrap.rank == 0 else None)[0]) is not None:
            return Plan.from_values(yaml.safe_load(text), bootstrap.size, topology.kind, name)
        if (
            min(bootstrap.exchange("timing a handshake", partial(self._handshake, 32)))
            > _SLOWEST_TUNABLE_HANDSHAKE_S
        ):
            return None
        plan = self.tune()
        if bootstrap.rank == 0:
            cache.write(name, plan.to_yaml().encode())
        return plan

    def _contenders(self) -> dict[str, tuple[str, ...]]:
        names = self.dispatcher.exchanges + (BACKEND,) * self.dispatcher.backend_competes
        return {"eager": names, "graph": names, "registered": names if self.graphs.registry else ()}

    def tune(self, thorough: bool = False, progress: _tuner.Progress | None = None) -> Plan:
        """Collective. Time the strategies here and now."""
        if self.fallback_reason or self.config.emulate:
            raise SetupError(
                f"there is nothing to time: {self.fallback_reason or 'the emulator says nothing of speed'}"
            )
        assert self.topology is not None and self.channel is not None
        # A rank that ran out of memory halfway would leave the others waiting in the backend.
        self.bootstrap.step(
            "tuning", partial(self._require_room, "its scratch memory", _tuner.scratch_bytes(thorough))
        )
        timeout_s = self.channel.timeout_s
        self.channel.set_timeout(_TUNING_TIMEOUT_S)
        stopwatch = GpuStopwatch(self.dispatcher, self.graphs, rounds=15 if thorough else 5)
        plan = _tuner.tune(
            self.bootstrap, stopwatch, self._contenders(), self.topology.kind, thorough, progress
        )
        self.bootstrap.step("checking the tuner's calls", self._handshake)
        self.channel.set_timeout(timeout_s)
        return plan

    def _cache(self, name: str) -> Cache:
        return Cache(cache_folder(self.config.cache_dir) / name)

    def suspend(self) -> None:
        """Collective. Graph buffers are let go too, since what is mapped at their addresses may change."""
        self.graphs.release_all()
        for companion in self._companions:
            companion.suspend()
        if self.workspace is not None and self.workspace.can_suspend:
            assert self.channel is not None
            self.bootstrap.step("finishing the last calls", self.channel.runtime.synchronize)
            self._is_suspended = True
            self.workspace.suspend()

    def resume(self) -> None:
        for companion in self._companions:
            companion.resume()
        if self.workspace is not None and self._is_suspended:
            self.workspace.resume()
            self._empty_workspace()
            self._is_suspended = False  # only now, so that a second try empties the workspace too

    def close(self) -> None:
        """Needs no peer. Those that still run learn of it at their next call, well before its deadline."""
        with self._owned:
            self._owned.callback(self.graphs.close)
            if self.channel is None:
                return
            self.channel.runtime.synchronize()
            if failure := self.channel.failure():
                _log.error("%s", failure)
            elif self.workspace is not None and not self._is_suspended:
                # A peer that answers has finished its last call, so it no longer reads this rank's memory.
                self.channel.set_timeout(min(self.channel.timeout_s, _GOODBYE_TIMEOUT_S))
                with suppress(CollectiveError):
                    self._handshake(closing=True)
