import subprocess
import sys
from pathlib import Path

import pytest

from engine_plugin.cli._output import publish
from tests.cli.support import ROOT


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "engine_plugin.cli", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("bench", "ab", "tune", "doctor"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "matplotlib", "vllm"}


def test_a_closed_pipe_or_a_full_disk_loses_only_its_own_output(tmp_path):
    def closed_pipe(report):
        raise BrokenPipeError

    with pytest.raises(OSError, match="No space left"):
        publish({}, closed_pipe, lambda _, path: path.touch(), Path("/dev/full"), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").exists()
