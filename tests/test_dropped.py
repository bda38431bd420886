"""Communicators that are dropped without `close`, and a failure that every call must see."""

import gc
import os
import threading

import pytest
import torch

from engine_plugin import CollectiveError, CollectiveTimeout, _dropped
from engine_plugin.ulysses import Ulysses
from tests.runtime.test_graphs import footprint
from tests.support.cases import BF16, communicator, new_communicator, pattern
from tests.support.graphs import graph


def dropped(holder, match="never closed"):
    with pytest.warns(ResourceWarning, match=match) as warned:
        holder.clear()
        gc.collect()
    return len(warned)


def used(ctx, **options):
    comm = new_communicator(ctx, **options)
    x, total = pattern(ctx, 0, (2, 64))
    assert torch.equal(comm.all_reduce(x), total)
    return comm


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def freed(ctx):
    witness = communicator(ctx)
    dropped([used(ctx)])
    before = footprint(ctx, witness)
    for turn in range(2):
        comms = [used(ctx) for _ in range(3)]
        comms[0].cycle = comms[0]
        assert dropped(comms) == 3
        after = footprint(ctx, witness)
        if turn == 0 and not ctx.emulate:  # A GPU's driver grows once, to hold three at a time.
            before["the device's free bytes"] = after["the device's free bytes"]
        assert after == before


def test_they_are_freed_with_a_warning(ranks):
    ranks.run(2, freed)


def tuned(ctx, folder):
    dropped([used(ctx, tune=True, max_sms=8, cache_dir=folder)], "never closed$")


@pytest.mark.gpu
def test_the_tuners_graphs_do_not_keep_one_alive(ranks, tmp_path):
    ranks.run(2, tuned, str(tmp_path), timeout=600)


def dropped_alone(ctx):
    comms = [used(ctx)]
    if ctx.rank == 0:
        comms[0].set_timeout(3600)
        dropped(comms)
    ctx.barrier()
    if ctx.rank == 1:
        with comms[0] as comm, pytest.raises(CollectiveError, match="close"):
            comm.all_reduce(torch.ones(8, device=ctx.device))
            comm.check()


def test_the_finalizer_needs_no_peer_and_the_peer_learns_of_it(ranks):
    ranks.run(2, dropped_alone)


def dropped_at_a_bad_time(ctx):
    witness, comms = communicator(ctx), [used(ctx), used(ctx)]
    x, total = pattern(ctx, 1, (2, 64))
    held = descriptors()
    with pytest.warns(ResourceWarning):
        thread = threading.Thread(target=lambda: comms.pop() and None)
        thread.start()
        thread.join()
    with graph(ctx) as captured:
        dropped(comms)
        result = witness.all_reduce(x)
    captured.replay()
    assert torch.equal(result, total)
    assert len(_dropped._waiting) == 2 and descriptors() >= held
    used(ctx).close()
    assert not _dropped._waiting


def test_in_a_capture_or_on_another_thread_freeing_waits_for_the_next_communicator(ranks):
    ranks.run(2, dropped_at_a_bad_time)


def still_needed(ctx):
    x, total = pattern(ctx, 1, (2, 64))
    comms = [used(ctx)]
    with graph(ctx) as captured:
        result = comms[0].all_reduce(x)
    dropped(comms, "a captured graph may still use it")
    captured.replay()
    assert torch.equal(result, total)

    comms = [used(ctx)]
    symmetric = comms[0].symmetric_empty((2, 64), BF16)
    users = [Ulysses(comms.pop())]
    gc.collect()
    heads = torch.ones(1, 2, 2, 8, dtype=BF16, device=ctx.device)
    assert users[0].to_heads(heads, users[0].layout(heads)).wait().shape == (1, 4, 1, 8)
    dropped(users)
    assert torch.equal(symmetric.copy_(x), x)


def test_graphs_symmetric_tensors_and_ulysses_keep_what_they_need(ranks):
    ranks.run(2, still_needed)


def after_a_ulysses_timeout(ctx):
    with new_communicator(ctx) as comm:
        ulysses, x = Ulysses(comm), torch.ones(1, 2, 2, 8, dtype=BF16, device=ctx.device)
        rows, index = x.view(4, 8), torch.zeros(4, 1, dtype=torch.int32, device=ctx.device)
        layout = ulysses.layout(x)
        ulysses.to_heads(x, layout).wait()
        comm.all_reduce(x)
        comm.check()
        calls = [
            lambda: comm.all_reduce(x),
            lambda: comm.all_reduce(x, strategy="backend"),
            lambda: comm.all_reduce_norm(x, None, rows[0], 1e-6),
            lambda: comm.moe_finalize(rows, index, None),
            lambda: comm.moe_reduce(rows[None], rows[None, :, 0]),
            lambda: comm.reduce_scatter(rows),
            lambda: torch.ops.tpfuse.all_reduce(x, comm.name),
        ]
        if ctx.rank == 0:
            comm.set_timeout(0.1)
            with pytest.raises(CollectiveTimeout):
                ulysses.to_heads(x, layout).wait()
                comm.check()
            for call in calls:
                with pytest.raises(CollectiveTimeout):
                    call()
        ctx.barrier()


def test_every_call_sees_a_ulysses_timeout(ranks):
    ranks.run(2, after_a_ulysses_timeout)
