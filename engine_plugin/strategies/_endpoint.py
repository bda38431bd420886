"""One rank's side of a group, from set-up to teardown. Every step of set-up ends in a vote."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

import torch

from engine_plugin._cache import Cache
from engine_plugin._files import cache_folder
from engine_plugin._version import __version__
from engine_plugin.config import Config
from engine_plugin.errors import CollectiveError, SetupError, Unsupported
from engine_plugin.kernels._abi import LISTED_RANKS, MAX_RANKS
from engine_plugin.kernels._channel import Channel
from engine_plugin.kernels._runtime import open_runtime
from engine_plugin.kernels._sources import source_hash
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._driver import open_driver
from engine_plugin.memory._registration import GraphRegistry
from engine_plugin.memory._symmetric import SymmetricMemory
from engine_plugin.memory._topology import Topology, discover
from engine_plugin.memory._workspace import Workspace, transports_for
from engine_plugin.strategies._backend import Backend
from engine_plugin.strategies._dispatcher import Dispatcher
from engine_plugin.strategies._exchanges import EXCHANGES, HIERARCHICAL, SHARD_STRATEGY, usable_exchanges
from engine_plugin.strategies._graphs import Graphs
from engine_plugin.strategies._islands import Islands, obstacle_to_hierarchy
from engine_plugin.strategies._launcher import Launcher
from engine_plugin.strategies._plan import Plan
from engine_plugin.strategies._planner import Planner, pinned_plan
from engine_plugin.strategies._selftest import NORM_SIGNATURE, PLAIN_SIGNATURES, SelfTest
from engine_plugin.strategies._shards import SHARD_KERNELS, Shards
from engine_plugin.strategies._symmetric import SymmetricInputs
from engine_plugin.strategies._tuner import Progress

_log = logging.getLogger("tpfuse")

# The ranks have just voted and nothing is left to compile, so only a dead link takes this long.
SELF_TEST_TIMEOUT_S = 5.0
_GOODBYE_TIMEOUT_S = 2.0
# A workspace holds flags for each rank, and four buffers with a row from each.
_LEAST_BYTES_A_RANK = 128 << 10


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
        is_island: bool = False,
    ) -> None:
        self.bootstrap, self.config = bootstrap, config
        self.dispatcher = Dispatcher(device, backend, config.deterministic)
        self.dispatcher.compression_min_bytes = config.compression_min_bytes
        self.shards = Shards(self.dispatcher, bootstrap.size)
        self.graphs = Graphs(self.dispatcher, None)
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
        self._owned = ExitStack()
        try:
            self._set_up(device)
        except BaseException:
            self._owned.close()
            raise
        if self.fallback_reason and bootstrap.rank == 0 and bootstrap.size > 1 and not is_island:
            _log.warning("tpfuse leaves every allreduce to the backend: %s", self.fallback_reason)

    @property
    def transport(self) -> str:
        workspace = self._connected.workspace
        return "none" if workspace is None else workspace.transport

    @property
    def peer_channel(self) -> Channel | None:
        """The one whose calls can fail."""
        return self._connected.channel

    @property
    def _connected(self) -> "Endpoint":
        """The endpoint that has this rank's workspace."""
        return self if self.islands is None else self.islands.inner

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
        else:
            self.plan, self.plan_origin = self._planner().choose(self.plan, self.refused)
            self.dispatcher.adopt(self.dispatcher.admitted, self.plan)
            self._start_afresh()
            self.shards.admit(self.shards.is_admitted)
        self.set_timeout(config.timeout_s)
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
        if self.islands is not None:
            self.islands.inner.set_timeout(seconds)

    def _connect(self) -> str:
        """Get as far as admitted strategies. Returns why there are none, if so."""
        bootstrap, config, topology = self.bootstrap, self.config, self.topology
        assert topology is not None
        if bootstrap.size == 1 or max(map(len, topology.islands)) > MAX_RANKS:
            return f"the kernels take 2 to {MAX_RANKS} ranks, not {bootstrap.size}"
        if config.transport == "none":
            return topology.reason or "transport is 'none'"
        if topology.kind == "none" and (obstacle := obstacle_to_hierarchy(topology, config)):
            return f"{topology.reason}, and {obstacle}"
        bootstrap.step("checking workspace_bytes", self._check_workspace_bytes)
        self.plan = pinned_plan(bootstrap, config, topology)
        return self._connect_islands() if topology.kind == "none" else self._connect_peers()

    def _connect_peers(self) -> str:
        bootstrap, config, dispatcher, topology = self.bootstrap, self.config, self.dispatcher, self.topology
        assert topology is not None and dispatcher.launcher is not None
        launcher, test = dispatcher.launcher, SelfTest(bootstrap.rank, dispatcher)
        tests: dict[str, Callable[[], None]] = {}

        def compile_kernels(multicast: bool) -> None:
            names = usable_exchanges(multicast, config.compression != "none", config.deterministic)
            dispatcher.adopt(names, None)
            dispatcher.load(*PLAIN_SIGNATURES, NORM_SIGNATURE)
            launcher.load(SHARD_KERNELS)
            tests.update({name: test.prepare(name) for name in names})

        try:
            bootstrap.step("compiling the kernels", partial(compile_kernels, False))
        except SetupError as error:
            dispatcher.launcher = None
            return str(error)
        if not any(
            map(
                self._try_transport,
                transports_for(topology) if config.transport == "auto" else [config.transport],
            )
        ):
            return "; ".join(self.refused.values())
        assert self.workspace is not None
        admitted = dispatcher.admitted
        if topology.multicast and config.multicast:
            try:
                self.workspace.add_multicast()
                bootstrap.step("compiling the multicast kernels", partial(compile_kernels, True))
                admitted = dispatcher.admitted
            except SetupError as error:
                self.refused["multicast"] = str(error)
            dispatcher.adopt(admitted, None)
            self._start_afresh()
        dispatcher.adopt(tuple(name for name in admitted if self._passes(name, tests[name])), None)
        if self.workspace.multicast_address and not any(
            EXCHANGES[name].multicasts for name in dispatcher.admitted
        ):
            # A switch has few of these, and waking would have to make it again.
            bootstrap.step("releasing the multicast object", self.workspace.drop_multicast)
            self._start_afresh()
        if not dispatcher.admitted:
            self._drop_workspace()
            return "; ".join(self.refused.values())
        if SHARD_STRATEGY in dispatcher.admitted:
            self._admit_shards(test)
        # Only what tpfuse allocates can be shared between hosts.
        if config.register_graph_buffers and topology.hosts == 1:
            self._open_registry()
        return ""

    def _admit_shards(self, test: SelfTest) -> None:
        name = "all_gather and reduce_scatter"
        self.shards.admit(True)
        try:
            run = self.bootstrap.step(f"compiling {name}", partial(test.prepare_shards, self.shards))
        except SetupError as error:
            self.refused[name] = str(error)
        self.shards.admit(name not in self.refused and self._passes(name, run))

    def _connect_islands(self) -> str:
        bootstrap, dispatcher = self.bootstrap, self.dispatcher
        assert self.topology is not None

        def prepare() -> Callable[[], None]:
            dispatcher.load(NORM_SIGNATURE)
            return SelfTest(bootstrap.rank, dispatcher).prepare(HIERARCHICAL)

        def test() -> None:
            run()
            islands.inner._handshake()

        with ExitStack() as owned:
            try:
                islands = Islands(bootstrap, self.topology, self.config, dispatcher, Endpoint)
                owned.callback(islands.close)
                dispatcher.hierarchy = islands.hierarchy
                dispatcher.adopt((HIERARCHICAL,), None)
                run = bootstrap.step("compiling the kernels", prepare)
                bootstrap.step(f"the self-test of {HIERARCHICAL}", test)
            except SetupError as error:
                dispatcher.hierarchy = None
                return f"{self.topology.reason}, and {error}"
            owned.pop_all()
        self.islands = islands
        self.attach(islands)
        return ""

    def _passes(self, name: str, test: Callable[[], None]) -> bool:
        try:
            self.bootstrap.step(f"the self-test of {name}", test)
        except SetupError as error:
            self.refused[name] = str(error)
            self._start_afresh()
        return name not in self.refused

    def _check_workspace_bytes(self) -> None:
        assert self.topology is not None
        ranks = len(self.topology.islands[0])
        if self.config.workspace_bytes < (least := ranks * _LEAST_BYTES_A_RANK):
            raise ValueError(f"{ranks} ranks need a workspace_bytes of {least >> 10} KiB or more")
        self._require_room("workspace_bytes", self.config.workspace_bytes)

    def _require_room(self, what: str, wanted: int) -> None:
        if wanted > (free := self.driver.free_bytes()):
            raise MemoryError(
                f"{what} is {wanted >> 20} MiB, but the GPU has {free >> 20} MiB of free memory"
            )

    def _try_transport(self, transport: str) -> bool:
        try:
            if transport == "ipc" and self.bootstrap.size > LISTED_RANKS:
                raise SetupError(
                    f"CUDA IPC cannot map more than {LISTED_RANKS} workspaces as the kernels need"
                )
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
        if self.islands is not None:
            self.islands.inner._start_afresh()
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

    def _open_registry(self) -> None:
        def open_registry() -> GraphRegistry:
            registry = GraphRegistry(self.bootstrap, self.driver)
            self._owned.callback(registry.close)
            return registry

        try:
            self.graphs.registry = self.bootstrap.step("allocating the graph table", open_registry)
        except SetupError as error:
            self.refused["graph registration"] = str(error)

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
            self._connected._handshake,
            self.set_timeout,
            self._require_room,
        )

    def tune(self, thorough: bool = False, progress: Progress | None = None) -> Plan:
        """Collective. Time the strategies here and now."""
        if self.fallback_reason or self.config.emulate:
            raise SetupError(
                f"there is nothing to time: {self.fallback_reason or 'the emulator says nothing of speed'}"
            )
        return self._planner().tune(thorough, progress)

    def symmetric(self) -> SymmetricInputs:
        if self.workspace is None:
            why = self.fallback_reason or (self.topology and self.topology.reason)
            raise Unsupported(f"symmetric memory needs ranks that all reach each other's memory, but {why}")
        if self._symmetric is None:
            memory = SymmetricMemory(self.bootstrap, self.driver, self.dispatcher.device, self.transport)
            self._owned.callback(memory.close)
            self._symmetric = self.dispatcher.symmetric = SymmetricInputs(memory)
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
