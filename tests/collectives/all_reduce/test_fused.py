"""Every source and sink, with every exchange and around the backend, bit for bit."""

import pytest
import torch

from engine_plugin import Quant, Unsupported, reference
from tests.support.cases import (
    BF16,
    EXCHANGES,
    FP16,
    FP32,
    Case,
    assert_same_bits,
    assert_same_results,
    communicator,
    new_communicator,
)
from tests.support.graphs import graph

EVERYTHING = ("sum", "residual", "norm", "quant")
FINALIZE, REDUCE = "moe_finalize_norm", "moe_reduce_norm"

# Each option appears beside several others. The hidden sizes have whole and ragged spans, from one pack up.
CASES = [
    Case(extremes=True),
    Case(8, residual=False),
    Case(2880, FP16, bias=True, weight=FP32, weight_bias=1.0, eps=1e-5, outputs=("sum", "norm")),
    Case(5120, pre_weight=BF16, weight_bias=1.0, eps=0.37, quant="static_fp8", outputs=EVERYTHING),
    Case(1000, FP32, pre_weight=FP32, bias=True, residual=False, quant="token_fp8", extremes=True),
    Case(7168, quant="token_fp8", outputs=("residual", "quant"), extremes=True),
    Case(1024, FP16, quant="static_fp8", outputs=("quant",), extremes=True),
    Case(1152, quant="group_fp8:row", extremes=True),
    Case(640, FP32, quant="group_fp8:column", outputs=("quant",)),
    Case(1408, FP16, quant="group_fp8_pow2:ue8m0", extremes=True),
    Case(2880, quant="nvfp4:128x4", extremes=True),
    Case(528, FP16, quant="nvfp4:8x4", residual=False),
    Case(272, FP32, quant="nvfp4:linear", extremes=True),
    Case(1040, quant="nvfp4:128x4", outputs=("quant", "sum")),
    Case(512, bias=True, outputs=("sum",)),
    Case(512, outputs=("residual",)),
    Case(384, quant="group_fp8_pow2:padded_column"),
    Case(32768),
    Case(32768, FP32, quant="group_fp8_pow2:ue8m0"),
    Case(8192, method=FINALIZE),
    Case(
        2048,
        method=FINALIZE,
        top_k=6,
        expert_weights=BF16,
        routed_scale=2.5,
        quant="group_fp8_pow2:ue8m0",
        extremes=True,
    ),
    Case(
        2880,
        FP16,
        FINALIZE,
        top_k=4,
        index_dtype=torch.int64,
        expert_weights=None,
        shared=False,
        quant="nvfp4:8x4",
    ),
    Case(520, FP32, "moe_finalize", top_k=1, index_dtype=torch.int64, routed_scale=0.1),
    Case(4096, FP16, "moe_finalize", top_k=9, expert_weights=FP16, shared=False),
    Case(1024, method=REDUCE, top_k=11, pre_weight=FP32, quant="token_fp8"),
    Case(
        2880, FP16, "moe_reduce", top_k=3, expert_weights=FP16, shared=False, routed_scale=1.5, extremes=True
    ),
    Case(1056, quant="mxfp8:128x4", extremes=True),
    Case(96, FP32, quant="mxfp8:linear", extremes=True),
]
WORLDS = (2, 3, 4, 2, 8)


def check_case(ctx, case, token_counts, strategies):
    # A deterministic backend adds in rank order, so it too must give the reference's bits.
    comm = communicator(ctx, deterministic=True)
    case.check(ctx, comm, token_counts, strategies)
    assert "first seen under capture" not in comm.stats()["fallbacks"]


@pytest.mark.parametrize("number", range(len(CASES)), ids=[str(case) for case in CASES])
def test_every_output_equals_the_reference(ranks, number, full_length):
    case, world = CASES[number], WORLDS[number % len(WORLDS)]
    if full_length:
        ranks.run(world, check_case, case, (1, 9, 0, 20, 40, 70, 300), (None, *EXCHANGES, "backend"))
        return
    # Each kernel costs the host compiler half a second, so the pairs of size and exchange take turns.
    ranks.run(world, check_case, case, (1, 0), EXCHANGES[number % 2 : number % 2 + 1])
    many = 131 if "128x4" in case.quant and case.hidden < 2000 else 9
    ranks.run(world, check_case, case, (many,), (*EXCHANGES[1 - number % 2 :], "backend"))


@pytest.mark.parametrize("world", [2, 3, 4, 8])
def test_the_usual_norm_at_each_size_of_group(ranks, world, full_length):
    token_counts = (1, 2, 5, 17, 33, 65, 129, 1025) if full_length else (1, 2, 7)
    ranks.run(world, check_case, Case(), token_counts, EXCHANGES)


def peaks_on_ties(ctx):
    """Each row's largest value lies between two of bf16's, where a token's scale is hardest to foresee."""
    comm, tokens = communicator(ctx), torch.arange(2, device=ctx.device)
    for seed in range(40):
        x = Case(1024).arguments(2, 0, seed, ctx.device)[0]["x"]
        x[tokens, tokens] = 9 + seed / 16
        factor = 1 / (x.double().square().mean(1) + 1e-6).sqrt()
        weight = torch.ones(1024, device=ctx.device)
        weight[:2] = (12 + (2 * seed + 1) / 32) / (x[tokens, tokens] * factor)
        result = comm.all_reduce_norm(x * (ctx.rank == 0), None, weight, 1e-6, quant=Quant.token_fp8())
        expected = reference.sink(x, None, weight, 1e-6, quant=Quant.token_fp8())
        assert_same_results(result, expected._replace(sum=None), f"seed {seed}")


def test_a_tokens_scale_is_exact_when_its_peak_is_a_tie(ranks):
    ranks.run(2, peaks_on_ties)


def chunked(ctx, case):
    case.check(ctx, communicator(ctx, workspace_bytes="1MiB"), (141,), EXCHANGES)


@pytest.mark.parametrize("case", [CASES[13], CASES[24]], ids=str)
def test_chunks_keep_the_rows_and_scales_in_place(ranks, case):
    ranks.run(4, chunked, case)


def unfusable(ctx, case, reason):
    comm = communicator(ctx)
    case.check(ctx, comm, (3,), (None,))
    assert any(reason in recorded for recorded in comm.stats()["fallbacks"])
    with pytest.raises(Unsupported, match=reason):
        case.call(comm, *case.arguments(3, ctx.rank, 0, ctx.device), strategy="one_shot_push")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(1001, quant="token_fp8", bias=True), "multiple of 16 bytes"),
        (Case(30, FP32, FINALIZE), "multiple of 16 bytes"),
        (Case(32776, method="moe_reduce", top_k=2), "over 32768"),
        (Case(64, method=FINALIZE, top_k=33), "top-k"),
    ],
    ids=str,
)
def test_calls_that_no_kernel_takes_are_still_right(ranks, case, reason):
    ranks.run(2, unfusable, case, reason)


def in_place(ctx):
    comm, case = communicator(ctx, deterministic=True), Case()
    for seed, strategy in enumerate((*EXCHANGES, "backend")):
        prologue, epilogue = case.arguments(7, ctx.rank, seed, ctx.device)
        result = case.call(
            comm,
            prologue,
            epilogue,
            out={"norm": prologue["x"], "residual": epilogue["residual"]},
            strategy=strategy,
        )
        assert result.norm is prologue["x"] and result.residual is epilogue["residual"]
        assert_same_results(result, case.expected(7, ctx.world, seed, ctx.device), strategy)


def test_outputs_may_replace_their_inputs(ranks):
    ranks.run(2, in_place)


def loose_tensors(ctx):
    comm, case = communicator(ctx), CASES[8]
    prologue, epilogue = case.arguments(6, ctx.rank, 0, ctx.device)
    expected = case.expected(6, ctx.world, 0, ctx.device)
    prologue["x"] = prologue["x"].t().contiguous().t().unflatten(0, (2, 3))
    epilogue["residual"] = epilogue["residual"].view(2, 3, -1)
    epilogue["weight"] = torch.cat([epilogue["weight"][:1], epilogue["weight"]])[1:]
    padded_columns = torch.zeros(5, 8, device=ctx.device)
    result = case.call(comm, prologue, epilogue, out={"scale": padded_columns[:, :6].t()})
    assert_same_bits(result.quant, expected.quant.view(2, 3, -1))
    assert_same_bits(result.scale, expected.scale)
    assert not padded_columns[:, 6:].any()


def test_strided_inputs_leading_dimensions_and_padded_scales(ranks):
    ranks.run(2, loose_tensors)


def bad_index(ctx, hidden):
    comm, case = communicator(ctx), Case(hidden, FP32, "moe_finalize", top_k=1, index_dtype=torch.int64)
    for bad in (-2, 7, 2**31 - 1, 2**32, 2**32 - 1, -(2**40)):
        prologue, _ = case.arguments(4, ctx.rank, 0, ctx.device)
        prologue["index"][2, 0] = -1
        skipped = comm.moe_finalize(**prologue)
        comm.check()
        prologue["index"][2, 0] = bad
        assert_same_bits(comm.moe_finalize(**prologue), skipped)
        with pytest.raises(IndexError, match="out of range for token 2"):
            comm.check()
        comm.check()


@pytest.mark.parametrize("hidden", [520, 521])
def test_an_index_out_of_range_is_reported_and_never_read(ranks, hidden):
    ranks.run(2, bad_index, hidden)


def bad_index_at_each_size(ctx, strategy):
    comm, case = communicator(ctx, max_sms=8), Case(8192, method=FINALIZE)
    # On 8 SMs, each of these takes another rung of _launch_configs.ladder.
    for tokens in (1, 2, 8, 19):
        prologue, epilogue = case.arguments(tokens, ctx.rank, 0, ctx.device)
        case.check(ctx, comm, [tokens], [strategy])
        comm.check()
        prologue["index"][-1, -1] = len(prologue["rows"])
        case.call(comm, prologue, epilogue, strategy=strategy)
        with pytest.raises(IndexError, match=f"out of range for token {tokens - 1}"):
            comm.check()


@pytest.mark.parametrize("strategy", ["one_shot_push", "two_shot_pull"])
def test_every_shape_of_block_reports_an_index_out_of_range(ranks, strategy):
    ranks.run(2, bad_index_at_each_size, strategy)


def shared_experts(ctx):
    comm = communicator(ctx)
    ones, index = (
        torch.ones(2, 512, device=ctx.device),
        torch.zeros(2, 1, dtype=torch.int32, device=ctx.device),
    )
    results = [
        comm.moe_finalize(0 * ones, index, None, shared=ones),
        comm.moe_finalize(0 * ones, index, None, shared=ones if ctx.rank == 0 else None),
        comm.moe_finalize(ones, index, None, routed_scale=2.5),
        comm.moe_finalize(ones * 2**ctx.rank, index, None),
    ]
    comm.check()
    return [result.unique().item() for result in results]


def test_a_shared_expert_counts_once_a_rank_that_passes_it(ranks):
    assert ranks.run(4, shared_experts) == [[4, 1, 10, 15]] * 4


def unseen_under_capture(ctx):
    case = Case(1544, method=FINALIZE, top_k=2, quant="token_fp8")
    prologue, epilogue = case.arguments(3, ctx.rank, 0, ctx.device)
    # Other tests require that a shared communicator has no such fallback.
    with new_communicator(ctx) as comm:
        comm.all_reduce(prologue["shared"])
        runtime = comm._endpoint.launcher.runtime
        ctx.monkeypatch.setattr(
            runtime, "_binary", lambda spec: pytest.fail(f"compiled {spec.name} under capture")
        )
        with graph(ctx) as captured:
            result = case.call(comm, prologue, epilogue)
        captured.replay()
        comm.check()
        assert_same_results(result, case.expected(3, ctx.world, 0, ctx.device))
        assert comm.stats()["fallbacks"] == {"first seen under capture": 1}


def test_a_call_first_seen_under_capture_compiles_nothing(ranks):
    ranks.run(2, unseen_under_capture)
