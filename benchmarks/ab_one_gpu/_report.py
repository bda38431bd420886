"""Each model's report, as `tpfuse ab` makes it, and the time per token saved over stock."""

import statistics
from collections.abc import Iterator

from benchmarks.ab_one_gpu._trials import Trial
from engine_plugin.cli._output import Report, print_table
from engine_plugin.cli.ab import _report as ab

DBO = "stock-dbo"
RIVALS = ("stock", DBO, "tpfuse")  # the arms that overlap's targets are set against


def summarise(trials: list[Trial]) -> Report:
    """By model, for the trials that have begun."""
    begun = [trial for trial in trials if trial.result.facts or trial.result.error]
    report = {}
    for model in dict.fromkeys(trial.model for trial in begun):
        own = [trial for trial in begun if trial.model == model]
        results = {trial.arm: trial.result for trial in own}
        experiment = own[-1].experiment.model_copy(update={"model": model})
        report[model] = ab.summarise(experiment, results)
        report[model]["experiment"]["arms"] = list(results)
        for trial in own:
            if trial.experiment.arms == ["stock"]:  # `tpfuse ab` would take another name for one of tpfuse's
                label = ab._label("stock", trial.result.facts)
                report[model]["arms"][trial.arm]["label"] = label.replace("stock", trial.arm)
            if trial.first_token_ms:
                report[model]["arms"][trial.arm]["first_token_ms"] = trial.first_token_ms
    return report


def show(report: Report, where: str = "") -> None:
    lines, sizes = [], []
    for model, summary in report.items():
        ab.show(summary)
        print()
        sizes = summary["experiment"]["batch_sizes"]
        times = {
            name: {batch["batch"]: batch["tpot_median_ms"]["median"] for batch in arm["batches"]}
            for name, arm in summary["arms"].items()
        }
        for name, arm in summary["arms"].items():
            stock = {} if name == "stock" else times.get("stock", {})
            cells = [_cell(times[name].get(size), stock.get(size)) for size in sizes]
            lines.append([model, arm["label"], *cells])
    if lines:
        header = ["model", "arm", *(f"batch {size}" for size in sizes)]
        print_table(f"ms per token, and the share saved over stock{where}", header, lines, text_columns=2)
    if lines := list(_first_token_lines(report)):
        title = f"ms to the first token, and the speed-up over other arms{where}"
        print_table(title, ["model", "arm", "prompt tokens", "ms", *RIVALS], lines, text_columns=2)


def _first_token_lines(report: Report) -> Iterator[list[str]]:
    for model, summary in report.items():
        medians = {
            (name, length): statistics.median(times)
            for name, arm in summary["arms"].items()
            for length, times in arm.get("first_token_ms", {}).items()
        }
        for (name, length), ms in medians.items():
            others = [None if rival == name else medians.get((rival, length)) for rival in RIVALS]
            speed_ups = [f"{other / ms:.3f}x" if other else "-" for other in others]
            yield [model, summary["arms"][name]["label"], str(length), f"{ms:.3f}", *speed_ups]


def _cell(ms: float | None, stock_ms: float | None) -> str:
    if ms is None:
        return "-"
    return f"{ms:.3f} ({1 - ms / stock_ms:.1%})" if stock_ms else f"{ms:.3f}"
