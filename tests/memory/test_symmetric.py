"""Symmetric tensors: what the ranks see of each other, and when the memory goes."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from engine_plugin.errors import SetupError
from engine_plugin.memory import _symmetric
from engine_plugin.memory._symmetric import SymmetricMemory, free_unused
from tests.support.rig import MIB, emulator_only, held, refuse, rig

ON_EACH_TRANSPORT = pytest.mark.parametrize(
    "transport", ["vmm", "ipc", pytest.param("fabric", marks=emulator_only)]
)


@contextmanager
def symmetric(ctx, transport="vmm"):
    with rig(ctx, "fabric,ranks_per_host=1" if transport == "fabric" else "") as (bootstrap, driver):
        memory = SymmetricMemory(bootstrap, driver, ctx.device, transport)
        yield memory, driver
        ctx.barrier()  # With CUDA IPC, memory is freed only once every rank has let go of it.
        memory.close()


def settle(ctx):
    ctx.synchronize()
    ctx.barrier()


def read_and_write_peers(ctx, transport):
    with symmetric(ctx, transport) as (memory, _):
        own = memory.empty((ctx.world, 300_000), torch.int32).fill_(-1)
        settle(ctx)
        views = memory.peers(own.T[5::7, ctx.rank])
        for owner in range(ctx.world):
            views[owner].fill_(10 * owner + ctx.rank)
        settle(ctx)
        expected = torch.full(own.shape, -1, dtype=torch.int32)
        expected[:, 5::7] = 10 * ctx.rank + torch.arange(ctx.world)[:, None]
        assert torch.equal(own.cpu(), expected)
        assert {view.device for view in views} == {ctx.device}
        starts = [view.data_ptr() for view in memory.peers(own)]
        assert starts[ctx.rank] == own.data_ptr()
        assert memory.peers(views[0])[-1].data_ptr() == views[-1].data_ptr()
        if transport != "ipc":
            assert starts == list(range(starts[0], starts[0] + ctx.world * 8 * MIB, 8 * MIB))
        settle(ctx)
        del own, views


@ON_EACH_TRANSPORT
def test_every_rank_reaches_the_same_view_of_every_segment(ranks, transport):
    ranks.run(3, read_and_write_peers, transport)


LAYOUTS = [
    ((), torch.float64),
    ((0,), torch.float32),
    ((3, 0, 5), torch.bfloat16),
    (7, torch.bool),
    ([3, 5], torch.float8_e4m3fn),
    (torch.Size([2, 3]), torch.complex64),
    ((4, 2), torch.float4_e2m1fn_x2),
]


def make_each_layout(ctx):
    def check(shape, dtype):
        own, usual = memory.empty(shape, dtype), torch.empty(shape, dtype=dtype)
        own.view(-1).view(torch.uint8).fill_(ctx.rank)
        settle(ctx)
        for rank, view in enumerate(memory.peers(own)):
            assert (view.shape, view.stride(), view.dtype) == (usual.shape, usual.stride(), dtype)
            assert view.view(-1).view(torch.uint8).tolist() == [rank] * usual.nbytes

    with symmetric(ctx) as (memory, _), torch.inference_mode():
        for shape, dtype in LAYOUTS:
            check(shape, dtype)


def test_any_dtype_and_shape(ranks):
    ranks.run(2, make_each_layout)


def locate(ctx, transport):
    with symmetric(ctx, transport) as (memory, _):
        assert memory.locate(4096, 1) is None
        tensors = [memory.empty(100, torch.int16) for _ in range(3)]
        for number in range(3):
            start = tensors[number].data_ptr()
            addresses = tuple(view.data_ptr() for view in memory.peers(tensors[number][10:]))
            assert memory.locate(start + 20, 180) == (number, 20, addresses)
            assert memory.locate(start, 200).offset == 0
            for outside in [(start + 20, 181), (start - 1, 2), (addresses[1 - ctx.rank], 2)]:
                assert memory.locate(*outside) is None
        ordinary = torch.empty(4, device=ctx.device)
        assert memory.locate(ordinary.data_ptr(), 16) is None
        if ctx.rank == 0 or transport == "ipc":
            tensors.pop()
            assert memory.locate(start, 2) is None
        ctx.barrier()
        tensors.append(memory.empty(8, torch.uint8))
        assert memory.locate(tensors[-1].data_ptr(), 8).allocation == 3
        tensors.clear()


@ON_EACH_TRANSPORT
def test_an_address_leads_to_its_allocation_and_to_the_peers(ranks, transport):
    ranks.run(2, locate, transport)


def outlive_everything(ctx):
    with symmetric(ctx) as (memory, driver):
        own = memory.empty(64, torch.int32).fill_(ctx.rank + 1)
        settle(ctx)
        whole = held(driver)
        last_user = memory.peers(own)[0][8:].view(torch.uint8) if ctx.rank else own.detach()
        del own
        gc.collect()
        memory.close()
        driver.close()
        ctx.monkeypatch.setattr(memory._bootstrap, "gather", None)
        assert held(driver) == whole
        if ctx.rank == 0:
            del last_user
            assert held(driver) == {}
        ctx.barrier()
        if ctx.rank == 1:
            assert last_user[:4].tolist() == [1, 0, 0, 0]
            del last_user
        with pytest.raises(RuntimeError, match="is closed"):
            memory.empty(1, torch.int32)


def test_memory_lasts_until_its_last_view_goes_even_after_close_and_its_owner(ranks):
    ranks.run(2, outlive_everything)


def drop_at_bad_moments(ctx):
    with symmetric(ctx) as (memory, driver):
        held_at_waits = []
        ctx.monkeypatch.setattr(_symmetric, "_wait_for_kernels", lambda _: held_at_waits.append(held(driver)))
        tensors = [memory.empty(8, torch.int32)]
        whole, address = held(driver), tensors[0].data_ptr()
        with pytest.MonkeyPatch.context() as capture:
            capture.setattr(_symmetric, "_is_capturing", lambda _: True)
            tensors.clear()
            free_unused()
            with pytest.raises(RuntimeError, match="during a graph capture"):
                memory.empty(8, torch.int32)
        assert (held(driver), held_at_waits, memory.locate(address, 4)) == (whole, [], None)

        tensors.append(memory.empty(8, torch.int32))
        assert (held(driver), held_at_waits) == (whole, [whole])
        with ThreadPoolExecutor(1) as thread:
            thread.submit(tensors.clear).result()
        assert held(driver) == whole
        memory.close()
        assert held_at_waits == [whole, whole]


def test_freeing_waits_for_kernels_and_is_put_off_in_a_capture_or_on_another_thread(ranks):
    ranks.run(2, drop_at_bad_moments)


def drop_beside_gpu_work(ctx):
    with symmetric(ctx) as (memory, driver):
        own, result = memory.empty(1024, torch.int32).fill_(7), torch.zeros(1024, device=ctx.device)
        result.add_(own)
        torch.cuda._sleep(200_000_000)
        result.add_(own)
        del own
        assert held(driver) == {}
        assert result.tolist() == [14] * 1024

        own, graph = memory.empty(8, torch.int32), torch.cuda.CUDAGraph()
        result.zero_().add_(1)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            del own
            result.add_(1)
        assert held(driver)
        graph.replay()
        assert result.tolist() == [2] * 1024


@pytest.mark.gpu
def test_a_dropped_tensor_outlasts_its_kernels_and_leaves_a_capture_valid(ranks):
    ranks.run(1, drop_beside_gpu_work)


def ask_badly(ctx):
    with symmetric(ctx) as (memory, driver):
        with pytest.raises(SetupError, match=r"shape is \(2, 3\) on rank 0 and \(3, 2\) on rank 1"):
            memory.empty([(2, 3), (3, 2)][ctx.rank], torch.int8)
        with pytest.raises(
            SetupError, match=r"dtype is torch\.float16 on rank 0 and torch\.bfloat16 on rank 1"
        ):
            memory.empty(4, [torch.float16, torch.bfloat16][ctx.rank])
        for shape in [(2, -1), (1.5,), None]:
            with pytest.raises(ValueError, match=r"shape: .* is not the shape of a tensor"):
                memory.empty(shape, torch.int8)
        with pytest.raises(TypeError, match=r"dtype must be a torch\.dtype, not str"):
            memory.empty(4, "int8")
        with pytest.raises(SetupError, match="of free memory"):
            memory.empty(1 << 40, torch.int8)
        if ctx.rank == 1:
            refuse(ctx.monkeypatch, driver, "map", after=1)
        with pytest.raises(SetupError, match="map failed on rank 1"):
            memory.empty(4, torch.int8)
        assert held(driver) == {}

        own = memory.empty(4, torch.int8)
        assert memory.locate(own.data_ptr(), 4).allocation == 0
        with pytest.raises(ValueError, match="not a view of this group's symmetric memory"):
            memory.peers(own.clone())
        with pytest.raises(ValueError, match="not a view of this group's symmetric memory"):
            SymmetricMemory(memory._bootstrap, driver, ctx.device, "vmm").peers(own)
        with pytest.raises(RuntimeError, match="not resizable"):
            own.resize_(4 * MIB)
        with pytest.raises(ValueError, match="transport: expected one of"):
            SymmetricMemory(memory._bootstrap, driver, ctx.device, "pigeon")
        del own


def test_bad_requests_fail_on_every_rank_and_leave_it_usable(ranks):
    ranks.run(2, ask_badly)
