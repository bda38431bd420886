import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from benchmarks.ab_one_gpu import _report, _trials
from benchmarks.ab_one_gpu.__main__ import _trial, app
from benchmarks.ab_one_gpu._engines import QuickSglang, QuickVllm, Setup
from engine_plugin.cli._output import Failure
from engine_plugin.cli.ab._engine import Experiment, Request
from tests.cli.support import ROOT, is_running, table_rows, wait_until


class Noted:
    """Writes each step in the file that stands for its model. A token takes STEP_MS."""

    vocabulary_size = 8

    def __init__(self, experiment, arm):
        self.diary, self.arm = Path(experiment.model), arm
        self.note("starts")
        if os.environ.get("STEP_MS") == "never":
            raise RuntimeError("no memory")

    def note(self, step):
        with self.diary.open("a") as file:
            print(self.arm, step, file=file)

    @staticmethod
    def prepare(experiment):
        pass

    @staticmethod
    def environment(arm):
        return {"STEP_MS": "10"}

    def generate(self, prompts, output_tokens):
        step = float(os.environ["STEP_MS"]) / 1e3
        return [Request([1, 2], [len(prompt) * step, (len(prompt) + 1) * step]) for prompt in prompts]

    def describe(self):
        machine = {"engine": "vLLM", "device": "H100", "shared_gpu": True, "backends": ["NCCL"]}
        return {
            **machine,
            "flashinfer": False,
            "tpfuse": {"strategies": {}} if self.arm == "tpfuse" else None,
        }

    def close(self):
        time.sleep(0.5)
        self.note("closes")


class Watching(Noted):
    """Also notes each run, and whether the arms beside it are stopped."""

    def generate(self, prompts, output_tokens):
        others = [each for each in psutil.Process().parent().children() if each.pid != os.getpid()]
        self.note(f"runs beside {sum(each.status() == psutil.STATUS_STOPPED for each in others)} stopped")
        return super().generate(prompts, output_tokens)


@pytest.fixture
def trial(tmp_path):
    def make(name, arm, step_ms, prompts=(2048,)):
        values = {"model": str(tmp_path / "diary"), "tp": 2, "engine_arguments": [], "arms": [arm]}
        values |= {"batch_sizes": [1], "input_tokens": 1, "output_tokens": 2, "repeats": 1}
        experiment = Experiment(**values, side_by_side=False)
        return _trials.Trial("m", name, experiment, {"STEP_MS": step_ms}, tmp_path / f"{name}.log", prompts)

    return make


def test_interleaved_arms_take_turns_while_the_others_are_stopped(trial, tmp_path, capsys):
    trials = [trial("control", "stock", "1", ()), trial("tpfuse", "tpfuse", "9", ())]
    list(_trials.run(Watching, trials, 120, interleave=True))
    assert (tmp_path / "diary").read_text().splitlines() == [
        *("stock starts", "tpfuse starts"),
        *("tpfuse runs beside 1 stopped", "stock runs beside 1 stopped"),
        *("stock runs beside 1 stopped", "tpfuse runs beside 0 stopped"),  # Stock has had its last run.
        *("stock closes", "tpfuse closes"),
    ]
    _report.show(_report.summarise(trials))
    assert table_rows(capsys.readouterr().out)[-2:] == [
        ["m", "control (without FlashInfer)", "10.000"],
        ["m", "tpfuse (served no call)", "9.000"],
    ]


class Stuck(Noted):
    def generate(self, prompts, output_tokens):
        time.sleep(600)


def test_a_stopped_arm_ends_with_the_command(trial):
    trials = [trial("stock", "stock", "1"), trial("tpfuse", "tpfuse", "1")]
    script = f"import pickle, sys; from {__name__} import Stuck, _trials; "
    script += "list(_trials.run(Stuck, pickle.load(sys.stdin.buffer), 120, interleave=True))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE) as command:
        command.stdin.write(pickle.dumps(trials))
        command.stdin.close()
        children = psutil.Process(command.pid).children
        try:
            wait_until(lambda: any(each.status() == psutil.STATUS_STOPPED for each in children()))
            arms = [each.pid for each in children()]
        finally:
            command.kill()
    wait_until(lambda: not any(map(is_running, arms)))


def test_arms_take_the_gpu_in_turn_and_a_failure_keeps_what_was_measured(trial, tmp_path, capsys):
    trials = [trial("stock", "stock", "1"), trial("no-prefetch", "tpfuse", "9")]
    trials += [trial("tpfuse", "tpfuse", "never"), trial("nccl", "nccl", "1")]
    with pytest.raises(Failure, match=r"(?s)the tpfuse arm of m failed.*no memory"):
        list(_trials.run(Noted, trials, 120))
    steps = ["stock starts", "stock closes", "tpfuse starts", "tpfuse closes", "tpfuse starts"]
    assert (tmp_path / "diary").read_text().splitlines() == steps
    _report.show(_report.summarise(trials))
    *per_token, _, stock, ours = table_rows(capsys.readouterr().out)
    assert [stock[2:], ours[2:]] == [
        ["2048", "20480.000", "-", "-", "-"],
        ["2048", "18432.000", "1.111x", "-", "-"],
    ]
    assert per_token[-3:] == [
        ["m", "stock (without FlashInfer)", "10.000"],
        ["m", "no-prefetch (served no call)", "9.000 (10.0%)"],
        ["m", "tpfuse", "-"],
    ]


def test_over_host_memory_vllm_has_only_nccl_and_room_for_the_prompt():
    usual, host = (
        {*QuickVllm.settings(setup, {})[0]} for setup in (Setup([1], [], False), Setup([1], [2048], True))
    )
    assert "--max-model-len=256" in usual and "--disable-custom-all-reduce" not in usual
    assert host >= {"--max-model-len=2304", "--max-num-batched-tokens=2304", "--disable-custom-all-reduce"}


@pytest.mark.parametrize("engine", [QuickVllm, QuickSglang])
def test_over_host_memory_no_engine_lets_nccl_share_device_memory(engine):
    assert engine.machine(Setup([1], [], True)).get("NCCL_CUMEM_ENABLE", "0") == "0"


def test_the_arms_for_overlap_set_it_in_each_engine(tmp_path):
    values = {"model": "", "tp": 2, "engine_arguments": [], "arms": ["stock"], "batch_sizes": [1]}
    template = Experiment(**values, input_tokens=1, output_tokens=2, repeats=1, side_by_side=False)

    def trial(engine, arm):
        return _trial(engine, template, Setup([1], [4096], True), "llama", arm, 64, [], tmp_path)

    stock, ours = (trial(QuickVllm, arm).experiment for arm in ("stock-dbo", "overlap"))
    assert stock.arms == ["stock"] and "--enable-dbo" in stock.engine_arguments
    assert "--enable-dbo" not in ours.engine_arguments and '"overlap": true' in ours.engine_arguments[-1]
    assert '"overlap": true' in trial(QuickSglang, "overlap").variables["TPFUSE"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--models=gpt", "--models must be some of llama,"),
        ("--arms=", "--arms must be"),
        ("--engine=sglang --arms=stock-dbo", "only vLLM has"),
        ("--batch-sizes=0", "batch"),
        ("--prompts=2k", "--prompts must be numbers of tokens"),
        ("--host-memory", "--host-memory needs --nccl-library"),
    ],
)
def test_bad_options_are_refused(argument, message):
    result = CliRunner().invoke(app, argument.split(), catch_exceptions=False)
    assert result.exit_code == 2
    assert message in result.output
