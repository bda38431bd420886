"""The communicators of the adapter: one for each set of ranks, with a workspace while a mesh needs it."""

import gc
import logging
import weakref
from contextlib import ExitStack
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from engine_plugin.collectives.all_to_all._layout import HeadSplit
from engine_plugin.common._torch import group_named, group_timeout_s
from engine_plugin.communicator import Communicator
from engine_plugin.config import Config
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.engines._steps import serving_timeout_s
from engine_plugin.errors import CollectiveError, CollectiveMismatch
from engine_plugin.runtime._connect import LEAST_BYTES_PER_RANK
from engine_plugin.runtime._device import is_capturing
from engine_plugin.ulysses import Layout, Ulysses
from engine_plugin.ulysses._ulysses import PUSH

_SMALLEST_WORKSPACE = 1 << 20

_log = logging.getLogger("tpfuse")
_Ranks = tuple[int, ...]

active: "Groups | None" = None


class Group:
    """Making one is collective."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, config: Config) -> None:
        self.process_group, self.order = group, dist.get_process_group_ranks(group)
        self.known_lengths: dict[object, tuple[int, ...]] = {}
        limit_s = group_timeout_s(group, device)
        # It makes no allreduce, so it needs no plan for one, and the least workspace that passes set-up.
        changes = {
            "tune": False,
            "plan": None,
            "workspace_bytes": max(_SMALLEST_WORKSPACE, group.size() * LEAST_BYTES_PER_RANK),
            "timeout_s": serving_timeout_s(config, limit_s),
        }
        with ExitStack() as undo:
            self.comm = undo.enter_context(Communicator(group, device, config.model_copy(update=changes)))
            self.ulysses: Ulysses | None = Ulysses(self.comm, _workspace_bytes=config.workspace_bytes)
            undo.pop_all()
        if self.comm.rank == 0:
            strategy = self.ulysses.strategies[0]
            _log.info("tpfuse serves cache-dit's all-to-all on %d ranks by %s", group.size(), strategy)

    @property
    def is_ready(self) -> bool:
        """It is not once its meshes are gone, or its process group has been destroyed."""
        try:
            dist.get_backend(self.process_group)
        except ValueError:
            return False
        return self.ulysses is not None


class Groups:
    """It is `active` inside its `with` block."""

    def __init__(self, config: Config, lengths_repeat: bool) -> None:
        self._config, self._lengths_repeat = config, lengths_repeat
        self._groups: dict[_Ranks, Group] = {}
        self._meshes: dict[int, _Ranks] = {}  # the live ones by id, since meshes compare by value
        self._failure: CollectiveError | None = None  # of a group that has been closed
        self._has_served_or_warned = False

    def __enter__(self) -> Self:
        global active
        active = self
        # Models that were made parallel before now. Later meshes are seen as they are set up.
        for each in gc.get_objects():
            if type(each) is DeviceMesh and getattr(each, "_mesh_dim_names", None) == ("ulysses",):
                self.hold_for(each)
        return self

    def __exit__(self, *_exception: object) -> None:
        global active
        active = None
        self._warn_if_unused()
        with ExitStack() as closing:
            while self._groups:
                closing.callback(self._groups.popitem()[1].comm.close)

    def check(self) -> None:
        self._warn_if_unused()
        if self._failure:
            raise self._failure
        for group in self._groups.values():
            group.comm.check()

    def _warn_if_unused(self) -> None:
        if not self._has_served_or_warned:
            self._has_served_or_warned = True
            _log.warning(
                "tpfuse has served no transfer since enable(): no attention has run with a ulysses_size "
                "above 1, except in CUDA graphs that were captured earlier"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hold_for(self, mesh: DeviceMesh) -> None:
        """Keep the workspace of the mesh's ranks while it lives. Collective if they have had one."""
        if id(mesh) in self._meshes:
            return
        ranks = self._meshes[id(mesh)] = tuple(sorted(mesh.mesh.tolist()))
        weakref.finalize(mesh, self._let_go, id(mesh)).atexit = False
        if group := self._groups.get(ranks):
            # Each rank collects its garbage at a time of its own, so only some may have let go by now.
            everyones = Bootstrap(mesh.get_group(), group.comm.device).gather(group.is_ready)
            if not all(everyones):
                self._close(ranks)

    def _let_go(self, mesh_id: int) -> None:
        ranks = self._meshes.pop(mesh_id)
        if ranks not in list(self._meshes.values()) and (group := self._groups.get(ranks)):
            group.ulysses = None

    def _close(self, ranks: _Ranks) -> None:
        comm = self._groups.pop(ranks).comm
        comm.close()
        self._failure = self._failure or comm._failure()

    def _serving(self, group_name: str, device: torch.device) -> tuple[Group, Ulysses]:
        process_group = group_named(group_name)
        order = dist.get_process_group_ranks(process_group)
        group = self._groups.get(ranks := tuple(sorted(order)))
        if group is None or not group.is_ready or group.order != order:
            if is_capturing(device):
                raise RuntimeError(
                    "a graph cannot capture tpfuse's set-up; run one forward pass before the capture"
                )
            if group is not None:
                self._close(ranks)
            group = self._groups[ranks] = Group(process_group, device, self._config)
            self._has_served_or_warned = True
        assert group.ulysses is not None
        return group, group.ulysses

    def ulysses(self, group_name: str, device: torch.device) -> Ulysses:
        """Collective at the first use of the group's ranks."""
        return self._serving(group_name, device)[1]

    def lengths(
        self, group_name: str, device: torch.device, role: str, shard: Tensor, heads: HeadSplit
    ) -> tuple[int, ...]:
        """Every rank's tokens. The role keeps apart a query and a key whose shapes are equal only here."""
        group, ulysses = self._serving(group_name, device)
        if (key := (role, shard.shape)) in group.known_lengths:
            return group.known_lengths[key]
        if is_capturing(device):
            raise RuntimeError(
                "a graph cannot capture the exchange of lengths, which waits on the host; pass "
                "lengths_repeat=True to tpfuse's enable(), and run these shapes once before the capture"
            )
        if not self._lengths_repeat:
            return ulysses.layout(shard, heads).tokens
        _require_all_to_exchange(group.comm, ulysses)
        lengths = group.known_lengths[key] = ulysses.layout(shard, heads).tokens
        return lengths


def _require_all_to_exchange(comm: Communicator, ulysses: Ulysses) -> None:
    """An empty transfer fails at once against a peer that has skipped the exchange and sends its data."""
    if PUSH not in ulysses.strategies:
        return
    comm.check()
    nothing = (0,) * comm.world_size
    empty = Layout(batch=0, tokens=nothing, heads=nothing, head_size=0, dtype=torch.uint8)
    try:
        ulysses.to_heads(torch.empty(0, 0, 0, 0, dtype=torch.uint8, device=comm.device), empty).wait()
        comm.check()
    except CollectiveMismatch as error:
        raise CollectiveMismatch(
            f"tpfuse: lengths_repeat=True does not hold: rank {comm.rank} has a shard of a new shape, "
            "and a peer has one that it had before. Call enable() without it"
        ) from error


def require_active() -> Groups:
    if active is None:
        raise RuntimeError("this code was traced with tpfuse enabled in cache-dit, and it is disabled now")
    return active
