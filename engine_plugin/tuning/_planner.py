"""Where a group's plan comes from: the user's file, the cache, the tuner, or configs/."""

from contextlib import suppress
from functools import partial

import yaml

from engine_plugin._version import __version__
from engine_plugin.collectives._algorithms import BACKEND, COMPRESSED
from engine_plugin.collectives.all_reduce._dispatcher import Dispatcher
from engine_plugin.common._cache import key_of
from engine_plugin.config import Config
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.errors import SetupError
from engine_plugin.jit._sources import source_hash
from engine_plugin.runtime._connect import Connection
from engine_plugin.runtime._paths import Paths
from engine_plugin.tuning import _tuner
from engine_plugin.tuning._examples import Examples
from engine_plugin.tuning._plan import FORMAT, Plan, place_of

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


class Planner:
    """Every method is collective. `make_stopwatch` is None if nothing can be timed."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        connection: Connection,
        dispatcher: Dispatcher,
        make_stopwatch: _tuner.MakeStopwatch | None,
    ) -> None:
        self._bootstrap, self._connection, self._link = bootstrap, connection, connection.link
        self._dispatcher, self._context, self._make_stopwatch = dispatcher, dispatcher.context, make_stopwatch
        self._place = place_of(connection.paths.topology)

    def choose(self, refused: dict[str, str]) -> tuple[Plan, str]:
        """The plan and its origin. What went wrong on the way is added to `refused`."""
        config = self._context.config
        if pinned := pinned_plan(self._bootstrap, config, self._connection.paths):
            return pinned, "pinned"
        if config.tune and self._make_stopwatch is not None:
            try:
                if plan := self._tuned_plan():
                    return plan, "tuned"
            except SetupError as error:
                refused["tuning"] = str(error)
        return Plan.built_in(self._bootstrap.size, self._place), "built-in"

    def tune(self, thorough: bool = False, progress: _tuner.Progress | None = None) -> Plan:
        """Time the strategies here and now."""
        if self._make_stopwatch is None:
            raise SetupError("there is nothing to time: the emulator says nothing of speed")
        bootstrap, link, require_room = self._bootstrap, self._link, self._connection.device.require_room
        # A rank that ran out of memory halfway would leave the others waiting in the backend.
        bootstrap.step("tuning", partial(require_room, "its scratch memory", _tuner.scratch_bytes(thorough)))
        examples = Examples(self._dispatcher, bootstrap.size)
        bootstrap.step("compiling for the tuner", examples.load)
        timeout_s = link.timeout_s
        link.set_timeout(_TUNING_TIMEOUT_S)
        stopwatch = self._make_stopwatch(self._dispatcher, examples, 15 if thorough else 5)
        plan = _tuner.tune(bootstrap, stopwatch, self._contenders(), self._place, thorough, progress)
        bootstrap.step("checking the tuner's calls", link.handshake)
        link.set_timeout(timeout_s)
        return plan

    def _tuned_plan(self) -> Plan | None:
        """Rank 0's cached plan for this machine, or a new one."""
        bootstrap, context, link = self._bootstrap, self._context, self._link
        options = context.config.model_dump(include={"workspace_bytes", "dependent_launch"})
        backend = context.backend.identity() if context.backend_competes else None
        machine = self._connection.paths.topology, bootstrap.size, link.sms, link.workspace.transport
        key = key_of(__version__, source_hash(), *machine, self._contenders(), options, backend)
        name = f"plan-v{FORMAT}-{key}"
        cache = self._connection.device.cache("plans")
        if (text := bootstrap.gather(cache.read(name) if bootstrap.rank == 0 else None)[0]) is not None:
            return Plan.from_values(yaml.safe_load(text), bootstrap.size, self._place, name)
        if (
            min(bootstrap.exchange("timing a handshake", partial(link.handshake, 32)))
            > _SLOWEST_TUNABLE_HANDSHAKE_S
        ):
            return None
        plan = self.tune()
        if bootstrap.rank == 0:
            cache.write(name, plan.to_yaml().encode())
        return plan

    def _contenders(self) -> dict[str, tuple[str, ...]]:
        context = self._context
        # The user has said which sizes to compress.
        names = (
            tuple(name for name in context.admitted if name != COMPRESSED)
            + (BACKEND,) * context.backend_competes
        )
        return {"eager": names, "graph": names, "registered": names if context.graphs.registry else ()}
