"""Finding the transport and the strategies that work on a group. Every step ends in a vote."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from engine_plugin.errors import SetupError
from engine_plugin.kernels._abi import LISTED_RANKS, MAX_RANKS
from engine_plugin.kernels._channel import HandshakeSpec
from engine_plugin.memory._registration import GraphRegistry
from engine_plugin.memory._sharing import require_permitted
from engine_plugin.memory._workspace import Workspace, transports_for
from engine_plugin.strategies._exchanges import EXCHANGES, HIERARCHICAL, SHARD_STRATEGY, usable_exchanges
from engine_plugin.strategies._islands import Islands, obstacle_to_hierarchy
from engine_plugin.strategies._planner import pinned_plan
from engine_plugin.strategies._selftest import PLAIN_SIGNATURES, RAGGED_SIGNATURE, SelfTest, Test
from engine_plugin.strategies._shard_kernel import shard_specs

if TYPE_CHECKING:
    from engine_plugin.strategies._endpoint import Endpoint

# A workspace holds flags for each rank, and four buffers with a row from each.
LEAST_BYTES_PER_RANK = 128 << 10


class Admission:
    """Takes an endpoint whose device is open, and leaves in it what passed and why the rest did not."""

    def __init__(self, endpoint: "Endpoint") -> None:
        assert endpoint.topology is not None
        self._endpoint, self._topology = endpoint, endpoint.topology
        self._bootstrap, self._config = endpoint.bootstrap, endpoint.config
        self._dispatcher, self._refused = endpoint.dispatcher, endpoint.refused

    def run(self) -> str:
        """Get as far as admitted strategies. Returns why there are none, if so."""
        bootstrap, config, topology = self._bootstrap, self._config, self._topology
        if bootstrap.size == 1 or max(map(len, topology.islands)) > MAX_RANKS:
            return f"the kernels take 2 to {MAX_RANKS} ranks, not {bootstrap.size}"
        if config.transport == "none":
            return topology.reason or "transport is 'none'"
        if topology.kind == "none" and (obstacle := obstacle_to_hierarchy(topology, config)):
            return f"{topology.reason}, and {obstacle}"
        bootstrap.step("checking workspace_bytes", self._check_workspace_bytes)
        self._endpoint.plan = pinned_plan(bootstrap, config, self._endpoint.paths)
        return self._connect_islands() if topology.kind == "none" else self._connect_peers()

    def _check_workspace_bytes(self) -> None:
        ranks = len(self._topology.islands[0])
        if self._config.workspace_bytes < (least := ranks * LEAST_BYTES_PER_RANK):
            raise ValueError(f"{ranks} ranks need a workspace_bytes of {least >> 10} KiB or more")
        self._endpoint.require_room("workspace_bytes", self._config.workspace_bytes)

    def _connect_peers(self) -> str:
        bootstrap, config, topology = self._bootstrap, self._config, self._topology
        dispatcher = self._dispatcher
        assert dispatcher.launcher is not None
        launcher, test = dispatcher.launcher, SelfTest(bootstrap, dispatcher)
        tests: dict[str, Test] = {}

        def compile_kernels(multicast: bool) -> None:
            names = usable_exchanges(multicast, config.compression != "none", config.deterministic)
            dispatcher.adopt(names, None)
            dispatcher.load(*PLAIN_SIGNATURES, RAGGED_SIGNATURE)
            if launcher.channel.runtime.loads_ahead:
                launcher.channel.runtime.load([*shard_specs(bootstrap.size), HandshakeSpec(bootstrap.size)])
            launcher.channel.runtime.load([HandshakeSpec(bootstrap.size)])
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
            return "; ".join(self._refused.values())
        assert self._endpoint.workspace is not None
        admitted = dispatcher.admitted
        if topology.multicast and config.multicast:
            try:
                # Compiled first, so that the trial's children find the kernels in the cache.
                bootstrap.step("compiling the multicast kernels", partial(compile_kernels, True))
                self._endpoint.workspace.require_bindable()
                self._endpoint.require_trial("multicast", self._endpoint.transport)
                self._endpoint.workspace.add_multicast()
                admitted = dispatcher.admitted
            except SetupError as error:
                self._refused["multicast"] = str(error)
            dispatcher.adopt(admitted, None)
            self._endpoint.start_afresh()
        dispatcher.adopt(tuple(name for name in admitted if self._passes(name, tests[name])), None)
        if self._endpoint.workspace.multicast_address and not any(
            EXCHANGES[name].multicasts for name in dispatcher.admitted
        ):
            # A switch has few of these, and waking would have to make it again.
            bootstrap.step("releasing the multicast object", self._endpoint.workspace.drop_multicast)
            self._endpoint.start_afresh()
        if not dispatcher.admitted:
            self._drop_workspace()
            return "; ".join(self._refused.values())
        if SHARD_STRATEGY in dispatcher.admitted:
            self._admit_shards(test)
        # Only what tpfuse allocates can be shared between hosts.
        if config.register_graph_buffers and topology.hosts == 1:
            self._open_registry()
        return ""

    def _try_transport(self, transport: str) -> bool:
        try:
            if transport == "ipc" and self._bootstrap.size > LISTED_RANKS:
                raise SetupError(
                    f"CUDA IPC cannot map more than {LISTED_RANKS} workspaces as the kernels need"
                )
            if transport == "fabric":
                # Most refusals are for lack of IMEX, and need no child process to find.
                self._bootstrap.step(
                    "fabric workspace: allocate", partial(require_permitted, self._endpoint.driver, "fabric")
                )
                self._endpoint.require_trial("fabric", transport)
            self._endpoint.workspace = Workspace(
                self._bootstrap, self._endpoint.driver, self._config.workspace_bytes, transport
            )
            self._endpoint.owned.callback(self._endpoint.workspace.close)
            self._endpoint.start_afresh()
            self._bootstrap.step(f"{transport} workspace: reaching the peers", self._endpoint.handshake)
        except SetupError as error:
            self._refused[transport] = str(error)
            self._drop_workspace()
        return self._endpoint.workspace is not None

    def _drop_workspace(self) -> None:
        assert self._endpoint.channel is not None
        if self._endpoint.workspace is not None:
            self._endpoint.workspace.close()
        self._endpoint.workspace = None
        self._endpoint.channel.restart()

    def _admit_shards(self, test: SelfTest) -> None:
        name = "all_gather and reduce_scatter"
        self._endpoint.shards.admit(True)
        try:
            run = self._bootstrap.step(
                f"compiling {name}", partial(test.prepare_shards, self._endpoint.shards)
            )
        except SetupError as error:
            self._refused[name] = str(error)
        self._endpoint.shards.admit(name not in self._refused and self._passes(name, run))

    def _passes(self, name: str, test: Test) -> bool:
        try:
            test(f"the self-test of {name}")
        except SetupError as error:
            self._refused[name] = str(error)
            self._endpoint.start_afresh()
        return name not in self._refused

    def _open_registry(self) -> None:
        def open_registry() -> GraphRegistry:
            registry = GraphRegistry(self._bootstrap, self._endpoint.driver)
            self._endpoint.owned.callback(registry.close)
            return registry

        try:
            self._endpoint.graphs.registry = self._bootstrap.step("allocating the graph table", open_registry)
        except SetupError as error:
            self._refused["graph registration"] = str(error)

    def _connect_islands(self) -> str:
        bootstrap, dispatcher = self._bootstrap, self._dispatcher

        def prepare() -> Test:
            dispatcher.load(RAGGED_SIGNATURE)
            return SelfTest(bootstrap, dispatcher).prepare(HIERARCHICAL)

        with ExitStack() as owned:
            try:
                open_island = partial(type(self._endpoint), turned_off=self._endpoint.paths.turned_off)
                islands = Islands(bootstrap, self._topology, self._config, dispatcher, open_island)
                owned.callback(islands.close)
                dispatcher.hierarchy = islands.hierarchy
                dispatcher.adopt((HIERARCHICAL,), None)
                name = f"the self-test of {HIERARCHICAL}"
                bootstrap.step("compiling the kernels", prepare)(name)
                bootstrap.step(name, islands.inner.handshake)
            except SetupError as error:
                dispatcher.hierarchy = None
                return f"{self._topology.reason}, and {error}"
            owned.pop_all()
        self._endpoint.islands = islands
        self._endpoint.attach(islands)
        return ""
