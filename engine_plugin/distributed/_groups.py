"""Process groups of our own making. Unlike torch's `new_group`, they need nothing from other processes."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from engine_plugin.common._torch import (
    GroupBackend,
    PrefixStore,
    Store,
    add_backend,
    group_backends,
    register_group,
    unregister_group,
)
from engine_plugin.distributed._bootstrap import Bootstrap

Backends = Mapping[str, str]  # by device type, as in {"cpu": "gloo", "cuda": "nccl"}

_SHUTDOWN_WAIT_S = 3.0


class OwnedGroup:
    """Construction waits for all the members. NCCL connects later, at the group's first call on a GPU.

    `job_ranks` has each member's rank in its default group, or any number if it has none.
    """

    def __init__(
        self, store: Store, rank: int, job_ranks: Sequence[int], backends: Backends, device: torch.device
    ) -> None:
        size, name = len(job_ranks), f"tpfuse-{secrets.token_hex(4)}"
        group = dist.ProcessGroup(store, rank, size)
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            # In one order on every member, since gloo connects at once. NCCL comes last, to be the default.
            for kind in sorted(set(backends.values())):
                backend = _new_backend(kind, PrefixStore(kind, store), rank, size)
                add_backend(group, kind, backend, [each for each in backends if backends[each] == kind])
        config = ",".join(f"{device_type}:{kind}" for device_type, kind in sorted(backends.items()))
        ranks = {job_rank: member for member, job_rank in enumerate(job_ranks)}
        register_group(group, name, store, config, ranks | {job_ranks[rank]: rank})
        self._group: dist.ProcessGroup | None = group

    @property
    def group(self) -> dist.ProcessGroup:
        if self._group is None:
            raise RuntimeError("the process group is closed")
        return self._group

    def close(self) -> None:
        """Safe to repeat. The sockets close with the last reference to `group`."""
        group, self._group = self._group, None
        if group is not None:
            unregister_group(group)
            # NCCL waits until every graph that holds one of its calls is gone, and engines free theirs later.
            closer = threading.Thread(target=group.shutdown, name="tpfuse-group-shutdown", daemon=True)
            closer.start()
            closer.join(_SHUTDOWN_WAIT_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _new_backend(kind: str, store: Store, rank: int, size: int) -> GroupBackend:
    if kind == "gloo":
        return c10d.ProcessGroupGloo(store, rank, size, c10d.default_pg_timeout)
    return c10d.ProcessGroupNCCL(store, rank, size, c10d.ProcessGroupNCCL.Options())


def connect(
    votes: Bootstrap, store: Store, members: Sequence[int], backends: Backends, device: torch.device
) -> OwnedGroup:
    """Collective over `votes`, whose ranks `members` names. If it raises, it does so on every rank."""

    def prepare() -> int:
        available = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
        for kind in backends.values():
            if not available.get(kind):
                raise ValueError(
                    f"cannot make a {kind} group: it takes gloo or NCCL, in a torch built with it"
                )
        return dist.get_rank() if dist.is_initialized() else votes.rank

    def join() -> OwnedGroup:
        own_job_ranks = [job_ranks[member] for member in members]
        return undo.enter_context(
            OwnedGroup(store, members.index(votes.rank), own_job_ranks, backends, device)
        )

    job_ranks = votes.exchange("preparing a process group", prepare)
    with ExitStack() as undo:
        owned = votes.step("connecting a process group", join)
        undo.pop_all()
    return owned


def subgroup(
    bootstrap: Bootstrap, members: Sequence[int], device: torch.device, backends: Backends | None = None
) -> OwnedGroup:
    """Collective over the parent only. Each rank names its own part of a partition, by ranks of the parent.

    The order of `members` gives the new ranks. `backends` are by default the parent's.
    """
    parent = bootstrap.group
    requests = bootstrap.exchange("splitting the group", lambda: (tuple(members), secrets.token_hex(16)))
    parts = [part for part, _ in requests]
    _require_partition(parts)
    if backends is None:
        backends = group_backends(parent)
    bootstrap.agree("the subgroups", {"backends": dict(backends)})
    own = parts[bootstrap.rank]
    _, token = requests[own[0]]
    store = PrefixStore(f"tpfuse-{token}", parent.get_group_store())
    return connect(bootstrap, store, own, backends, device)


def _require_partition(parts: Sequence[tuple[int, ...]]) -> None:
    size = len(parts)
    for rank, part in enumerate(parts):
        if rank not in part or len(set(part) & set(range(size))) != len(part):
            raise ValueError(
                f"members: rank {rank} must name itself and ranks below {size}, each once, not {part}"
            )
    for rank, part in enumerate(parts):
        for peer in part:
            if parts[peer] != part:
                raise ValueError(f"members: rank {rank} names {part}, but rank {peer} names {parts[peer]}")
