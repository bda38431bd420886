"""Workspaces over fabric handles, on pretend hosts."""

import re

import pytest

from engine_plugin.distributed._topology import survey
from engine_plugin.errors import SetupError
from engine_plugin.memory._workspace import Workspace, transports_for
from tests.memory.test_workspace import SIZE, assert_shared, cycle
from tests.support.rig import MIB, emulator_only, flat, held, refuse, rig

RACK = "ranks_per_host=2,fabric"


def list_transports(ctx, pretend):
    with rig(ctx, pretend) as (bootstrap, driver):
        return transports_for(survey(bootstrap, driver).topology())


@emulator_only
@pytest.mark.parametrize(
    ("pretend", "expected"),
    [
        ("", ("vmm", "ipc")),
        ("fabric", ("fabric", "vmm", "ipc")),
        (RACK, ("fabric",)),
        ("ranks_per_host=2", ()),
    ],
)
def test_the_transports_to_try(ranks, pretend, expected):
    assert ranks.run(3, list_transports, pretend) == [expected] * 3


def share_sleep_and_wake(ctx):
    with rig(ctx, RACK) as (bootstrap, driver), flat(ctx, driver):
        workspace = Workspace(bootstrap, driver, SIZE, "fabric")
        addresses = workspace.addresses
        assert [address - addresses[0] for address in addresses] == [8 * MIB * r for r in range(ctx.world)]
        assert_shared(bootstrap, driver, workspace)
        workspace.suspend()
        assert held(driver) == {"unreserve": 1}
        workspace.resume()
        assert workspace.addresses == addresses
        assert_shared(bootstrap, driver, workspace, salt=100)
        workspace.close()
        assert not driver.calls["import_fd"]


@emulator_only
@pytest.mark.parametrize("world", [1, 8])
def test_hosts_on_a_fabric_share_a_workspace_that_can_sleep(ranks, world):
    ranks.run(world, share_sleep_and_wake)


def be_refused(ctx, pretend, transport):
    with rig(ctx, pretend) as (bootstrap, driver), flat(ctx, driver), pytest.raises(SetupError) as failure:
        Workspace(bootstrap, driver, SIZE, transport)
    return str(failure.value)


@emulator_only
@pytest.mark.parametrize(
    ("pretend", "transport", "cause"),
    [
        (RACK, "vmm", "import failed on ranks 0, 1, 2: .* another host"),
        (RACK, "ipc", "import failed on ranks 0, 1, 2: .* another host"),
        (f"{RACK},hosts_per_domain=1", "fabric", "import failed on ranks 0, 1, 2: .* another NVLink domain"),
        ("", "fabric", "allocate failed on ranks 0, 1, 2: .*NOT_PERMITTED .the likely cause is IMEX"),
    ],
)
def test_handles_go_no_further_than_on_real_machines(ranks, pretend, transport, cause):
    [message] = set(ranks.run(3, be_refused, pretend, transport))
    assert re.search(cause, message)


def fail_on_rank_one(ctx, call, after):
    with rig(ctx, RACK) as (bootstrap, driver):
        if ctx.rank == 1:
            refuse(ctx.monkeypatch, driver, call, after)
        with flat(ctx, driver), pytest.raises(SetupError) as failure:
            Workspace(bootstrap, driver, SIZE, "fabric")
        assert held(driver) == {}
        cycle(bootstrap, driver, "fabric")
    return str(failure.value)


@emulator_only
@pytest.mark.parametrize(
    ("step", "call", "after", "blames_imex"),
    [
        ("measure", "granularity", 0, True),
        ("reserve", "reserve", 0, False),
        ("allocate", "create", 0, True),
        ("export", "export_fabric", 0, True),
        ("import", "import_fabric", 1, True),
        ("map", "map", 2, False),
        ("map", "set_access", 1, False),
    ],
)
def test_a_call_that_fails_on_one_rank_gives_one_verdict_and_leaks_nothing(
    ranks, step, call, after, blames_imex
):
    [message] = set(ranks.run(3, fail_on_rank_one, call, after))
    assert message.startswith(f"fabric workspace: {step} failed on rank 1: DriverError: {call} refused")
    assert ("IMEX" in message) == blames_imex


def take_the_first_transport_that_works(ctx):
    with rig(ctx, "fabric") as (bootstrap, driver):
        refusals = []
        for transport in transports_for(survey(bootstrap, driver).topology()):
            try:
                cycle(bootstrap, driver, transport)
                return transport, refusals
            except SetupError as error:
                refusals.append(str(error))
                assert held(driver) == {}


@pytest.mark.gpu
def test_a_gpu_shares_by_fabric_handles_or_names_imex_and_falls_back(ranks):
    first, second = ranks.run(2, take_the_first_transport_that_works)
    assert first == second
    transport, refusals = first
    assert (transport, ["IMEX" in refusal for refusal in refusals]) in [("fabric", []), ("vmm", [True])]
