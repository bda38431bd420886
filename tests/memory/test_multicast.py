"""Multicast addresses: set-up, faults, sleep, and what the emulated driver insists on."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._topology import survey
from engine_plugin.emulator._driver import HostDriver
from engine_plugin.emulator._memory import live_resources
from engine_plugin.emulator._multicast import multicast_ranges
from engine_plugin.emulator._pretend import VARIABLE
from engine_plugin.errors import SetupError
from engine_plugin.memory import _multicast
from engine_plugin.memory._driver import DriverError
from engine_plugin.memory._multicast import Multicast
from engine_plugin.memory._workspace import Workspace
from tests.memory.test_workspace import assert_shared
from tests.support.rig import MIB, emulator_only, flat, held, open_files, protection_at, refuse, rig

MACHINES = {"vmm": "multicast", "fabric": "multicast,fabric,ranks_per_host=2"}
# As a chunk it would take 6 MiB, which the emulator refuses to bind.
SIZE, STRIDE = 5 * MIB, 8 * MIB


def assert_multicast(bootstrap, driver, workspace, salt=0):
    assert multicast_ranges() == [(workspace.multicast_address, STRIDE, workspace.addresses)]
    assert_shared(bootstrap, driver, workspace, salt)


def add_drop_and_close(ctx, transport):
    with rig(ctx, MACHINES[transport]) as (bootstrap, driver), flat(ctx, driver):
        workspace = Workspace(bootstrap, driver, SIZE, transport)
        unicast = held(driver)
        for finish in (workspace.drop_multicast, workspace.close):
            assert (workspace.multicast_address, multicast_ranges(), held(driver)) == (0, [], unicast)
            workspace.add_multicast()
            workspace.add_multicast()
            assert_multicast(bootstrap, driver, workspace)
            assert workspace.multicast_address % (32 * MIB) == 0
            assert protection_at(workspace.multicast_address) == "---"
            finish()
        assert (workspace.multicast_address, multicast_ranges()) == (0, [])
        assert driver.calls["create_multicast"] == (2 if ctx.rank == 0 else 0)


@emulator_only
@pytest.mark.parametrize("transport", MACHINES)
@pytest.mark.parametrize("world", [2, 8])
def test_the_address_has_every_block_behind_it(ranks, world, transport):
    ranks.run(world, add_drop_and_close, transport)


def fail_on_one_rank(ctx, transport, culprit, call):
    with rig(ctx, MACHINES[transport]) as (bootstrap, driver):
        workspace = Workspace(bootstrap, driver, SIZE, transport)
        unicast = held(driver)
        if ctx.rank == culprit:
            refuse(ctx.monkeypatch, driver, call)
        with flat(ctx, driver), pytest.raises(SetupError) as failure:
            workspace.add_multicast()
        assert (workspace.multicast_address, held(driver)) == (0, unicast)
        assert_shared(bootstrap, driver, workspace)
        workspace.add_multicast()
        assert_multicast(bootstrap, driver, workspace, salt=100)
        workspace.close()
    return str(failure.value)


@emulator_only
@pytest.mark.parametrize("transport", MACHINES)
@pytest.mark.parametrize(
    ("step", "culprit", "call"),
    [
        ("check", 1, "multicast_granularities"),
        ("reserve", 1, "reserve"),
        ("create", 0, "create_multicast"),
        ("create", 0, "export_{}"),
        ("import", 2, "import_{}"),
        ("add the device", 0, "add_device"),
        ("add the device", 1, "add_device"),
        ("bind", 1, "bind"),
        ("map", 1, "map"),
        ("map", 1, "set_access"),
    ],
)
def test_a_call_that_fails_on_one_rank_gives_one_verdict_and_leaves_the_workspace(
    ranks, transport, step, culprit, call
):
    call = call.format("fabric" if transport == "fabric" else "fd")
    [message] = set(ranks.run(3, fail_on_one_rank, transport, culprit, call))
    assert message.startswith(f"multicast: {step} failed on rank {culprit}: DriverError: {call} refused")


def bind_during_a_stall(ctx, refusals):
    with rig(ctx, "multicast") as (bootstrap, driver):
        ctx.monkeypatch.setattr(_multicast, "RETRY_DELAYS_S", (0, 0))
        workspace, bind, attempts = Workspace(bootstrap, driver, SIZE, "vmm"), driver.bind, []

        def stalling(*args):
            attempts.append(args)
            if ctx.rank == 1 and len(attempts) <= refusals:
                raise DriverError("cuMulticastBindMem: CUDA_ERROR_SYSTEM_NOT_READY")
            bind(*args)

        ctx.monkeypatch.setattr(driver, "bind", stalling)
        with suppress(SetupError):
            workspace.add_multicast()
            assert_multicast(bootstrap, driver, workspace)
        outcome = len(attempts), bool(workspace.multicast_address)
        workspace.close()
    return outcome


@emulator_only
@pytest.mark.parametrize(("refusals", "outcome"), [(1, (2, True)), (2, (3, True)), (9, (3, False))])
def test_all_ranks_try_again_after_a_bind_that_fails_for_a_moment(ranks, refusals, outcome):
    assert ranks.run(3, bind_during_a_stall, refusals) == [outcome] * 3


def sleep_and_wake(ctx, transport):
    with rig(ctx, MACHINES[transport]) as (bootstrap, driver), flat(ctx, driver):
        workspace = Workspace(bootstrap, driver, SIZE, transport)
        workspace.add_multicast()
        address = workspace.multicast_address
        for attempt, call in enumerate(["create", "add_device", "bind"]):
            workspace.suspend()
            assert (held(driver), multicast_ranges()) == ({"unreserve": 2}, [])
            if ctx.rank == 1:
                refuse(ctx.monkeypatch, driver, call)
            with pytest.raises(SetupError, match=f"on rank 1: DriverError: {call} refused"):
                workspace.resume()
            assert workspace.suspended and held(driver) == {"unreserve": 2}
            workspace.resume()
            assert workspace.multicast_address == address
            assert_multicast(bootstrap, driver, workspace, salt=50 * attempt)

        workspace.suspend()
        if ctx.rank == 1:
            refuse(ctx.monkeypatch, driver, "unbind")
        workspace.resume()
        with pytest.raises(SetupError, match="suspend failed on rank 1: DriverError: unbind refused"):
            workspace.suspend()
        # The binding goes with the object, whose handles were all released.
        driver.calls["unbind"] += ctx.rank == 1
        assert held(driver) == {"unreserve": 2}
        workspace.close()


@emulator_only
@pytest.mark.parametrize("transport", MACHINES)
def test_the_address_survives_sleep_and_a_failed_waking(ranks, transport):
    ranks.run(3, sleep_and_wake, transport)


def ask_in_vain(ctx, situation):
    with rig(ctx, "multicast") as (bootstrap, driver):
        if situation == "one GPU lacks it" and ctx.rank == 1:
            driver.facts = dataclasses.replace(driver.facts, multicast=False)
        if situation == "one GPU":
            driver.facts = dataclasses.replace(driver.facts, uuid="GPU-shared")
        if situation == "unsuitable blocks":
            refuse(ctx.monkeypatch, driver, "multicast_granularities")
        workspace = Workspace(bootstrap, driver, SIZE, "ipc" if situation == "ipc" else "vmm")
        assert_shared(bootstrap, driver, workspace)
        if situation in ("suspend", "close"):
            getattr(workspace, situation)()
        with flat(ctx, driver), pytest.raises(SetupError) as failure:
            workspace.add_multicast()
        workspace.close()
    return str(failure.value)


@emulator_only
@pytest.mark.parametrize(
    ("world", "situation", "cause"),
    [
        (1, "alone", "needs at least two ranks"),
        (2, "one GPU lacks it", "on rank 1: DriverError: the GPU does not support multicast"),
        (2, "one GPU", "the device was added before"),
        (2, "unsuitable blocks", "cannot be bound in granules of"),
        (2, "ipc", "CUDA IPC cannot be bound"),
        (2, "suspend", "the workspace is suspended"),
        (2, "close", "the workspace is closed"),
    ],
)
def test_a_workspace_that_cannot_have_multicast_says_why(ranks, world, situation, cause):
    [message] = set(ranks.run(world, ask_in_vain, situation))
    assert cause in message


def add_where_claimed(ctx):
    with rig(ctx) as (bootstrap, driver):
        workspace = Workspace(bootstrap, driver, SIZE, "vmm")
        if survey(bootstrap, driver).topology().multicast:
            workspace.add_multicast()
            assert workspace.multicast_address
        else:
            with pytest.raises(SetupError, match="multicast: "):
                workspace.add_multicast()
        assert_shared(bootstrap, driver, workspace)
        workspace.close()


def test_this_machine_gives_multicast_just_if_it_claims_to(ranks):
    ranks.run(2, add_where_claimed)


class ThreadBootstrap(Bootstrap):
    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values


def driver_of_gpu(number):
    driver = HostDriver()
    driver.facts = dataclasses.replace(driver.facts, uuid=f"GPU-{number}")
    return driver


@pytest.mark.parametrize("sharing", ["fd", "fabric"])
def test_seventy_two_ranks(monkeypatch, sharing):
    monkeypatch.setenv(VARIABLE, "multicast,fabric")
    world, before = 72, (live_resources(), open_files())
    values, barrier = [None] * world, threading.Barrier(world, timeout=120)

    def play(rank):
        bootstrap, driver = ThreadBootstrap(rank, values, barrier), driver_of_gpu(rank)
        with ExitStack() as owned:
            chunk, block = driver.create(STRIDE, sharing), driver.reserve(STRIDE)
            owned.callback(driver.release, chunk)
            owned.callback(driver.unreserve, block, STRIDE)
            driver.map(block, STRIDE, chunk)
            owned.callback(driver.unmap, block, STRIDE)
            driver.set_access(block, STRIDE)
            multicast = Multicast(bootstrap, driver, STRIDE, sharing)
            owned.callback(multicast.close)
            multicast.connect(chunk)
            ranges = multicast_ranges() if rank == 0 else None
            bootstrap.barrier()
            return multicast.address, block, ranges

    with ThreadPoolExecutor(world) as threads:
        addresses, blocks, ranges = zip(*threads.map(play, range(world)), strict=True)
    assert sorted(ranges[0]) == [(address, STRIDE, tuple(sorted(blocks))) for address in sorted(addresses)]
    assert live_resources() == before[0] and open_files() <= before[1]


def test_the_emulated_driver_refuses_multicast_calls_out_of_order(monkeypatch):
    def refused(problem, call, *args):
        with pytest.raises(DriverError, match=problem):
            call(*args)

    refused("NOT_SUPPORTED", HostDriver().create_multicast, 2, STRIDE, "fd")
    monkeypatch.setenv(VARIABLE, "multicast,fabric")
    before, (driver, peer, stranger) = live_resources(), map(driver_of_gpu, range(3))
    size, _ = driver.multicast_granularities(2, STRIDE, "fd")
    refused("granules", driver.create_multicast, 2, size // 2, "fd")
    refused("fewer than two", driver.create_multicast, 1, size, "fd")
    team, base = driver.create_multicast(2, size, "fd"), driver.reserve(2 * size, size)
    chunk, peers_chunk, fabric_chunk = (
        driver.create(2 * size),
        peer.create(size),
        driver.create(size, "fabric"),
    )
    refused("not requested", driver.export_fabric, team)
    refused("not requested", driver.export_fd, fabric_chunk)
    refused("not a multicast object", driver.add_device, chunk)
    driver.add_device(team)
    refused("added before", driver.add_device, team)
    refused("would block", driver.bind, team, chunk, size)
    refused("would block", driver.map, base, size, team)
    peer.add_device(team)
    refused("full", stranger.add_device, team)
    refused("not in the team", stranger.bind, team, chunk, size)
    refused("granules", driver.bind, team, chunk, size // 2)
    refused("larger than", driver.bind, team, chunk, 2 * size)
    refused("not this device's", driver.bind, team, peers_chunk, size)
    refused("types differ", driver.bind, team, fabric_chunk, size)
    refused("not what was bound", driver.unbind, team, size)
    driver.bind(team, chunk, size)
    refused("already bound", driver.bind, team, chunk, size)
    refused("granules", driver.map, base + size // 2, size, team)
    driver.map(base, size, team)
    assert multicast_ranges() == []
    driver.set_access(base, size)
    refused("not mapped here", multicast_ranges)
    refused("only multimem", driver.read, base, 4)
    refused("not what was bound", driver.unbind, team, 2 * size)
    driver.unmap(base, size)
    driver.unbind(team, size)
    driver.unreserve(base, 2 * size)
    for handle in (team, chunk, peers_chunk, fabric_chunk):
        driver.release(handle)
    assert live_resources() == before
