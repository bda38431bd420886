import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from engine_plugin.cli._output import Failure
from engine_plugin.cli._ranks import plan_launch, run_ranks
from engine_plugin.config import Config
from tests.cli.support import ROOT, is_running, wait_until


def misbehaves(how, rank):
    """Every rank starts a process of its own and then waits, except that rank 1 fails as told."""
    helper = subprocess.Popen(["sleep", "600"])
    for pids in rank.gather([os.getpid(), helper.pid]):
        rank.report("pids", pids)
    rank.settle()
    if rank.index == 1 and how == "raises":
        raise KeyError("the cause")
    if rank.index == 1 and how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def run(how, on_pids, timeout_s=120):
    launch = plan_launch(2, Config(emulate=True), None, timeout_s)
    run_ranks(launch, functools.partial(misbehaves, how), lambda _, pids: on_pids(pids))


@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", r"(?s)rank 1 failed:.*KeyError: 'the cause'"), ("dies", "rank 1 was killed by signal 9")],
)
def test_a_failed_rank_is_named_and_nothing_is_left_running(how, message):
    pids = []
    with pytest.raises(Failure, match=message):
        run(how, pids.extend)
    assert len(pids) == 4
    wait_until(lambda: not any(map(is_running, pids)))


def test_ranks_that_fall_silent_are_stopped():
    with pytest.raises(Failure, match="no progress from rank 0, rank 1 in 1 s"):
        run("hangs", lambda pids: None, timeout_s=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_the_command(number):
    # A shell's background job inherits an ignored SIGINT.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    script += f"from {__name__} import run; run('hangs', lambda pids: print(*pids, flush=True))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as command:
        pids = [int(pid) for _ in range(2) for pid in command.stdout.readline().split()]
        assert len(pids) == 4 and all(map(is_running, pids))
        command.send_signal(number)
    wait_until(lambda: not any(map(is_running, pids)))
