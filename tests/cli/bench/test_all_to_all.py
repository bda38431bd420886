import json

from engine_plugin.cli.bench import _report
from engine_plugin.cli.bench._command import Sweep
from tests.cli.support import MACHINE, ON_GPU, table_rows, tpfuse

ARMS = {"permuted", "push", "packed", "push FP8", "packed FP8"}


def test_every_arm_is_checked_with_even_and_uneven_heads(tmp_path):
    shapes = ["--ops=ulysses", "--ranks=2", "--tokens=7", "--hidden=384,512"]
    result = tpfuse("bench", *MACHINE, *shapes, "--json", tmp_path / "bench.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "bench.json").read_text())
    arms = ARMS if report["machine"]["nccl"] or not ON_GPU else {"push", "push FP8"}
    assert {(row["hidden"], row["arm"], row["check"]) for row in report["rows"]} == {
        (hidden, arm, "exact") for hidden in (384, 512) for arm in arms
    }
    assert all((row["us"] is not None) == ON_GPU for row in report["rows"])
    assert ["7x384", "5.25 KiB"] in [row[:2] for row in table_rows(result.stdout)]


def test_the_default_shapes_are_those_of_flux_and_wan():
    shapes = Sweep(ops=["ulysses"], dtypes=["bf16"], modes=["graph"]).shapes(emulate=False)
    assert [(shape.tokens, shape.hidden) for shape in shapes] == [(4608, 24 * 128), (32760, 40 * 128)]


def test_a_hidden_size_must_be_whole_heads():
    result = tpfuse("bench", "--emulate", "--ops=ulysses", "--hidden=2880")
    assert result.exit_code == 2 and "whole heads of 128" in result.stderr


def test_the_table_compares_push_with_the_baseline(capsys):
    common = {"op": "ulysses", "tokens": 8, "hidden": 256, "bytes": 4096, "check": "exact"}
    rows = [{**common, "arm": "permuted", "us": 9.0}, {**common, "arm": "push", "us": 4.0}]
    _report.show_table("", rows, {"nccl": "2.32.7"})
    assert table_rows(capsys.readouterr().out) == [
        ["shape", "size", "permute + NCCL", "push", "permute + NCCL / push"],
        ["8x256", "4 KiB", "9.00", "4.00", "2.25x"],
    ]
