"""Tensors that every rank has a segment of, and whose segments every rank can reach."""

import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine_plugin.common._torch import storage_at
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.memory._deferred_free import free_due
from engine_plugin.memory._driver import Driver
from engine_plugin.memory._workspace import Workspace, require_transport

_LEASE = "_tpfuse_lease"  # an attribute of storages, which torch keeps for as long as any view lives


class Location(NamedTuple):
    allocation: int  # counts the calls of `empty` that succeeded, so it is equal on every rank
    offset: int
    addresses: tuple[int, ...]  # of that offset in each rank's segment


@dataclass(eq=False)
class _Allocation:
    number: int
    workspace: Workspace
    addresses: tuple[int, ...]
    size: int
    device: torch.device
    thread: int  # the one that made it
    is_used: bool = True


class _Lease:
    """Every storage over an allocation holds this, so it is finalized when the last user is gone."""

    def __init__(self, memory: "SymmetricMemory", allocation: _Allocation) -> None:
        self.memory, self.allocation = memory, allocation
        weakref.finalize(self, _end_lease, allocation).atexit = False

    def storage(self, rank: int) -> torch.UntypedStorage:
        allocation = self.allocation
        storage = storage_at(allocation.addresses[rank], allocation.size, allocation.device)
        setattr(storage, _LEASE, self)
        return storage


# Finalizers run on any thread and between any two lines, so they take no lock.
_unused: deque[_Allocation] = deque()


def _end_lease(allocation: _Allocation) -> None:
    allocation.is_used = False
    _unused.append(allocation)
    # Another thread, such as one that collects garbage, cannot tell whether the owner is capturing.
    if threading.get_ident() == allocation.thread:
        free_unused()


def free_unused() -> None:
    """Free what lost its last user in a capture or on another thread. In a capture it does nothing."""
    while True:
        try:
            allocation = _unused.popleft()
        except IndexError:
            return
        if _is_capturing(allocation.device):
            _unused.appendleft(allocation)
            return
        _wait_for_kernels(allocation.device)
        allocation.workspace.close(wait_s=0)  # the peers drop their views whenever they like


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _wait_for_kernels(device: torch.device) -> None:
    if device.type == "cuda":
        # The device's own wait can miss a graph that was replayed on a green context's stream.
        torch.cuda.current_stream(device).synchronize()
        torch.cuda.synchronize(device)


class SymmetricMemory:
    """Only `empty` is collective. Tensors may outlive this object, and its driver's `close`."""

    def __init__(self, bootstrap: Bootstrap, driver: Driver, device: torch.device, transport: str) -> None:
        require_transport(transport)
        self._bootstrap, self._driver, self._transport = bootstrap, driver, transport
        self._device = torch.empty(0, device=device).device  # with its index, as its tensors report it
        self._count = 0
        self._is_closed = False
        # This rank's segments by rising address. Replaced whole, so that `locate` needs no lock.
        self._index: tuple[list[int], list[_Allocation]] = ([], [])

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
        """Collective. This rank's segment, not cleared. If it raises, it does so on every rank."""
        if self._is_closed:
            raise RuntimeError("the symmetric memory is closed")
        if _is_capturing(self._device):
            raise RuntimeError("symmetric memory cannot be allocated during a graph capture")
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self._bootstrap.agree("the symmetric tensor", {"shape": sizes, "dtype": dtype})
        layout = _layout(sizes, dtype)
        self._bootstrap.step("freeing unused symmetric memory", free_unused)
        workspace = Workspace(self._bootstrap, self._driver, max(layout.nbytes, 1), self._transport)
        allocation = _Allocation(
            self._count, workspace, workspace.addresses, layout.nbytes, self._device, threading.get_ident()
        )
        self._count += 1
        lease, rank = _Lease(self, allocation), self._bootstrap.rank
        used = [earlier for earlier in self._index[1] if earlier.is_used] + [allocation]
        used.sort(key=lambda each: each.addresses[rank])
        self._index = [each.addresses[rank] for each in used], used
        return _view(lease.storage(rank), layout)

    def peers(self, tensor: Tensor) -> list[Tensor]:
        """The same view of every rank's segment, by rank. Each keeps the memory alive."""
        lease = getattr(tensor.untyped_storage(), _LEASE, None)
        if lease is None or lease.memory is not self:
            raise ValueError("tensor: it is not a view of this group's symmetric memory")
        return [_view(lease.storage(rank), tensor) for rank in range(self._bootstrap.size)]

    def locate(self, address: int, size: int) -> Location | None:
        """Where these bytes are, if they lie wholly in one of this rank's own segments."""
        starts, allocations = self._index
        if (place := bisect_right(starts, address) - 1) < 0:
            return None
        allocation, offset = allocations[place], address - starts[place]
        if not allocation.is_used or offset + size > allocation.size:
            return None
        return Location(allocation.number, offset, tuple([start + offset for start in allocation.addresses]))

    def close(self) -> None:
        """Local, and safe to repeat. Tensors that are still in use stay valid."""
        self._is_closed = True
        self._index = [], []
        free_unused()
        if not _is_capturing(self._device):
            free_due()


def _layout(sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")
    try:
        return torch.empty(sizes, dtype=dtype, device="meta")
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"shape: {sizes} is not the shape of a tensor") from error


def _view(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    blank = torch.empty(0, dtype=like.dtype, device=storage.device)
    return blank.set_(storage, like.storage_offset(), like.shape, like.stride())
