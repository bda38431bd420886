"""The hierarchical allreduce, on pretend hosts that share no memory."""

import ctypes
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from engine_plugin import CollectiveError, CollectiveTimeout, SetupError, Unsupported, reference
from engine_plugin.cli._nccl import FIRST_TO_SHARE_A_GPU
from engine_plugin.collectives.all_reduce import _hierarchy
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._groups import subgroup
from engine_plugin.emulator._runtime import EmulatedRuntime
from engine_plugin.runtime._backend import Backend
from tests.support.cases import BF16, FP16, FP32, Case, assert_same_bits, new_communicator, pattern, pretend
from tests.support.graphs import graph
from tests.support.rig import refuse


def by_island(size):
    """With two islands the backend makes a single addition, whose order cannot matter."""
    return lambda parts: reference.all_reduce(
        [reference.all_reduce(parts[:size]), reference.all_reduce(parts[size:])]
    )


def two_hosts(ctx):
    pretend(ctx, f"ranks_per_host={ctx.world // 2}")
    ctx.monkeypatch.setattr(_hierarchy, "_SHARD_BYTES", 64 << 10)
    with new_communicator(ctx) as comm:
        for case, token_counts in [
            (Case(1001, BF16, "all_reduce"), (1, 0, 150)),
            (Case(4096, BF16), (3,)),
            (Case(1024, FP16, "moe_finalize_norm", top_k=2, quant="token_fp8"), (5,)),
            (Case(7, FP32, "all_reduce"), (1,)),
        ][: 4 if ctx.world == 4 else 2]:
            case.check(ctx, comm, token_counts, (None,), by_island(ctx.world // 2))
        comm.suspend()
        comm.resume()

        between, sent = comm._dispatcher.hierarchy.between, []
        original = between.all_reduce_in_place
        ctx.monkeypatch.setattr(
            between, "all_reduce_in_place", lambda x: (sent.append(x.nbytes), original(x))
        )
        x, total = pattern(ctx, 0, (8, 4096))
        before = comm.stats()["strategies"]["hierarchical"]
        assert_same_bits(comm.all_reduce(x), total)
        comm.check()
        assert sent == [x.nbytes // (ctx.world // 2) + 16]
        stats = comm.stats()
        assert stats["strategies"]["hierarchical"] == {
            "calls": before["calls"] + 1,
            "bytes": before["bytes"] + x.nbytes,
        }
        with pytest.raises(Unsupported, match="symmetric memory needs ranks that all reach"):
            comm.symmetric_empty((4,), BF16)
        return comm.strategies, stats["topology"], stats["strategies"]["backend"]["calls"]


@pytest.mark.parametrize("world", [4, 8])
def test_two_hosts_sum_and_each_rank_sends_only_its_share_between_them(ranks, world):
    assert ranks.run(world, two_hosts) == [(("hierarchical", "backend"), "islands", 0)] * world


class ReplayableGloo(Backend):
    """The emulator's graphs can hold a call of gloo, as a GPU's can hold one of NCCL."""

    def __init__(self, group):
        super().__init__(group)
        self.capturable = True

    def all_reduce_in_place(self, x):
        if EmulatedRuntime.recording is None:
            return super().all_reduce_in_place(x)
        EmulatedRuntime.recording.append(lambda: dist.all_reduce(x, group=self.group))


@contextmanager
def capturable_backend(ctx):
    if ctx.emulate:
        ctx.monkeypatch.setattr("engine_plugin.runtime._backend.Backend", ReplayableGloo)
        yield ReplayableGloo(ctx.group)
        return
    if ctx.sms is not None:
        for name, value in {
            "MULTI_RANK_GPU_ENABLE": 1,
            "NVLS_ENABLE": 0,
            "IB_DISABLE": 1,
            "MAX_CTAS": 2,
        }.items():
            ctx.monkeypatch.setenv(f"NCCL_{name}", str(value))
    with subgroup(Bootstrap(ctx.group, ctx.device), range(ctx.world), ctx.device, {"cuda": "nccl"}) as owned:
        yield Backend(owned.group)


def replays(ctx):
    pretend(ctx, f"ranks_per_host={ctx.world // 2}")
    with capturable_backend(ctx) as backend, new_communicator(ctx, backend) as comm:
        x = pattern(ctx, 0, (3, 4096))[0]
        with comm.capture(), graph(ctx) as captured:
            result = comm.all_reduce(x)
        for call in range(1, 5):
            values, total = pattern(ctx, call, x.shape)
            x.copy_(values)
            captured.replay()
            comm.check()
            assert_same_bits(result, total)
        del captured
        return comm.stats()["strategies"]["hierarchical"]["calls"]


@pytest.mark.parametrize("world", [4, 8])
def test_graphs_replay_it(ranks, world):
    if 0 < torch.cuda.device_count() < world:
        version = ctypes.c_int()
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
        if version.value < FIRST_TO_SHARE_A_GPU:
            pytest.skip("ranks that share a GPU need NCCL 2.30 or later: put one in LD_PRELOAD")
    assert ranks.run(world, replays) == [4] * world


def one_rank_stalls(ctx):
    pretend(ctx, "ranks_per_host=2")
    with new_communicator(ctx) as comm:
        # Only the stalled rank's neighbour gives up by its own clock.
        comm.set_timeout(0.3 if ctx.rank == 2 else 3)
        ctx.barrier()
        if ctx.rank == 3:
            dist.recv(torch.zeros(1), group=ctx.group, group_src=2)
        with pytest.raises(CollectiveError) as caught:
            comm.all_reduce(pattern(ctx, 0, (2, 4096))[0])
            comm.check()
        if ctx.rank == 2:  # It has given up, so its neighbour may come.
            dist.send(torch.zeros(1), group=ctx.group, group_dst=3)
        with pytest.raises(CollectiveError):
            comm.all_reduce(torch.ones(8, device=ctx.device))
        # As set-up does after a failure in tuning.
        comm._endpoint.connection.link.reset()
        comm.set_timeout(20)
        x, total = pattern(ctx, 1, (2, 4096))
        assert_same_bits(comm.all_reduce(x), total)
        comm.check()
        return isinstance(caught.value, CollectiveTimeout), str(caught.value)


def test_a_failure_in_one_island_fails_the_call_in_the_other(ranks):
    failures = ranks.run(4, one_rank_stalls)
    assert failures[2][0] and "rank 2 waited 0.3 s for rank 3" in failures[2][1]
    assert "a rank of another island has failed" in failures[0][1]


def one_island_cannot_wake(ctx):
    pretend(ctx, "ranks_per_host=2")
    with new_communicator(ctx) as comm:
        comm.suspend()
        if ctx.rank == 3:
            refuse(ctx.monkeypatch, comm._endpoint.launcher.driver, "create")
        with pytest.raises(SetupError, match="create refused"):
            comm.resume()
        comm.resume()
        x, total = pattern(ctx, 0, (2, 4096))
        assert_same_bits(comm.all_reduce(x), total)
        comm.check()


def test_a_failure_to_wake_in_one_island_is_raised_in_all_and_can_be_tried_again(ranks):
    ranks.run(4, one_island_cannot_wake)


def falls_back(ctx, machine, options):
    pretend(ctx, machine)
    with new_communicator(ctx, **options) as comm:
        x, total = pattern(ctx, 0, (2, 64))
        assert_same_bits(comm.all_reduce(x), total)
        return comm.strategies, comm.stats()["refused"]["peer memory"]


@pytest.mark.parametrize(
    ("world", "machine", "options", "reason"),
    [
        (3, "ranks_per_host=2", {}, "uneven, with 1 or 2 ranks"),
        (2, "ranks_per_host=1", {}, "no two ranks reach each other's memory"),
        (4, "ranks_per_host=2", {"deterministic": True}, "not deterministic"),
        (4, "ranks_per_host=2", {"transport": "fabric"}, "connecting each island failed"),
    ],
)
def test_the_backend_serves_other_groups_and_the_reason_is_given(ranks, world, machine, options, reason):
    (strategies, why), *others = ranks.run(world, falls_back, machine, options)
    assert strategies == ("backend",) and reason in why and others == [(strategies, why)] * (world - 1)
