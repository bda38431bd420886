"""Whole engines on a GPU under CUDA graphs, and our FP8 outputs against vLLM's own kernels."""

import collections

import pytest
import torch

from engine_plugin import Communicator, Config, Quant
from tests.engines.vllm import harness
from tests.engines.vllm.fusion import engine

pytestmark = pytest.mark.gpu

DENSE = {"norm": 2 * engine.LAYERS + 1, "moe_finalize": 0, "fp8": 0}
FP8 = DENSE | {"fp8": 2 * engine.LAYERS}
MOE = DENSE | {"moe_finalize": engine.LAYERS}

# How to make the model, the engine's arguments, and how many of a step's fused kernels have each stage.
ENGINES = {
    "llama": (lambda folder: harness.random_model(folder, "llama"), {}, DENSE),
    "llama_token_fp8": (lambda folder: engine.fp8_llama(folder, blocks=False), {}, FP8),
    "llama_group_fp8": (lambda folder: engine.fp8_llama(folder, blocks=True), {}, FP8),
    "qwen3_moe": (lambda folder: harness.random_model(folder, "qwen3_moe", **harness.SMALL_MOE), {}, MOE),
    "shared_expert_ep": (
        lambda folder: harness.random_model(folder, "qwen2_moe", **engine.SHARED_EXPERT),
        {"enable_expert_parallel": True},
        MOE,
    ),
}


@pytest.mark.engine
@pytest.mark.parametrize("name", ENGINES)
def test_engine_runs_fused_kernels_at_every_layer(name, tmp_path):
    make, arguments, stages = ENGINES[name]
    model = make(tmp_path / "model")
    run = harness.generate(
        model,
        tmp_path,
        mode="graphs",
        # Untuned, so that no size goes to NCCL.
        tpfuse={"tune": False},
        compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8], **engine.with_users_pass(tmp_path)},
        then=engine.profile,
        **arguments,
    )
    kernels = run.extra["kernels"]
    print("Kernels of the first worker:", *(kernel[:160] for kernel in kernels), sep="\n")
    print("Stats:", run.stats)
    ours = [kernel for kernel in kernels if kernel.startswith("tpfuse_")]
    steps = harness.NEW_TOKENS
    assert {
        "tokens": [run.tokens, run.extra["tokens"]],
        "ours": len(ours),
        "stages": {stage: sum(stage in kernel for kernel in ours) for stage in stages},
        "unfused": [kernel for kernel in kernels if "moe_sum" in kernel or "AllReduce" in kernel],
        "calls outside graphs": engine.operations_while_generating(run),
    } == {
        "tokens": [model.tokens] * 2,
        "ours": steps * (stages["norm"] + 2),  # each step also has a heartbeat, and gathers the logits
        "stages": {stage: steps * count for stage, count in stages.items()},
        "unfused": [],
        "calls outside graphs": [{"all_gather": steps}] * 2,
    }, collections.Counter(ours)


def _alone_and_in_batches(llm, generate):
    """One prompt's log-probabilities at each step, among more and more other prompts."""
    from vllm import SamplingParams

    greedy = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, detokenize=False, logprobs=5)
    runs = []
    for others in (0, 1, 6, 15):
        prompts = [list(range(20 + other, 23 + 3 * other)) for other in range(others)]
        prompts.insert(others // 2, [5, 9, 300, 41, 7])
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        steps = outputs[others // 2].outputs[0].logprobs
        runs.append([sorted((token, entry.logprob) for token, entry in step.items()) for step in steps])
    return runs


@pytest.mark.engine
def test_batch_invariant_mode_keeps_the_fusion_and_the_log_probabilities(qwen3_moe, tmp_path):
    run = harness.generate(
        qwen3_moe,
        tmp_path,
        mode="graphs",
        # Or vLLM would pick breakable graphs, and compile nothing.
        env={"VLLM_BATCH_INVARIANT": "1", "VLLM_USE_BREAKABLE_CUDAGRAPH": "0"},
        max_num_seqs=16,
        max_num_batched_tokens=512,
        enable_prefix_caching=False,
        then=_alone_and_in_batches,
    )
    assert run.tokens == qwen3_moe.tokens
    alone, *in_batches = run.extra
    assert len(alone) == 8 and in_batches == [alone] * 3
    for stats in run.stats:
        assert stats["operations"].keys() >= {"all_reduce_norm", "moe_finalize_norm"}
        assert stats["strategies"]["backend"]["calls"] == 0


FP8_DTYPE = torch.float8_e4m3fn
TOKENS, HIDDEN = 37, 1024
STATIC_SCALES = {"static": 0.013, "static_power_of_two": 2.0**-6}
GROUP_LAYOUTS = ("row", "column", "ue8m0")


def fused_fp8(ctx):
    torch.manual_seed(0)
    *partials, residual = torch.randn(ctx.world + 1, TOKENS, HIDDEN).bfloat16().to(ctx.device)
    weight = (1 + 0.5 * torch.randn(HIDDEN)).bfloat16().to(ctx.device)
    quants = {"token": Quant.token_fp8()} | {name: Quant.group_fp8(name) for name in GROUP_LAYOUTS}
    quants["deep_gemm"] = Quant.group_fp8("padded_column", power_of_two=True)
    for name, scale in STATIC_SCALES.items():
        quants[name] = Quant.static_fp8(torch.tensor([scale], device=ctx.device))
    outputs = {}
    with Communicator(
        ctx.group, ctx.device, Config(tune=False, max_sms=ctx.sms, emulate=ctx.emulate)
    ) as comm:
        for name, quant in quants.items():
            result = comm.all_reduce_norm(partials[ctx.rank], residual, weight, 1e-6, quant=quant)
            scale = quant.scale if name in STATIC_SCALES else result.scale
            outputs[name] = (
                result.norm.cpu(),
                result.quant.view(torch.uint8).cpu(),
                scale.cpu(),
                scale.stride(),
            )
        comm.check()
        assert not comm.stats()["fallbacks"]
    return outputs


def vllm_fp8(name, norm, scale):
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    if name in STATIC_SCALES:
        return _custom_ops.scaled_fp8_quant(norm, scale)
    if name == "token":
        return _custom_ops.scaled_fp8_quant(norm, use_per_token_if_dynamic=True)
    if name == "ue8m0":
        return fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(norm, 128, use_ue8m0=True)
    if name == "deep_gemm":
        return fp8_utils.per_token_group_quant_fp8(
            norm, 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=True
        )
    return fp8_utils.per_token_group_quant_fp8(
        norm, 128, column_major_scales=name == "column", use_ue8m0=False
    )


def fused_int8(ctx):
    torch.manual_seed(0)
    x, weight = torch.randn(TOKENS, HIDDEN).bfloat16().to(ctx.device), torch.randn(HIDDEN, device=ctx.device)
    with Communicator(
        ctx.group, ctx.device, Config(tune=False, max_sms=ctx.sms, emulate=ctx.emulate)
    ) as comm:
        result = comm.all_reduce_norm(x, None, weight, 1e-6, quant=Quant.token_int8())
        comm.check()
    return result.norm.cpu(), result.quant.cpu(), result.scale.cpu()


def test_int8_outputs_match_vllm(ranks):
    from vllm import _custom_ops

    norm, codes, scale = ranks.run(2, fused_int8)[0]
    their_codes, their_scale, _ = _custom_ops.scaled_int8_quant(norm.cuda())
    assert torch.equal(codes, their_codes.cpu()) and torch.equal(scale, their_scale.cpu())


# One test for all formats, so that only one process of a parallel run starts ranks and imports vLLM.
def test_fp8_outputs_match_vllm_and_feed_scaled_mm(ranks):
    found = {}
    for name, (*tensors, scale_stride) in ranks.run(2, fused_fp8)[0].items():
        norm, codes, scale = (tensor.cuda() for tensor in tensors)
        their_codes, their_scale = vllm_fp8(name, norm, scale)
        steps = (codes.int() - their_codes.view(torch.uint8).int()).abs()
        found[name] = {
            "codes that differ": steps.count_nonzero().item(),
            "by at most": steps.max().item(),
            "same scales": torch.equal(scale, their_scale) and scale_stride == their_scale.stride(),
            "product error": scaled_mm_error(name, norm, codes.view(FP8_DTYPE), scale),
        }
    print(*found.items(), sep="\n")
    for name, result in found.items():
        # vLLM multiplies by the reciprocal of a static scale and we divide: a near tie can fall either way.
        ties = TOKENS * HIDDEN // 200 if name == "static" else 0
        assert result["codes that differ"] <= ties, name
        assert result["by at most"] <= 1, name
        assert result["same scales"], name
        assert result["product error"] < 2**-4, name  # the most by which E4M3 can round


def scaled_mm_error(name, norm, codes, scale):
    """The relative error of `norm @ weight.T` from the codes, with one GEMM for each column of scales."""
    weight = torch.randn(64, HIDDEN, generator=torch.Generator().manual_seed(1)).to(norm.device).to(FP8_DTYPE)
    if name == "ue8m0":
        scale = torch.exp2(scale.contiguous().view(torch.uint8).float() - 127)
    static = name in STATIC_SCALES
    columns = [scale] if static else [column[:, None].clone() for column in scale.T.contiguous()]
    ones = torch.ones((1,) if static else (1, 64), device=norm.device)
    parts = zip(codes.chunk(len(columns), 1), weight.chunk(len(columns), 1), columns, strict=True)
    product = sum(
        torch._scaled_mm(a.contiguous(), b.contiguous().T, column, ones, out_dtype=torch.bfloat16).float()
        for a, b, column in parts
    )
    exact = norm.float() @ weight.float().T
    return ((product - exact).norm() / exact.norm()).item()
