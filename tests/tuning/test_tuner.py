"""Tuning: one plan for all ranks, made of the winners, and kept for the next start."""

import math
import random

import pytest
import torch
import yaml

from engine_plugin.collectives._algorithms import STRATEGIES
from engine_plugin.collectives.all_reduce._operation import examine
from engine_plugin.common._files import cache_folder
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.runtime._backend import Backend
from engine_plugin.tuning import _tuner
from engine_plugin.tuning._examples import Examples
from engine_plugin.tuning._plan import KINDS, Plan
from tests.support.cases import BF16, be_late, new_communicator
from tests.support.simulation import Simulation

KIB, MIB = 1 << 10, 1 << 20


def modelled(ctx):
    def stopwatch(kind, tokens, candidates, passes):
        def cost(mode, name):
            if name == "backend":
                # It wins in a window, for plain calls in graphs. Only rank 1 sees it lose at 16 tokens.
                wins = kind == "plain" and mode != "eager" and (16 if ctx.rank == 0 else 32) <= tokens <= 64
                return 1 if wins else 1e6
            if (kind, name) == ("moe", "one_shot_pull"):
                assert mode != "registered"
                return 30 + tokens
            staging = 0 if mode == "registered" else tokens
            return {"one_shot_push": 2 + 3 * tokens, "two_shot_push": 8 + 1.5 * tokens}.get(
                name, 200 + tokens + staging + name.startswith("one")
            )

        return [[cost(*candidate) for candidate in candidates]] * passes

    ticks = []
    contenders = dict.fromkeys(("eager", "graph", "registered"), STRATEGIES)
    plan = _tuner.tune(
        Bootstrap(ctx.group, ctx.device),
        stopwatch,
        contenders,
        "nvlink",
        progress=lambda *tick: ticks.append(tick),
    )
    assert ticks[-1][0] == ticks[-1][1] == len(ticks)
    return plan


def test_the_plan_changes_strategy_where_the_slowest_ranks_times_cross(ranks):
    # The model's lines cross at 4, 44 and 384 tokens of 8 KiB, of which only 4 is timed.
    first, second = ranks.run(2, modelled)
    assert first == second
    assert (
        first.rules["plain", "eager"]
        == first.rules["fused", "graph"]
        == ((32 * KIB, "one_shot_push"), (math.inf, "two_shot_push"))
    )
    for mode in ("eager", "graph", "registered"):
        assert first.rules["moe", mode] == (
            (32 * KIB, "one_shot_push"),
            (352 * KIB, "two_shot_push"),
            (math.inf, "one_shot_pull"),
        )
    assert first.rules["plain", "registered"] == (
        (32 * KIB, "one_shot_push"),
        (255 * KIB, "two_shot_push"),
        (512 * KIB, "backend"),
        (3072 * KIB, "two_shot_push"),
        (math.inf, "two_shot_pull"),
    )


def disturbed(ctx, slow_pass):
    """One rank's first or second timing of the winner is three times too long, at every size."""

    def stopwatch(kind, tokens, candidates, passes):
        winner = [3 if (ctx.rank, number) == (1, slow_pass) else 1 for number in range(passes)]
        return [[time if name == "one_shot_push" else 1.3 for _, name in candidates] for time in winner]

    contenders = dict.fromkeys(("eager", "graph", "registered"), ("one_shot_push", "two_shot_push"))
    return _tuner.tune(Bootstrap(ctx.group, ctx.device), stopwatch, contenders, "nvlink")


@pytest.mark.parametrize("slow_pass", [0, 1])
def test_one_disturbed_timing_decides_nothing(ranks, slow_pass):
    for plan in ranks.run(2, disturbed, slow_pass):
        assert set(plan.rules.values()) == {((math.inf, "one_shot_push"),)}


def jagged(ctx, seed):
    """Times that follow no curve, so that winners change often, and by a hair as well as by far."""
    rng, timed = random.Random(seed), {}

    def stopwatch(kind, tokens, candidates, passes):
        times = [rng.choice([1, 1.01, 1.03, 1.5, 1e4]) for _ in candidates]
        timed[kind, candidates[0][0], tokens] = {
            name: t for (_, name), t in zip(candidates, times, strict=True)
        }
        return [times] * passes

    names = ("two_shot_push", "two_shot_pull", "backend")
    contenders = {"eager": names, "graph": names, "registered": ()}
    tuned = _tuner.tune(Bootstrap(ctx.group, ctx.device), stopwatch, contenders, "nvlink", thorough=seed % 2)
    plan = Plan.from_values(yaml.safe_load(tuned.to_yaml()), ctx.world, "nvlink", "the cache")
    assert plan == tuned
    for (kind, mode, tokens), times in timed.items():
        chosen = plan.preferences(kind, mode, tokens * 8 * KIB)[0]
        # Eagerly, only the kernel that was fastest in a graph is timed.
        ours = next(time for name, time in times.items() if name != "backend")
        assert times.get(chosen, ours) <= 1.02 * min(times.values())


@pytest.mark.parametrize("seed", range(4))
def test_a_timed_size_keeps_its_winner_wherever_the_limits_fall(ranks, seed):
    ranks.run(2, jagged, seed)


def slow_to_launch(ctx):
    """Eagerly, each of our kernels takes 100 at least and the backend 40, which hides the kernels' order."""

    def stopwatch(kind, tokens, candidates, passes):
        def cost(mode, name):
            time = {"one_shot_push": 2 + 3 * tokens, "two_shot_push": 8 + 1.5 * tokens}.get(
                name, 4 * tokens + 4
            )
            return max(time, 40 if name == "backend" else 100) if mode == "eager" else time

        return [[cost(*candidate) for candidate in candidates]] * passes

    names = ("one_shot_push", "two_shot_push", "backend")
    contenders = {"eager": names, "graph": names, "registered": ()}
    return _tuner.tune(Bootstrap(ctx.group, ctx.device), stopwatch, contenders, "nvlink").rules


def test_eager_calls_go_to_the_backend_while_it_is_quicker_to_launch(ranks):
    for rules in ranks.run(2, slow_to_launch):
        assert rules["plain", "eager"] == ((24 * 8 * KIB, "backend"), (math.inf, "two_shot_push"))
        assert rules["plain", "graph"] == ((32 * KIB, "one_shot_push"), (math.inf, "two_shot_push"))


@pytest.mark.parametrize(
    ("world", "workspace_bytes", "tokens", "shape"),
    [
        (4, MIB, 4, (4, 4096)),
        (8, MIB, 4, (2, 8192)),
        (8, MIB, 1, (1, 4096)),
        (12, MIB, 4, (4, 4096)),  # a wide row from each rank would not fit
        (12, 2 * MIB, 4, (2, 8192)),
    ],
)
def test_large_groups_are_timed_on_wide_rows_that_fit(world, workspace_bytes, tokens, shape):
    with Simulation(world, workspace_bytes=workspace_bytes) as simulation:
        examples = Examples(simulation.dispatchers[0], world)
        for kind in KINDS:
            assert examine(*examples.make(kind, tokens), torch.device("cpu")).shape == shape


class Rigged(Backend):
    """It skips the work for messages of 2 to 8 MiB, and so wins there. It dawdles over the rest."""

    def __init__(self, ctx):
        super().__init__(ctx.group)
        self.capturable, self.calls, self._ctx = True, 0, ctx

    def all_reduce(self, x):
        self.calls += 1
        be_late(self._ctx, 0 if 2 * MIB <= x.nbytes <= 8 * MIB else 200 + 100 * x.nbytes / MIB)
        return x


def against_a_rigged_backend(ctx, folder):
    def start(**options):
        backend = Rigged(ctx)
        # On all their SMs our kernels sum 8 MiB in the time that a slow host takes to call the backend.
        options |= {"max_sms": 8, "cache_dir": folder / str(ctx.rank)}
        with new_communicator(ctx, backend, tune=True, **options) as comm:
            timed, served = backend.calls > 1, []
            for size in (8 * KIB, 256 * KIB, 8 * MIB, 32 * MIB):
                comm.all_reduce(torch.zeros(size // 2, dtype=BF16, device=ctx.device))
                served.append(comm.stats()["strategies"]["backend"]["calls"])
            return timed, served, comm.stats()["plan"]

    (folder / str(ctx.rank)).mkdir()
    (folder / str(ctx.rank) / "kernels").symlink_to(cache_folder(None) / "kernels")
    return start(workspace_bytes="64MiB"), start(workspace_bytes="64MiB"), start(deterministic=True)[:2]


@pytest.mark.gpu
def test_the_backend_gets_the_sizes_that_it_wins_and_the_plan_is_cached(ranks, tmp_path):
    first, second = ranks.run(2, against_a_rigged_backend, tmp_path)
    cold, warm, deterministic = first
    assert first == second
    assert cold[:2] == (True, [0, 0, 1, 1])
    assert warm == (False, *cold[1:])
    assert deterministic == (False, [0, 0, 0, 0])
