"""The figures, tables and plot of `tpfuse ab`."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from engine_plugin._version import __version__
from engine_plugin.cli._output import plot_grid, print_table
from engine_plugin.cli.ab._distance import Answer, agreement, distance
from engine_plugin.cli.ab._engine import FLASHINFER_FUSED, Arm, Experiment, Request
from engine_plugin.cli.ab._gate import Gate
from engine_plugin.engines._fusion_report import FusionReport

METRICS = {
    "tpot_median_ms": "ms per token, median",
    "tpot_p99_ms": "ms per token, p99",
    "ttft_ms": "ms to first token",
    "tokens_per_s": "output tokens/s",
}
COMPARISON = ["tokens that agree", "identical requests", "mean distance, nats", "largest distance"]
COLOURS = {"nccl": "tab:gray", "stock": "tab:blue", "tpfuse": "tab:red"}
_TOKEN_FLAG = re.compile("--(hf[-_]token|(admin-)?api-key|watermark-key|ssl-keyfile-password)")


@dataclasses.dataclass
class ArmResult:
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    runs: list[list[Request]] = dataclasses.field(default_factory=list)  # Each run is one batch.
    answers: list[Answer] = dataclasses.field(default_factory=list)  # Those of the untimed runs.
    error: str | None = None

    def tokens(self) -> list[list[int]]:
        timed = [request.tokens for run in self.runs for request in run]
        return timed + [answer.tokens for answer in self.answers]


def summarise(
    experiment: Experiment, results: dict[Arm, ArmResult], gate: Gate | None = None
) -> dict[str, Any]:
    """Tokens are compared with those of the first arm among the most complete."""
    reference = max(results, key=lambda arm: len(results[arm].tokens()))
    arms: dict[str, Any] = {}
    for arm, result in results.items():
        other = ArmResult() if arm == reference else results[reference]
        fusion = (result.facts.get("tpfuse") or {}).get("fusion")
        arms[arm] = {
            "label": _label(arm, result.facts),
            "error": result.error,
            **result.facts,
            "fusion_lines": FusionReport.from_dict(fusion).lines() if fusion else [],
            "fused_allreduces": fusion["fused"] if fusion else 0,
            **agreement(result.tokens(), other.tokens()),
            "distance": distance(result.answers, other.answers),
            "batches": [_batch(size, list(runs)) for size, runs in itertools.groupby(result.runs, len)],
            "is_complete": not result.error and len(result.answers) == sum(experiment.compared_batches()),
        }
        if gate and gate.baseline:
            arms[arm]["baseline"] = gate.baseline.compare(arm, arms[arm], result.answers)
        arms[arm]["answers"] = [answer.model_dump() for answer in result.answers]
    report: dict[str, Any] = {
        "tpfuse": __version__,
        "experiment": {
            **experiment.summary(),
            "engine_arguments": _without_token(experiment.engine_arguments),
        },
        "machine": _machine(experiment, next((r.facts for r in results.values() if r.facts), {})),
        "tokens_compared_with": reference,
        "arms": arms,
    }
    if gate and gate.baseline:
        report["baseline_machine"] = gate.baseline.machine
    if gate and gate.is_set:
        report["gate"] = {**gate.limits.model_dump(), "failures": gate.failures(report)}
    return report


def _without_token(arguments: list[str]) -> list[str]:
    """Reports get passed around, so they hold no access token."""
    shown = []
    for before, argument in itertools.pairwise(["", *arguments]):
        flag, equals, _ = argument.partition("=")
        if _TOKEN_FLAG.fullmatch(before) and not argument.startswith("-"):
            argument = "..."
        shown.append(f"{flag}=..." if equals and _TOKEN_FLAG.fullmatch(flag) else argument)
    return shown


def _machine(experiment: Experiment, facts: dict[str, Any]) -> str:
    if not facts:
        return "no engine started"
    ranks = "ranks sharing one GPU" if facts["shared_gpu"] else "ranks"
    caveat = ", so the times say nothing about a GPU" if facts["device"] == "CPU" else ""
    return f"{facts['engine']}, {experiment.tp} {ranks}, {facts['device']}{caveat}"


def _label(arm: Arm, facts: dict[str, Any]) -> str:
    """The arm's name, with a note if it did not run as that name suggests."""
    if facts and arm == "nccl" and facts["backends"] != ["NCCL"]:
        return "nccl (not NCCL alone)"
    if facts and arm == "stock" and facts["flashinfer"] is False:
        return "stock (without FlashInfer)"
    if facts and arm == "stock" and facts["flashinfer"] and FLASHINFER_FUSED not in facts["backends"]:
        return "stock (without FlashInfer's fusion)"
    if facts and arm not in ("nccl", "stock") and not _served(facts).keys() - {"backend"}:
        return f"{arm} (served no call)"
    return arm


def _served(facts: dict[str, Any]) -> dict[str, int]:
    strategies = facts["tpfuse"]["strategies"] if facts.get("tpfuse") else {}
    return {name: counts["calls"] for name, counts in strategies.items() if counts["calls"]}


def _batch(size: int, runs: list[list[Request]]) -> dict[str, Any]:
    figures = zip(*map(_run_figures, runs), strict=True)
    return {"batch": size, "repeats": len(runs)} | {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in zip(METRICS, figures, strict=True)
    }


def _run_figures(requests: list[Request]) -> tuple[float, float, float, float]:
    """One run's figures, in the order of `METRICS`."""
    gaps = [gap for request in requests for gap in _token_gaps(request.seconds)] or [0.0]
    median, p99 = numpy.percentile(gaps, [50, 99]).tolist()
    first = statistics.median(request.seconds[0] for request in requests)
    duration = max(request.seconds[-1] for request in requests)
    return 1e3 * median, 1e3 * p99, 1e3 * first, sum(len(request.tokens) for request in requests) / duration


def _token_gaps(seconds: list[float]) -> Iterator[float]:
    """Tokens that arrive together, as with speculative decoding, share the time since the last arrival."""
    arrivals = [(moment, len(list(tokens))) for moment, tokens in itertools.groupby(seconds)]
    for (before, _), (moment, count) in itertools.pairwise(arrivals):
        yield from [(moment - before) / count] * count


def show(report: dict[str, Any]) -> None:
    arms, experiment = report["arms"], report["experiment"]
    print(f"{experiment['model']}: {report['machine']}")
    rows = [(batch, arm["label"]) for arm in arms.values() for batch in arm["batches"]]
    own = experiment["prompts"]
    given = f"{own['count']} prompts from {own['file']}" if own else f"{experiment['input_tokens']} tokens"
    if rows:
        print_table(
            f"{given} in, {experiment['output_tokens']} {'tokens out' if own else 'out'}; "
            f"median (lowest to highest) of {experiment['repeats']} runs",
            ["batch", "arm", *METRICS.values()],
            [
                [str(batch["batch"]), label, *(_spread(batch[name]) for name in METRICS)]
                for batch, label in sorted(rows, key=lambda row: row[0]["batch"])
            ],
            text_columns=2,
        )
    fixed = "; the KV cache's size was given" if experiment["side_by_side"] else ""
    print_table(
        f"Tokens are compared with the {report['tokens_compared_with']} arm's{fixed}",
        ["arm", "backends", "KV cache, tokens", *COMPARISON],
        [
            [
                arm["label"] + (", FAILED" if arm["error"] else ""),
                _backends(arm),
                _figure(arm.get("kv_cache_tokens"), ","),
                *_comparison(arm),
            ]
            for arm in arms.values()
        ],
        text_columns=2,
    )
    if "baseline_machine" in report:
        print_table(
            f"Each arm is compared with its run in the baseline: {report['baseline_machine']}",
            ["arm", *COMPARISON, "ms per token, worst change"],
            [
                [
                    arm["label"],
                    *_comparison(arm["baseline"]),
                    _figure(arm["baseline"]["slowdown_percent"], "+.1f", "%"),
                ]
                for arm in arms.values()
            ],
            text_columns=1,
        )
    if lines := _all_fusion_lines(report):
        print("", *lines, sep="\n")
    if "gate" in report:
        failures = [f"FAILED: {failure}" for failure in report["gate"]["failures"]]
        print("", *failures or ["PASSED: every arm is within the limits"], sep="\n")


def _comparison(figures: dict[str, Any]) -> list[str]:
    found = figures["distance"]
    return [
        _figure(figures["agreeing_tokens"], ".1%"),
        _figure(figures["identical_requests"], ".1%"),
        _figure(found and found["mean"], ".3g"),
        f"{found['largest']:.3g}" + f" ({found['largest_at']})" * bool(found["largest"]) if found else "-",
    ]


def _all_fusion_lines(report: dict[str, Any]) -> list[str]:
    return [line for arm in report["arms"].values() for line in arm["fusion_lines"]]


def _backends(arm: dict[str, Any]) -> str:
    engine = ", ".join(arm.get("backends", ["-"]))
    ours = ", ".join(f"{name} {calls:,} calls" for name, calls in _served(arm).items())
    return f"{ours}; the backend is {engine}" if ours else engine


def _figure(value: float | None, style: str, unit: str = "") -> str:
    return "-" if value is None else format(value, style) + unit


def _spread(values: dict[str, float]) -> str:
    style = ".0f" if values["median"] >= 100 else ".3f" if values["median"] < 10 else ".2f"
    return f"{values['median']:{style}} ({values['min']:{style}} to {values['max']:{style}})"


def draw(report: dict[str, Any], path: Path) -> None:
    sizes = sorted(report["experiment"]["batch_sizes"])
    title = f"{report['experiment']['model']}: {report['machine']}\nBars span the lowest and highest run"
    with plot_grid(path, "\n".join([title, *_all_fusion_lines(report)]), 2, 2) as grid:
        for axes, (name, label) in zip(grid.flat, METRICS.items(), strict=True):
            for key, arm in report["arms"].items():
                if batches := sorted(arm["batches"], key=lambda batch: batch["batch"]):
                    low, median, high = numpy.array(
                        [[b[name][k] for b in batches] for k in ("min", "median", "max")]
                    )
                    axes.errorbar(
                        [batch["batch"] for batch in batches],
                        median,
                        numpy.array([median - low, high - median]),
                        label=arm["label"],
                        color=COLOURS[key],
                        marker="o",
                        capsize=3,
                    )
            axes.set_xscale("log", base=2)
            axes.set_xticks(sizes, map(str, sizes))
            axes.minorticks_off()
            axes.set(xlabel="batch size", ylabel=label, ylim=(0, None))
