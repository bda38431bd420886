"""Serve a pretrained model in vLLM on tpfuse's kernels, check its tokens, and show what was fused.

python examples/vllm_generate.py [--model NAME] [--tp RANKS] [--tokens COUNT] [--dtype TYPE] [PROMPT ...]
"""

import argparse
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from engine_plugin.cli._shared_gpu import mps_daemon
from engine_plugin.engines._fusion_report import FusionReport
from engine_plugin.engines.vllm import worker_stats

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Name the largest planet."]
MAX_LENGTH = 512

Say = Callable[[str], None]


@contextlib.contextmanager
def output_to(log: Path) -> Iterator[Say]:
    """Send all that this process and its children print to `log`. Yields a way to reach the terminal."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.dup(1), "w") as terminal, log.open("w") as file:
        # Not undone, since vLLM also logs while the interpreter exits.
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        yield lambda line: print(line, file=terminal, flush=True)


def use_shims(machine: Any) -> Any:
    """vLLM wants a GPU for each rank. The shims let it do with fewer, and must come before its import."""
    sys.path.insert(0, str(ROOT / "tools" / "vllm_shims"))
    import vllm_shims

    os.environ.update(vllm_shims.environment(machine))
    return vllm_shims


def fewest_ranks(config: Any) -> int:
    """The smallest group that divides the model's attention heads."""
    heads = config.get_text_config().num_attention_heads
    return next((ranks for ranks in range(2, heads) if heads % ranks == 0), heads)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer.encode(prompt))
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def serve(
    arguments: argparse.Namespace, options: dict[str, Any], prompts: list[list[int]], progress: Say
) -> tuple[list[list[int]], dict[str, Any], dict[str, Any]]:
    """vLLM's greedy tokens for each prompt, and rank 0's statistics before and after them."""
    # With the engine's core in this process, a function can be sent to the workers.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(
        arguments.model,
        tensor_parallel_size=arguments.tp,
        additional_config={"tpfuse": options},
        dtype=arguments.dtype,
        generation_config="vllm",
        max_model_len=MAX_LENGTH,
        max_num_batched_tokens=MAX_LENGTH,
        max_num_seqs=8,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.05,
    )
    try:
        before = llm.collective_rpc(worker_stats)[0]
        progress("Generating" + ("" if "fusion" in before else "; the first step compiles the model"))
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(temperature=0, max_tokens=arguments.tokens),
            use_tqdm=False,
        )
        after = llm.collective_rpc(worker_stats)[0]
    finally:
        llm.llm_engine.engine_core.shutdown()
    return [list(output.outputs[0].token_ids) for output in outputs], before, after


def reference_tokens(arguments: argparse.Namespace, prompts: list[list[int]]) -> list[list[int]]:
    """transformers' greedy tokens, from the whole model in fp32 on the CPU."""
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": arguments.tokens}
    return [model.generate(torch.tensor([each]), **greedy)[0, len(each) :].tolist() for each in prompts]


def strategy_lines(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    yield f"Strategies that served on rank 0, over {after['transport']}:"
    for name, counts in after["strategies"].items():
        at_start = before["strategies"].get(name, {})
        calls, size = (counts[key] - at_start.get(key, 0) for key in ("calls", "bytes"))
        if calls:
            yield f"  {name:<14} {calls:>6,} calls {size:>12,} bytes"


def run(arguments: argparse.Namespace, say: Say) -> bool:
    """Returns whether the tokens equal transformers'."""
    start = time.monotonic()

    def progress(what: str) -> None:
        say(f"[{time.monotonic() - start:3.0f} s] {what}")

    gpus = torch.cuda.device_count()
    if not gpus:
        use_shims("cpu")  # before transformers, which imports Triton
    progress(f"Reading {arguments.model}")
    from transformers import AutoConfig, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [encode(tokenizer, prompt) for prompt in arguments.prompts]
    arguments.tp = arguments.tp or fewest_ranks(AutoConfig.from_pretrained(arguments.model))

    with contextlib.ExitStack() as stack:
        options: dict[str, Any]
        if gpus >= arguments.tp:
            options, where = {}, "on a GPU each"
        elif gpus:
            sms = torch.cuda.get_device_properties(0).multi_processor_count
            options, where = use_shims("one_gpu").one_gpu_options(arguments.tp, sms), "that share one GPU"
            stack.enter_context(mps_daemon())
        else:
            options, where = {"emulate": True}, "on the CPU, with tpfuse's kernels in its emulator"
        progress(f"Starting vLLM with {arguments.tp} ranks {where}; this takes a few minutes")
        tokens, before, after = serve(arguments, options, prompts, progress)
    progress("Generating the same with transformers")
    expected = reference_tokens(arguments, prompts)

    say("")
    for prompt, ours, theirs in zip(arguments.prompts, tokens, expected, strict=True):
        say(f"{prompt!r} -> {tokenizer.decode(ours, skip_special_tokens=True)!r}")
        if ours != theirs:
            say(f"  but transformers gives {tokenizer.decode(theirs)!r}")
    say("")
    say("tokens equal transformers'" if tokens == expected else "tokens DIFFER from transformers'")
    for line in (*FusionReport.from_dict(after["fusion"]).lines(), *strategy_lines(before, after)):
        say(line)
    return tokens == expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--tp", type=int, help="ranks; by default the fewest that divide the attention heads")
    parser.add_argument("--tokens", type=int, default=10, help="the most to generate for each prompt")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="on a GPU; in 16 bits, rounding alone can change a close choice of token",
    )
    parser.add_argument("--log", type=Path, default=ROOT / "build" / "run.log", help="for the engine's log")
    arguments = parser.parse_args()
    if arguments.tp is not None and arguments.tp < 2:
        parser.error("--tp must be at least 2: one rank has nothing to reduce")
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    with output_to(arguments.log) as say:
        say(f"The engine's log goes to {arguments.log}")
        try:
            return 0 if run(arguments, say) else 1
        except Exception as error:
            traceback.print_exc()
            say(f"Failed, and the log has the details. {type(error).__name__}: {error}")
            return 1


if __name__ == "__main__":
    sys.exit(main())
