import subprocess
import sys
from pathlib import Path

import pytest

from engine_plugin.cli._output import publish
from engine_plugin.cli.ab import _command as ab_command
from engine_plugin.cli.bench import _command as bench_command
from engine_plugin.cli.doctor import _command as doctor_command
from tests.cli.support import ROOT, tpfuse


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "engine_plugin.cli", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("bench", "ab", "tune", "doctor"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "matplotlib", "vllm"}


def test_every_path_may_start_at_home(tmp_path, monkeypatch):
    calls = []
    for module, name in ((bench_command, "bench"), (ab_command, "ab"), (doctor_command, "examine")):
        monkeypatch.setattr(module, name, lambda *given, **named: calls.append((given, named)))
    monkeypatch.setattr(doctor_command, "show", lambda findings, as_json: None)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a").write_text("timeout_s: 7")
    inputs, outputs = ["--config=~/a", "--nccl-library=~/a"], ["--json=~/b", "--plot=~/c.png"]
    tpfuse("bench", "--emulate", *inputs, *outputs)
    tpfuse("ab", "~/model", "--tp=2", "--engine=vLLM", "--arms=NCCL", "--logs=~/logs", *outputs)
    tpfuse("doctor", *inputs)
    ((launch, _), bench), ((_, experiment), ab), (_, doctor) = calls
    assert launch.config.timeout_s == 7
    assert launch.nccl_library == doctor["nccl_library"] == doctor["file"] == tmp_path / "a"
    assert bench["json"] == ab["json"] == tmp_path / "b" and bench["plot"] == ab["plot"] == tmp_path / "c.png"
    assert (experiment.model, experiment.arms, ab["logs"]) == (
        f"{tmp_path}/model",
        ["nccl"],
        tmp_path / "logs",
    )
    assert f"{tmp_path}/a exists" in tpfuse("tune", "~/a").stderr


@pytest.mark.parametrize(
    ("argument", "message"),
    [("--batch-sizes=1,024", "1,024 could be one number or two"), ("--logs=", "'' is not a path")],
)
def test_ab_names_a_value_that_it_cannot_read(monkeypatch, argument, message):
    monkeypatch.setattr(ab_command, "ab", lambda *given, **named: None)
    result = tpfuse("ab", "model", "--tp=2", argument)
    assert result.exit_code == 2 and message in result.stderr


def test_a_closed_pipe_or_a_full_disk_loses_only_its_own_output(tmp_path):
    def closed_pipe(report):
        raise BrokenPipeError

    with pytest.raises(OSError, match="No space left"):
        publish({}, closed_pipe, lambda _, path: path.touch(), Path("/dev/full"), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").exists()
