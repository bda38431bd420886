"""What a `Ulysses` object holds: when one rank cannot get it, and when the object is dropped."""

import gc
import os
import resource
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from engine_plugin import CollectiveTimeout, SetupError
from engine_plugin.ulysses import Ulysses, _ulysses
from tests.support.all_to_all import Case, assert_same, check_case, workspaces
from tests.support.cases import new_communicator
from tests.support.graphs import graph

CASE = Case((3, 2), 4)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def dropped(ctx):
    with new_communicator(ctx) as comm, workspaces() as held:
        inputs, outputs = CASE.inputs_and_outputs("to_heads")
        x, counts = inputs[ctx.rank].to(ctx.device), []
        for _ in range(4):
            transfer = Ulysses(comm).to_heads(x, CASE.layout)
            assert held() == [8 << 20]
            assert_same(transfer.wait(), outputs[ctx.rank], fp8=False)
            del transfer
            assert held() == []
            counts.append(descriptors())
        assert counts[1:] == counts[:-1]

        Ulysses(comm).to_heads(x, CASE.layout)  # never waited for
        assert held() == []

        ulysses = Ulysses(comm)
        with graph(ctx) as recorded:
            out = ulysses.to_heads(x, CASE.layout).wait()
        del ulysses
        gc.collect()
        recorded.replay()
        assert_same(out, outputs[ctx.rank], fp8=False)
        comm.check()


def test_a_dropped_object_frees_its_workspace_unless_a_graph_uses_it(ranks):
    ranks.run(2, dropped)


def dropped_at_other_times(ctx):
    with new_communicator(ctx) as comm, workspaces() as held:
        kept, before, during = Ulysses(comm), Ulysses(comm), Ulysses(comm)
        if ctx.rank == 0:
            del before
        comm.suspend()
        if ctx.rank == 1:
            del during
        comm.resume()
        with pytest.raises(RuntimeError, match="a peer has dropped"):
            check_case(ctx, during if ctx.rank == 0 else before, CASE, ["push"])
        before = during = None
        gc.collect()
        assert held() == [8 << 20]
        check_case(ctx, kept, CASE, ["push"])
        check_case(ctx, Ulysses(comm), replace(CASE, seed=1), ["push"])


def test_ranks_may_drop_it_at_different_times_around_a_suspension(ranks):
    ranks.run(2, dropped_at_other_times)


def dropped_after_a_failure(ctx):
    with new_communicator(ctx) as comm:
        ulysses = Ulysses(comm)
        comm.set_timeout(0.2)
        if ctx.rank == 0:
            ulysses.to_heads(CASE.inputs_and_outputs("to_heads")[0][0].to(ctx.device), CASE.layout)
            del ulysses
            with pytest.raises(CollectiveTimeout):
                comm.check()
        ctx.barrier()


def test_a_failure_outlives_the_object(ranks):
    ranks.run(2, dropped_after_a_failure)


@contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 64, limits[1]))
    taken = []
    try:
        with pytest.raises(OSError, match="Too many"):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def short_of_descriptors(ctx):
    verdicts = []
    with new_communicator(ctx) as comm:
        for count in (0, 1, 2, 3, 4, 6, 40):
            with spare_descriptors(count) if ctx.rank == 1 else nullcontext():
                ulysses = Ulysses(comm)
            verdicts.append(ulysses.strategies)
            check_case(ctx, ulysses, CASE, [None])
        comm.check()
    return verdicts


def test_one_rank_short_of_descriptors_gives_one_verdict(ranks):
    first, second = ranks.run(2, short_of_descriptors)
    assert first == second and first[0] == ("backend",) and first[-1] == ("push", "backend")


def short_of_memory(ctx):
    def fail(*_arguments):
        raise torch.OutOfMemoryError("no room")

    with new_communicator(ctx) as comm:
        for step in ("side_stream", "Push"):  # one inside a vote, and one between two
            with pytest.MonkeyPatch.context() as patch, pytest.raises(SetupError, match=r"rank 1: .*no room"):
                if ctx.rank == 1:
                    patch.setattr(_ulysses, step, fail)
                Ulysses(comm)
        if ctx.rank == 1:
            ctx.monkeypatch.setattr(type(comm._endpoint.launcher.driver), "free_bytes", lambda _: 0)
        assert Ulysses(comm).strategies == ("backend",)


def test_one_rank_short_of_memory_gives_one_verdict(ranks):
    ranks.run(2, short_of_memory, timeout=60)
