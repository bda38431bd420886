"""Graph capture and replay, with the inputs registered or staged."""

import gc
import os
import random
from dataclasses import replace

import pytest
import torch

from engine_plugin import CollectiveMismatch, SetupError
from tests.support import Ranks, device_tensor
from tests.support.cases import (
    BF16,
    EXCHANGES,
    Case,
    assert_same_results,
    be_late,
    communicator,
    new_communicator,
    pattern,
)
from tests.support.graphs import graph

PULLS = EXCHANGES[2:]


def replay_and_check(ctx, comm, captured, x, result, calls):
    for call in calls:
        values, total = pattern(ctx, call, x.shape)
        if call % ctx.world == ctx.rank:
            be_late(ctx)
        x.copy_(values)
        captured.replay()
        x.fill_(torch.nan) if result is not x else None
        assert torch.equal(result, total), f"call {call}"
    comm.check()


def counts_since(comm, before):
    return {name: count - before[name] for name, count in comm.stats()["graph_buffers"].items()}


def replayed(ctx, replays):
    comm = communicator(ctx)
    for number, strategy in enumerate(EXCHANGES * 2):
        x = device_tensor((4 if number < 4 else 37, 4096), BF16)
        comm.all_reduce(x.zero_(), strategy=strategy)
        comm.check()
        before = comm.stats()
        calls_a_graph = 1 + number % 3
        with comm.capture() as graphs, graph(ctx) as captured:
            results = [comm.all_reduce(x, strategy=strategy) for _ in range(calls_a_graph)]
        replay_and_check(ctx, comm, captured, x, results[-1], range(replays))
        served = comm.stats()["strategies"][strategy]["calls"] - before["strategies"][strategy]["calls"]
        assert served == replays * calls_a_graph
        assert counts_since(comm, before["graph_buffers"]) == {
            "registered": calls_a_graph * (strategy in PULLS),
            "staged": 0,
        }
        graphs.release()
        replay_and_check(ctx, comm, captured, x, results[0], [replays])


@pytest.mark.parametrize("world", [2, 3, 4, 8])
def test_replays_see_new_data_with_a_late_rank(ranks, world, full_length):
    ranks.run(world, replayed, 100 if full_length else 3 if world == 2 else 1)


def fused_replayed(ctx, case, token_counts):
    comm = communicator(ctx)
    for tokens in token_counts:
        prologue, epilogue = case.arguments(tokens, ctx.rank, 0, ctx.device)
        if "x" in prologue:
            prologue["x"] = device_tensor(prologue["x"].shape, BF16).zero_()
        case.call(comm, prologue, epilogue)
        for strategy in EXCHANGES:
            with comm.capture() as graphs, graph(ctx) as captured:
                result = case.call(comm, prologue, epilogue, strategy=strategy)
            for seed in (1, 2):
                for old, new in zip(
                    (prologue, epilogue), case.arguments(tokens, ctx.rank, seed, ctx.device), strict=True
                ):
                    for name in (name for name in old if isinstance(old[name], torch.Tensor)):
                        old[name].copy_(new[name])
                if seed % ctx.world == ctx.rank:
                    be_late(ctx)
                captured.replay()
                assert_same_results(result, case.expected(tokens, ctx.world, seed, ctx.device), strategy)
            graphs.release()
    comm.check()


@pytest.mark.parametrize("world", [2, 3, 4, 8])
def test_the_fused_norm_replays(ranks, world, full_length):
    ranks.run(world, fused_replayed, Case(), (1, 33, 600) if full_length else (7,))


def test_moe_replays(ranks, full_length):
    ranks.run(4, fused_replayed, Case(8192, method="moe_finalize_norm"), (1, 200) if full_length else (1,))


def warmed_otherwise(ctx, case, own_options, token_counts):
    """Rank 0 warms up with options of its own, so it alone lacks the captured call's kernel."""
    with new_communicator(ctx) as comm:
        runtime, loaded, prepared = comm._endpoint.launcher.runtime, set(), set()
        if ctx.emulate:  # it compiles a kernel at its first launch, whereas a GPU must load them all ahead
            ctx.monkeypatch.setattr(runtime, "loads_ahead", True)
            ctx.monkeypatch.setattr(
                runtime,
                "load",
                lambda specs, load=runtime.load: loaded.update(specs) if specs[1:] else load(specs),
            )
        warm = replace(case, **own_options) if ctx.rank == 0 else case
        warm.call(comm, *warm.arguments(1, ctx.rank, 0, ctx.device))
        loaded.update(runtime._functions)
        ctx.monkeypatch.setattr(
            runtime,
            "prepare",
            lambda spec, *rest, prepare=runtime.prepare: prepared.add(spec) or prepare(spec, *rest),
        )
        for tokens, strategy in zip(token_counts, (None, *EXCHANGES), strict=True):
            prologue, epilogue = case.arguments(tokens, ctx.rank, 0, ctx.device)
            if "x" in prologue:
                prologue["x"] = device_tensor(prologue["x"].shape, BF16).copy_(prologue["x"])
            with comm.capture(), graph(ctx) as captured:
                result = case.call(comm, prologue, epilogue, strategy=strategy)
            ctx.barrier()
            captured.replay()
            comm.check()
            assert_same_results(result, case.expected(tokens, ctx.world, 0, ctx.device), strategy)
        assert prepared <= loaded
        ctx.monkeypatch.undo()
        return comm.stats()["fallbacks"]


@pytest.mark.parametrize(
    ("case", "own_options"),
    [
        (Case(1024, method="moe_finalize", top_k=2, shared=False), {"shared": True}),
        (Case(2880), {"outputs": ("sum", "norm"), "residual": False}),
    ],
    ids=["shared expert", "outputs"],
)
def test_what_one_rank_has_warmed_up_decides_no_route(ranks, case, own_options, full_length):
    token_counts = (2, 40, 300, 7, 300) if full_length else (2, 9, 1, 2, 5)
    fallbacks = ranks.run(2, warmed_otherwise, case, own_options, token_counts)
    assert fallbacks == [{"first seen under capture": 5}, {}]


def one_capture(ctx, comm, x, strategy, out=None):
    before = comm.stats()["graph_buffers"]
    with comm.capture() as graphs, graph(ctx) as captured:
        result = comm.all_reduce(x, out=out, strategy=strategy)
    replay_and_check(ctx, comm, captured, x, result, range(2))
    graphs.release()
    return (
        max(counts := counts_since(comm, before), key=counts.get)
        if any(counts_since(comm, before).values())
        else None
    )


def kinds_of_memory(ctx):
    comm, shape = communicator(ctx), (8, 4096)
    outcomes = []
    for strategy in PULLS:
        for kinds in (("plain", "vmm"), ("vmm", "vmm"), ("plain", "private")):
            outcomes.append(one_capture(ctx, comm, device_tensor(shape, BF16, kinds[ctx.rank]), strategy))
        x = device_tensor(shape, BF16)
        outcomes.append(one_capture(ctx, comm, x, strategy, out=x if ctx.rank else None))
        outcomes.append(one_capture(ctx, communicator(ctx, register_graph_buffers=False), x, strategy))
    return outcomes


def test_all_ranks_stage_unless_all_can_register(ranks):
    assert ranks.run(2, kinds_of_memory) == [["registered", "registered", "staged", "staged", None] * 2] * 2


def registered_chunks(ctx):
    comm = communicator(ctx, workspace_bytes="1MiB")
    return [one_capture(ctx, comm, device_tensor((50, 4096), BF16), strategy) for strategy in PULLS]


def test_a_registered_input_larger_than_the_workspace(ranks):
    assert ranks.run(4, registered_chunks) == [["registered"] * 2] * 4


def torchs_own_tensors(ctx):
    comm = communicator(ctx)
    before = comm.stats()["graph_buffers"]
    graphs = []
    with comm.capture():
        for number, tokens in enumerate((3000, 128, 64, 32, 16, 8, 2, 1)):
            x = torch.zeros(tokens, 4096, dtype=BF16, device=ctx.device)
            with graph(ctx) as captured:
                # One input was allocated before the capture, and one is a temporary of the graph's pool.
                results = [comm.all_reduce(each, strategy=PULLS[number % 2]) for each in (x, x.clone())]
            graphs.append((captured, x, results))
    gc.collect()
    torch.cuda.empty_cache()
    for captured, x, results in graphs:
        for result in results:
            replay_and_check(ctx, comm, captured, x, result, range(2))
    return counts_since(comm, before)


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_torchs_allocators_register(expandable):
    with Ranks(2, env={"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}) as pool:
        assert pool.run(2, torchs_own_tensors) == [{"registered": 16, "staged": 0}] * 2


def shuffled(ctx, rounds, token_counts):
    comm, rng = communicator(ctx), random.Random(0)
    graphs = []
    with comm.capture() as handle:
        for tokens, strategy in zip(token_counts * 2, EXCHANGES + EXCHANGES[::-1], strict=True):
            x = device_tensor((tokens, 7168), BF16)
            with graph(ctx) as captured:
                graphs.append((captured, x, comm.all_reduce(x, strategy=strategy)))
    wrong = torch.zeros((), dtype=torch.int64, device=ctx.device)
    for call in range(rounds):
        captured, x, result = rng.choice(graphs)
        values, total = pattern(ctx, call, x.shape)
        if rng.randrange(ctx.world) == ctx.rank:
            be_late(ctx, 100)
        if rng.random() < 0.3:
            result = comm.all_reduce(values, strategy=rng.choice(EXCHANGES))
        else:
            x.copy_(values)
            captured.replay()
        wrong += (result != total).sum()
    comm.check()
    handle.release()
    return int(wrong)


def test_graphs_replay_in_any_order_among_eager_calls(ranks, full_length):
    world, rounds, token_counts = (8, 1000, (1, 4, 129, 512)) if full_length else (3, 30, (1, 4, 9, 2))
    assert ranks.run(world, shuffled, rounds, token_counts) == [0] * world


def different_graphs(ctx, registers):
    with new_communicator(ctx, register_graph_buffers=registers) as comm:
        graphs = []
        with comm.capture():
            for _ in range(2):
                x = device_tensor((4, 4096), BF16)
                with graph(ctx) as captured:
                    graphs.append((captured, x, comm.all_reduce(x, strategy="two_shot_pull")))
        captured, x, result = graphs[ctx.rank]
        if not registers:
            return replay_and_check(ctx, comm, captured, x, result, range(2))
        captured.replay()
        with pytest.raises(CollectiveMismatch, match="another registered graph"):
            comm.check()
        ctx.barrier()


@pytest.mark.parametrize("registers", [False, True])
def test_ranks_may_replay_different_graphs_only_if_staged(ranks, registers):
    ranks.run(2, different_graphs, registers)


def footprint(ctx, comm):
    gc.collect()
    if not ctx.emulate:
        ctx.synchronize()
        torch.cuda.empty_cache()
    ctx.barrier()
    measures = {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "torch's bytes": torch.cuda.memory_reserved(),
        "the device's free bytes": comm._endpoint.launcher.driver.free_bytes(),
    }
    ctx.barrier()
    return measures


def captures_and_communicators(ctx, rounds, cycles):
    comm = communicator(ctx)

    # A function, since a tensor that outlived it would hold one of torch's segments in place.
    def short_life(cycle):
        with new_communicator(ctx, transport=("vmm", "ipc")[cycle % 2]) as short_lived:
            x, total = pattern(ctx, cycle, (2, 64))
            assert torch.equal(short_lived.all_reduce(x), total)

    def churn(rounds, cycles):
        for _ in range(rounds):
            x = (
                device_tensor((8, 4096), BF16)
                if ctx.emulate
                else torch.empty(8, 4096, dtype=BF16, device=ctx.device)
            )
            assert one_capture(ctx, comm, x, "two_shot_pull") == "registered"
            del x
            if not ctx.emulate:
                torch.cuda.empty_cache()
        for cycle in range(cycles):
            short_life(cycle)
        return footprint(ctx, comm)

    settled = churn(2, 2)
    assert churn(rounds, cycles) == settled


def test_memory_and_descriptors_stay_flat(ranks, full_length):
    ranks.run(2, captures_and_communicators, 50, 200 if full_length else 6, timeout=300)


def asleep(ctx):
    with new_communicator(ctx) as comm:
        x = device_tensor((8, 4096), BF16)
        graphs = []
        with comm.capture():
            for strategy in EXCHANGES:
                with graph(ctx) as captured:
                    graphs.append((captured, x, comm.all_reduce(x, strategy=strategy)))
        for round_number in range(3):
            for entry in graphs[round_number:]:
                replay_and_check(ctx, comm, *entry, [round_number])
            ctx.barrier()
            awake = comm._endpoint.launcher.driver.free_bytes()
            comm.suspend()
            comm.suspend()
            assert comm._endpoint.launcher.driver.free_bytes() >= awake + (8 << 20)
            with pytest.raises(RuntimeError, match="suspended"):
                comm.all_reduce(x)
            device_tensor((4 << 20,), BF16).fill_(3)
            comm.resume()
            comm.resume()
        for entry in graphs:
            replay_and_check(ctx, comm, *entry, range(2))


def test_graphs_survive_suspend_and_resume(ranks):
    ranks.run(2, asleep)


def resumed_at_the_second_try(ctx):
    with new_communicator(ctx) as comm:
        comm.suspend()
        with ctx.monkeypatch.context() as patch, pytest.raises(SetupError, match="emptying the workspace"):
            if ctx.rank == 0:
                patch.setattr(comm._endpoint.launcher.driver, "fill", lambda *_: 1 / 0)
            comm.resume()
        comm.resume()
        x, total = pattern(ctx, 0, (2, 4096))
        be_late(ctx, 1000 * ctx.rank)
        assert torch.equal(comm.all_reduce(x), total)


def test_a_resume_that_failed_can_be_tried_again(ranks):
    ranks.run(2, resumed_at_the_second_try)


def abandoned_capture(ctx):
    comm, x = communicator(ctx), device_tensor((4, 4096), BF16)
    with pytest.raises(ZeroDivisionError), comm.capture(), graph(ctx):
        for _ in range(1 + ctx.rank):
            comm.all_reduce(x, strategy="one_shot_pull")
        raise ZeroDivisionError
    return one_capture(ctx, comm, x, "one_shot_pull")


def test_a_capture_that_raised_does_not_spoil_the_next(ranks):
    assert ranks.run(2, abandoned_capture) == ["registered"] * 2


def captured_alone(ctx):
    with new_communicator(ctx) as comm:
        x = torch.zeros(4, 4096, dtype=BF16, device=ctx.device)
        with comm.capture(), graph(ctx) as captured:
            result = comm.all_reduce(x)
        replay_and_check(ctx, comm, captured, x, result, range(2))


def test_a_group_with_only_the_backend_captures_with_no_warm_up(ranks):
    ranks.run(1, captured_alone)
