"""The compressed allreduce: its bits, its error, its bytes, and when it is used."""

from functools import partial

import pytest
import torch

from engine_plugin import Config, Unsupported
from engine_plugin.collectives.all_reduce import _codecs
from engine_plugin.collectives.all_reduce._dispatcher import ALL_REDUCE
from engine_plugin.collectives.all_reduce._operation import Inputs, Scalars
from tests.support.cases import BF16, FP16, FP32, Case, assert_same_bits, communicator, new_communicator
from tests.support.programs import Step, run_program
from tests.support.simulation import Simulation

CODECS = _codecs.CODECS


def coded(ctx, codec, cases):
    with new_communicator(ctx, compression=codec) as comm:
        for case in cases:
            add = partial(_codecs.all_reduce, codec=codec)
            case.check(ctx, comm, (9, 1) if ctx.emulate else (9, 1, 700), ("compressed",), add)


@pytest.mark.parametrize("codec", CODECS)
def test_all_ranks_get_the_bits_of_the_definition(ranks, codec):
    cases = [Case(1001, BF16, "all_reduce", extremes=True), Case(1001, FP32, "all_reduce", extremes=True)]
    cases += [Case(2888, FP16, "moe_finalize_norm", top_k=2, quant="token_fp8")] * (codec == "int6")
    ranks.run(3, coded, codec, cases)


@pytest.mark.parametrize("world", [2, 8])
@pytest.mark.parametrize("codec", CODECS)
def test_the_error_is_within_the_stated_bound(codec, world):
    generator = torch.Generator().manual_seed(world)
    parts = (
        torch.randn(world, 512, _codecs.BLOCK, generator=generator) ** 3 * torch.logspace(-3, 1, 512)[:, None]
    )
    error = (_codecs.all_reduce(list(parts), codec).double() - parts.double().sum(0)).abs()
    peaks, share = parts.abs().amax(-1, keepdim=True).sum(0), CODECS[codec].error
    bound = (2 + share) * share * peaks
    assert (error <= bound).all()
    # Nor is it idle. With more ranks, their errors cancel.
    assert world > 2 or (error / bound).max() > 0.3


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_shows_and_stays_in_its_block(codec, value):
    parts = torch.ones(2, 3 * _codecs.BLOCK)
    parts[1, 70] = value
    total = _codecs.all_reduce(list(parts), codec)
    assert not total[70].isfinite() and total[:64].isfinite().all() and total[128:].isfinite().all()


@pytest.mark.parametrize("codec", CODECS)
def test_bytes_on_the_link(codec):
    x = torch.ones(32, 512, dtype=FP32) if codec == "fp16" else torch.ones(32, 1024, dtype=BF16)
    with Simulation(4, codec=codec) as simulation:
        totals = [
            each.run(ALL_REDUCE, Inputs(x), Scalars(), None, "compressed")[0]
            for each in simulation.dispatchers
        ]
        assert simulation.run(0) == [None] * 4
        sent = [launcher.runtime.remote_bytes() for launcher in simulation.launchers]
    assert_same_bits(totals[0], 4 * x)
    # A header to each peer, and two flags from each of two blocks.
    assert sent == [2 * 3 / 4 * x.numel() * CODECS[codec].bits / 8 + 3 * 8 * 5] * 4


def test_the_protocol_under_late_stores_and_early_launches():
    pairs = [
        ("compressed",) * 2,
        ("compressed", "two_shot_pull"),
        ("one_shot_pull", "compressed"),
        ("compressed", "one_shot_push"),
    ]
    for seed in range(4):
        steps = [
            Step("fused", 3, pair, ("eager", "registered")[seed % 2], turn)
            for turn, pair in enumerate(pairs * 2)
        ]
        run_program(3, 0, steps, seed)


def choices(ctx):
    x = torch.ones(4096, dtype=BF16, device=ctx.device)
    with pytest.raises(Unsupported, match="not admitted"):
        communicator(ctx).all_reduce(x, strategy="compressed")
    with new_communicator(ctx, compression="int8", compression_min_bytes="8KiB") as comm:
        comm.all_reduce(x[:-8]), comm.all_reduce(x), comm.all_reduce(x.int())
        comm.check()
        return {
            name: counts["bytes"] for name, counts in comm.stats()["strategies"].items() if counts["calls"]
        }


def test_it_is_off_unless_asked_for_and_leaves_small_messages_exact(ranks):
    assert ranks.run(3, choices) == [{"one_shot_push": 8176, "compressed": 8192, "backend": 16384}] * 3


def spoiled_rows(ctx):
    with new_communicator(ctx, compression="int8", compression_min_bytes=0) as comm:
        for shape in ((6, 1184), (2, 3, 1001), (6, 65), (6, 8), (6, 1)):
            clean = torch.randn(shape, generator=torch.Generator().manual_seed(ctx.rank)).to(ctx.device, BF16)
            weight = torch.ones(shape[-1], dtype=BF16, device=ctx.device)

            def results(x, weight=weight):
                norm = comm.all_reduce_norm(x, None, weight, 1e-6).norm
                return torch.stack([comm.all_reduce(x), norm]).view(2, 6, -1)

            expected = results(clean)
            for value in (torch.nan, torch.inf, 1e30):
                x = clean.clone()
                x.view(6, -1)[3] = value
                others = [0, 1, 2, 4, 5]
                assert_same_bits(results(x)[:, others], expected[:, others], f"{shape}, {value}")
        comm.check()
        # The rest are too narrow to gain from it.
        assert comm.stats()["strategies"]["compressed"]["calls"] == 2 * 4 * 2


def test_no_value_in_one_row_reaches_another(ranks):
    ranks.run(3, spoiled_rows)


def fp16_codes(ctx):
    with new_communicator(ctx, compression="fp16", compression_min_bytes=0) as comm:
        for strategy in (None, "compressed"):
            for dtype, value in ((BF16, 131072), (BF16, 2**-30), (FP16, 3)):
                x = torch.full((2, 4096), value, dtype=dtype, device=ctx.device)
                assert_same_bits(comm.all_reduce(x, strategy=strategy), 2 * x)
                result = comm.all_reduce_norm(x, None, None, 0.0, outputs=("residual",), strategy=strategy)
                assert_same_bits(result.residual, 2 * x)
        comm.check()
        assert comm.stats()["strategies"]["compressed"]["calls"] == 0
        assert comm.stats()["fallbacks"] == {"coding would save no bytes": 6}
        x = torch.tensor([1 + 2**-20, 131072, -40000, 2**-30], device=ctx.device)
        assert comm.all_reduce(x).tolist() == [2, torch.inf, -torch.inf, 0]


def test_fp16_codes_only_fp32_and_only_within_its_range(ranks):
    ranks.run(2, fp16_codes)


def test_it_cannot_be_deterministic():
    with pytest.raises(ValueError, match="deterministic allows only 'none'"):
        Config(compression="fp8", deterministic=True)
