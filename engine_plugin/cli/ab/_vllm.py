"""vLLM as an engine for `tpfuse ab`."""

import importlib.metadata
import itertools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from engine_plugin.cli._engines import VLLM
from engine_plugin.cli.ab._distance import TOP_TOKENS, Logprobs
from engine_plugin.cli.ab._engine import FLASHINFER_FUSED, Arm, Experiment, Request, require_gpu
from engine_plugin.engines._options import SWITCH

# The device communicator's attributes, in the order in which it tries them.
BACKENDS = {
    "fi_pcie_ipc_ar_comm": "FlashInfer PCIe",
    "fi_ar_comm": "FlashInfer",
    "ca_comm": "custom allreduce",
    "symm_mem_comm": "symmetric memory",
    "pynccl_comm": "NCCL",
}
NCCL_ALONE = {
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}


class Vllm:
    def __init__(self, experiment: Experiment, arm: Arm) -> None:
        from vllm import LLM
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage="see vllm serve --help"))
        parsed = parser.parse_args([f"--model={experiment.model}", *experiment.engine_arguments])
        configure_arm(parsed, experiment, arm)
        self._llm = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))
        self._request_ids = map(str, itertools.count())
        self.vocabulary_size: int = self._llm.model_config.get_vocab_size()
        self.longest_sequence: int = self._llm.model_config.max_model_len
        self.tokenizer = None if self._llm.model_config.skip_tokenizer_init else self._llm.get_tokenizer()

    @staticmethod
    def check(experiment: Experiment) -> None:
        flags = {argument.partition("=")[0].replace("_", "-") for argument in experiment.engine_arguments}
        if flags & {"-tp", "--tensor-parallel-size", "--model"}:
            raise ValueError("give the model and its rank count once, as MODEL --tp N")
        if experiment.side_by_side and "--kv-cache-memory-bytes" not in flags:
            raise ValueError(
                "--side-by-side needs --kv-cache-memory-bytes, or the first arm would take all of the memory"
            )
        VLLM.require(with_plugin="tpfuse" in experiment.arms)
        # These two make vLLM run on the CPU.
        if os.environ.get("VLLM_TARGET_DEVICE") != "cpu" and "cpu" not in importlib.metadata.version("vllm"):
            require_gpu()

    @staticmethod
    def environment(arm: Arm) -> dict[str, str]:
        return {
            # With the scheduler in our process a batch is admitted whole, so every arm runs the same steps.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_WORKER_MULTIPROC_METHOD": os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn"),
            **(NCCL_ALONE if arm == "nccl" else {}),
            **({SWITCH: "1"} if arm == "tpfuse" else {}),  # on a machine that was rolled back, too
        }

    def generate(self, prompts: Sequence[list[int]], output_tokens: int) -> list[Request]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        greedy = SamplingParams(
            temperature=0,
            max_tokens=output_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        requests = {next(self._request_ids): Request([], []) for _ in prompts}
        start = time.perf_counter()
        for request_id, prompt in zip(requests, prompts, strict=True):
            engine.add_request(request_id, {"prompt_token_ids": prompt}, greedy)
        while engine.has_unfinished_requests():
            outputs = engine.step()
            now = time.perf_counter() - start
            for output in outputs:
                request, tokens = requests[output.request_id], output.outputs[0].token_ids
                request.tokens.extend(tokens)
                request.seconds.extend([now] * len(tokens))
        return list(requests.values())

    def logprobs(
        self, prompts: Sequence[list[int]], output_tokens: int
    ) -> list[tuple[list[int], list[Logprobs]]]:
        from vllm.sampling_params import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=output_tokens, ignore_eos=True, detokenize=False, logprobs=TOP_TOKENS
        )
        outputs = self._llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)
        return [
            (
                list(answer.token_ids),
                [{token: entry.logprob for token, entry in top.items()} for top in answer.logprobs],
            )
            for answer in (output.outputs[0] for output in outputs)
        ]

    def clear_prefix_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache")

    def describe(self) -> dict[str, Any]:
        import vllm

        workers = self._llm.collective_rpc(_describe_worker)
        gpus = [worker.pop("gpu") for worker in workers]
        return {
            "engine": f"vLLM {vllm.__version__}",
            "kv_cache_tokens": self._llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens,
            "shared_gpu": gpus[0] is not None and len(set(gpus)) < len(gpus),
            **workers[0],
        }

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


def configure_arm(parsed: Any, experiment: Experiment, arm: Arm) -> None:
    """Set the arm's switches in the arguments as vLLM parsed them, and leave the user's others alone."""
    parsed.tensor_parallel_size = experiment.tp
    parsed.disable_log_stats = True
    additional = dict(parsed.additional_config or {})
    options = additional.pop("tpfuse", None)
    parsed.additional_config = {**additional, "tpfuse": options or True} if arm == "tpfuse" else additional
    if arm == "nccl":
        parsed.disable_custom_all_reduce = True
        parsed.compilation_config.pass_config.fuse_allreduce_rms = False
    if experiment.side_by_side and parsed.gpu_memory_utilization is None:
        # Beside an explicit KV size, this is only the share that must be free at start.
        parsed.gpu_memory_utilization = 0.01


def _describe_worker(worker: Any) -> dict[str, Any]:
    import torch
    from vllm.distributed import get_tp_group

    from engine_plugin.engines.vllm import worker_stats

    group = get_tp_group()
    backends = [
        name
        for attribute, name in BACKENDS.items()
        if not getattr(getattr(group.device_communicator, attribute, None), "disabled", True)
    ]
    if "NCCL" not in backends:
        backends.append(f"torch.distributed ({torch.distributed.get_backend(group.device_group)})")
    # The compiler pass and some models call FlashInfer directly, but need its workspace.
    module = sys.modules.get("vllm.distributed.device_communicators.flashinfer_all_reduce")
    if getattr(module, "_fi_ar_workspace", None) is not None:
        fused = worker.vllm_config.compilation_config.pass_config.fuse_allreduce_rms
        backends = [FLASHINFER_FUSED, *backends] if fused or "FlashInfer" not in backends else backends
    gpu = torch.cuda.get_device_properties(worker.device) if worker.device.type == "cuda" else None
    return {
        "device": gpu.name if gpu else "CPU",
        "gpu": str(gpu.uuid) if gpu else None,
        "backends": backends,
        "flashinfer": any(name.startswith("FlashInfer") for name in backends),
        "tpfuse": worker_stats(worker),
    }
