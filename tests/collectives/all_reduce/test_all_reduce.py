"""The plain allreduce: every strategy, shape and bit pattern."""

import pytest
import torch

from engine_plugin import Communicator, reference
from engine_plugin.runtime import _backend
from tests.support.cases import (
    BF16,
    EXCHANGES,
    FP16,
    FP32,
    Case,
    assert_same_bits,
    be_late,
    communicator,
    pattern,
)


def every_strategy(ctx, dtypes, token_counts):
    comm = communicator(ctx)
    assert comm.strategies == (*EXCHANGES, "backend")
    for dtype in dtypes:
        before = comm.stats()["strategies"]
        Case(4096, dtype, "all_reduce").check(ctx, comm, token_counts, EXCHANGES)
        for name in EXCHANGES:
            after = comm.stats()["strategies"][name]
            assert after["calls"] - before[name]["calls"] == len(token_counts)
            assert after["bytes"] - before[name]["bytes"] == sum(token_counts) * 4096 * dtype.itemsize


@pytest.mark.parametrize("world", range(2, 9))
def test_every_strategy_gives_the_reference_bits(ranks, world, full_length):
    dtypes = (BF16, FP16, FP32) if full_length or world in (2, 3) else (BF16,)
    ranks.run(
        world, every_strategy, dtypes, (1, world - 1, world + 1, 23, *((128, 700) if full_length else ()))
    )


def odd_shapes(ctx):
    comm = communicator(ctx)
    for dtype in (BF16, FP32):
        for shape in [(), (0,), (3, 0, 5), (1,), (7,), (5, 1001), (2, 3, 4, 5)]:
            parts = [
                torch.randn(shape, generator=torch.Generator().manual_seed(r)).to(ctx.device, dtype)
                for r in range(ctx.world)
            ]
            for strategy in (None, *EXCHANGES):
                assert_same_bits(
                    comm.all_reduce(parts[ctx.rank], strategy=strategy),
                    reference.all_reduce(parts),
                    f"{shape} {strategy}",
                )


def test_empty_and_odd_shapes(ranks):
    ranks.run(3, odd_shapes)


def views(ctx):
    """Each rank has a view of another kind, so none may let its own layout pick the strategy or the grid."""
    comm = communicator(ctx)
    kinds = [
        lambda room: room[8 : 8 + 6 * 520].view(6, 520),
        lambda room: room[1 : 1 + 6 * 520].view(6, 520),
        lambda room: room[: 6 * 520].view(520, 6).t(),
        lambda room: room[: 6 * 1040].view(6, 1040)[:, ::2],
        lambda room: room[16 : 16 + 6 * 520].view(6, 520),
    ]
    for call, strategy in enumerate((*EXCHANGES, "backend") * len(kinds)):
        turn = call // 5 + ctx.rank
        values, total = pattern(ctx, call, (6, 520))
        for target in ("new", "other", "same", "overlapping"):
            room, other_room = torch.full((2, 8000), 99.0, dtype=BF16, device=ctx.device)
            x = kinds[turn % len(kinds)](room).copy_(values)
            view = kinds[(turn + 4) % len(kinds)]
            out = {"new": None, "other": view(other_room), "same": x, "overlapping": view(room)}[target]
            result = comm.all_reduce(x, out=out, strategy=strategy)
            assert out is None or result is out
            assert torch.equal(result, total), (strategy, target)
            if target in ("new", "other"):
                assert torch.equal(x, values)
                assert int((other_room != 99).sum()) == (x.numel() if target == "other" else 0)


def test_strided_unaligned_and_aliased_tensors(ranks):
    ranks.run(2, views)


def special_values(ctx):
    comm = communicator(ctx)
    every = torch.arange(65536, dtype=torch.int32).to(torch.int16)

    def repeated(*words):
        return torch.tensor(words, dtype=torch.int32).to(torch.int16).repeat(4096 // len(words))

    pairs = [(bits, torch.zeros_like(bits)) for bits in (every, every.roll(1))]
    pairs += [(every, every ^ -0x8000)]  # x + -x
    same = [
        (0x8001,),
        (1, 0x8000),
        (0,),
        (0x8000,),
        (0, 0x8000),
        (0xFFFF,),
        (0xFFFF, 0x3F80),
        (0xFFFE, 0xFFFF),
    ]
    pairs += [(repeated(*words),) * 2 for words in same]
    pairs += [(repeated(0x7F80), repeated(0xFF80)), (repeated(0x7C00), repeated(0xFC00))]
    for pair in pairs:
        for dtype in (BF16, FP32, FP16):
            parts = [bits.view(dtype) for bits in pair]
            for strategy in EXCHANGES:
                result = comm.all_reduce(parts[ctx.rank].to(ctx.device), strategy=strategy)
                assert_same_bits(result.cpu(), reference.all_reduce(parts), f"{dtype} {strategy}")
    comm.check()


def test_no_value_is_taken_for_the_empty_mark(ranks):
    ranks.run(2, special_values)


def larger_than_the_workspace(ctx, token_counts):
    comm = communicator(ctx, workspace_bytes="2MiB")
    for tokens in token_counts:
        x, total = pattern(ctx, tokens, (tokens, 7168))
        for strategy in (None, *EXCHANGES):
            assert torch.equal(comm.all_reduce(x, strategy=strategy), total), (tokens, strategy)
    assert comm.stats()["strategies"]["backend"]["calls"] == 0


def test_large_messages_go_in_chunks(ranks, full_length):
    ranks.run(8, larger_than_the_workspace, range(1, 161) if full_length else (3, 4, 15, 16, 32))


def huge(ctx):
    with Communicator(
        ctx.group, ctx.device, communicator(ctx).config.model_copy(update={"workspace_bytes": 2 << 30})
    ) as comm:
        for shape, dtype in [((8192, 8192), BF16), ((128, 4096), FP16)]:
            x, total = pattern(ctx, 0, shape, dtype)
            for strategy in EXCHANGES * 2:
                assert torch.equal(comm.all_reduce(x, strategy=strategy), total)
        x = torch.full((2**31 + 2**20,), ctx.rank + 1.0, dtype=BF16, device=ctx.device)
        x[-1] = 7
        comm.all_reduce(x, out=x)
        assert (x[:-1].min(), x[:-1].max(), x[-1]) == (10, 10, 28)


@pytest.mark.gpu
def test_sizes_past_32_bits(ranks):
    ranks.run(4, huge)


def other_dtypes(ctx):
    comm = communicator(ctx)
    for dtype in (torch.int32, torch.int64, torch.uint8, torch.float64):
        x = torch.full((3, 5), ctx.rank + 1, dtype=dtype, device=ctx.device)
        assert torch.equal(comm.all_reduce(x), torch.full_like(x, 6))
        assert int(x[0, 0]) == ctx.rank + 1
        assert comm.stats()["fallbacks"][f"no kernel takes {dtype}"] >= 1


def test_other_dtypes_go_to_the_backend(ranks):
    ranks.run(3, other_dtypes)


def without_peer_memory(ctx):
    ctx.monkeypatch.setattr(_backend, "_EXACT_CHUNK", 1000)
    sent, all_to_all = [], torch.distributed.all_to_all_single
    ctx.monkeypatch.setattr(
        torch.distributed,
        "all_to_all_single",
        lambda received, shards, group: (
            sent.append(shards.shape),
            all_to_all(received, shards, group=group),
        ),
    )
    comm = communicator(ctx, deterministic=True, transport="none")
    Case(1001, method="all_reduce", extremes=True).check(ctx, comm, (0, 1, 9), (None,))
    Case(method="moe_finalize_norm").check(ctx, comm, (2,), (None,))
    return comm.strategies, set(sent)


def test_a_deterministic_backend_moves_shards_that_we_add_in_rank_order(ranks):
    assert ranks.run(3, without_peer_memory) == [(("backend",), {(3, 334), (3, 1), (3, 3), (3, 64)})] * 3


def power_of_two(ctx):
    be_late(ctx, 100 * ctx.rank)
    x = torch.full((2, 64), 2.0 ** torch.distributed.get_rank(), device=ctx.device)
    return communicator(ctx).all_reduce(x).unique().tolist()


def test_a_subgroup_sums_only_its_members(ranks):
    assert ranks.run(3, power_of_two, members=(1, 4, 6)) == [[2 + 16 + 64]] * 3


def alone(ctx):
    comm = communicator(ctx)
    x = torch.randn(3, 8, device=ctx.device)
    result = comm.all_reduce(x)
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()
    Case(method="moe_finalize_norm").check(ctx, comm, (3, 0), (None,))
    return comm.strategies


def test_one_rank(ranks):
    assert ranks.run(1, alone) == [("backend",)]


def cpu_without_emulation(ctx):
    with Communicator(ctx.group, "cpu") as comm:
        for case in (Case(dtype=FP32, quant="token_fp8"), Case(dtype=FP32, method="moe_finalize")):
            prologue, epilogue = case.arguments(3, ctx.rank, 0, "cpu")
            for ours, theirs in zip(
                case.call(comm, prologue, epilogue), case.expected(3, 2, 0, "cpu"), strict=True
            ):
                assert_same_bits(ours, theirs)
        return comm.strategies


def test_cpu_tensors_take_the_backend_and_the_reference(ranks):
    assert ranks.run(2, cpu_without_emulation) == [("backend",)] * 2
