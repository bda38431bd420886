"""Subgroups that only their parent's ranks take part in making."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._groups import subgroup
from engine_plugin.errors import SetupError
from engine_plugin.runtime._backend import Backend
from tests.support.rig import open_files


def use_part(ctx, parent, partition):
    [members] = [part for part in partition if ctx.rank in part]
    with subgroup(parent, members, ctx.device) as owned:
        bootstrap, backend = Bootstrap(owned.group, ctx.device), Backend(owned.group)
        assert bootstrap.gather(ctx.rank) == list(members)
        assert dist.get_rank(owned.group) == bootstrap.rank == members.index(ctx.rank)
        assert dist.get_backend_config(owned.group) == dist.get_backend_config(ctx.group)
        x = torch.full((5,), 2.0**ctx.rank)
        expected = [sum(2.0**member for member in members)] * 5
        assert backend.all_reduce(x).tolist() == backend.exact_all_reduce(x).tolist() == expected
        with subgroup(bootstrap, range(bootstrap.size), ctx.device) as nested:
            assert Bootstrap(nested.group, ctx.device).gather(ctx.rank) == list(members)
    owned.close()
    with pytest.raises(RuntimeError, match="is closed"):
        Bootstrap(owned.group, ctx.device)


def split_in_several_ways(ctx):
    parent = Bootstrap(ctx.group, ctx.device)
    gc.collect()
    files = open_files()
    for partition in ([(0, 1), (2, 3)], [(0, 1), (2, 3)], [(0, 2), (1, 3)], [(3, 0, 1), (2,)]):
        use_part(ctx, parent, partition)
    gc.collect()
    assert open_files() <= files


def make_a_group_in_torchs_way(ctx):
    group = dist.new_group()
    found = Bootstrap(group, ctx.device).gather(ctx.rank)
    dist.destroy_process_group(group)
    return found


def test_part_of_the_world_splits_and_leaves_nothing_behind(ranks):
    ranks.run(4, split_in_several_ways, members=(1, 2, 5, 6))


def keep_a_subgroup(ctx):
    # Both go into the names that torch gives later groups.
    before = dist.get_pg_count(), len(c10d._world.pg_names)
    ctx.cache["subgroup"] = subgroup(Bootstrap(ctx.group, ctx.device), (0, 1), ctx.device)
    assert (dist.get_pg_count(), len(c10d._world.pg_names)) == before


def close_the_subgroup(ctx):
    ctx.cache.pop("subgroup").close()


def test_an_open_subgroup_does_not_disturb_torchs_later_groups(ranks):
    ranks.run(2, keep_a_subgroup)
    assert ranks.run(8, make_a_group_in_torchs_way) == [list(range(8))] * 8
    ranks.run(2, close_the_subgroup)


def split_badly(ctx):
    parent = Bootstrap(ctx.group, ctx.device)
    for second, problem in [
        ((0,), "rank 1 must name itself"),
        ((1, 1), "each once"),
        ((1, 2), "ranks below 2"),
        ((1, 0), r"rank 0 names \(0, 1\), but rank 1 names \(1, 0\)"),
    ]:
        with pytest.raises(ValueError, match=f"members: .*{problem}"):
            subgroup(parent, [(0, 1), second][ctx.rank], ctx.device)
    with pytest.raises(SetupError, match="cannot make a pigeon group"):
        subgroup(parent, (0, 1), ctx.device, {"cpu": "pigeon"})
    with pytest.raises(SetupError, match="disagree on the subgroups"):
        subgroup(parent, (0, 1), ctx.device, {["cpu", "cuda"][ctx.rank]: "gloo"})


def test_a_bad_split_fails_on_every_rank(ranks):
    ranks.run(2, split_badly)


def reduce_with_nccl(ctx):
    # NCCL refuses ranks that share a GPU, so each is alone in its part.
    backends = {"cpu": "gloo", "cuda": "nccl"}
    with subgroup(Bootstrap(ctx.group, ctx.device), [ctx.rank], ctx.device, backends) as owned:
        x = torch.ones(4, device=ctx.device)
        dist.all_reduce(x, group=owned.group)
        assert owned.group._get_backend(ctx.device).name() == "nccl"
        return x.tolist()


@pytest.mark.gpu
def test_a_gloo_parent_can_have_nccl_subgroups(ranks):
    assert ranks.run(2, reduce_with_nccl) == [[1.0] * 4] * 2
