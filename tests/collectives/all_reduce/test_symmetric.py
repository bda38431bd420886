"""Collectives on symmetric memory."""

import gc

import pytest
import torch

from engine_plugin import CollectiveMismatch
from tests.support.cases import BF16, assert_same_bits, be_late, new_communicator, pattern, pretend
from tests.support.graphs import graph

PULLS = ("one_shot_pull", "two_shot_pull")


def pull_buffers(comm):
    link = comm._endpoint.launcher
    return link.driver.read(link.own_buffers + 2 * link.buffer_bytes, 2 * link.buffer_bytes)


def read_in_place(ctx, machine):
    pretend(ctx, machine * ctx.emulate)
    with new_communicator(ctx, workspace_bytes="1MiB") as comm:
        whole = comm.symmetric_empty((40, 4096), BF16)
        before = pull_buffers(comm)
        for call, x in enumerate([whole, whole[7:10], whole[39]]):
            values, total = pattern(ctx, call, (x.numel() // 4096, 4096))
            x.copy_(values.view_as(x))
            if call == ctx.rank:
                be_late(ctx)
            assert_same_bits(comm.all_reduce(x, strategy="one_shot_pull"), total.view_as(x))
        comm.check()
        assert pull_buffers(comm) == before, "the input was staged"

        x = whole[2:5]
        with graph(ctx) as captured:
            results = [comm.all_reduce(x, strategy=strategy) for strategy in PULLS]
        for call in range(4):
            values, total = pattern(ctx, call, x.shape)
            x.copy_(values)
            captured.replay()
            # Only some ranks sum in place.
            results.append(comm.all_reduce(x, out=x if ctx.rank else None, strategy=PULLS[call % 2]))
            comm.check()
            for result in (*results[:2], results[-1]):
                assert_same_bits(result, total)

        x.fill_(ctx.rank)
        ctx.synchronize(), ctx.barrier()
        assert [int(peer[0, 0]) for peer in comm.symmetric_peers(x)] == list(range(ctx.world))
        ctx.barrier()
        return comm.stats()["transport"] if ctx.emulate else None


@pytest.mark.parametrize(("machine", "transport"), [("", "vmm"), ("ranks_per_host=2,fabric", "fabric")])
def test_pulls_read_it_in_place_eagerly_and_in_graphs(ranks, machine, transport):
    assert set(ranks.run(3, read_in_place, machine)) <= {transport, None}


def lifetime(ctx):
    with new_communicator(ctx) as comm:
        view = comm.symmetric_empty((2, 64), BF16)[1]
        gc.collect()
        assert_same_bits(
            comm.all_reduce(view.fill_(1), strategy="one_shot_pull"), torch.full_like(view, ctx.world)
        )
        del view
        gc.collect()

        pair = comm.symmetric_empty((2, 64), BF16)
        assert len(comm._endpoint.symmetric()._tables) == 1
        with pytest.raises(CollectiveMismatch):
            comm.all_reduce(pair[ctx.rank], strategy="one_shot_pull")
            comm.check()


def test_a_view_keeps_it_alive_and_ranks_that_pass_different_views_fail(ranks):
    ranks.run(2, lifetime)
