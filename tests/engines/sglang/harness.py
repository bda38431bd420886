"""Runs real SGLang on small random models, with transformers as the oracle.

It runs on the CPU in fp32, with tpfuse in its emulator. Where there is a GPU, all ranks share that in bf16,
with CUDA graphs, unless TPFUSE_SGLANG_SHIMS=cpu.
"""

import dataclasses
import json
import os
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from engine_plugin.distributed._operator import _RECORD, NVLS
from tests.engines import launcher
from tests.engines.launcher import name_of
from tests.engines.vllm.harness import NEW_TOKENS, ROOT, EngineFailed, machine_options, wait_until
from tests.support.ports import reserve_ports
from tools.sglang_shims import sglang_shims

ON_GPU = torch.cuda.is_available() and os.environ.get("TPFUSE_SGLANG_SHIMS") != "cpu"
MACHINE = "one_gpu" if ON_GPU else "cpu"
DEADLINE_S = 480
HOST = SimpleNamespace(emulate=not ON_GPU)  # what tests.support asks of a rank's context
SLOW_IMPORTS = (
    "sglang.srt.entrypoints.engine",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.deepseek_v2",
    "sglang.srt.models.registry",
)

FEW_GRAPHS = {"cuda_graph_max_bs_decode": 4, "cuda_graph_max_bs_prefill": 16} if ON_GPU else {}
ARGUMENTS = {
    **sglang_shims.ARGUMENTS[MACHINE],
    **FEW_GRAPHS,
    "skip_tokenizer_init": True,
    "context_length": 64,
    "max_running_requests": 4,
    "max_total_tokens": 512,
    "log_level": "info",
    "sleep_on_idle": True,
}

cpu_only = pytest.mark.skipif(ON_GPU, reason="it changes SGLang's processes, which only a CPU can fork")
gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs SGLang on a GPU")
# For tests that run anywhere, so that `-m gpu` selects them where they use one.
on_either_machine = [pytest.mark.engine, *[pytest.mark.gpu] * ON_GPU]


def switch(ranks=2, **options):
    """The environment that turns the plugin on."""
    return {"TPFUSE": json.dumps(machine_options(ranks, ON_GPU) | options)}


def environment(**extra):
    shims = sglang_shims.environment(MACHINE)
    search_path = os.pathsep.join([str(ROOT), shims["PYTHONPATH"]])
    # An earlier test may have loaded a plugin in this process, which records the operator's switches.
    inherited = {name: value for name, value in os.environ.items() if name not in (_RECORD, NVLS)}
    return {**inherited, **shims, "PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1", "TPFUSE": "", **extra}


def engine_arguments(model, **overrides):
    """Keywords for `sglang.Engine`."""
    return {**ARGUMENTS, "model_path": str(model.path), "tp_size": 2, **overrides}


def flags(arguments=ARGUMENTS):
    """The same for a command line."""
    names = {name: f"--{name.replace('_', '-')}" for name in arguments}
    return [names[name] if value is True else f"{names[name]}={value}" for name, value in arguments.items()]


def read_log(folder):
    return (folder / "sglang.log").read_text(errors="replace")


@dataclasses.dataclass
class Run:
    tokens: list[list[int]]
    logprobs: list[list[float]]
    stats_at_start: list[dict | None]  # for each data-parallel rank, by group; None where the plugin is off
    stats: list[dict | None]
    extra: object  # what `then` returned
    log: str

    def operations(self, group="tp", replica=0):
        """Those since start-up. A graph's replay is not among them."""
        before, after = (stats[replica][group]["operations"] for stats in (self.stats_at_start, self.stats))
        return {name: count - before.get(name, 0) for name, count in after.items()}

    def served(self, group="tp", replica=0):
        """Each strategy's calls since start-up. The kernels count them, so replays are among them."""
        before, after = (stats[replica][group]["strategies"] for stats in (self.stats_at_start, self.stats))
        return {name: after[name]["calls"] - before[name]["calls"] for name in after}


class Launcher(launcher.Launcher):
    def __init__(self):
        super().__init__(environment(), () if ON_GPU else SLOW_IMPORTS)  # CUDA would not survive the fork

    def running(self, folder, function, *arguments, env):
        """Yields a function that tells whether it has ended. The log is left in `folder`."""
        return self.started(folder / "sglang.log", function, *arguments, env=env)

    def call(self, folder, function, *arguments, env):
        """Arguments and result travel as JSON."""
        result = folder / "result.json"
        with self.running(folder, function, *arguments, env=env) as has_ended:
            wait_until(has_ended, "SGLang", DEADLINE_S)
        if not result.exists():
            raise EngineFailed(read_log(folder))
        return json.loads(result.read_text())

    def generate(self, model, folder, *, env=None, first=None, then=None, **arguments):
        """Start SGLang, continue the model's prompts, and stop it.

        `first()` is called before SGLang starts, and `then(engine, prompts)` before it stops.
        """
        arguments = engine_arguments(model, **arguments)
        job = (arguments, model.prompts, name_of(first), name_of(then))
        result = self.call(folder, _generate, *job, env=switch(arguments["tp_size"]) if env is None else env)
        return Run(**result, log=read_log(folder))

    def on_ranks(self, model, folder, function, *, env=None, first=None, **arguments):
        """Build SGLang's groups as a scheduler does, but no engine. Returns each rank's `function(group)`."""
        arguments = engine_arguments(model, **arguments)
        job = (arguments, name_of(first), name_of(function))
        return self.call(folder, _start_ranks, *job, env=switch(arguments["tp_size"]) if env is None else env)


def complete(engine, prompts, new_tokens=NEW_TOKENS):
    """The tokens and their log-probabilities, a list for each prompt."""
    greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    outputs = engine.generate(input_ids=prompts, sampling_params=greedy, return_logprob=True)
    logprobs = [[entry[0] for entry in output["meta_info"]["output_token_logprobs"]] for output in outputs]
    return [output["output_ids"] for output in outputs], logprobs


def _generate(arguments, prompts, first, then):
    import sglang

    def stats():
        return [state.get("tpfuse") for state in engine.get_server_info()["internal_states"]]

    if first:
        pkgutil.resolve_name(first)()
    engine = sglang.Engine(**arguments, port=reserve_ports())
    result = {"stats_at_start": stats()}
    result["tokens"], result["logprobs"] = complete(engine, prompts)
    result["stats"] = stats()
    Path("before.json").write_text(json.dumps(result))  # for a test whose `then` ends the engine
    result["extra"] = then and pkgutil.resolve_name(then)(engine, prompts)
    engine.shutdown()
    return result


def _start_ranks(arguments, first, function):
    world, job = arguments["tp_size"], (arguments, reserve_ports(), first, function)
    torch.multiprocessing.start_processes(_be_a_rank, job, world, start_method="spawn" if ON_GPU else "fork")
    return [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(world)]


def _be_a_rank(rank, arguments, port, first, function):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
    from sglang.srt.server_args import ServerArgs

    if first:
        pkgutil.resolve_name(first)()
    load_plugins()
    from sglang.srt.distributed import bootstrap, destroy_model_parallel

    settings = ServerArgs(**arguments)
    settings.resolve_once()
    publish(settings, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    bootstrap.init_parallel_runtime(server_args=settings, device="cuda" if ON_GPU else "cpu", dist_port=port)
    with torch.inference_mode():
        result = pkgutil.resolve_name(function)(get_parallel().tp_group)
    Path(f"rank-{rank}.json").write_text(json.dumps(result))
    destroy_model_parallel()
