"""SGLang's whole engine, from its plugin loader to its tokens."""

import inspect
import json
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_plugin.collectives._context import FIRST_SEEN_UNDER_CAPTURE
from engine_plugin.engines._fusion_report import FusionReport
from tests.engines.sglang import harness, prefetch, tuning
from tests.engines.vllm.harness import NEW_TOKENS, SMALL, SMALL_MOE, random_model

pytestmark = harness.on_either_machine

LAYERS = SMALL["num_hidden_layers"]
LOGPROB_ERROR = 0.1 if harness.ON_GPU else 1e-4

FEW_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256}
MINIMAX = FEW_EXPERTS | {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True}
DEEPSEEK = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,  # one of the two that Triton's attention takes
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "topk_method": "noaux_tc",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


@torch.no_grad()
def assert_matches_the_unsharded_model(run, model):
    assert run.tokens == model.tokens
    oracle = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32)
    for prompt, tokens, logprobs in zip(model.prompts, model.tokens, run.logprobs, strict=True):
        logits = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(expected.tolist(), abs=LOGPROB_ERROR)


def assert_each_step_made(run, calls, watched=None):
    """And no others, all in our kernels. `watched` are the calls of the model's first pass, if they differ.

    On a GPU the steps are replays, which only the kernels count.
    """
    served = run.served()
    assert served.pop("backend") == 0
    steps, rest = divmod(sum(served.values()), sum(calls.values()))
    assert steps >= NEW_TOKENS and rest == 0
    expected = Counter(watched or calls) + Counter(
        {name: count * (steps - 1) for name, count in calls.items()}
    )
    if harness.ON_GPU:
        assert set(run.stats[0]["tp"]["operations"]) == set(expected)
    else:
        assert run.operations() == expected


def assert_reported(run, fused, **unfused):
    """In the statistics, and once in the log. Each keyword is a word that only one reason has."""
    report = FusionReport.from_dict(run.stats[0]["tp"]["fusion"])
    counts = {word: count for reason, count in report.unfused.items() for word in unfused if word in reason}
    assert (report.fused, counts, len(report.unfused)) == (fused, unfused, len(unfused)), report
    assert re.findall(r"tpfuse: \d+ (?:of \d+ allreduces|not fused).*", run.log) == report.lines()


SUMS = 2 * LAYERS + 1
ENDS = {"embedding": 1, "last": 1}
DENSE_STEP = {"all_reduce_norm": SUMS}
MOE_STEP = {"all_reduce_norm": 1 + LAYERS, "moe_finalize_norm": LAYERS}
# Where the embedding's sum and the last layer's do not wait for their norms.
DENSE_INNER = {"all_reduce": 2, "all_reduce_norm": SUMS - 2}
MOE_INNER = {"all_reduce": 1, "all_reduce_norm": LAYERS, "moe_finalize_norm": LAYERS - 1, "moe_finalize": 1}


def _reload_the_weights(engine, prompts):
    succeeded, message, *_ = engine.update_weights_from_disk(engine.server_args.model_path)
    assert succeeded, message
    return harness.complete(engine, prompts)[0]


def test_dense_model(launcher, llama, tmp_path):
    run = launcher.generate(llama, tmp_path, first=prefetch.record, then=_reload_the_weights)
    assert_matches_the_unsharded_model(run, llama)
    assert run.extra == llama.tokens
    prefetch.assert_in_last_pass(tmp_path, prefetch.ATTENTION, prefetch.MLP)
    assert_each_step_made(run, DENSE_STEP, DENSE_INNER)
    assert_reported(run, SUMS)
    assert f"tpfuse: {SUMS} of {SUMS} allreduces are fused" in run.log
    assert len(re.findall(r"tpfuse \S+: 2 ranks.*for tp:0", run.log)) == 1
    assert "is tested with" not in run.log


@pytest.mark.parametrize(("ep_size", "transport"), [(1, "auto"), (2, "host")])
def test_moe_model(launcher, qwen3_moe, tmp_path, ep_size, transport):
    env = harness.switch(transport=transport)
    run = launcher.generate(qwen3_moe, tmp_path, env=env, first=prefetch.record, ep_size=ep_size)
    assert (run.stats[0]["tp"]["transport"] == "host") == (transport == "host")
    assert_matches_the_unsharded_model(run, qwen3_moe)
    prefetch.assert_in_last_pass(tmp_path, prefetch.ATTENTION, ["mlp.gate.weight"])
    assert_each_step_made(run, MOE_STEP, MOE_INNER)
    assert_reported(run, SUMS)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("mixtral", FEW_EXPERTS), ("minimax_m2", MINIMAX), ("deepseek_v3", DEEPSEEK)],
    ids=["mixtral", "minimax_m2", "deepseek_v3"],
)
def test_the_other_models_that_hand_over_their_rows(launcher, tmp_path, model_type, config):
    model = random_model(tmp_path / "model", model_type, **config)
    run = launcher.generate(model, tmp_path, first=prefetch.record)
    assert_matches_the_unsharded_model(run, model)
    if model_type == "deepseek_v3":
        prefetch.assert_in_last_pass(tmp_path, prefetch.LATENT_ATTENTION, prefetch.SHARED_EXPERT)
    # MiniMax also sums the squares of its queries and keys over the ranks.
    squares = Counter(all_reduce=LAYERS * (model_type == "minimax_m2"))
    assert_each_step_made(run, Counter(MOE_STEP) + squares, Counter(MOE_INNER) + squares)
    assert_reported(run, SUMS, **{"outside": LAYERS} if model_type == "minimax_m2" else {})


@pytest.mark.parametrize("option", ["fuse_moe", "fuse_norm"])
def test_each_fusion_can_be_turned_off(launcher, qwen3_moe, tmp_path, option):
    run = launcher.generate(qwen3_moe, tmp_path, env=harness.switch(**{option: False}), first=prefetch.record)
    assert_matches_the_unsharded_model(run, qwen3_moe)
    prefetch.assert_in_last_pass(tmp_path, prefetch.ATTENTION, ["mlp.gate.weight"])
    if option == "fuse_moe":
        assert_each_step_made(run, DENSE_STEP, DENSE_INNER)
        assert_reported(run, SUMS)
    else:
        assert_each_step_made(run, {"all_reduce": 1 + LAYERS, "moe_finalize": LAYERS})
        assert_reported(run, 0, **ENDS, false=SUMS - 2)


@harness.cpu_only
def test_tuning_times_sglangs_own_code_and_leaves_it_the_sizes_that_it_wins(launcher, qwen3_moe, tmp_path):
    run = launcher.generate(qwen3_moe, tmp_path, first=tuning.win_only_decode, then=tuning.prefill_again)
    assert_matches_the_unsharded_model(run, qwen3_moe)
    assert re.search(r"tuned plan.*for tp:0", run.log)
    hidden, top_k = SMALL["hidden_size"], SMALL_MOE["num_experts_per_tok"]
    assert tuning.events(tmp_path) == [
        "warmed up",
        f"plain: float32 x {hidden}, top-0: all_reduce",
        f"fused: float32 x {hidden}, top-0: all_reduce RMSNorm",
        f"moe: float32 x {hidden}, top-{top_k}: moe_combine_topk all_reduce RMSNorm",
        "captures graphs",
    ]
    # The report stands for all sizes, and a line of the log names those that are left.
    assert_reported(run, SUMS)
    for table in ("plain", "fused", "moe"):
        assert re.search(rf'leaves to SGLang the "{table}" calls of \d+ to \d+ tokens in graphs', run.log)
    assert run.operations()["moe_finalize_norm"] >= (NEW_TOKENS - 1) * LAYERS
    assert run.extra["tokens"] == [qwen3_moe.tokens[-1][:1]]
    assert run.extra["backend"] == 2 * LAYERS + 1
    assert run.extra["operations"] == ["all_reduce"]


@harness.gpu_only
def test_the_tuner_can_time_and_capture_sglangs_own_code(launcher, qwen3_moe, tmp_path):
    run = launcher.generate(
        qwen3_moe, tmp_path, env=harness.switch(tune=True, cache_dir=str(tmp_path / "cache"))
    )
    assert_matches_the_unsharded_model(run, qwen3_moe)
    assert re.search(r"tuned plan.*for tp:0", run.log)
    assert not run.stats[0]["tp"]["refused"]
    assert FIRST_SEEN_UNDER_CAPTURE not in run.stats[0]["tp"]["fallbacks"]


def test_looped_layers_get_sums_and_not_rows(launcher, qwen3_moe, tmp_path):
    """With this anchor the loop's result is its first pass, and so the model's own."""
    loop = {"start": 0, "end": 1, "anchor_beta": 1.0, "cache_strategy": "first"}
    run = launcher.generate(qwen3_moe, tmp_path, training_free_loop=json.dumps(loop))
    assert_matches_the_unsharded_model(run, qwen3_moe)
    assert run.operations().keys() == DENSE_INNER.keys()


def _compile_the_model():
    """As `--enable-torch-compile` does to the decode passes on a GPU, but to all, the first included."""
    from sglang.srt.compilation import torch_compile_decoration
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_parallel

    from engine_plugin.engines._hooks import around

    def backend(graph, inputs):
        with Path("graphs").open("a") as file:
            print(graph.code, file=file)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_forward(original, runner, *args, **kwargs):
        original(runner, *args, **kwargs)
        for module in runner.model.modules():
            if type(module).__name__ == "LlamaAttention":  # on a CPU it loops over the requests
                module.forward = torch.compiler.disable(module.forward)
        with (
            mock.patch.object(torch, "compile", lambda forward, **_: compile_with(forward, backend=backend)),
            torch_compile_decoration.patch_model(runner.model, True, 1, get_parallel().tp_group) as compiled,
        ):
            assert inspect.signature(compiled) == inspect.signature(runner.model.forward)
            runner.model.forward = torch.compiler.set_stance("default")(compiled)

    compile_with = torch.compile
    prefetch.record()
    around(ModelRunner, "init_cuda_graphs", compile_forward)


@harness.cpu_only
def test_a_compiled_model_is_fused_at_its_layer_boundaries(launcher, llama, tmp_path):
    run = launcher.generate(llama, tmp_path, first=_compile_the_model)
    assert_matches_the_unsharded_model(run, llama)
    assert_each_step_made(run, DENSE_INNER)
    assert_reported(run, SUMS - 2, **ENDS)
    assert "all_reduce_norm" in (tmp_path / "graphs").read_text()
    prefetch.assert_in_last_pass(tmp_path, prefetch.ATTENTION, prefetch.MLP)


def test_dp_attention_with_attention_subgroups(launcher, qwen3_moe, tmp_path):
    run = launcher.generate(qwen3_moe, tmp_path, tp_size=4, attn_dp_size=2, then=_leave_one_replica_idle)
    assert_matches_the_unsharded_model(run, qwen3_moe)
    assert run.extra == qwen3_moe.tokens[:1]
    report = run.stats[0]["tp"]["fusion"]
    assert (report["fused"], run.log.count("allreduces are fused")) == (0, 1)
    assert any("--attn-dp-size" in reason for reason in report["unfused"])
    for replica in range(2):
        for group in ("tp", "attention_tp"):
            assert sum(run.served(group, replica).values()) >= NEW_TOKENS
            assert harness.ON_GPU or run.operations(group, replica)["all_reduce"] >= NEW_TOKENS
            assert run.stats[replica][group]["strategies"]["backend"]["calls"] == 0


def _pad_as_in_graphs():
    """A capture pads the replicas to one length, and SGLang then sums with reduce-scatters."""
    from sglang.srt.layers.dp_attention import DpPaddingMode

    DpPaddingMode.get_dp_padding_mode = lambda *_: DpPaddingMode.get_default_mode_in_cuda_graph()


@harness.cpu_only
def test_dp_attention_is_the_reason_for_its_reduce_scatters(launcher, qwen3_moe, tmp_path):
    run = launcher.generate(qwen3_moe, tmp_path, tp_size=4, attn_dp_size=2, first=_pad_as_in_graphs)
    assert run.tokens == qwen3_moe.tokens
    # Each attention's sum, and the gather of the tokens for the logits.
    assert_reported(run, 0, embedding=1, **{"--attn-dp-size": LAYERS + 1})


def test_experts_that_are_split_in_two_ways(launcher, qwen3_moe, tmp_path):
    run = launcher.generate(qwen3_moe, tmp_path, tp_size=4, ep_size=2)
    assert_matches_the_unsharded_model(run, qwen3_moe)
    assert_each_step_made(run, DENSE_STEP, {"all_reduce": 1 + LAYERS, "all_reduce_norm": LAYERS})
    assert_reported(run, SUMS)


def _leave_one_replica_idle(engine, prompts):
    return harness.complete(engine, prompts[:1])[0]


def test_deterministic_inference_keeps_the_fusions(launcher, qwen3_moe, tmp_path):
    run = launcher.generate(qwen3_moe, tmp_path, enable_deterministic_inference=True, then=_each_alone)
    assert_matches_the_unsharded_model(run, qwen3_moe)
    assert_each_step_made(run, MOE_INNER)
    assert run.extra == run.logprobs


def _each_alone(engine, prompts):
    engine.flush_cache()
    return [harness.complete(engine, [prompt])[1][0] for prompt in prompts]
