"""How each engine is started: with all that decode needs, and little else."""

import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.ab_one_gpu._models import MODELS
from engine_plugin.cli.ab import _sglang, _vllm
from engine_plugin.cli.ab._engine import Experiment
from engine_plugin.cli.ab._sglang import Sglang
from engine_plugin.cli.ab._vllm import Vllm
from tools.sglang_shims import sglang_shims
from tools.shared_gpu import nccl_shm
from tools.vllm_shims import vllm_shims

MACHINE = "own_sms"
INPUT_TOKENS, OUTPUT_TOKENS, CONTEXT = 128, 64, 256
_KV_BYTES_PER_REQUEST = 32 << 20  # The Llama needs half of this at 2 ranks.
_DUMMY = ["--load-format=dummy", "--skip-tokenizer-init"]


class Setup(NamedTuple):
    """What all arms of a run have in common."""

    batches: list[int]
    prompts: list[int]  # the lengths whose time to the first token is measured
    host_memory: bool  # if so, the engine's own allreduce is NCCL alone, in tpfuse's arms too

    @property
    def context(self) -> int:
        return (max(self.prompts, default=0) // CONTEXT + 1) * CONTEXT


class QuickVllm(Vllm):
    name, nccl_variable = "vllm", "VLLM_NCCL_SO_PATH"

    @staticmethod
    def machine(setup: Setup) -> dict[str, str]:
        return vllm_shims.environment(MACHINE) | (_vllm.NCCL_ALONE if setup.host_memory else {})

    @staticmethod
    def settings(setup: Setup, options: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
        """The engine's arguments, and a tpfuse arm's variables. The other arms ignore `options`."""
        largest, context = max(setup.batches), setup.context
        compilation: dict[str, Any] = {"cudagraph_capture_sizes": setup.batches}
        if setup.host_memory:
            compilation["pass_config"] = {"fuse_allreduce_rms": False}
        return [
            *_DUMMY,
            f"--max-model-len={context}",
            f"--max-num-seqs={largest}",
            f"--max-num-batched-tokens={max(largest * INPUT_TOKENS, context)}",
            f"--kv-cache-memory-bytes={(largest + context // CONTEXT) * _KV_BYTES_PER_REQUEST}",
            "--gpu-memory-utilization=0.1",  # Beside a KV size, this is only what must be free at start.
            f"--compilation-config={json.dumps(compilation)}",
            *["--disable-custom-all-reduce"] * setup.host_memory,
            # The untimed run of each batch compiles the Triton kernels that are really used.
            '--kernel-config={"enable_jit_warmup": false, "enable_flashinfer_autotune": false}',
            f"--additional-config={json.dumps({'tpfuse': options})}",
        ], {}

    @staticmethod
    def prepare(experiment: Experiment) -> None:
        """The part of start-up that runs no kernel."""
        from vllm.config import ModelConfig

        importlib.import_module("vllm.entrypoints.llm")
        ModelConfig(experiment.model, skip_tokenizer_init=True)  # Caches what a subprocess finds out.


class QuickSglang(Sglang):
    name, nccl_variable = "sglang", "SGLANG_NCCL_SO_PATH"

    @staticmethod
    def machine(setup: Setup) -> dict[str, str]:
        over_host = {_sglang.PCIE_SWITCH: "0", **nccl_shm.NO_VMM}  # the shims would turn that back on
        return sglang_shims.environment(MACHINE) | (over_host if setup.host_memory else {})

    @staticmethod
    def settings(setup: Setup, options: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
        batches, given = setup.batches, dict(sglang_shims.ARGUMENTS[MACHINE])
        if setup.host_memory:
            given |= {name: True for name, value in _sglang.NCCL_ALONE.items() if value is True}
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in given.items()
        ]
        return [
            *_DUMMY,
            *flags,
            f"--context-length={setup.context}",
            f"--max-running-requests={max(batches)}",
            f"--max-total-tokens={2 * max(max(batches) * CONTEXT, setup.context)}",
            *("--cuda-graph-bs-decode", *map(str, batches)),
            "--disable-prefill-cuda-graph",
            "--log-level=info",
        ], {"TPFUSE": json.dumps(options)}

    @staticmethod
    def prepare(experiment: Experiment) -> None:
        from sglang_shims import own_sms

        own_sms.compile_in_background(experiment.tp, MODELS[Path(experiment.model).name]["hidden_size"])


ENGINES = {engine.name: engine for engine in (QuickVllm, QuickSglang)}
