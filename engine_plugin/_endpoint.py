"""All that one rank of a communicator owns: its connection, its plan and its collectives."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import torch

from engine_plugin._version import __version__
from engine_plugin.collectives._algorithms import BACKEND, HIERARCHICAL, SHARD_STRATEGY, STRATEGIES
from engine_plugin.collectives._candidates import SHARDS, AllCandidates
from engine_plugin.collectives._context import Context
from engine_plugin.collectives.all_reduce._dispatcher import Dispatcher
from engine_plugin.collectives.all_reduce._selftest import PLAIN_SIGNATURES
from engine_plugin.collectives.all_reduce._symmetric import SymmetricInputs
from engine_plugin.collectives.gather_scatter._dispatcher import Shards
from engine_plugin.config import Config
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.errors import CollectiveError, SetupError, Unsupported
from engine_plugin.jit._sources import source_hash
from engine_plugin.memory._symmetric import SymmetricMemory
from engine_plugin.runtime._backend import Backend
from engine_plugin.runtime._connect import Connection, Fallback, connect
from engine_plugin.runtime._graphs import Graphs
from engine_plugin.runtime._peer_link import PeerLink
from engine_plugin.tuning._plan import Plan
from engine_plugin.tuning._planner import Planner
from engine_plugin.tuning._stopwatch import stopwatch_for
from engine_plugin.tuning._tuner import Progress

_log = logging.getLogger("tpfuse")


class Companion(Protocol):
    """The owner of a second peer link, such as Ulysses, which the communicator's methods also cover."""

    @property
    def was_captured(self) -> bool: ...
    def failure(self) -> CollectiveError | None: ...
    def set_timeout(self, seconds: float) -> None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None: ...


class Endpoint:
    """Construction is collective. If it raises, it does so on every rank, and holds nothing."""

    plan: Plan | None  # None in a fallback

    def __init__(self, bootstrap: Bootstrap, device: torch.device, config: Config, backend: Backend) -> None:
        self.bootstrap, self._device, self._config, self._backend = bootstrap, device, config, backend
        self._symmetric: SymmetricInputs | None = None
        self._companions: list[Companion] = []
        with ExitStack() as owned:
            with bootstrap.section():
                self._require_agreement()
                found = self.connection = connect(bootstrap, device, config, backend, AllCandidates)
                owned.push(found.resources)
                self.refused = dict(found.refused)
                self.plan, self.plan_origin = (
                    self._choose_plan(found) if isinstance(found, Connection) else (None, "")
                )
                self.dispatcher = self._new_dispatcher(self.plan)
                self.context, self.launcher = self.dispatcher.context, self.dispatcher.context.launcher
                has_shards = isinstance(found, Connection) and {SHARDS, SHARD_STRATEGY} <= {*found.admitted}
                self.shards = Shards(self.context, self.launcher if has_shards else None, bootstrap.size)
                self.set_timeout(config.timeout_s)
            self._owned = owned.pop_all()
        self._log_warnings()

    def _require_agreement(self) -> None:
        config = self._config
        versions = {"version": __version__, "kernel source": source_hash(), "device type": self._device.type}
        options = config.model_dump(exclude={"plan", "cache_dir"}) | {
            "whether a plan is set": config.plan is not None
        }
        self.bootstrap.agree("their tpfuse and its options", versions | options)

    def _choose_plan(self, connection: Connection) -> tuple[Plan, str]:
        bootstrap, backend = self.bootstrap, self._backend
        if backend.capturable:
            # NCCL connects at its first call, which must not fall inside a capture.
            try:
                ones = partial(torch.ones, 8, dtype=torch.bfloat16, device=self._device)
                message = bootstrap.step("making a message", ones)
                bootstrap.step("trying the backend", partial(backend.all_reduce, message))
            except SetupError as error:
                self.refused[BACKEND] = str(error)
        # The tuner has a dispatcher of its own, so that its calls are not among the user's statistics.
        chosen = self._planner(connection, self._new_dispatcher(None)).choose(self.refused)
        self._on_link("resetting", PeerLink.reset)
        connection.link.runtime.was_captured = False  # the tuner's graphs are gone
        return chosen

    def _new_dispatcher(self, plan: Plan | None) -> Dispatcher:
        found, config, backend = self.connection, self._config, self._backend
        if isinstance(found, Fallback):
            return Dispatcher(Context(self._device, config, backend, found.launcher))
        admitted = tuple(name for name in STRATEGIES if name in found.admitted)
        # A backend that cannot be captured is gloo, which goes through the host.
        competes = backend.capturable and not config.deterministic and BACKEND not in self.refused
        graphs = Graphs(found.registry, found.link.runtime.synchronize)
        context = Context(self._device, config, backend, found.link, admitted, plan, competes, graphs)
        dispatcher = Dispatcher(context, found.between_islands)
        dispatcher.load(*PLAIN_SIGNATURES)
        return dispatcher

    def _planner(self, connection: Connection, dispatcher: Dispatcher) -> Planner:
        return Planner(self.bootstrap, connection, dispatcher, stopwatch_for(self._device))

    def _log_warnings(self) -> None:
        found = self.connection
        if self.bootstrap.rank != 0 or self.bootstrap.size == 1:
            return
        reason = found.reason if isinstance(found, Fallback) else ""
        turned_off = found.paths.turned_off.values() if found.paths else ()
        for line in (*(f"tpfuse: {why}" for why in turned_off if why not in reason), *found.warnings):
            _log.warning("%s", line)
        if reason:
            _log.warning("tpfuse leaves every allreduce to the backend: %s", reason)

    def whole_group(self) -> Connection | str:
        """The connection if its link joins all the ranks, and otherwise why not."""
        found = self.connection
        if isinstance(found, Fallback):
            return found.reason
        return found if found.between_islands is None else found.paths.topology.reason

    @property
    def was_captured(self) -> bool:
        """Whether a graph may hold addresses of this endpoint's."""
        return self.context.was_captured or any(each.was_captured for each in self._companions)

    def attach(self, companion: Companion) -> None:
        self._companions.append(companion)
        self._owned.callback(companion.close)

    def failure(self) -> CollectiveError | None:
        """Reads only host memory."""
        # Every call asks, so this is kept quick.
        if self.launcher is not None and self.launcher.status.failure:
            return self.launcher.failure()
        for companion in self._companions:
            if failure := companion.failure():
                return failure
        return None

    def synchronize(self) -> None:
        if self.launcher is not None:
            self.launcher.runtime.synchronize()

    def set_timeout(self, seconds: float) -> None:
        for each in filter(None, (self.launcher, *self._companions)):
            each.set_timeout(seconds)

    def tune(self, thorough: bool = False, progress: Progress | None = None) -> Plan:
        """Collective. Time the strategies here and now."""
        if isinstance(self.connection, Fallback):
            raise SetupError(f"there is nothing to time: {self.connection.reason}")
        with self.bootstrap.section():
            return self._planner(self.connection, self.dispatcher).tune(thorough, progress)

    def symmetric(self) -> SymmetricInputs:
        if isinstance(found := self.whole_group(), str):
            raise Unsupported(f"symmetric memory needs ranks that all reach each other's memory, but {found}")
        if self._symmetric is None:
            memory = SymmetricMemory(
                self.bootstrap, found.link.driver, self._device, found.link.workspace.transport
            )
            self._owned.callback(memory.close)
            self._symmetric = self.dispatcher.symmetric = SymmetricInputs(self.bootstrap, memory)
        return self._symmetric

    def traffic(self) -> dict[str, tuple[int, int]]:
        """Each admitted strategy's calls and bytes."""
        counts = {} if self.launcher is None else self.launcher.counts()
        # A hierarchical call is counted by its scatter.
        return {
            name: counts[SHARD_STRATEGY if name == HIERARCHICAL else name] for name in self.context.admitted
        }

    def suspend(self) -> None:
        """Collective. Graph buffers are let go too, since what is mapped at their addresses may change."""
        with self.bootstrap.section():
            self.context.graphs.release_all()
            for companion in self._companions:
                companion.suspend()
            self._on_link("suspending", PeerLink.suspend)

    def resume(self) -> None:
        with self.bootstrap.section():
            for companion in self._companions:
                companion.resume()
            self._on_link("resuming", PeerLink.resume)

    def _on_link(self, doing: str, collective: Callable[[PeerLink], None]) -> None:
        """An island's votes reach only that island, so the whole group then votes on their outcomes."""
        if isinstance(found := self.connection, Fallback):
            return
        if found.between_islands is None:
            collective(found.link)
        else:
            self.bootstrap.step(f"{doing} each island", partial(collective, found.link))

    def close(self) -> None:
        """Needs no peer. Those that still run learn of it at their next call, well before its deadline."""
        with self._owned:
            self._owned.callback(self.context.graphs.close)
            if isinstance(self.connection, Connection):
                self.connection.link.finish()
            else:
                self.synchronize()
