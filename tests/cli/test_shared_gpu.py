import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from engine_plugin.cli._shared_gpu import MPS_CONTROL, mps_daemon
from tests.cli.support import ROOT, wait_until

PIPE = "CUDA_MPS_PIPE_DIRECTORY"


@pytest.fixture
def orders(tmp_path, monkeypatch):
    """A stand-in for NVIDIA's control program, and the file in which it notes each order and its daemon."""
    control = tmp_path / MPS_CONTROL
    control.write_text(f'#!/bin/sh\necho "${{1:-$(cat)}} ${PIPE}" >> "${{0%/*}}/orders"\nexit $MPS_STATUS\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv(PIPE, raising=False)
    return tmp_path / "orders"


def test_the_daemon_is_quit_and_the_environment_restored_after_an_error(orders, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_LOG_DIRECTORY", "/mine")
    before = dict(os.environ)
    with pytest.raises(KeyError), mps_daemon():
        pipe = os.environ[PIPE]
        raise KeyError
    assert orders.read_text().splitlines() == [f"-d {pipe}", f"quit -t 5 {pipe}"]
    assert dict(os.environ) == before
    assert not Path(pipe).parent.exists()


def test_someone_elses_daemon_is_left_alone(orders, monkeypatch):
    monkeypatch.setenv(PIPE, "/theirs")
    with mps_daemon():
        assert os.environ[PIPE] == "/theirs"
    assert not orders.exists()


def test_a_daemon_that_does_not_start_is_an_error(orders, monkeypatch):
    monkeypatch.setenv("MPS_STATUS", "1")
    with pytest.raises(RuntimeError, match="need MPS, which did not start"), mps_daemon():
        pass
    assert PIPE not in os.environ


def test_the_daemon_is_quit_even_after_sigkill(orders):
    script = "from engine_plugin.cli._shared_gpu import *\nwith mps_daemon(): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    wait_until(lambda: "quit" in orders.read_text())
