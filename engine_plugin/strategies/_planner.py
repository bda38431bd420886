"""Where a group's plan comes from: the user's file, the cache, the tuner, or configs/."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import yaml

from engine_plugin._cache import Cache, key_of
from engine_plugin._version import __version__
from engine_plugin.config import Config
from engine_plugin.errors import SetupError
from engine_plugin.kernels._sources import source_hash
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._topology import Topology
from engine_plugin.strategies import _tuner
from engine_plugin.strategies._dispatcher import Dispatcher
from engine_plugin.strategies._examples import Examples
from engine_plugin.strategies._exchanges import BACKEND, COMPRESSED
from engine_plugin.strategies._graphs import Graphs
from engine_plugin.strategies._paths import Paths
from engine_plugin.strategies._plan import FORMAT, Plan, place_of
from engine_plugin.strategies._stopwatch import GpuStopwatch

_TUNING_TIMEOUT_S = 60.0
# Ranks that share a GPU without MPS take turns of milliseconds, and their timings say nothing.
_SLOWEST_TUNABLE_HANDSHAKE_S = 1e-3


def pinned_plan(bootstrap: Bootstrap, config: Config, paths: Paths) -> Plan | None:
    """Collective."""
    if (path := config.plan) is None:
        return None

    def read() -> Plan:
        if paths.turned_off:
            with suppress(ValueError):
                return Plan.from_file(path, bootstrap.size, place_of(paths.topology))
        # A plan for the machine still serves when the operator has turned one of its paths off.
        return Plan.from_file(path, bootstrap.size, place_of(paths.claimed))

    plan = bootstrap.step("reading the plan", read)
    bootstrap.agree("the plan", {"its hash": plan.hash})
    return plan


@dataclass(frozen=True)
class Planner:
    """For a group whose strategies are admitted. Every method is collective."""

    bootstrap: Bootstrap
    config: Config
    topology: Topology
    dispatcher: Dispatcher
    graphs: Graphs
    transport: str
    cache: Cache
    handshake: Callable[[int], float]
    set_timeout: Callable[[float], None]
    require_room: Callable[[str, int], None]

    def choose(self, pinned: Plan | None, refused: dict[str, str]) -> tuple[Plan, str]:
        """The plan and its origin. What went wrong on the way is added to `refused`."""
        bootstrap, dispatcher = self.bootstrap, self.dispatcher
        if dispatcher.backend.capturable:
            # NCCL connects at its first call, which must not fall inside a capture.
            try:
                ones = partial(torch.ones, 8, dtype=torch.bfloat16, device=dispatcher.device)
                message = bootstrap.step("making a message", ones)
                bootstrap.step("trying the backend", partial(dispatcher.backend.all_reduce, message))
            except SetupError as error:
                refused[BACKEND], dispatcher.backend_competes = str(error), False
        if pinned is not None:
            return pinned, "pinned"
        if self.config.tune and not self.config.emulate:
            try:
                if plan := self._tuned_plan():
                    return plan, "tuned"
            except SetupError as error:
                refused["tuning"] = str(error)
        return Plan.built_in(bootstrap.size, place_of(self.topology)), "built-in"

    def tune(self, thorough: bool = False, progress: _tuner.Progress | None = None) -> Plan:
        """Time the strategies here and now."""
        assert self.dispatcher.launcher is not None
        # A rank that ran out of memory halfway would leave the others waiting in the backend.
        self.bootstrap.step(
            "tuning", partial(self.require_room, "its scratch memory", _tuner.scratch_bytes(thorough))
        )
        examples = Examples(self.dispatcher)
        self.bootstrap.step("compiling for the tuner", examples.load)
        timeout_s = self.dispatcher.launcher.channel.timeout_s
        self.set_timeout(_TUNING_TIMEOUT_S)
        stopwatch = GpuStopwatch(self.dispatcher, self.graphs, examples, rounds=15 if thorough else 5)
        plan = _tuner.tune(
            self.bootstrap, stopwatch, self._contenders(), place_of(self.topology), thorough, progress
        )
        self.bootstrap.step("checking the tuner's calls", partial(self.handshake, 1))
        self.set_timeout(timeout_s)
        return plan

    def _tuned_plan(self) -> Plan | None:
        """Rank 0's cached plan for this machine, or a new one."""
        bootstrap, dispatcher = self.bootstrap, self.dispatcher
        assert dispatcher.launcher is not None
        options = self.config.model_dump(include={"workspace_bytes", "dependent_launch"})
        backend = dispatcher.backend.identity() if dispatcher.backend_competes else None
        facts = (
            __version__,
            source_hash(),
            self.topology,
            bootstrap.size,
            dispatcher.launcher.sms,
            self.transport,
        )
        name = f"plan-v{FORMAT}-{key_of(*facts, self._contenders(), options, backend)}"
        if (text := bootstrap.gather(self.cache.read(name) if bootstrap.rank == 0 else None)[0]) is not None:
            return Plan.from_values(yaml.safe_load(text), bootstrap.size, place_of(self.topology), name)
        if (
            min(bootstrap.exchange("timing a handshake", partial(self.handshake, 32)))
            > _SLOWEST_TUNABLE_HANDSHAKE_S
        ):
            return None
        plan = self.tune()
        if bootstrap.rank == 0:
            self.cache.write(name, plan.to_yaml().encode())
        return plan

    def _contenders(self) -> dict[str, tuple[str, ...]]:
        # The user has said which sizes to compress.
        names = tuple(name for name in self.dispatcher.admitted if name != COMPRESSED)
        names += (BACKEND,) * self.dispatcher.backend_competes
        return {"eager": names, "graph": names, "registered": names if self.graphs.registry else ()}
