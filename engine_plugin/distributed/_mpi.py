"""A torch process group for the ranks of an mpi4py communicator. MPI only introduces them to each other."""

import socket
import sys
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch

from engine_plugin.common._torch import Store, TCPStore
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._groups import OwnedGroup, connect

if TYPE_CHECKING:
    from mpi4py import MPI

Value = TypeVar("Value")

_LOOPBACK = "127.0.0.1"


def is_mpi_communicator(value: object) -> TypeGuard["MPI.Comm"]:
    """Imports nothing, since importing mpi4py starts MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


class _MpiVotes(Bootstrap):
    def __init__(self, mpi_comm: "MPI.Comm") -> None:
        self._mpi_comm = mpi_comm
        self.rank, self.size = mpi_comm.Get_rank(), mpi_comm.Get_size()

    def _all_gather(self, value: Value) -> list[Value]:
        return self._mpi_comm.allgather(value)


def process_groups(mpi_comm: "MPI.Comm", device: torch.device) -> OwnedGroup:
    """Collective. One torch group with the same ranks: gloo for CPU tensors, and NCCL for a GPU's."""
    if not is_mpi_communicator(mpi_comm):
        raise TypeError(f"group: expected an mpi4py communicator, got {type(mpi_comm).__name__}")
    if not mpi_comm:
        raise ValueError("group: the MPI communicator is null: it was freed, or this rank is not in it")
    if mpi_comm.Is_inter():
        raise ValueError("group: expected an MPI intracommunicator, got an intercommunicator")
    votes = _MpiVotes(mpi_comm)
    votes.agree("their devices", {"the type": device.type})
    backends = {"cpu": "gloo", "cuda": "nccl"} if device.type == "cuda" else {"cpu": "gloo"}
    return connect(votes, _open_store(votes), range(votes.size), backends, device)


def _open_store(votes: Bootstrap) -> Store:
    """Rank 0 serves it for the life of the group, since NCCL's ranks rendezvous there at their first call."""
    hostnames = votes.gather(socket.gethostname())
    is_local = len(set(hostnames)) == 1
    host = _LOOPBACK if is_local else hostnames[0]
    server: TCPStore | None = None

    def serve() -> int:
        nonlocal server
        if votes.rank != 0:
            return 0
        # Left to itself the store listens on every interface, which one host has no need of.
        listener = socket.create_server((_LOOPBACK, 0)) if is_local else None
        port, fd = (listener.getsockname()[1], listener.detach()) if listener else (0, None)
        server = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
        return server.port

    port = votes.exchange("opening a store", serve)[0]
    return votes.step(f"reaching rank 0's store at {host}:{port}", lambda: server or TCPStore(host, port))
