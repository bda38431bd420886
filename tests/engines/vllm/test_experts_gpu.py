"""The real kernels of vLLM's expert backends. Each layer's start-up comparison is the check of its rows."""

import importlib.util
import json

import pytest
import torch

from tests.engines.vllm import harness

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

HOPPER, BLACKWELL = 9, 10
# `--moe-backend`, vLLM's quantisation of the experts as they load, the package, and the GPU that it needs.
BACKENDS = [
    ("triton", "fp8_per_block", "triton", None),
    ("marlin", "fp8_per_block", "vllm", None),
    ("deep_gemm", "fp8_per_block", "vllm.third_party.deep_gemm", None),
    ("humming", "mxfp4", "humming", HOPPER),
    ("flashinfer_cutedsl", None, "flashinfer", HOPPER),
    ("flashinfer_trtllm", None, "flashinfer", BLACKWELL),
    ("flashinfer_trtllm", "fp8_per_block", "flashinfer", BLACKWELL),
    ("flashinfer_trtllm", "mxfp4", "flashinfer", BLACKWELL),
    ("flashinfer_trtllm", "nvfp4_per_token", "flashinfer", BLACKWELL),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts are wide enough for DeepGEMM at TP 2."""
    sizes = harness.SMALL_MOE | {"hidden_size": 1024, "moe_intermediate_size": 2048}
    return harness.random_model(tmp_path_factory.mktemp("wide_moe"), "qwen3_moe", **sizes)


def assert_hands_over(model, folder, **arguments):
    run = harness.generate(
        model, folder, mode="graphs", tpfuse={"verify": True}, max_num_batched_tokens=256, **arguments
    )
    for stats in run.stats:
        assert stats["fusion"] == {"allreduces": 5, "fused": 5, "unfused": {}}
        verified = stats["verified"]["moe_finalize_norm"].values()
        assert sum(each["calls"] for each in verified) > 0
        assert not any(each["disagreements"] for each in verified)
    return run


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize(("backend", "quantization", "package", "major"), BACKENDS)
def test_backend_passes_the_comparison(
    model, tmp_path, backend, quantization, package, major, expert_parallel
):
    if not importlib.util.find_spec(package) or major not in (None, torch.cuda.get_device_capability()[0]):
        pytest.skip(f"needs {package}" + f" and compute capability {major}" * bool(major))
    run = assert_hands_over(
        model,
        tmp_path,
        moe_backend=backend,
        # The other layers stay in bf16, since their kernels may need other shapes or packages.
        quantization_config=quantization and {"moe": quantization},
        env={"VLLM_USE_DEEP_GEMM": "1"} if backend == "deep_gemm" else {},  # the shims turn it off
        enable_expert_parallel=expert_parallel,
    )
    if quantization is None:  # Quantised weights may change a token.
        assert run.tokens == model.tokens


def test_gpt_oss_passes_the_comparison_on_openais_kernels(tmp_path):
    from transformers import GptOssConfig

    sizes = harness.SMALL | {
        "hidden_size": 2880,
        "num_local_experts": 32,
        "architectures": ["GptOssForCausalLM"],
    }
    config = GptOssConfig(**sizes).to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # Dummy weights leave the packed ones at zero, so a row is its expert's bias.
    assert_hands_over(harness.Model(tmp_path, [[5, 9, 300]], []), tmp_path, load_format="dummy")
