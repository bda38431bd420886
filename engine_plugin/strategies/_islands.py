"""Setting up the hierarchical strategy, for a group whose ranks do not all reach each other's memory."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from engine_plugin.config import Config
from engine_plugin.errors import CollectiveError, SetupError
from engine_plugin.memory._bootstrap import Bootstrap
from engine_plugin.memory._groups import subgroup
from engine_plugin.memory._topology import Topology
from engine_plugin.strategies._backend import Backend
from engine_plugin.strategies._dispatcher import Dispatcher
from engine_plugin.strategies._exchanges import SHARD_STRATEGY
from engine_plugin.strategies._hierarchy import Hierarchy

if TYPE_CHECKING:
    from engine_plugin.strategies._endpoint import Endpoint

_SHARD_BYTES = 4 << 20  # larger messages go in chunks


def obstacle_to_hierarchy(topology: Topology, config: Config) -> str:
    sizes = sorted({len(island) for island in topology.islands})
    if len(sizes) > 1:
        return f"the islands of peer memory are uneven, with {' or '.join(map(str, sizes))} ranks"
    if sizes == [1]:
        return "no two ranks reach each other's memory"
    return "the hierarchical strategy is not deterministic" * config.deterministic


class Islands:
    """This rank's island, with an endpoint of its own, and its links to the other islands.

    Construction is collective. If it raises, it does so on every rank, and holds nothing.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        topology: Topology,
        config: Config,
        outer: Dispatcher,
        open_endpoint: Callable[..., "Endpoint"],
    ) -> None:
        assert outer.launcher is not None
        island = next(island for island in topology.islands if bootstrap.rank in island)
        partners = [other[island.index(bootstrap.rank)] for other in topology.islands]
        off = {
            "tune": False,
            "plan": None,
            "register_graph_buffers": False,
            "multicast": False,
            "compression": "none",
        }
        config = config.model_copy(update=off | {"max_sms": outer.launcher.sms})

        def connect() -> None:
            self.inner = open_endpoint(
                Bootstrap(inside, outer.device), outer.device, config, Backend(inside), role="island"
            )
            owned.callback(self.inner.close)
            if not self.inner.shards.is_admitted:
                raise SetupError(self.inner.fallback_reason or "; ".join(self.inner.refused.values()))
            launcher = self.inner.dispatcher.launcher
            assert launcher is not None
            launcher.channel.rank_names = island
            self.hierarchy = Hierarchy(launcher, between, outer.device, _SHARD_BYTES)

        with ExitStack() as owned:
            inside = owned.enter_context(subgroup(bootstrap, island, outer.device, {"cpu": "gloo"})).group
            between = owned.enter_context(outer.backend.among(partners, outer.device))
            bootstrap.step("connecting each island", connect)
            self._owned = owned.pop_all()

    def traffic(self) -> tuple[int, int]:
        """Calls and bytes, graph replays included."""
        return self.hierarchy.launcher.channel.counts()[SHARD_STRATEGY]

    def failure(self) -> CollectiveError | None:
        return self.inner.failure()

    def suspend(self) -> None:
        self.inner.suspend()

    def resume(self) -> None:
        self.inner.resume()

    def close(self) -> None:
        self._owned.close()
