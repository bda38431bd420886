"""Whole engines on the CPU, compiled: every layer makes fused calls, and the tokens are right."""

import pytest

from tests.engines.vllm import harness
from tests.engines.vllm.fusion import engine

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(harness.ON_GPU, reason="counts host calls, which CUDA graphs do not make"),
]

# The embedding and each attention, and each MoE layer. The one plain allreduce is the plugin's roll call.
EVERY_SITE = {
    "all_reduce": harness.NEW_TOKENS,
    "all_gather": harness.NEW_TOKENS,
    "all_reduce_norm": harness.NEW_TOKENS * (engine.LAYERS + 1),
    "moe_finalize_norm": harness.NEW_TOKENS * engine.LAYERS,
}


def generate_fused(model, folder, **arguments):
    """Returns the ranks on which the user's own pass ran, and so ours too."""
    compilation = {"cudagraph_mode": "NONE", **engine.with_users_pass(folder)}
    run = harness.generate(model, folder, mode="compile", compilation_config=compilation, **arguments)
    assert run.tokens == model.tokens
    assert engine.operations_while_generating(run) == [EVERY_SITE] * 2
    assert [stats["fallbacks"] for stats in run.stats] == [{}, {}]
    assert f"{engine.LAYERS} MoE layers finalize inside the allreduce" in run.log
    return engine.ranks_that_compiled(run)


def test_qwen3_moe_from_a_cold_and_a_warm_compile_cache(qwen3_moe, tmp_path):
    assert generate_fused(qwen3_moe, tmp_path) == {0, 1}
    assert generate_fused(qwen3_moe, tmp_path) == set()


def test_transformers_backend_with_a_shared_expert_and_expert_parallelism(tmp_path):
    model = harness.random_model(tmp_path / "model", "qwen2_moe", **engine.SHARED_EXPERT)
    assert generate_fused(model, tmp_path, enable_expert_parallel=True) == {0, 1}
