"""Tensors in each kind of memory that a graph's input can be in. They are freed with their last view."""

import ctypes
import functools
import math
import weakref
from contextlib import ExitStack

import torch

from engine_plugin.runtime._device import open_driver


def device_tensor(shape, dtype, kind="plain"):
    """An uninitialised tensor on this rank's device.

    "plain" is an allocation of its own, like torch's segments. "vmm" straddles two or more physical chunks,
    as in an expandable segment. "private" cannot be exported; on the emulator no ordinary tensor can be.
    """
    emulate = not torch.cuda.is_available()
    if emulate and kind == "private":
        return torch.empty(shape, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    driver = _driver(emulate, exportable={"plain": True, "vmm": True, "private": False}[kind])
    with ExitStack() as memory:
        if kind == "plain":
            address = driver.allocate(size + -size % driver.granularity())
            memory.callback(driver.free, address)
        else:
            address = _straddling_chunks(driver, size, memory)
        if emulate:
            owner = (ctypes.c_uint8 * size).from_address(address)
            raw = torch.frombuffer(owner, dtype=torch.uint8)
        else:
            memory.callback(torch.cuda.synchronize)
            owner = _CudaBytes(address, size)
            raw = torch.as_tensor(owner, device="cuda")
        weakref.finalize(owner, memory.pop_all().close).atexit = False
    return raw.view(dtype).view(shape)


class _CudaBytes:
    def __init__(self, address, size):
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


@functools.cache
def _driver(emulate, exportable):
    driver = open_driver(torch.device("cpu" if emulate else "cuda"))
    if not exportable:
        properties = driver._properties["fd"]
        properties.requestedHandleTypes = type(properties.requestedHandleTypes).CU_MEM_HANDLE_TYPE_NONE
    return driver


def _straddling_chunks(driver, size, memory):
    chunk = driver.granularity()
    in_first_chunk = min(chunk, max(16, size // 32 * 16))
    total = chunk * (1 + max(1, math.ceil((size - in_first_chunk) / chunk)))
    base = driver.reserve(total)
    memory.callback(driver.unreserve, base, total)
    for address in range(base, base + total, chunk):
        handle = driver.create(chunk)
        memory.callback(driver.release, handle)
        driver.map(address, chunk, handle)
        memory.callback(driver.unmap, address, chunk)
    driver.set_access(base, total)
    return base + chunk - in_first_chunk
