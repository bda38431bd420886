"""What both engines' workers do when a call fails in the middle of a step, and how long a call may wait."""

import itertools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from engine_plugin import CollectiveTimeout, Config
from engine_plugin.engines import _stalls
from engine_plugin.engines._options import parse_options
from engine_plugin.engines._steps import Deadline, Steps, serving_timeout_s
from engine_plugin.engines._watchdog import Watchdog
from tests.support.cases import new_communicator, pattern, pretend


def steps_of(ctx, comm):
    logger = mock.Mock(logging.Logger)
    watchdog = Watchdog([comm], logger)
    watchdog.stop()  # an engine may kill the worker before this thread looks again
    return Steps([comm], watchdog, ctx.device, SimpleNamespace(world_size=1), 0, leads_stage=True), logger


def fail_in_a_step(ctx):
    with new_communicator(ctx) as comm:
        if ctx.rank == 0:
            steps, logger = steps_of(ctx, comm)
            watchdog = steps.watchdog
            with pytest.raises(KeyError), watchdog:
                raise KeyError("the engine's own")
            logger.error.assert_not_called()

            comm.set_timeout(0.2)
            steps.end().wait()
            for _ in range(2):
                with pytest.raises(CollectiveTimeout, match="for rank 1"), watchdog:
                    steps.heartbeat()
            logger.error.assert_called_once_with(mock.ANY, "CollectiveTimeout", watchdog.failure)
        ctx.barrier()


def test_the_cause_is_logged_once_before_the_engine_sees_the_error(ranks):
    ranks.run(2, fail_in_a_step)


def good_steps(ctx):
    with new_communicator(ctx) as comm:
        steps, _ = steps_of(ctx, comm)
        side = torch.cuda.Stream() if ctx.device.type == "cuda" else None
        current = side and torch.cuda.current_stream()
        for number, options in enumerate([{}, {"samples_later": True}, {"stream": side}] * 2):
            x, total = pattern(ctx, number, (2, 256))
            result, step = comm.all_reduce(x), steps.end(**options)
            assert torch.equal(result + 0, total)
            steps.confirm(step)
            assert step.has_ended() and (side is None or torch.cuda.current_stream() == current)
            if number == 2:
                comm.suspend()
                comm.resume()
        stats = comm.stats()
        assert stats["operations"] == {"all_reduce": 6}
        assert sum(each["calls"] for each in stats["strategies"].values()) == 6
    with pytest.raises(RuntimeError, match="closed"):
        steps.heartbeat()


def test_heartbeats_between_calls_change_no_sum_and_no_counter(ranks):
    ranks.run(2, good_steps)


def fail_on_the_peer(ctx, samples_later):
    with new_communicator(ctx) as comm:
        steps, _ = steps_of(ctx, comm)
        x, total = pattern(ctx, 0, (1, 256))
        comm.set_timeout(0.2)
        if ctx.rank == 1:
            # On a GPU the host is ahead, and queues the heartbeat before it can know of the failure.
            ctx.monkeypatch.setattr(comm, "_require_usable", lambda: None)
            comm.all_reduce(x)
            with pytest.raises(CollectiveTimeout):
                steps.confirm(steps.end())
        ctx.barrier()
        if ctx.rank == 0:
            assert torch.equal(comm.all_reduce(x), total)
            comm.check()  # the peer's data was there, so this rank knows of no failure
            step = steps.end(samples_later=samples_later)
            if samples_later:
                x.sum().item()
            with pytest.raises(CollectiveTimeout, match="for rank 1"):
                steps.confirm(step)
        ctx.barrier()


@pytest.mark.parametrize("samples_later", [False, True])
def test_a_step_is_not_confirmed_if_only_a_peer_has_failed(ranks, samples_later):
    ranks.run(2, fail_on_the_peer, samples_later)


def in_host_memory(ctx):
    with new_communicator(ctx, transport="host") as comm:
        kernels = comm._endpoint.launcher.runtime._functions
        loaded = set(kernels)
        steps, _ = steps_of(ctx, comm)
        steps.confirm(steps.end())
        assert set(kernels) == loaded


def test_in_host_memory_the_heartbeat_is_the_handshake_that_was_tested_there(ranks):
    ranks.run(2, in_host_memory)


def across_islands(ctx):
    pretend(ctx, "ranks_per_host=2")
    with new_communicator(ctx) as comm:
        steps, _ = steps_of(ctx, comm)
        steps.confirm(steps.end())
        assert comm.stats()["strategies"]["hierarchical"]["calls"] == 1


def test_between_islands_the_heartbeat_is_an_allreduce(ranks):
    ranks.run(4, across_islands)


@pytest.mark.parametrize(
    ("limit", "timeout"),
    [(300, 285), (3600, 3420), (20, 16.75), (4, 2), (0.1, 0.05)]
    + [(off_or_huge, 1e6) for off_or_huge in (None, 0, -1, 1.5e6, 10**400, float("inf"), float("nan"))],
    ids=lambda value: str(value)[:12],
)
def test_the_deadline_ends_just_before_the_engines(limit, timeout):
    assert Config(timeout_s=serving_timeout_s(parse_options(True), limit)).timeout_s == timeout


@pytest.mark.parametrize("timeout", [5, 60, 900])
def test_a_timeout_that_was_set_wins_even_if_it_is_the_default(timeout):
    assert serving_timeout_s(parse_options({"timeout_s": timeout}), 300) == timeout


def hang_in_the_backend(ctx):
    """Returns what each rank's watchdog said in each case."""
    ctx.monkeypatch.setattr(_stalls, "LAG_S", 0)
    ctx.monkeypatch.setattr(_stalls, "_STORE_TIMEOUT_S", 60)
    said = {}

    def polls(stalls, count):
        """Each is worth a second. All ranks poll in step, so a peer has always written what it is to."""
        for _ in range(count):
            stalls._polled_at -= 100
            error = stalls._poll()
            meet()
        return error and str(error)

    def meet():
        """Through the store, since the group is busy with the call that hangs."""
        store, key = comm._endpoint.bootstrap.store, f"meeting/{next(meetings)}"
        store.set(f"{key}/{ctx.rank}", "")
        store.wait([f"{key}/{rank}" for rank in range(3)])

    meetings = itertools.count()
    with new_communicator(ctx, transport="none", name="tp") as comm, ThreadPoolExecutor(1) as host:
        steps, _ = steps_of(ctx, comm)
        deadline = Deadline([comm], 4, grace_steps=1)
        stalls = _stalls.Stalls(steps, deadline, engine_limit_s=12)
        with steps.watchdog:
            said["warm-up"] = polls(stalls, 12)
        deadline.count(steps.end())
        steps.last.wait()
        deadline.arm_if_due()
        said["idle"] = polls(stalls, 12)
        with steps.watchdog:
            said["slow on all ranks"] = polls(stalls, 8)
            said["past the engine's limit"] = polls(stalls, 2)

        x, total = pattern(ctx, 0, (1, 256))
        ctx.synchronize()  # the other thread has another stream
        with steps.watchdog:
            if ctx.rank != 1:
                call = host.submit(lambda: comm.all_reduce(x).cpu())
                while not _stalls._calls_begun(comm):
                    time.sleep(0.01)
            said["in time"], said["too late"] = polls(stalls, 4), polls(stalls, 1)
            assert torch.equal(comm.all_reduce(x).cpu() if ctx.rank == 1 else call.result(), total.cpu())
            said["moving again"] = polls(stalls, 4)
            ctx.monkeypatch.setattr(_stalls, "_STORE_TIMEOUT_S", 0.01)
            ctx.monkeypatch.setattr(_stalls, "_late_ranks", lambda _: time.sleep(60))
            said["no store"] = polls(stalls, 1)
    return {case: text.partition(" for ")[2] for case, text in said.items() if text}


def test_a_step_that_hangs_in_the_backend_names_the_late_rank_and_a_slow_one_goes_on(ranks):
    on_all = {
        "past the engine's limit": "a step that makes no progress, though no rank is behind it",
        "no store": "a step, and the group's store does not answer (TimeoutError())",
    }
    on_peers = on_all | {"too late": "rank 1 of tp, in a step that makes no progress"}
    assert ranks.run(3, hang_in_the_backend) == [on_peers, on_all, on_peers]
