"""What both engines' workers do when a call fails in the middle of a step."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest

from engine_plugin import CollectiveTimeout
from engine_plugin.engines._steps import Steps
from engine_plugin.engines._watchdog import Watchdog
from tests.support.cases import new_communicator


def fail_in_a_step(ctx):
    with new_communicator(ctx) as comm:
        if ctx.rank == 0:
            logger = mock.Mock(logging.Logger)
            watchdog = Watchdog([comm], logger)
            watchdog.stop()  # an engine may kill the worker before this thread looks again
            steps = Steps([comm], watchdog, ctx.device, SimpleNamespace(world_size=1), 0, leads_stage=True)
            with pytest.raises(KeyError), steps.naming_the_cause():
                raise KeyError("the engine's own")
            logger.error.assert_not_called()

            comm.set_timeout(0.2)
            steps.end().wait()
            for _ in range(2):
                with pytest.raises(CollectiveTimeout, match="for rank 1"), steps.naming_the_cause():
                    steps.call_the_roll()
            logger.error.assert_called_once_with(mock.ANY, "CollectiveTimeout", watchdog.failure)
        ctx.barrier()


def test_the_cause_is_logged_once_before_the_engine_sees_the_error(ranks):
    ranks.run(2, fail_in_a_step)
