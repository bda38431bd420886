"""Generate text with vLLM on tpfuse's kernels, then show which strategies served it.

python examples/vllm_generate.py [--model NAME] [--tp RANKS] [--tokens COUNT] [PROMPT ...]
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch

from engine_plugin.cli._shared_gpu import mps_daemon
from engine_plugin.engines.vllm import worker_stats

SHIMS = Path(__file__).resolve().parents[1] / "tools" / "vllm_shims"
PROMPTS = ["The best way to learn a new language is", "Once upon a time, there was a"]


def use_shims(machine: Any) -> Any:
    """vLLM wants a GPU for each rank. The shims let it do with fewer, and must come before its import."""
    sys.path.insert(0, str(SHIMS))
    import vllm_shims

    os.environ.update(vllm_shims.environment(machine))
    return vllm_shims


def generate(arguments: argparse.Namespace, options: dict[str, Any], **engine: Any) -> None:
    # With the engine's core in this process, a function can be sent to the workers.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(
        arguments.model,
        tensor_parallel_size=arguments.tp,
        additional_config={"tpfuse": options},
        max_model_len=512,
        max_num_seqs=8,
        **engine,
    )
    before = llm.collective_rpc(worker_stats)[0]
    outputs = llm.generate(arguments.prompts, SamplingParams(temperature=0, max_tokens=arguments.tokens))
    after = llm.collective_rpc(worker_stats)[0]
    llm.llm_engine.engine_core.shutdown()

    print()
    for output in outputs:
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
    print(f"\nServed on rank 0 of {arguments.tp}, over {after['transport']}:")
    for name, counts in after["strategies"].items():
        at_start = before["strategies"].get(name, {})
        calls, size = (counts[key] - at_start.get(key, 0) for key in ("calls", "bytes"))
        if calls:
            print(f"  {name:<14} {calls:>6,} calls {size:>12,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder"
    )
    parser.add_argument("--tp", type=int, default=2, help="ranks; they must divide the attention heads")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate for each prompt")
    arguments = parser.parse_args()
    if arguments.tp < 2:
        parser.error("--tp must be at least 2: one rank has nothing to reduce")

    gpus = torch.cuda.device_count()
    small_cache = {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.1}
    if gpus >= arguments.tp:
        generate(arguments, {})
        print(f"This ran on {arguments.tp} GPUs.")
    elif gpus:
        options = use_shims("one_gpu").ONE_GPU_OPTIONS
        with mps_daemon():
            generate(arguments, options, **small_cache)
        print(f"This ran with {arguments.tp} ranks sharing one GPU.")
    else:
        print("There is no GPU, so the kernels run in tpfuse's emulator. This takes a minute or two.")
        use_shims("cpu")
        generate(arguments, {"emulate": True}, enforce_eager=True, **small_cache)
        print("This ran in the emulator, on the CPU: the same kernel source, but nothing of its speed.")


if __name__ == "__main__":
    main()
