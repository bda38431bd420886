"""What both engines' workers do when a call fails in the middle of a step, and how long a call may wait."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest

from engine_plugin import CollectiveTimeout, Config
from engine_plugin.engines._options import parse_options
from engine_plugin.engines._steps import Steps, serving_timeout_s
from engine_plugin.engines._watchdog import Watchdog
from tests.support.cases import new_communicator


def fail_in_a_step(ctx):
    with new_communicator(ctx) as comm:
        if ctx.rank == 0:
            logger = mock.Mock(logging.Logger)
            watchdog = Watchdog([comm], logger)
            watchdog.stop()  # an engine may kill the worker before this thread looks again
            steps = Steps([comm], watchdog, ctx.device, SimpleNamespace(world_size=1), 0, leads_stage=True)
            with pytest.raises(KeyError), steps.logging_failures():
                raise KeyError("the engine's own")
            logger.error.assert_not_called()

            comm.set_timeout(0.2)
            steps.end().wait()
            for _ in range(2):
                with pytest.raises(CollectiveTimeout, match="for rank 1"), steps.logging_failures():
                    steps.heartbeat()
            logger.error.assert_called_once_with(mock.ANY, "CollectiveTimeout", watchdog.failure)
        ctx.barrier()


def test_the_cause_is_logged_once_before_the_engine_sees_the_error(ranks):
    ranks.run(2, fail_in_a_step)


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
