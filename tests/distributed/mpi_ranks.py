"""What each of the three processes of test_mpi.py runs under mpiexec."""

import os
import socket
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI

from engine_plugin import Communicator, Config
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._groups import subgroup
from engine_plugin.distributed._mpi import is_mpi_communicator, process_groups
from engine_plugin.distributed._topology import survey
from engine_plugin.emulator._pretend import VARIABLE, pretence
from engine_plugin.errors import SetupError
from engine_plugin.runtime._backend import Backend
from engine_plugin.runtime._device import open_driver
from tests.memory.test_workspace import cycle

WORLD = MPI.COMM_WORLD
GPUS = torch.cuda.device_count()
DEVICE = torch.device("cuda", WORLD.rank % GPUS) if GPUS else torch.device("cpu")


def use(mpi_comm):
    members = mpi_comm.allgather(WORLD.rank)
    with process_groups(mpi_comm, DEVICE) as owned:
        bootstrap, backend = Bootstrap(owned.group, DEVICE), Backend(owned.group)
        assert bootstrap.gather(WORLD.rank) == members
        assert ("nccl" in dist.get_backend_config(owned.group)) == bool(GPUS)
        # NCCL refuses ranks that share a GPU.
        x = torch.full((5,), 2.0**WORLD.rank, device=DEVICE if len(members) == 1 or GPUS >= 3 else "cpu")
        expected = [sum(2.0**member for member in members)] * 5
        assert backend.all_reduce(x).tolist() == backend.exact_all_reduce(x).tolist() == expected
        with subgroup(bootstrap, range(bootstrap.size)[::-1], DEVICE) as reverse:
            assert Bootstrap(reverse.group, DEVICE).gather(WORLD.rank) == members[::-1]
        driver = open_driver(DEVICE)
        cycle(bootstrap, driver, "vmm")
        with mock.patch.dict(os.environ, {VARIABLE: "ranks_per_host=2"}):
            driver.facts = pretence().claimed(driver.facts)
            hosts = survey(bootstrap, driver).topology().hosts
        driver.close()
    return hosts


def communicate():
    # NCCL refuses ranks that share a GPU, and then only the kernels serve.
    config = Config(emulate=not GPUS, tune=False, workspace_bytes="4MiB")
    with Communicator(WORLD, DEVICE, config) as comm:
        total = comm.all_reduce(torch.full((8,), 2.0**WORLD.rank, dtype=torch.bfloat16, device=DEVICE))
        comm.check()
        assert total.tolist() == [7] * 8 and comm.stats()["strategies"]["one_shot_push"]["calls"] == 1


def be_refused(part):
    assert is_mpi_communicator(WORLD) and not is_mpi_communicator(None)
    with pytest.raises(TypeError, match="expected an mpi4py communicator, got str"):
        process_groups("world", DEVICE)
    with pytest.raises(ValueError, match="communicator is null"):
        process_groups(MPI.COMM_NULL, DEVICE)
    with pytest.raises(ValueError, match="got an intercommunicator"):
        process_groups(part.Create_intercomm(0, WORLD, 2 if WORLD.rank == 1 else 1), DEVICE)
    with pytest.raises(SetupError, match="the type is 'cpu' on ranks 0, 2 and 'cuda' on rank 1"):
        process_groups(WORLD, torch.device("cuda" if WORLD.rank == 1 else "cpu"))
    with (
        mock.patch.object(socket, "create_server", side_effect=OSError("no ports")),
        pytest.raises(SetupError, match="opening a store failed on rank 0: OSError: no ports"),
    ):
        process_groups(WORLD, DEVICE)


def main(store_path):
    part = WORLD.Split(WORLD.rank % 2, -WORLD.rank)
    be_refused(part)
    assert use(WORLD) == 2
    use(part)
    communicate()
    assert not dist.is_initialized()

    dist.init_process_group("gloo", f"file://{store_path}", rank=2 - WORLD.rank, world_size=3)
    use(part)
    assert Bootstrap(dist.new_group(), DEVICE).gather(WORLD.rank) == [2, 1, 0]
    dist.destroy_process_group()
    if finished := WORLD.gather(WORLD.rank):
        print("finished:", finished)


if __name__ == "__main__":
    main(sys.argv[1])
