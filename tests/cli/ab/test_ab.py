import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from engine_plugin.cli._app import app
from engine_plugin.cli._output import Failure
from engine_plugin.cli._shared_gpu import mps_daemon
from engine_plugin.cli.ab import _command, _report
from engine_plugin.cli.ab._command import ab
from engine_plugin.cli.ab._distance import TOP_TOKENS
from engine_plugin.cli.ab._engine import Experiment, Request
from engine_plugin.cli.ab._gate import read_baseline
from engine_plugin.cli.ab._prompts import read_prompts
from engine_plugin.cli.ab._report import ArmResult
from engine_plugin.cli.ab._vllm import configure_arm
from tests.cli.ab.stand_ins import FACTS, Diary, Echo, NoModel, steady
from tests.cli.support import ON_GPU, ROOT, plot_text, table_rows, tpfuse


def experiment(**changes):
    values = {"model": "m", "tp": 2, "engine_arguments": [], "arms": ["nccl", "stock", "tpfuse"]}
    values |= {
        "batch_sizes": [1, 2],
        "input_tokens": 3,
        "output_tokens": 4,
        "repeats": 2,
        "side_by_side": False,
    }
    return Experiment(**values | changes)


def test_figures_are_medians_over_runs_with_their_spread():
    runs = [[steady(10)], [steady(30)], [steady(14)], [steady(20), steady(20)]]
    report = _report.summarise(experiment(), {"nccl": ArmResult(FACTS, runs)})
    one, two = report["arms"]["nccl"]["batches"]
    assert one["tpot_median_ms"] == pytest.approx({"median": 14, "min": 10, "max": 30})
    assert one["ttft_ms"]["median"] == pytest.approx(100)
    assert (two["batch"], two["tokens_per_s"]["median"]) == (2, pytest.approx(8 / 0.16))


def test_a_stall_shows_in_p99_and_tokens_that_arrive_together_share_their_step():
    stalled = Request([0] * 51, [0.01 * index for index in range(50)] + [1.49])
    in_pairs = Request([0] * 5, [0.1, 0.12, 0.12, 0.14, 0.14])
    results = {"nccl": ArmResult(FACTS, [[stalled]]), "stock": ArmResult(FACTS, [[in_pairs]])}
    nccl, stock = (_report.summarise(experiment(), {arm: results[arm]})["arms"][arm] for arm in results)
    assert nccl["batches"][0]["tpot_median_ms"]["median"] == pytest.approx(10)
    assert nccl["batches"][0]["tpot_p99_ms"]["median"] > 500
    assert stock["batches"][0]["tpot_p99_ms"]["median"] == pytest.approx(10)


@pytest.mark.parametrize(
    ("backends", "label"),
    [
        (["FlashInfer fused", "FlashInfer", "NCCL"], "stock"),
        (["FlashInfer", "NCCL"], "stock (without FlashInfer's fusion)"),
    ],
)
def test_flashinfers_plain_allreduce_does_not_pass_for_its_fusion(backends, label):
    results = {"stock": ArmResult({**FACTS, "flashinfer": True, "backends": backends}, [[steady(9)] * 2])}
    assert _report.summarise(experiment(), results)["arms"]["stock"]["label"] == label


def test_the_report_says_what_each_arm_really_was(capsys, tmp_path):
    served = {"strategies": {"one_shot_push": {"calls": 1200}, "two_shot_push": {"calls": 0}}}
    served["fusion"] = {"allreduces": 9, "fused": 7, "unfused": {"[its] $own$ reason": 2}}
    results = {
        "nccl": ArmResult(FACTS, [[steady(10), steady(10)]]),
        "stock": ArmResult(FACTS, [[steady(9), steady(9)]]),
        "tpfuse": ArmResult({**FACTS, "tpfuse": served}, [[steady(8), steady(8, (1, 2, 3, 9))]]),
    }
    model = r"[red]$\bad{$"
    arguments = ["--hf-token", "secret", "--hf_token=secret", "--seed=1"]
    report = _report.summarise(experiment(model=model, engine_arguments=arguments), results)
    _report.show(report)
    _report.draw(report, tmp_path / "ab.svg")
    text = capsys.readouterr().out
    assert f"{model}: vLLM 0.35.0, 2 ranks sharing one GPU" in text
    assert [row[:5] for row in table_rows(text)[-3:]] == [
        ["nccl", "NCCL", "4,096", "-", "-"],
        ["stock (without FlashInfer)", "NCCL", "4,096", "100.0%", "100.0%"],
        ["tpfuse", "one_shot_push 1,200 calls; the backend is NCCL", "4,096", "87.5%", "50.0%"],
    ]
    assert "ranks sharing one GPU" in plot_text(tmp_path / "ab.svg")
    lines = ["tpfuse: 7 of 9 allreduces are fused", "tpfuse: 2 not fused: [its] $own$ reason"]
    assert text.splitlines()[-2:] == report["arms"]["tpfuse"]["fusion_lines"] == lines
    assert " ".join(lines) in plot_text(tmp_path / "ab.svg")
    assert report["experiment"]["engine_arguments"] == ["--hf-token", "...", "--hf_token=...", "--seed=1"]


@pytest.mark.parametrize(
    ("arm", "given", "expected"),
    [
        ("nccl", {"mine": 1, "tpfuse": True}, {"mine": 1}),
        ("stock", {"mine": 1, "tpfuse": {"max_sms": 8}}, {"mine": 1}),
        ("tpfuse", {"mine": 1}, {"mine": 1, "tpfuse": True}),
        ("tpfuse", {"tpfuse": {"max_sms": 8}}, {"tpfuse": {"max_sms": 8}}),
    ],
)
def test_an_arm_changes_only_its_own_switches(arm, given, expected):
    passes = SimpleNamespace(fuse_allreduce_rms=None, fuse_norm_quant=True)
    parsed = SimpleNamespace(
        additional_config=given,
        compilation_config=SimpleNamespace(pass_config=passes),
        disable_custom_all_reduce=False,
    )
    configure_arm(parsed, experiment(), arm)
    assert parsed.additional_config == expected
    assert parsed.disable_custom_all_reduce == (arm == "nccl")
    assert vars(passes) == {"fuse_allreduce_rms": False if arm == "nccl" else None, "fuse_norm_quant": True}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--side-by-side"], "needs --kv-cache-memory-bytes"),
        (["--arms", "nccl,fast"], "'nccl', 'stock' or 'tpfuse'"),
        (["--batch-sizes", "1,0"], "batch_sizes.1: Input should be greater than 0"),
        (["--tensor_parallel_size=4"], "as MODEL --tp N"),
        (["--engine=sglang", "--tp-size=4"], "as MODEL --tp N"),
        (["--engine=sglang", "--side-by-side"], "is for vLLM"),
        (["--engine=other"], "'other' is not one of 'vllm', 'sglang'"),
        (["--json", "/no/such/folder/ab.json"], "cannot be written"),
    ],
)
def test_bad_options_are_refused_before_an_engine_starts(arguments, message):
    result = tpfuse("ab", "model", "--tp", 2, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_gpu_is_one_line(engine):
    result = tpfuse("ab", "model", "--tp", 2, "--engine", engine)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: no CUDA GPU is visible")
    assert result.stderr.count("\n") == 1


def test_a_failed_arm_loses_nothing_that_was_measured(tmp_path, capsys):
    files = {"json": tmp_path / "ab.json", "plot": tmp_path / "ab.png", "logs": tmp_path / "logs"}
    with pytest.raises(Failure, match="these arms failed: nccl"):
        ab(Echo, experiment(arms=["nccl", "stock"], side_by_side=True), **files, timeout_s=120)
    report = json.loads(files["json"].read_text())
    nccl, stock = report["arms"].values()
    assert nccl["error"] == "the nccl arm exited with status 7"
    assert ([b["batch"] for b in nccl["batches"]], [b["batch"] for b in stock["batches"]]) == ([1], [1, 2])
    assert (report["tokens_compared_with"], nccl["agreeing_tokens"]) == ("stock", 1.0)
    assert "the nccl arm's own output" in capsys.readouterr().err
    assert files["plot"].read_bytes().startswith(b"\x89PNG")


def test_an_engines_error_is_one_line_and_its_traceback_is_in_the_log(tmp_path, capsys):
    with pytest.raises(Failure, match="these arms failed: stock"):
        ab(NoModel, experiment(arms=["stock"]), json=None, plot=None, logs=tmp_path, timeout_s=120)
    _, line = capsys.readouterr().err.splitlines()
    assert "RuntimeError: the engine did not start; caused by FileNotFoundError: no such model" in line
    assert "Traceback" in (tmp_path / "stock.log").read_text()


@pytest.mark.parametrize("side_by_side", [False, True])
def test_an_arm_is_closed_early_only_to_make_room(tmp_path, capsys, side_by_side):
    plan = experiment(model=str(tmp_path), arms=["nccl", "stock"], side_by_side=side_by_side)
    ab(Diary, plan, json=tmp_path / "ab.json", plot=None, logs=tmp_path, timeout_s=120)
    events = (tmp_path / "diary").read_text().splitlines()
    if side_by_side:
        assert sorted(events[2:]) == ["nccl closes after the report", "stock closes after the report"]
    else:
        assert events == ["nccl starts", "nccl closes", "stock starts", "stock closes after the report"]
    errors = capsys.readouterr().err
    assert errors.count("After it was measured") == 1
    assert "the stock arm exited with status 3" in errors


OWN_PROMPTS = [
    {"prompt": "w5 w6"},
    {"messages": [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8"}]},
    {"prompt_token_ids": [9]},
]
THEIR_TOKENS = [[5, 6], [3, 7, 4], [9]]


def own_work(folder, on_gpu):
    """Save a model with a chat template, and prompts as Notepad would. Returns the command's arguments."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from benchmarks import random_model

    random_model.main(folder / "model", hidden=256, layers=1, vocabulary=256)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w3 {{ m.content }} {% endfor %}{{ 'w4' if add_generation_prompt }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", chat_template=template)
    tokenizer.save_pretrained(folder / "model")
    (folder / "own.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, OWN_PROMPTS)).encode("utf-8-sig"))
    # On a CPU the stock arm would be the nccl arm again.
    arguments = ["ab", folder / "model", "--tp=2", f"--arms=nccl,{'stock,' * on_gpu}tpfuse", "--repeats=1"]
    arguments += ["--batch-sizes=2", "--output-tokens=2", "--prompts", folder / "own.jsonl"]
    arguments += [f"--max-distance={rounding(on_gpu)}", "--json", folder / "ab.json", "--logs", folder]
    return list(map(str, arguments))


def rounding(on_gpu):
    """In nats. bf16 spaces logits between 2 and 4 by 1/64, and the CPU runs in fp32."""
    return 0.1 if on_gpu else 1e-4


def run_on_gpu(arguments, env):
    with mps_daemon():
        command = [sys.executable, "-m", "engine_plugin.cli", *arguments]
        subprocess.run(command, env=env, cwd=ROOT, check=True, timeout=800)


def run_with_forked_arms(arguments):
    """In a process that has the engine imported, which each arm would otherwise do again."""
    _command.START_METHOD = "fork"
    return app(arguments, standalone_mode=False)


def checked_arms(folder, on_gpu):
    """The report's arms, whose log-probabilities must be those of transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    report = json.loads((folder / "ab.json").read_text())
    arms = report["arms"]
    assert list(arms) == ["nccl", *["stock"] * on_gpu, "tpfuse"]
    assert report["gate"]["failures"] == []
    assert arms["nccl"]["tpfuse"] is None
    assert arms["tpfuse"]["kv_cache_tokens"] == arms["nccl"]["kv_cache_tokens"] > 0
    assert arms["tpfuse"]["batches"][0]["ttft_ms"]["median"] > 0
    if not on_gpu:  # In fp32, rounding is far too small to change a token.
        assert (arms["tpfuse"]["agreeing_tokens"], arms["tpfuse"]["distance"]["positions"]) == (1, 6)
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    assert [answer["prompt"] for answer in arms["tpfuse"]["answers"]] == ["line 1", "line 3", "line 5"]
    for prompt, answer in zip(THEIR_TOKENS, arms["tpfuse"]["answers"], strict=True):
        logits = model(torch.tensor([prompt + answer["tokens"][:-1]])).logits[0, len(prompt) - 1 :]
        for top, expected in zip(answer["logprobs"], logits.log_softmax(-1).tolist(), strict=True):
            assert len(top) >= TOP_TOKENS
            assert top == pytest.approx({token: expected[int(token)] for token in top}, abs=rounding(on_gpu))
    assert read_baseline(folder / "ab.json", own_experiment(folder)).machine == report["machine"]
    return arms


def own_experiment(folder):
    work = {"batch_sizes": [2], "input_tokens": 128, "output_tokens": 2}
    return experiment(arms=["tpfuse"], prompts=read_prompts(folder / "own.jsonl"), **work)


@pytest.mark.engine
def test_real_vllm(tmp_path):
    from tests.engines.vllm import harness

    arguments = own_work(tmp_path, ON_GPU)
    # Engines that start at once on one GPU can wedge it.
    arguments += ["--gpu-memory-utilization=0.01" if ON_GPU else "--side-by-side", "--enforce-eager"]
    arguments += ["--max-model-len=16", "--max-num-seqs=2", "--max-num-batched-tokens=16"]
    arguments += ["--kv-cache-memory-bytes=16M", "-cc.cudagraph_mode=NONE"]
    arguments += ["--additional-config", json.dumps({"mine": 1, "tpfuse": harness.machine_options()})]
    if ON_GPU:
        run_on_gpu(arguments, harness.environment(tmp_path))
    else:
        assert not harness.call_on_cpu(tmp_path, run_with_forked_arms, arguments)
    report = checked_arms(tmp_path, ON_GPU)
    assert report["tpfuse"]["label"] == "tpfuse"
    assert report["tpfuse"]["fusion_lines"] == ["tpfuse: 3 of 3 allreduces are fused"]
    assert report["tpfuse"]["batches"][0]["tpot_median_ms"]["median"] > 0
    assert all("'mine': 1" in (tmp_path / f"{arm}.log").read_text() for arm in report)


@pytest.mark.engine
def test_real_sglang(tmp_path):
    from tests.engines.sglang import harness

    settings = {name: value for name, value in harness.ARGUMENTS.items() if name != "skip_tokenizer_init"}
    arguments = [*own_work(tmp_path, harness.ON_GPU), "--engine=sglang", *harness.flags(settings)]
    if harness.ON_GPU:
        run_on_gpu(arguments, harness.environment(**harness.switch()))
    else:
        with contextlib.closing(harness.Launcher()) as launcher:
            assert not launcher.call(tmp_path, run_with_forked_arms, arguments, env=harness.switch())
    report = checked_arms(tmp_path, harness.ON_GPU)
    assert "'disable_custom_all_reduce': True" in (tmp_path / "nccl.log").read_text()
    assert report["tpfuse"]["label"] == "tpfuse"
    assert report["tpfuse"]["tpfuse"]["operations"]["all_reduce_norm"] > 0
    assert report["tpfuse"]["fusion_lines"][0] == "tpfuse: 3 of 3 allreduces are fused"
