"""Runs real vLLM on small random models, with transformers as the oracle.

Without a GPU vLLM runs on the CPU in fp32, and tpfuse in its emulator. With one, all ranks share it in bf16.
Every engine gets its own folder and ports, so tests can run side by side.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_plugin.cli._shared_gpu import mps_daemon
from tests.engines.launcher import Launcher, name_of
from tests.engines.vllm import driver
from tools.vllm_shims import vllm_shims

ROOT = Path(__file__).parents[3]
ON_GPU = torch.cuda.is_available()
NEW_TOKENS = 6
PROMPT_LENGTHS = (3, 4)
PARALLELISMS = ("tensor", "pipeline", "data")
DEADLINE_S = 800 if not ON_GPU else 480
SLOW_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm_shims:register",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.compilation.backends",
    "vllm.model_executor.models.config",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.model_executor.models.transformers",
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codecache:torch_key",
)

# Prompts are kept only if the oracle's every choice wins by this much, in standard deviations of the logits.
# bf16 moves a logit by about 0.01, so rounding cannot change a token, and tokens are compared with ==.
TOKEN_MARGIN = 0.1
EXPERT_MARGIN = 0.05

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 128,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
SMALL_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}

# "graphs" is vLLM's default on a GPU: compiled, with full and piecewise CUDA graphs. A CPU only compiles.
MODES = {
    "eager": {"enforce_eager": True},
    "compile": {"compilation_config": {"cudagraph_mode": "NONE"}},
    "graphs": {},
}


@dataclasses.dataclass
class Model:
    path: Path
    prompts: list[list[int]]
    tokens: list[list[int]]  # transformers' greedy continuation of each prompt


@dataclasses.dataclass
class Run:
    tokens: list[list[int]]
    log: str
    stats_at_start: list[dict | None]  # one per worker; None where the plugin is off
    stats: list[dict | None]
    extra: object  # what `then` returned


class EngineFailed(AssertionError):
    """The message is the engine's log."""


def random_model(folder, model_type, **config):
    """Save a small model of a transformers `model_type` with seeded weights. `config` overrides `SMALL`."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**SMALL, **config})).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # all ones would hide a norm that ignores its weight
            weight.data += 0.2 * torch.randn_like(weight)
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder)
    sequences = [_clear_sequence(model, length) for length in PROMPT_LENGTHS]
    return Model(Path(folder), [s[:-NEW_TOKENS] for s in sequences], [s[-NEW_TOKENS:] for s in sequences])


@torch.no_grad()
def _clear_sequence(model, prompt_length):
    """A random prompt and its greedy continuation, in which no choice of token or expert is close."""
    top_k = getattr(model.config, "num_experts_per_tok", None)
    routing = {"output_router_logits": True} if top_k else {}
    for _ in range(100):
        sequences = torch.randint(3, model.config.vocab_size, (64, prompt_length))
        for _ in range(NEW_TOKENS):
            output = model(sequences, use_cache=False, **routing)
            logits = output.logits[:, -1]
            clear = _margin(logits, 1) > TOKEN_MARGIN
            for scores in getattr(output, "router_logits", None) or ():
                clear &= (_margin(scores, top_k) > EXPERT_MARGIN).view(len(sequences), -1).all(1)
            sequences = torch.cat([sequences, logits.argmax(-1, keepdim=True)], 1)[clear]
            if not len(sequences):
                break
        else:
            return max(sequences.tolist(), key=lambda sequence: len(set(sequence)))
    raise AssertionError("no prompt has a clear continuation")


def _margin(logits, chosen):
    best = logits.topk(chosen + 1).values
    return (best[..., -2] - best[..., -1]) / logits.std()


def machine_options(ranks=2, on_gpu=ON_GPU):
    """tpfuse's options for an engine with this many workers in all."""
    if not on_gpu:
        return {"emulate": True}
    return vllm_shims.one_gpu_options(ranks, torch.cuda.get_device_properties(0).multi_processor_count)


def engine_arguments(model, *, tpfuse=(), mode="eager", **overrides):
    """Keywords for `vllm.LLM`. `tpfuse` adds to `machine_options`, and None turns the plugin off."""
    arguments = {
        "model": str(model.path),
        "dtype": "bfloat16" if ON_GPU else "float32",
        "skip_tokenizer_init": True,
        "tensor_parallel_size": 2,
        "max_model_len": 64,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "kv_cache_memory_bytes": 16 << 20,
        "gpu_memory_utilization": 0.02,
        **MODES[mode],
        **overrides,
    }
    if tpfuse is not None:
        ranks = math.prod(arguments.get(f"{kind}_parallel_size", 1) for kind in PARALLELISMS)
        arguments.setdefault("additional_config", {"tpfuse": machine_options(ranks) | dict(tpfuse)})
    return arguments


def _common_environment(machine):
    shims = vllm_shims.environment(machine)
    search_path = os.pathsep.join([str(ROOT), shims["PYTHONPATH"]])
    return {**os.environ, **shims, "PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1"}


def _cache_in(folder):
    # What vLLM learns about a model's class costs it a process of its own, so all engines share that.
    shared, link = ROOT / ".pytest_cache" / "vllm-modelinfos", folder / "vllm-cache" / "modelinfos"
    if not link.is_symlink():
        shared.mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shared)
    return {"VLLM_CACHE_ROOT": str(folder / "vllm-cache")}


def environment(folder, **extra):
    """The variables for an engine whose compile caches live in `folder`."""
    return {**_common_environment("one_gpu" if ON_GPU else "cpu"), **_cache_in(folder), **extra}


@functools.cache
def _launcher():
    """It ends with this process, which holds its standard input."""
    return Launcher(_common_environment("cpu"), SLOW_IMPORTS)


def call_on_cpu(folder, function, *arguments, env=()):
    """The result of a function at the top level of a test module, in a process that has vLLM imported.

    Arguments and result travel as JSON. The log is left in `folder`.
    """
    log, env = folder / "vllm.log", _cache_in(folder) | dict(env)
    with _launcher().started(log, function, *arguments, env=env) as has_ended:
        wait_until(has_ended, "vLLM", DEADLINE_S)
    return _result_in(folder)


def _result_in(folder):
    if not (folder / "result.json").exists():
        raise EngineFailed((folder / "vllm.log").read_text(errors="replace"))
    return json.loads((folder / "result.json").read_text())


@contextlib.contextmanager
def process_tree(command, log, env):
    # A daemon for each engine: under a shared one, their waiting kernels could fill every SM between them,
    # and a worker that is made to die would take the others with it.
    with mps_daemon() if ON_GPU else contextlib.nullcontext():
        env = env | {name: value for name, value in os.environ.items() if name.startswith("CUDA_MPS_")}
        with log.open("w") as file:
            process = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(log.read_text(errors="replace"))  # pytest shows it when the test fails


def generate(model, folder, *, env=(), then=None, fresh=ON_GPU, **arguments):
    """Start vLLM, continue the model's prompts, and stop it. `arguments` go to `engine_arguments`.

    `then` is a function at the top level of a test module. It is called afterwards in the engine's process,
    as `then(llm, generate)`, and its result comes back as JSON. A second run in `folder` finds warm caches.
    A `fresh` engine imports vLLM itself.
    """
    job = {
        "arguments": engine_arguments(model, **arguments),
        "prompts": model.prompts,
        "new_tokens": NEW_TOKENS,
        "then": name_of(then),
    }
    log = folder / "vllm.log"
    print("Expected tokens:", model.tokens)
    if fresh:
        (folder / "result.json").unlink(missing_ok=True)
        command = [sys.executable, "-m", driver.__name__, json.dumps(job)]
        with (
            process_tree(command, log, environment(folder, **dict(env))) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            process.wait(DEADLINE_S)
        result = _result_in(folder)
    else:
        result = call_on_cpu(folder, driver.main, job, env=env)
    return Run(log=log.read_text(errors="replace"), **result)


@dataclasses.dataclass
class Server:
    http: httpx.Client
    process: subprocess.Popen
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def complete(self, prompt):
        request = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json={**request, "return_token_ids": True})

    def healthy(self):
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


def serve_command(model, **arguments):
    """What follows `vllm` on the command line. `arguments` go to `engine_arguments`."""
    values = engine_arguments(model, **arguments)
    command = ["serve", values.pop("model")]
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            command.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return command


@contextlib.contextmanager
def serve(model, folder, *, env=(), **arguments):
    """Run `vllm serve` on a Unix socket in `folder`. `arguments` go to `engine_arguments`."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *serve_command(model, **arguments)]
    socket, log = folder / "http", folder / "vllm.log"
    with (
        process_tree([*command, f"--uds={socket}"], log, environment(folder, **dict(env))) as process,
        httpx.Client(
            transport=httpx.HTTPTransport(uds=str(socket)), base_url="http://localhost", timeout=DEADLINE_S
        ) as http,
    ):
        server = Server(http, process, log)
        wait_until(lambda: process.poll() is not None or server.healthy(), "vLLM to start", DEADLINE_S)
        if process.poll() is not None:
            raise EngineFailed(server.log)
        yield server


def fusion_lines(log):
    """The report of what is fused, as the log has it."""
    return re.findall(r"tpfuse: (\d+ (?:of \d+ allreduces are fused|not fused: .*))", log)


def wait_for_a_peer_to_give_up(log):
    """In a worker. A fixed sleep would race with the emulator, which looks at its clock only now and then."""
    wait_until(lambda: "stopping this worker" in Path(log).read_text(errors="replace"), "a peer to give up")


def wait_until(condition, what, deadline_s=60):
    deadline = time.monotonic() + deadline_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return result
