"""The pool that every test of several ranks runs on: it must report failures, and never hang."""

import os
import signal
import time

import pytest

from tests.support import Ranks, RanksFailed


def identify(ctx):
    ctx.barrier()
    return ctx.rank, ctx.world, os.getpid()


def test_members_keep_their_processes_and_get_ranks_from_zero(ranks):
    pids = [pid for *_, pid in ranks.run(8, identify)]
    assert ranks.run(2, identify, members=(2, 5)) == [(0, 2, pids[2]), (1, 2, pids[5])]


def fail_in_three_ways(ctx):
    if ctx.rank == 0:
        assert ctx.world + 39 == 7
    if ctx.rank == 1:
        os._exit(5)
    time.sleep(600)


def test_a_failure_shows_every_rank_and_the_pool_starts_again(monkeypatch):
    monkeypatch.setattr("tests.support.ranks.GRACE_S", 1)
    with Ranks(3, mps=False) as pool:
        before = pool.run(3, identify)
        with pytest.raises(RanksFailed) as failure:
            pool.run(3, fail_in_three_ways)
        assert "(3 + 39) == 7" in str(failure.value)
        assert "rank 1: died with exit code 5" in str(failure.value)
        assert "in fail_in_three_ways" in str(failure.value).partition("rank 2: still running")[2]
        assert not set(before) & set(pool.run(3, identify))


def die_or_read(ctx, name):
    if ctx.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return os.environ[name]


def test_a_fresh_pool_has_its_environment_and_survives_a_death():
    with Ranks(2, env={"TPFUSE_TEST_WORD": "fresh"}, mps=False) as pool:
        assert pool.run(2, die_or_read, "TPFUSE_TEST_WORD", may_die=[1]) == ["fresh", None]
