"""A small model of each family in docs/models.md: its count of fused sites, and its tokens."""

import re
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest
from transformers import AutoConfig, Llama4Config

from tests.engines.sglang import harness
from tests.engines.sglang.test_engine import FEW_EXPERTS, LAYERS, SUMS, assert_matches_the_unsharded_model
from tests.engines.vllm.harness import SMALL_MOE, random_model

pytestmark = harness.on_either_machine

SHARED = SMALL_MOE | {"shared_expert_intermediate_size": 256}
# The linear attention has no kernels on a CPU, and makes the same sum as full attention.
HYBRID = SHARED | {"full_attention_interval": 1, "layer_types": ["full_attention"] * LAYERS}
GLM = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 2.5,
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 32,
    "tie_word_embeddings": True,
}
GEMMA4 = GEMMA | {"hidden_size_per_layer_input": 0, "global_head_dim": 64, "vocab_size_per_layer_input": 512}
GEMMA4_MOE = GEMMA4 | SMALL_MOE | {"enable_moe_block": True, "top_k_experts": 2}
if harness.ON_GPU:  # If its router has a choice, even stock SGLang in bf16 is 0.15 nats from the oracle.
    GEMMA4_MOE |= {"num_experts": 4, "top_k_experts": 4, "num_experts_per_tok": None}
# Older releases of transformers have no default for that limit.
GPT_OSS = FEW_EXPERTS | {"sliding_window": 32, "swiglu_limit": 7.0}
# SGLang's QK norm for it is always in bf16.
LLAMA4 = FEW_EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 256, "use_qk_norm": False}
NEMOTRON = GLM | {
    "layers_block_type": ["attention", "moe", "attention", "mlp"],
    "num_hidden_layers": 4,
    "moe_shared_expert_intermediate_size": 256,
}


class Family(NamedTuple):
    model_type: str
    config: dict
    fused: int = SUMS
    allreduces: int = SUMS
    finalized: int = 0


# Llama, Qwen3-MoE, Mixtral, MiniMax M2 and DeepSeek V3 are in test_engine.py, and Qwen3 is in test_quant.py.
FAMILIES = {
    "Mistral": Family("mistral", {"sliding_window": None}),
    "Qwen2-MoE": Family("qwen2_moe", SHARED, finalized=LAYERS),
    "Qwen3-Next": Family("qwen3_next", HYBRID, finalized=LAYERS),
    "Qwen3.5": Family("qwen3_5_moe_text", HYBRID, finalized=LAYERS),
    "GLM-4.5": Family("glm4_moe", GLM, finalized=LAYERS),
    "Nemotron-H": Family("nemotron_h", NEMOTRON, finalized=1),
    "gpt-oss": Family("gpt_oss", GPT_OSS, finalized=LAYERS),
    "Llama 4": Family("llama4_text", LLAMA4),
    # Gemma's embedding is not split over the ranks.
    "Gemma 3": Family("gemma3_text", GEMMA, 2 * LAYERS, 2 * LAYERS),
    "Gemma 4": Family("gemma4_text", GEMMA4, 2 * LAYERS, 2 * LAYERS),
    "Gemma 4 E4B": Family(
        "gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 32}, 2 * LAYERS, 2 * LAYERS
    ),
    "Gemma 4 MoE": Family("gemma4_text", GEMMA4_MOE, LAYERS, 3 * LAYERS, finalized=LAYERS),
    "GLM-4": Family("glm4", {}),
    "Granite": Family("granite", {"residual_multiplier": 0.5}),
    "OLMo 2": Family("olmo2", {}, 2 * LAYERS),
    "Command R": Family("cohere", {"tie_word_embeddings": True}, 0),
}


def _as_multimodal_llama4(model, folder):
    """Only that class of SGLang's can load the experts."""
    shutil.copytree(model.path, folder)
    text = AutoConfig.from_pretrained(model.path)
    Llama4Config(text_config=text, architectures=["Llama4ForConditionalGeneration"]).save_pretrained(folder)
    return replace(model, path=folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(launcher, tmp_path, name):
    family = FAMILIES[name]
    model = random_model(tmp_path / "model", family.model_type, **family.config)
    # SGLang builds gpt-oss in the type that its config names, whatever `dtype` says.
    AutoConfig.from_pretrained(model.path, dtype=harness.ARGUMENTS["dtype"]).save_pretrained(model.path)
    served = _as_multimodal_llama4(model, tmp_path / "served") if name == "Llama 4" else model
    run = launcher.generate(served, tmp_path, disable_radix_cache=True)
    assert_matches_the_unsharded_model(run, model)
    report = run.stats[0]["tp"]["fusion"]
    assert (report["fused"], report["allreduces"]) == (family.fused, family.allreduces), report
    finalized = re.findall(r"(\d+) MoE layers finalize inside the allreduce", run.log)
    assert sum(map(int, finalized)) == family.finalized
