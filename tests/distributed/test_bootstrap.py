"""Votes: whatever happens on one rank, all reach the same verdict."""

import pytest
import torch
import torch.distributed as dist

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.errors import SetupError
from tests.support import Ranks


def gather_in_odd_modes(ctx):
    bootstrap = Bootstrap(ctx.group, ctx.device)
    with torch.inference_mode(), torch.device("meta"):
        bootstrap.barrier()
        return bootstrap.rank, bootstrap.size, bootstrap.gather("x" * 5000 * bootstrap.rank)


def test_a_subgroup_gathers_under_inference_mode_and_another_default_device(ranks):
    values = ["", "x" * 5000, "x" * 10000]
    assert ranks.run(3, gather_in_odd_modes, members=(1, 4, 6)) == [(rank, 3, values) for rank in range(3)]


def use_the_default_group(ctx):
    with pytest.raises(ValueError, match="group: expected a process group that this rank belongs to"):
        Bootstrap(dist.GroupMember.NON_GROUP_MEMBER, ctx.device)
    return Bootstrap(None, ctx.device).gather(ctx.rank)


def test_no_group_means_the_default_group(ranks):
    assert ranks.run(8, use_the_default_group) == [list(range(8))] * 8


def verdict(ctx, vote):
    bootstrap = Bootstrap(ctx.group, ctx.device)
    with pytest.raises(SetupError) as failure:
        vote(bootstrap)
    assert bootstrap.step("the next step", lambda: ctx.rank) == ctx.rank
    return str(failure.value)


def fail_on_some(bootstrap):
    bootstrap.step("compile", lambda: [int("x"), 1 / 0] if bootstrap.rank == 2 else 1 / (bootstrap.rank % 3))


def differ_in_values(bootstrap):
    values = {"version": "1.0", "timeout_s": 5 if bootstrap.rank == 2 else 60}
    bootstrap.agree("the config", values | ({"new": True} if bootstrap.rank == 0 else {}))


def take_different_steps(bootstrap):
    bootstrap.step("map" if bootstrap.rank else "import", lambda: None)


@pytest.mark.parametrize(
    ("vote", "message"),
    [
        (
            fail_on_some,
            "compile failed on ranks 0, 3: ZeroDivisionError: division by zero; "
            "on rank 2: ValueError: invalid literal for int() with base 10: 'x'",
        ),
        (
            differ_in_values,
            "the ranks disagree on the config: new is True on rank 0 and None on ranks 1, 2, 3; "
            "timeout_s is 60 on ranks 0, 1, 3 and 5 on rank 2",
        ),
        (take_different_steps, "the ranks are at different steps: import on rank 0 and map on ranks 1, 2, 3"),
    ],
    ids=["failure", "values", "steps"],
)
def test_every_rank_gets_the_same_message_and_can_vote_again(ranks, vote, message):
    assert ranks.run(4, verdict, vote) == [message] * 4


def vote_over_nccl(ctx):
    bootstrap = Bootstrap(dist.new_group(backend="nccl"), ctx.device)
    with torch.inference_mode():
        return bootstrap.exchange("greet", lambda: bootstrap.rank)


@pytest.mark.gpu
def test_a_group_with_only_nccl_can_vote():
    world = min(2, torch.cuda.device_count())
    with Ranks(world) as pool:
        assert pool.run(world, vote_over_nccl) == [list(range(world))] * world
