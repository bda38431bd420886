"""Under torch.compile a transfer is an op in the graph: in program order, of any size, and checked."""

import gc
from dataclasses import replace

import pytest
import torch

from engine_plugin import CollectiveTimeout
from engine_plugin.ulysses import Layout, Ulysses
from tests.support.all_to_all import Case, assert_same, shared_ulysses
from tests.support.cases import FP32, new_communicator

CASE = Case((3, 2), 4, dtype=FP32)


def shard(ctx, case=CASE):
    return case.inputs_and_outputs("to_heads")[0][ctx.rank].to(ctx.device).contiguous()


def program_order(ctx, backend):
    """The ranks use their results in other orders, and rank 1 has no use for the last."""
    ulysses, layout = shared_ulysses(ctx), CASE.layout

    def three(x):
        first, second, third = (ulysses.to_heads(x * factor, layout) for factor in (1, 100, 7))
        if ctx.rank == 0:
            return first.wait(), second.wait(), third.wait()
        return second.wait(), first.wait()

    torch.compiler.reset()
    results = torch.compile(three, fullgraph=True, backend=backend)(torch.ones_like(shard(ctx)))
    ulysses._comm.check()
    assert [out.unique().tolist() for out in results] == [[[1], [100], [7]], [[100], [1]]][ctx.rank]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_transfers_keep_program_order_and_none_is_dropped(ranks, backend):
    ranks.run(2, program_order, backend, timeout=400)


def any_size(ctx):
    from torch._dynamo.testing import CompileCounterWithBackend

    ulysses, counter = shared_ulysses(ctx), CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, backend=counter)
    def there_and_back(x):
        batch, tokens, _, size = x.shape
        layout = Layout(batch=batch, tokens=(tokens, tokens), heads=(3, 1), head_size=size, dtype=x.dtype)
        inside = ulysses.to_heads(x, layout, fp8=True).wait()
        return inside, ulysses.to_tokens(inside, layout).wait()

    ignored = []
    ctx.monkeypatch.setattr("sys.unraisablehook", lambda error: ignored.append(repr(error.object)))
    torch.compiler.reset()
    for batch, tokens in ((2, 3), (3, 5), (5, 9)):
        case = Case((tokens, tokens), 4, (3, 1), batch=batch, fp8=True)
        x = shard(ctx, case)
        torch._dynamo.mark_dynamic(x, [0, 1])
        inside, back = there_and_back(x)
        assert_same(inside, case.inputs_and_outputs("to_heads")[1][ctx.rank], fp8=True)
        assert_same(back, case.inputs_and_outputs("to_tokens")[1][ctx.rank], fp8=True)
    assert counter.frame_count == 1
    torch.compiler.reset()
    gc.collect()
    assert not [name for name in ignored if "Transfer" in name]


def test_symbolic_sizes_give_one_graph(ranks):
    ranks.run(2, any_size, timeout=300)


def exported(ctx):
    ulysses = shared_ulysses(ctx)

    class ToHeads(torch.nn.Module):
        def forward(self, x):
            return ulysses.to_heads(x, CASE.layout).wait()

    program = torch.export.export(ToHeads(), (torch.zeros_like(shard(ctx)),))
    assert_same(program.module()(shard(ctx)), CASE.inputs_and_outputs("to_heads")[1][ctx.rank], fp8=False)


def test_an_exported_program_makes_the_transfer(ranks):
    ranks.run(2, exported, timeout=300)


def exported_for_any_length(ctx):
    from torch.fx.experimental.proxy_tensor import make_fx

    ulysses = shared_ulysses(ctx)

    class ToHeads(torch.nn.Module):
        def forward(self, x):
            batch, tokens, _, size = x.shape
            layout = Layout(batch=batch, tokens=(tokens, tokens), heads=(3, 1), head_size=size, dtype=x.dtype)
            return ulysses.to_heads(x, layout).wait()

    example, longer = shard(ctx, Case((5, 5), 4, (3, 1))), Case((9, 9), 4, (3, 1))
    program = torch.export.export(ToHeads(), (example,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    for traced in (program.module(), make_fx(ToHeads(), tracing_mode="symbolic")(example)):
        assert_same(traced(shard(ctx, longer)), longer.inputs_and_outputs("to_heads")[1][ctx.rank], fp8=False)


def test_export_and_make_fx_keep_a_layouts_sizes_symbolic(ranks):
    ranks.run(2, exported_for_any_length, timeout=300)


def across_graph_breaks(ctx):
    """`layout()` breaks the graph, and a transfer may start on one side of a graph and end on the other."""
    ulysses = shared_ulysses(ctx)

    def block(x, earlier):
        layout = ulysses.layout(x)
        return ulysses.to_tokens(ulysses.to_heads(x + 1, layout).wait() + earlier.wait(), layout)

    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager")
    for tokens in (1 + ctx.rank, 4 - ctx.rank):
        x = torch.arange(48.0 * tokens, device=ctx.device).view(1, -1, 3, 16).requires_grad_()
        out = compiled(x, ulysses.to_heads(x, ulysses.layout(x))).wait()
        assert torch.equal(out, 2 * x + 1) and not out.requires_grad


def test_eager_and_compiled_calls_mix(ranks):
    ranks.run(2, across_graph_breaks, timeout=300)


def eagers_errors(ctx):
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    def send(x, layout, options):
        return ulysses.to_heads(x, layout, **options).wait()

    def compiled(*arguments):
        torch.compiler.reset()
        return torch.compile(send, fullgraph=True, backend="aot_eager")(*arguments)

    with new_communicator(ctx) as comm:
        ulysses, layout, x = Ulysses(comm), CASE.layout, shard(ctx)
        wide = replace(layout, head_size=520)
        for arguments in [
            (x[:, :1], layout, {}),
            (x.expand(2, -1, -1, -1), layout, {}),
            (x.half(), layout, {}),
            (x.int(), replace(layout, dtype=torch.int32), {"fp8": True}),
            (x.new_zeros(*x.shape[:3], 520), wide, {"fp8": True, "strategy": "push"}),
        ]:
            with pytest.raises((TypeError, ValueError)) as eager:
                send(*arguments)
            with pytest.raises(eager.type) as traced:
                compiled(*arguments)
            assert str(traced.value) == str(eager.value)

        spread = DTensor.from_local(x, DeviceMesh.from_group(ctx.group, ctx.device.type))
        for call in (send, torch.compile(send, backend="eager")):
            with pytest.raises(TypeError, match="not a DTensor"):
                call(spread, layout, {})

        summed = all_reduce(torch.ones(1, 3, 4, 16, device=ctx.device), "sum", ctx.group)
        assert compiled(summed, replace(layout, tokens=(3, 3)), {}).unique().tolist() == [2]

        comm.set_timeout(0.2)
        if ctx.rank == 0:
            ulysses.to_heads(x, layout)
            ctx.synchronize()
            with pytest.raises(CollectiveTimeout):
                compiled(x, layout, {})
        ctx.barrier()


def test_a_compiled_call_raises_what_an_eager_one_does(ranks):
    ranks.run(2, eagers_errors, timeout=300)
