"""Tensors whose values are not simply at their address: each gives the right result, or a TypeError."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from engine_plugin import Quant
from tests.support.cases import BF16, FP32, Case, assert_same_results, communicator

CASES = [
    Case(method="all_reduce"),
    Case(256, method="moe_finalize_norm", top_k=2, bias=True, pre_weight=BF16, quant="static_fp8"),
    Case(12, method="moe_reduce_norm", top_k=2),  # no kernel takes its rows
]


class Subclass(torch.Tensor):
    pass


def shrunk(tensor, remaining):
    """A view, whose address is not null even when its storage is gone."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(int(view.untyped_storage().nbytes() * remaining))
    return view


WITH_VALUES = {
    "async": functional.AsyncCollectiveTensor,
    "negated": lambda tensor: torch._neg_view(-tensor),
    "subclass": lambda tensor: tensor.as_subclass(Subclass),
    "parameter": lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()),
}


def without_values(ctx):
    mesh = DeviceMesh.from_group(ctx.group, ctx.device.type)
    return {
        "DTensor": lambda tensor: DTensor.from_local(tensor, mesh, [Replicate()]),
        "FakeTensor": FakeTensorMode().from_tensor,
        "sparse": lambda tensor: tensor.to_sparse(),
        "nested": lambda tensor: torch.nested.nested_tensor([tensor, tensor]),
        "freed": lambda tensor: shrunk(tensor, 0),
        "shrunk": lambda tensor: shrunk(tensor, 0.75),
    }


def with_each_tensor_changed(prologue, epilogue, change):
    for name, value in (prologue | epilogue).items():
        if isinstance(value, Quant):
            yield "quant's scale", prologue, epilogue | {name: Quant.static_fp8(change(value.scale))}
        elif isinstance(value, torch.Tensor):
            changed = {name: change(value)}
            yield (
                (name, prologue | changed, epilogue)
                if name in prologue
                else (name, prologue, epilogue | changed)
            )


def right_results(ctx):
    comm = communicator(ctx, deterministic=True)
    for case in CASES:
        expected = case.expected(2, ctx.world, 0, ctx.device)
        arguments = case.arguments(2, ctx.rank, 0, ctx.device)
        for strategy in (None, "backend"):
            case.call(comm, *arguments, strategy=strategy)
            for kind, change in WITH_VALUES.items():
                for name, prologue, epilogue in with_each_tensor_changed(*arguments, change):
                    result = case.call(comm, prologue, epilogue, strategy=strategy)._replace(
                        scale=expected.scale
                    )
                    assert_same_results(result, expected, f"{kind} {name}")
                    assert not any(each.requires_grad for each in result if each is not None)

    ones = torch.ones(2, 256, device=ctx.device)
    zeros = torch._efficientzerotensor((2, 256), device=ctx.device)
    for call, factor in ((comm.all_reduce, 2), (comm.all_gather, 1), (comm.reduce_scatter, 2)):
        call(ones)
        assert call(functional.all_reduce(ones, "sum", ctx.group)).unique().tolist() == [2 * factor]
        assert call(zeros).unique().tolist() == [0]
        assert (call((1j * ones).conj()) == -1j * factor).all()
        for change in WITH_VALUES.values():
            assert call(change(ones)).unique().tolist() == [factor]
    for change in WITH_VALUES.values():
        for strategy in (None, "backend"):
            out = change(torch.zeros_like(ones))
            assert comm.all_reduce(ones, out=out, strategy=strategy) is out and (out == 2).all()
    assert torch.func.functionalize(lambda y: y + comm.all_reduce(ones))(ones).unique().tolist() == [3]
    comm.check()


def test_a_tensor_that_has_values_gives_their_result(ranks):
    ranks.run(2, right_results)


def refusals(ctx):
    comm, kinds = communicator(ctx, deterministic=True), without_values(ctx)
    x, weight = torch.ones(2, 256, device=ctx.device), torch.ones(256, dtype=FP32, device=ctx.device)
    calls = [
        ("x", comm.all_reduce),
        ("x", comm.all_gather),
        ("x", comm.reduce_scatter),
        ("out", lambda out: comm.all_reduce(x, out=out)),
        (r"out\['norm'\]", lambda out: comm.all_reduce_norm(x, None, weight, 1e-6, out={"norm": out})),
    ]
    arguments = {case: case.arguments(2, ctx.rank, 0, ctx.device) for case in CASES}
    # So that the communicator knows these shapes.
    for case in CASES:
        case.call(comm, *arguments[case])
    for _, call in calls:
        call(x.clone())
    comm.check()
    before = comm.stats()

    for kind, change in kinds.items() if ctx.rank == 0 else ():
        for case in CASES:
            for name, prologue, epilogue in with_each_tensor_changed(*arguments[case], change):
                with pytest.raises(TypeError, match=f"^{name} .*{kind}"):
                    case.call(comm, prologue, epilogue)
        for name, call in calls:
            with pytest.raises(TypeError, match=f"^{name} .*{kind}"):
                call(change(x))
    for name, call in calls if ctx.rank == 0 else ():
        for transform, argument in (
            (torch.vmap, x[None]),
            (torch.func.grad, x),
            (torch.func.functionalize, x),
        ):
            with pytest.raises(TypeError, match=f"^{name} .*torch.func"):
                transform(call)(argument)
        with pytest.raises(ValueError, match=f"^{name} is on meta"):
            call(x.to("meta"))
    with pytest.raises(TypeError, match=r"^out .*ZeroTensor"):
        comm.all_reduce(x, out=torch._efficientzerotensor((2, 256), device=ctx.device))
    with pytest.raises(TypeError, match="freed"):
        torch.ops.tpfuse.all_reduce(shrunk(x, 0), comm.name)
    comm.check()
    assert comm.stats() == before


def test_a_tensor_that_has_none_is_refused_by_name_and_nothing_is_sent(ranks):
    ranks.run(2, refusals)


def strided_buffers(ctx):
    comm, x = communicator(ctx), torch.ones(2, 256, device=ctx.device)
    wide = torch.zeros(2, 512, device=ctx.device)

    def call(norm, residual):
        comm.all_reduce_norm(x, x, 3 * x[0], 0.0, out={"norm": norm, "residual": residual})

    call(wide[:, :256], wide[:, 256:])
    assert [half.unique().item() for half in wide.chunk(2, 1)] == [3, 2]
    for other in (wide[:, :256], wide[:, 128:384]):
        with pytest.raises(ValueError, match="overlap"):
            call(wide[:, :256], other)


def test_strided_buffers_may_interleave_but_not_overlap(ranks):
    ranks.run(1, strided_buffers)
