"""What the whole-engine fusion tests share: models, a user's own pass, and a profile of one worker."""

import collections
import json
import re
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.engines.vllm import harness

LAYERS = harness.SMALL["num_hidden_layers"]
SHARED_EXPERT = {**harness.SMALL_MOE, "shared_expert_intermediate_size": 256}

# FP8 activations move a logit by about 0.07 standard deviations, far more than bf16 does.
FP8_TOKEN_MARGIN = 0.3
FP8_WEIGHT_SCALE = 2.0**-10

_USERS_PASS = """
import torch

def show(graph):
    print(f"The user's pass on rank {torch.distributed.get_rank()} sees {graph}", flush=True)
"""


def with_users_pass(folder):
    """A compilation config with a pass that prints each graph after ours. The engine runs in `folder`."""
    (folder / "users_pass.py").write_text(_USERS_PASS)
    return {"inductor_passes": {"post_grad_custom_post_pass": "users_pass.show"}}


def ranks_that_compiled(run):
    return {int(rank) for rank in re.findall(r"The user's pass on rank (\d+)", run.log)}


def fp8_llama(folder, blocks):
    """A Llama with FP8 weights, scaled by tensor or by block, whose oracle has the same weights."""
    harness.random_model(
        folder, "llama", num_key_value_heads=4
    )  # a rank's share of each weight is whole blocks
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tensors = {}
    for name, weight in model.state_dict().items():
        tensors[name] = weight.bfloat16()
        if name.endswith("proj.weight"):
            tensors[name] = (weight / FP8_WEIGHT_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn)
            weight.copy_(tensors[name].float() * FP8_WEIGHT_SCALE)
            shape = [size // 128 for size in weight.shape] if blocks else []
            tensors[name + ("_scale_inv" if blocks else "_scale")] = torch.full(shape, FP8_WEIGHT_SCALE)
    with mock.patch.object(harness, "TOKEN_MARGIN", FP8_TOKEN_MARGIN):
        sequences = [harness._clear_sequence(model, length) for length in harness.PROMPT_LENGTHS]

    # A new folder, since the oracle may still map the first file.
    path = folder / "fp8"
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if blocks:
        quantization["weight_block_size"] = [128, 128]
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (path / "config.json").write_text(json.dumps(config))
    new = harness.NEW_TOKENS
    return harness.Model(path, [s[:-new] for s in sequences], [s[-new:] for s in sequences])


def operations_while_generating(run):
    """For each worker, the calls that the prompts caused, by operation."""
    return [
        dict(collections.Counter(after["operations"]) - collections.Counter(before["operations"]))
        for before, after in zip(run.stats_at_start, run.stats, strict=True)
    ]


def _start_profile(worker):
    if worker.rank == 0:
        worker.test_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        worker.test_profile.start()


def _stop_profile(worker):
    if worker.rank != 0:
        return None
    torch.cuda.synchronize()
    worker.test_profile.stop()
    on_gpu = [event for event in worker.test_profile.events() if event.device_type.name == "CUDA"]
    return [event.name for event in sorted(on_gpu, key=lambda event: event.time_range.start)]


def profile(llm, generate):
    """For `then`: the tokens of a second generation, and the first worker's kernels during it, in order."""
    llm.collective_rpc(_start_profile)
    tokens = generate()
    return {"tokens": tokens, "kernels": llm.collective_rpc(_stop_profile)[0]}
