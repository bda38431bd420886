"""`comm.intercept()`: torch's own collectives on our kernels, with the results that torch gives."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh

from engine_plugin import CollectiveMismatch, Communicator
from tests.support.cases import assert_same_bits, communicator, config, new_communicator, on_cpu
from tests.support.ports import reserve_ports

ROOT = Path(__file__).parents[1]
# As torchrun starts them, except that the ranks share one import of torch and transformers.
FORKED_RANKS = """
import multiprocessing, os, sys
from transformers import LlamaForCausalLM
from examples.transformers_generate import main

def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.exit(main())

ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(3)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
sys.exit(any(rank.exitcode for rank in ranks))
"""


def values(ctx, *shape, dtype=torch.float32):
    """Small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(ctx.rank)
    return torch.randint(-8, 8, shape, generator=generator).to(ctx.device, dtype)


@contextmanager
def counting(comm):
    """Yields a counter that is filled, on leaving, with the communicator's operations since entering."""
    counts, before = Counter(), Counter(comm.stats()["operations"])
    yield counts
    comm.check()
    counts.update(Counter(comm.stats()["operations"]) - before)


def written(call, *outputs):
    if (work := call(*outputs)) is not None:
        work.wait()
    return torch.stack(outputs)


def calls_of(ctx):
    """By name: the call, and the operations that it should ask of us."""
    group, world = ctx.group, ctx.world

    def x(*shape, **options):
        return values(ctx, *shape or (2 * world, 5), **options)

    def all_reduce(tensor, **options):
        return lambda: written(lambda out: dist.all_reduce(out, group=group, **options), tensor())

    def gather(tensor):
        return lambda: written(
            lambda out: dist.all_gather_into_tensor(out, tensor, group), x(2 * world**2, 5)
        )

    def inference_tensor():
        with torch.inference_mode():
            return x()

    def objects():
        dist.all_gather_object(ranks := [None] * world, ctx.rank, group)
        return torch.tensor(ranks)

    sums, gathers, scatters = {"all_reduce": 1}, {"all_gather": 1}, {"reduce_scatter": 1}
    return {
        "sum": (all_reduce(x), sums),
        "async": (all_reduce(x, async_op=True), sums),
        "bf16": (all_reduce(lambda: x(dtype=torch.bfloat16)), sums),
        "scalar": (all_reduce(lambda: x(1)[0]), sums),
        "transposed": (all_reduce(lambda: x().T), sums),
        "ranks differ in shape": (all_reduce(lambda: x(2, 8) if ctx.rank else x(16)), sums),
        "parameter": (all_reduce(lambda: x().requires_grad_()), sums),
        "inference tensor": (all_reduce(inference_tensor), sums),
        "gather": (gather(x()), gathers),
        "gather to a list": (
            lambda: written(lambda *outs: dist.all_gather(list(outs), x(), group), *x(world, 2 * world, 5)),
            gathers,
        ),
        "scatter": (
            lambda: written(lambda out: dist.reduce_scatter_tensor(out, x(), group=group), x(2, 5)),
            scatters,
        ),
        "scatter from a list": (
            lambda: written(
                lambda out: dist.reduce_scatter(out, list(x().chunk(world)), group=group), x(2, 5)
            ),
            scatters,
        ),
        "functional sum": (lambda: functional.all_reduce(x(), "sum", group).wait(), sums),
        "functional gather": (lambda: functional.all_gather_tensor(x(), 1, group) + 0, gathers),
        "functional scatter": (lambda: functional.reduce_scatter_tensor(x(), "sum", 0, group) + 0, scatters),
        "coalesced sums": (
            lambda: torch.cat(functional.all_reduce_coalesced([x(3), x(9)], "sum", group)),
            {"all_reduce": 2},
        ),
        "coalesced gathers": (
            lambda: torch.cat(functional.all_gather_into_tensor_coalesced([x(3), x(9)], group)),
            {"all_gather": 2},
        ),
        "maximum": (all_reduce(x, op=dist.ReduceOp.MAX), {}),
        "integers": (all_reduce(lambda: x(dtype=torch.int64), async_op=True), {}),
        "empty": (all_reduce(lambda: x(0)), {}),
        "sparse": (
            lambda: written(lambda out: dist.all_reduce(out, group=group), x().to_sparse()).to_dense(),
            {},
        ),
        "objects": (objects, {}),
    }


def same_as_torch(ctx):
    # On a GPU's tensors, gloo refuses coalesced sums and crashes in the functional gathers.
    comm, by_torch = communicator(ctx), calls_of(on_cpu(ctx))
    for name, (call, operations) in calls_of(ctx).items():
        if ctx.device.type == "cuda" and name == "sparse":
            continue
        with counting(comm) as outside:
            expected = by_torch[name][0]()
        ctx.barrier()  # A first functional call imports much of torch.
        with counting(comm) as inside, comm.intercept():
            result = call()
        assert (outside, inside) == ({}, operations), name
        assert_same_bits(result.detach().cpu(), expected.detach(), name)


def test_every_form_of_call_gives_torchs_result(ranks):
    ranks.run(2, same_as_torch)


def scope(ctx):
    x = values(ctx, 64)
    with new_communicator(ctx) as comm, new_communicator(ctx, transport="none") as without_kernels:
        total = comm.all_reduce(x)

        def by_torch():
            dist.all_reduce(result := x.clone(), group=ctx.group)
            assert_same_bits(result, total)

        with comm.intercept():
            with counting(comm) as counts:
                assert_same_bits(comm.all_reduce(x, strategy="backend"), total)
            assert counts == {"all_reduce": 1}, "our own call to the backend came back to us"
            with counting(comm) as counts, ThreadPoolExecutor(1) as pool:
                ctx.synchronize()
                pool.submit(by_torch).result()
            assert counts == {"all_reduce": 1}
            with counting(comm) as counts:
                with without_kernels.intercept():
                    by_torch()
                comm.suspend(), by_torch(), comm.resume()
                with pytest.raises((RuntimeError, ValueError)):
                    dist.all_gather_into_tensor(x.new_empty(7), x, ctx.group)
            assert without_kernels.stats()["operations"] == {"all_reduce": 1}
            assert counts == {}
        with counting(comm) as counts:
            with pytest.raises(KeyError), comm.intercept():
                raise KeyError
            by_torch()
        assert counts == {}

        with pytest.raises(CollectiveMismatch), comm.intercept():
            dist.all_reduce(x[: 8 << ctx.rank], group=ctx.group)
            comm.check()


def test_it_holds_on_all_threads_and_ends_with_its_block(ranks):
    ranks.run(2, scope)


def leaves_sizes_to_torch(ctx):
    comm, x = communicator(ctx), values(ctx, 64)
    total = comm.all_reduce(x)
    ctx.synchronize()  # A kernel counts itself as it runs.
    ctx.monkeypatch.setattr(comm._context, "_left", {})
    ctx.monkeypatch.setattr(comm._context, "choices", lambda *_: ["backend"])
    before = comm.stats()["strategies"]
    with comm.intercept():
        dist.all_reduce(x, group=ctx.group)
    assert_same_bits(x, total)
    return [name for name, counts in comm.stats()["strategies"].items() if counts != before[name]]


def test_a_size_that_the_plan_leaves_goes_to_torch(ranks):
    assert ranks.run(2, leaves_sizes_to_torch) == [["backend"]] * 2


def training(ctx):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = DeviceMesh.from_group(ctx.group, ctx.device.type)
    torch.manual_seed(0)
    whole, sharded, replicated = (
        torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16)).to(ctx.device)
        for _ in range(3)
    )
    sharded.load_state_dict(whole.state_dict())
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(sharded, mesh, plan, src_data_rank=None)
    x = torch.randn(4, 16, device=ctx.device, requires_grad=True)
    own = x.detach().chunk(ctx.world)[ctx.rank].requires_grad_()
    (expected := whole(x)).square().sum().backward()

    with Communicator(mesh, config=config(ctx)) as comm, comm.intercept():
        assert (comm.rank, comm.world_size, comm.device) == (ctx.rank, ctx.world, ctx.device)
        with counting(comm) as counts:
            (result := sharded(own)).square().sum().backward()
        assert counts == {"all_gather": 2, "reduce_scatter": 2}
        torch.testing.assert_close(result + 0, expected.chunk(ctx.world)[ctx.rank])
        torch.testing.assert_close(own.grad + 0, x.grad.chunk(ctx.world)[ctx.rank])

        # It reads the sum from the call's future.
        replicated.load_state_dict(whole.state_dict())
        model = torch.nn.parallel.DistributedDataParallel(replicated, process_group=ctx.group)
        with counting(comm) as counts:
            model(own).square().sum().backward()
        assert counts == {"all_reduce": 1}
        torch.testing.assert_close(replicated[0].weight.grad * ctx.world, whole[0].weight.grad)

        compiled = torch.compile(lambda x: functional.all_reduce(x, "sum", mesh) + 1, backend="aot_eager")
        with counting(comm) as counts:
            assert compiled(torch.ones(8, device=ctx.device)).tolist() == [ctx.world + 1] * 8
        assert counts == {"all_reduce": 1}

    square = DeviceMesh(ctx.device.type, [list(range(ctx.world))], _init_backend=False)
    with pytest.raises(ValueError, match="a mesh must have one dimension"):
        Communicator(square)


def test_dtensor_ddp_and_compiled_code_on_a_device_mesh(ranks):
    ranks.run(2, training)


@pytest.mark.engine
@pytest.mark.skipif(torch.cuda.is_available(), reason="a fork cannot use CUDA: run the example with torchrun")
def test_the_example_answers_with_a_pretrained_model():
    pytest.importorskip("accelerate", reason="transformers needs it to shard a model")
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_ports()), "WORLD_SIZE": "3"}
    finished = subprocess.run(
        [sys.executable, "-c", FORKED_RANKS],
        env=os.environ | rendezvous | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=800,
    )
    assert finished.returncode == 0, finished.stderr
    answer, tokens, calls = finished.stdout.splitlines()[-3:]
    assert answer.endswith("-> 'The capital of France is Paris.'")
    assert tokens == "8 tokens equal those of torch's collectives"
    # Each step has two sums in each of 30 layers and one for the embedding, and gathers the logits.
    assert calls == f"tpfuse got {{'all_reduce': {8 * 61}, 'all_gather': 8}}, and left 0 to torch"
