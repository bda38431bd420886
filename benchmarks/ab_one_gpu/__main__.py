"""Run `python -m benchmarks.ab_one_gpu --help` in the repository's root."""

import contextlib
import json as json_module
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from benchmarks.ab_one_gpu import _models, _report, _trials
from benchmarks.ab_one_gpu._engines import ENGINES, INPUT_TOKENS, OUTPUT_TOKENS, Setup
from benchmarks.ab_one_gpu._report import DBO
from engine_plugin.cli._app import Json, NcclLibrary, Timeout, items, plain_errors
from engine_plugin.cli._output import check_outputs
from engine_plugin.cli._shared_gpu import mps_daemon, sm_share
from engine_plugin.cli.ab._engine import Experiment, require_gpu
from engine_plugin.common._files import validated
from tools.shared_gpu import nccl_shm, queues, sm_count

# Each arm's name in `tpfuse ab`, and the options that it adds.
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
    "stock": ("stock", {}),
    "control": ("stock", {}),  # how far it lies from "stock" is the noise
    "tpfuse": ("tpfuse", {}),
    "no-prefetch": ("tpfuse", {"prefetch_bytes": 0}),
    "overlap": ("tpfuse", {"overlap": True}),
    "nccl": ("nccl", {}),
    DBO: ("stock", {}),
}
# vLLM's own overlap. Without the second flag, a decode step of 32 tokens would be split and lose its graph.
DBO_FLAGS = ["--enable-dbo", "--dbo-decode-token-threshold=1000000"]

PROMPT = "2048"
ONE_LINK = "; the ranks share one GPU, and so one link to host memory"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def main(
    context: typer.Context,
    engine: Annotated[Literal["vllm", "sglang"], Option(help="The engine to run.")] = "vllm",
    models: Annotated[str, Option(help="Some of the default's models.")] = ",".join(_models.MODELS),
    arms: Annotated[str, Option(help=f"Some of {', '.join(ARMS)}.")] = "stock,tpfuse",
    tp: Annotated[int, Option(min=2, help="The tensor-parallel size.")] = 2,
    batch_sizes: Annotated[str, Option(help="How many requests run at once.")] = "1,8,32",
    repeats: Annotated[
        int, Option(min=1, help="Timed runs of each batch. The host-bound model gets three times as many.")
    ] = 3,
    interleave: Annotated[
        bool, Option("--interleave", help="Keep a model's arms up together, and have them take turns.")
    ] = False,
    host_memory: Annotated[
        bool,
        Option("--host-memory", help="Go through host memory. Stock is NCCL's shared-memory transport."),
    ] = False,
    prompts: Annotated[
        str | None,
        Option(help=f"Lengths whose time to the first token is measured. [with --host-memory: {PROMPT}]"),
    ] = None,
    folder: Annotated[Path, Option(help="For the logs, and Triton's cache.")] = Path("build/ab"),
    nccl_library: NcclLibrary = None,
    json: Json = None,
    timeout: Timeout = 300,
) -> None:
    """Time models with dummy weights, each rank on SMs of its own. Other options go to the engine."""
    with plain_errors(), contextlib.ExitStack() as stack:
        check_outputs(data=json)
        chosen, folder = ENGINES[engine], folder.absolute()
        names = _some_of(models, "--models", _models.MODELS), _some_of(arms, "--arms", ARMS)
        if DBO in names[1] and engine != "vllm":
            raise ValueError(f"--arms has {DBO}, which only vLLM has")
        values = {"model": "", "tp": tp, "engine_arguments": [], "arms": ["stock"], "repeats": repeats}
        values |= {"batch_sizes": items(batch_sizes, "--batch-sizes"), "side_by_side": False}
        values |= {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        template = validated(Experiment, values, "options")
        setup = Setup(template.batch_sizes, _lengths(prompts or PROMPT * host_memory), host_memory)
        if host_memory:
            if nccl_library is None:
                raise ValueError("--host-memory needs --nccl-library, of which it changes a copy")
            nccl_library = stack.enter_context(nccl_shm.over_host_memory(nccl_library))
        require_gpu()
        sms = sm_share(0, tp)
        trials = [
            _trial(chosen, template, setup, model, arm, sms, context.args, folder)
            for model in names[0]
            for arm in names[1]
        ]
        _enter_machine(chosen, setup, folder, nccl_library)
        for trial in trials:
            chosen.check(trial.experiment)
        sm_count.build(folder)
        try:
            with mps_daemon():
                sm_count.preload(folder, sms)
                for _ in _trials.run(chosen, trials, timeout, interleave):
                    _save(trials, json)  # A run that is killed keeps what it has measured.
        finally:
            _save(trials, json)
            _report.show(_report.summarise(trials), ONE_LINK * host_memory)


def _lengths(text: str) -> list[int]:
    lengths = items(text, "--prompts") if text else []
    if not all(length.isdecimal() and int(length) for length in lengths):
        raise ValueError(f"--prompts must be numbers of tokens, not {text!r}")
    return list(map(int, lengths))


def _some_of(text: str, flag: str, known: dict[str, Any]) -> list[str]:
    names = items(text, flag)
    if not names or set(names) - known.keys():
        raise ValueError(f"{flag} must be some of {', '.join(known)}, not {text!r}")
    return names


def _trial(
    engine: Any,
    template: Experiment,
    setup: Setup,
    model: str,
    arm: str,
    sms: int,
    extra: list[str],
    folder: Path,
) -> _trials.Trial:
    kind, options = ARMS[arm]
    options = {**options, "transport": "host"} if setup.host_memory else options
    # By default tpfuse would assume that the ranks compete for SMs, and take half of this.
    arguments, variables = engine.settings(setup, {"max_sms": sms, **options})
    changes = {
        "model": str(_models.save(model, folder / "models", setup.context)),
        "arms": [kind],
        "engine_arguments": [*arguments, *DBO_FLAGS * (arm == DBO), *extra],
        "repeats": template.repeats * (3 if model == _models.HOST_BOUND else 1),
    }
    log = folder / f"{engine.name}-{model}-{arm}.log"
    return _trials.Trial(model, arm, template.model_copy(update=changes), variables, log, setup.prompts)


def _enter_machine(engine: Any, setup: Setup, folder: Path, nccl_library: Path | None) -> None:
    variables = engine.machine(setup)
    variables["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])  # The shims import from it.
    if nccl_library:
        variables[engine.nccl_variable] = str(nccl_library.absolute())
    os.environ.update(variables)
    queues.allow_overlap()
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))  # vLLM would give each arm its own.
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)  # The arms inherit this, not the variable.


def _save(trials: list[_trials.Trial], path: Path | None) -> None:
    if path:
        path.write_text(json_module.dumps(_report.summarise(trials), indent=1) + "\n")


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.ab_one_gpu")
