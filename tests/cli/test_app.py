import subprocess
import sys

from tests.cli.support import ROOT


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "engine_plugin.cli", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("bench", "ab", "tune", "doctor"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "matplotlib", "vllm"}
