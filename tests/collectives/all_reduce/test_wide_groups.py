"""Multicast, and groups of up to 72 ranks. No test machine has either, so all of it is emulated."""

import random

import pytest
import torch

from engine_plugin import CollectiveMismatch, CollectiveTimeout, Unsupported, reference
from engine_plugin.collectives.all_reduce._dispatcher import ALL_REDUCE
from engine_plugin.collectives.all_reduce._operation import Inputs, Scalars
from engine_plugin.emulator._driver import HostDriver
from engine_plugin.memory._driver import DriverError
from tests.support.cases import BF16, EXCHANGES, FP16, FP32, MULTICAST, Case, emulated, on_cpu
from tests.support.programs import HIDDEN, Program, Step, emulated_sum, run_program
from tests.support.simulation import Simulation


@pytest.mark.parametrize("world", [2, 8, 16])
def test_multicast_takes_turns_with_unicast_on_one_workspace(world):
    rng = random.Random(world)
    pairs = [
        MULTICAST,
        MULTICAST[::-1],
        ("multicast_push", "two_shot_push"),
        ("two_shot_pull", "switch_reduce"),
    ]
    steps = [
        Step("fused", 3, pair, rng.choice(["eager", "registered"]), rng.choice([None, 0, 1]))
        for pair in rng.choices(pairs, k=4) + pairs
    ]
    run_program(world, 2**32 - 4, steps, world, workspace_bytes=2 << 20)


def test_72_ranks():
    pairs = [MULTICAST, ("one_shot_push", "two_shot_push"), ("one_shot_pull", "two_shot_pull")]
    steps = [Step("plain", 1, pair, late_rank=71 - 30 * turn) for turn, pair in enumerate(pairs)]
    run_program(72, 0, steps, 0, workspace_bytes=12 << 20)


@pytest.mark.parametrize("odd_rank", [5, 70])
def test_every_one_of_72_ranks_hears_of_a_rank_that_disagrees(odd_rank):
    with Simulation(72, workspace_bytes=12 << 20) as simulation:
        kept = []
        for rank, dispatcher in enumerate(simulation.dispatchers):
            kept.append(x := torch.ones((2, 8) if rank == odd_rank else (16,), dtype=BF16))
            kept.append(dispatcher.run(ALL_REDUCE, Inputs(x), Scalars(), None, "multicast_push"))
        failures = simulation.run(0)
    assert all(isinstance(failure, CollectiveMismatch) for failure in failures)
    assert f"but rank {odd_rank} called" in str(failures[0])


@pytest.mark.parametrize("strategy", MULTICAST)
def test_a_lost_rank_is_named(strategy):
    with Simulation(16, workspace_bytes=2 << 20) as simulation:
        x = torch.ones(HIDDEN, dtype=BF16)
        kept = [
            each.run(ALL_REDUCE, Inputs(x), Scalars(), None, strategy) for each in simulation.dispatchers[:-1]
        ]
        failures = simulation.run(0)[:-1]
    assert all(
        isinstance(failure, CollectiveTimeout) and "for rank 15" in str(failure) for failure in failures
    )
    assert all(outputs[0].isnan().all() for outputs in kept)


@pytest.mark.parametrize(
    ("strategy", "messages", "words"), [("multicast_push", 1, 1), ("switch_reduce", 2 / 8, 5)]
)
def test_a_rank_makes_only_these_accesses_through_the_switch(strategy, messages, words):
    with Simulation(8, workspace_bytes=4 << 20) as simulation:
        program = Program(simulation, 0)
        program.add(Step("plain", 32, (strategy,) * 2))
        program.check(0)
        sent = [launcher.runtime.remote_bytes() / 2 for launcher in simulation.launchers]
    assert sent == [messages * 32 * HIDDEN * BF16.itemsize + 7 * 8 * words] * 8


def through_a_switch(ctx, machine):
    ctx = on_cpu(ctx)
    cases = [
        Case(1024, FP16, "moe_finalize_norm", top_k=2, quant="token_fp8"),
        Case(520, FP32, "moe_reduce_norm", top_k=2, bias=True, extremes=True),
        Case(1000, BF16, "all_reduce"),
    ]
    with emulated(ctx, machine) as comm:
        for case in cases:
            case.check(ctx, comm, (9,), MULTICAST[:1])
            case.check(ctx, comm, (9,), MULTICAST[1:], lambda parts: emulated_sum(parts, "switch_reduce"))
        comm.suspend()
        comm.resume()
        cases[-1].check(ctx, comm, (2, 0), MULTICAST[:1], reference.all_reduce)
        stats = comm.stats()
        return (
            comm.strategies,
            stats["topology"],
            stats["transport"],
            [stats["strategies"][name]["calls"] for name in MULTICAST],
        )


@pytest.mark.parametrize(
    ("machine", "topology", "transport"),
    [("multicast", "nvlink", "vmm"), ("ranks_per_host=2,fabric,multicast", "mnnvl", "fabric")],
)
def test_sources_and_sinks_through_a_switch(ranks, machine, topology, transport):
    expected = ((*EXCHANGES, *MULTICAST, "backend"), topology, transport, [4, 3])
    assert ranks.run(3, through_a_switch, machine) == [expected] * 3


def admitted(ctx, options, broken=None):
    def refuse(*_):
        raise DriverError("planted")

    if broken and ctx.rank == 1:
        ctx.monkeypatch.setattr(HostDriver, broken, refuse)
    ctx = on_cpu(ctx)
    with emulated(ctx, "multicast", **options) as comm:
        Case(method="all_reduce").check(ctx, comm, (2,), (None,))
        with pytest.raises(Unsupported, match="not admitted"):
            comm.all_reduce(torch.ones(8), strategy="switch_reduce")
        return comm.strategies[len(EXCHANGES) : -1], comm.stats()["refused"]


def test_deterministic_keeps_only_the_exact_multicast(ranks):
    assert ranks.run(2, admitted, {"deterministic": True}) == [(MULTICAST[:1], {})] * 2


def test_multicast_can_be_turned_off(ranks):
    assert ranks.run(2, admitted, {"multicast": False}) == [((), {})] * 2


def test_all_ranks_go_on_in_unicast_when_one_cannot_bind(ranks):
    (strategies, refused), second = ranks.run(2, admitted, {}, "bind")
    assert (strategies, refused) == second and strategies == ()
    assert "failed on rank 1: DriverError: planted" in refused["multicast"]
