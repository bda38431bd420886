"""Finding the transport and the strategies that work between ranks that reach each other's memory."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from engine_plugin.config import Config
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._topology import Topology
from engine_plugin.errors import SetupError
from engine_plugin.jit._abi import LISTED_RANKS
from engine_plugin.jit._runtime import Runtime
from engine_plugin.memory._sharing import require_permitted
from engine_plugin.memory._workspace import transports_for
from engine_plugin.runtime import _selftest_runner
from engine_plugin.runtime._device import Device
from engine_plugin.runtime._launcher import Launcher
from engine_plugin.runtime._peer_link import PeerLink
from engine_plugin.runtime._selftest_runner import LinkFault, SelfTest

# Compiles some strategies' kernels, and returns their self-tests by name.
Prepare = Callable[[Launcher], Mapping[str, SelfTest]]


class CompileError(SetupError):
    """No kernel can be counted on, not even a local one."""


@dataclass(frozen=True)
class LinkSearch:
    """Every method is collective. What is refused on the way goes into `refused`, with the reason.

    `require_trial(path, transport)` raises `SetupError` unless that path may be tried here.
    """

    bootstrap: Bootstrap
    device: Device
    runtime: Runtime
    config: Config
    sms: int
    strategies: tuple[str, ...]
    require_trial: Callable[[str, str], None]
    needs_staging: Callable[[Topology], bool] = lambda topology: False
    refused: dict[str, str] = field(default_factory=dict)

    def run(
        self, topology: Topology, unicast: Prepare, multicast: Prepare | None
    ) -> tuple[PeerLink, tuple[str, ...]]:
        """A link, and what passed its self-test on it. If nothing did, it raises `SetupError`."""
        # Ahead of any link, so that the children of a trial find the kernels in the cache.
        try:
            self.bootstrap.step("compiling the kernels", partial(self._compile, unicast, topology))
        except SetupError as error:
            raise CompileError(*error.args) from error
        with ExitStack() as undo:
            link = undo.enter_context(closing(self._first_link(topology)))
            multicast_tests = {} if multicast is None else self._add_multicast(link, multicast)
            tests = {
                **self.bootstrap.step("preparing the self-test", partial(unicast, link)),
                **multicast_tests,
            }
            admitted = tuple(name for name, test in tests.items() if self._passes(link, name, test))
            if link.workspace.multicast_address and multicast_tests.keys().isdisjoint(admitted):
                link.drop_multicast()  # NVSwitch has room for few objects, and a resume would remake it
            # Where allreduce strategies were tried, the gathers alone do not make a link worth keeping.
            if not any(name in admitted for name in tests.keys() & self.strategies or tests):
                raise LinkFault("; ".join(self.refused.values()))
            undo.pop_all()
        return link, admitted

    def local_launcher(self, in_host_memory: bool = False) -> Launcher:
        """Not collective."""
        rank, world, size = self.bootstrap.rank, self.bootstrap.size, self.config.workspace_bytes
        driver = self.device.driver
        return Launcher(driver, self.runtime, rank, world, self.sms, size, self.strategies, in_host_memory)

    def _compile(self, prepare: Prepare, topology: Topology) -> None:
        with closing(self.local_launcher(topology.in_host_memory)) as launcher:
            prepare(launcher)

    def _first_link(self, topology: Topology) -> PeerLink:
        bootstrap, config, driver = self.bootstrap, self.config, self.device.driver
        has_fault = False
        for transport in transports_for(topology) if config.transport == "auto" else [config.transport]:
            try:
                if transport == "ipc" and bootstrap.size > LISTED_RANKS:
                    raise SetupError(
                        f"CUDA IPC cannot map more than {LISTED_RANKS} workspaces as the kernels need"
                    )
                if transport == "fabric":
                    # Most refusals are for lack of IMEX, and need no child process to find.
                    bootstrap.step("fabric workspace: allocate", partial(require_permitted, driver, "fabric"))
                    self.require_trial("fabric", transport)
                if transport == "host" and config.transport == "auto":  # It has not run between two GPUs.
                    self.require_trial("host", transport)
                size, stages = config.workspace_bytes, self.needs_staging(topology)
                return PeerLink(
                    bootstrap, driver, self.runtime, self.sms, size, transport, self.strategies, stages
                )
            except SetupError as error:
                self.refused[transport] = str(error)
                has_fault |= isinstance(error, LinkFault)
        raise (LinkFault if has_fault else SetupError)("; ".join(self.refused.values()))

    def _add_multicast(self, link: PeerLink, prepare: Prepare) -> Mapping[str, SelfTest]:
        try:
            link.workspace.require_bindable()
            self.bootstrap.step("compiling the multicast kernels", partial(prepare, link))
            self.require_trial("multicast", link.workspace.transport)
            link.add_multicast()
            return self.bootstrap.step("preparing the multicast self-test", partial(prepare, link))
        except SetupError as error:
            self.refused["multicast"] = str(error)
            return {}

    def _passes(self, link: PeerLink, name: str, test: SelfTest) -> bool:
        try:
            _selftest_runner.run(self.bootstrap, link, self.device.torch_device, name, test)
        except SetupError as error:
            self.refused[name] = str(error)
            link.reset()
        return name not in self.refused
