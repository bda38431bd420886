"""The driver boundary. The emulated driver and a GPU's pass the same tests."""

import ctypes
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine_plugin.emulator._driver import HostDriver
from engine_plugin.emulator._memory import live_resources
from engine_plugin.memory._driver import DriverError
from tests.support import device_tensor
from tests.support.rig import MIB, rig


def copy_from_another_thread(ctx):
    data = random.Random(0).randbytes(2 * MIB + 77)
    with rig(ctx) as (_, driver), ThreadPoolExecutor(1) as thread:
        address = thread.submit(driver.allocate, 3 * MIB).result()
        thread.submit(driver.fill, address, 0xFFFEFDFC, 3 * MIB).result()
        thread.submit(driver.write, address + 1, data).result()
        expected = bytearray(b"\xfc\xfd\xfe\xff" * (3 * MIB // 4))
        expected[1 : 1 + len(data)] = data
        same = thread.submit(driver.read, address, 3 * MIB).result() == expected
        driver.free(address)
    return same


def test_copies_work_from_any_thread(ranks):
    assert ranks.run(1, copy_from_another_thread) == [True]


def use_host_mapped_memory(ctx):
    with rig(ctx) as (_, driver):
        host, device = driver.allocate_host_mapped(64)
        assert ctypes.string_at(host, 64) == bytes(64)
        driver.write(device + 8, b"seen")
        assert ctypes.string_at(host + 8, 4) == b"seen"
        driver.free_host_mapped(host)


def test_host_mapped_memory_starts_zeroed_and_shows_device_writes(ranks):
    ranks.run(1, use_host_mapped_memory)


def look_up_allocations(ctx):
    with rig(ctx) as (_, driver):
        address = driver.allocate(4 * MIB)
        first = driver.allocation_at(address + 3 * MIB)
        assert (first.base, first.size, first.is_chunk) == (address, 4 * MIB, False)
        driver.free(address)
        with pytest.raises(DriverError, match="CUDA_ERROR"):
            driver.allocation_at(address)
        address = driver.allocate(4 * MIB)
        assert driver.allocation_at(address).buffer_id != first.buffer_id
        driver.free(address)

        straddling = device_tensor((1024,), torch.uint8, "vmm")
        low, high = (driver.allocation_at(straddling.data_ptr() + offset) for offset in (0, 1023))
        assert (low.is_chunk, high.is_chunk, low.size, low.end) == (
            True,
            True,
            driver.granularity(),
            high.base,
        )

        with pytest.raises(DriverError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            driver.allocate(1 << 50)


def test_an_address_leads_to_its_allocation_or_its_one_chunk(ranks):
    ranks.run(1, look_up_allocations)


def test_the_emulated_driver_refuses_calls_out_of_order():
    driver, before = HostDriver(), live_resources()
    size = driver.granularity()
    base, handle, plain = driver.reserve(2 * size), driver.create(size), driver.allocate(size)

    def refused(problem, call, *args):
        with pytest.raises(DriverError, match=problem):
            call(*args)

    refused("granules", driver.create, size + 4096)
    refused("granules", driver.map, base + 4096, size, handle)
    refused("not reserved", driver.map, base + 2 * size, size, handle)
    refused("chunk's size", driver.map, base, 2 * size, handle)
    refused("not all mapped", driver.set_access, base, size)
    driver.map(base, size, handle)
    refused("already mapped", driver.map, base, size, handle)
    refused("access", driver.read, base, 4)
    driver.set_access(base, size)
    refused("not all mapped", driver.write, base + size - 2, b"over")
    refused("no allocation", driver.export_ipc, base)
    refused("not a mapped chunk", driver.retain, plain)
    refused("its own", driver.open_ipc, driver.export_ipc(plain))
    refused("still mapped", driver.unreserve, base, 2 * size)
    driver.release(handle)
    refused("live handle", driver.export_fd, handle)
    driver.unmap(base, size)
    driver.unreserve(base, 2 * size)
    driver.free(plain)
    refused("no allocation", driver.free, plain)
    assert live_resources() == before


def compare_facts_with_torch(ctx):
    with rig(ctx) as (_, driver):
        facts, gpu = driver.facts, torch.cuda.get_device_properties(ctx.device)
        assert (facts.uuid, facts.name) == (f"GPU-{gpu.uuid}", gpu.name)
        assert (facts.arch, facts.sms) == (10 * gpu.major + gpu.minor, gpu.multi_processor_count)
        assert facts.driver_version >= 12000


@pytest.mark.gpu
def test_facts_agree_with_torch(ranks):
    ranks.run(1, compare_facts_with_torch)


def round_trip(driver, address):
    word = os.urandom(4)
    driver.fill(address, 0, 8)
    driver.write(address, word)
    assert driver.read(address, 8) == word + bytes(4)


def copy_beside_a_kernel(ctx):
    with rig(ctx) as (_, driver):
        address = driver.allocate(8)
        torch.cuda._sleep(3_000_000_000)
        time.sleep(0.05)
        round_trip(driver, address)
        assert not torch.cuda.current_stream().query(), "the copies waited for the kernel"
        ctx.synchronize()
        driver.free(address)


@pytest.mark.gpu
def test_copies_do_not_wait_for_a_running_kernel(ranks):
    ranks.run(1, copy_beside_a_kernel)


def copy_during_a_capture(ctx):
    count, graph = torch.zeros(1, device=ctx.device).add_(1), torch.cuda.CUDAGraph()
    with rig(ctx) as (_, driver), ThreadPoolExecutor(1) as thread:
        address = driver.allocate(8)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            round_trip(driver, address)
            thread.submit(round_trip, driver, address).result()
            count.add_(1)
        graph.replay()
        assert count.item() == 2
        driver.free(address)


@pytest.mark.gpu
def test_copies_leave_a_capture_valid(ranks):
    ranks.run(1, copy_during_a_capture)
