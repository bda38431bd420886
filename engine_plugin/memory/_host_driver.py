"""The emulator's driver: device addresses are host addresses over anonymous shared memory.

It refuses what a GPU's driver refuses, so that set-up code which passes here has its calls in order.
"""

import ctypes
import itertools
import mmap
import os
import struct
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy

from engine_plugin.memory._driver import Allocation, DeviceFacts, Driver, DriverError, Link
from engine_plugin.memory._pretend import pretence

_CAPACITY = 16 << 30
_GRANULARITY = 2 << 20
_DIRTY_BYTES = 256 << 10  # this much of new memory is garbage, to catch code that counts on zeros
_IPC_HANDLE = struct.Struct("=3Q")  # the owner's pid, its descriptor, and the file's inode

_MAP_FIXED, _NO_ACCESS, _READ_WRITE = 0x10, 0, mmap.PROT_READ | mmap.PROT_WRITE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_Kind = Literal["allocation", "host allocation", "IPC mapping", "chunk mapping"]


@dataclass
class _Memory:
    """Physical memory. Its key in `_memories` is its handle, and also its buffer id."""

    fd: int
    size: int
    is_own: bool
    handles: int = 0


@dataclass
class _Mapping:
    kind: _Kind
    memory: int
    size: int
    accessible: bool = True
    ipc_handle: bytes = field(default=b"", repr=False)
    opens: int = 1


# As with a GPU's primary context, all the drivers of a process see the same memory.
_lock = threading.RLock()
_ids = itertools.count(1)
_memories: dict[int, _Memory] = {}
_mappings: dict[int, _Mapping] = {}
_reservations: dict[int, int] = {}


def live_resources() -> Counter[str]:
    """What this process holds of the emulated device, by kind."""
    with _lock:
        live: Counter[str] = Counter(mapping.kind for mapping in _mappings.values())
        handles = sum(memory.handles for memory in _memories.values())
        return live + Counter(handle=handles, reservation=len(_reservations))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise DriverError(f"CUDA_ERROR_INVALID_VALUE: {problem}")


def _require_granular(*values: int) -> None:
    _require(all(value > 0 and value % _GRANULARITY == 0 for value in values), "not whole granules")


def _mmap(address: int | None, size: int, protection: int, fd: int = -1) -> int:
    flags = mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    mapped = int(_libc.mmap(address, size, protection, flags | (_MAP_FIXED if address else 0), fd, 0))
    if mapped == -1:
        raise DriverError(f"CUDA_ERROR_OUT_OF_MEMORY: {os.strerror(ctypes.get_errno())}")
    return mapped


def _adopt(fd: int, is_own: bool) -> int:
    key = next(_ids)
    _memories[key] = _Memory(fd, os.fstat(fd).st_size, is_own)
    return key


def _drop_if_unused(key: int) -> None:
    if not _memories[key].handles and all(mapping.memory != key for mapping in _mappings.values()):
        os.close(_memories.pop(key).fd)


def _held(handle: int) -> _Memory:
    _require(handle in _memories and _memories[handle].handles, "not a live handle")
    return _memories[handle]


def _map_anywhere(kind: _Kind, key: int, ipc_handle: bytes = b"") -> int:
    memory = _memories[key]
    address = _mmap(None, memory.size, _READ_WRITE, memory.fd)
    _mappings[address] = _Mapping(kind, key, memory.size, ipc_handle=ipc_handle)
    return address


def _starting_at(address: int, kind: _Kind) -> _Mapping:
    _require(address in _mappings and _mappings[address].kind == kind, f"no {kind} starts at {address:#x}")
    return _mappings[address]


def _remove(address: int, kind: _Kind) -> None:
    mapping = _starting_at(address, kind)
    mapping.opens -= 1
    if not mapping.opens:
        del _mappings[address]
        _libc.munmap(address, mapping.size)
        _drop_if_unused(mapping.memory)


def _overlapping(address: int, size: int) -> list[tuple[int, _Mapping]]:
    # A copy: a garbage collection inside the loop may free memory.
    mappings = _mappings.copy().items()
    return [(base, mapping) for base, mapping in mappings if address - mapping.size < base < address + size]


def _covering(address: int, size: int) -> list[tuple[int, _Mapping]]:
    found = _overlapping(address, size)
    covered = sum(min(base + mapping.size, address + size) - max(base, address) for base, mapping in found)
    _require(covered == size, f"{size} bytes at {address:#x} are not all mapped")
    return found


def _require_accessible(address: int, size: int) -> None:
    _require(all(mapping.accessible for _, mapping in _covering(address, size)), "access was not granted")


class HostDriver(Driver):
    def __init__(self) -> None:
        uuid = f"GPU-emulated-{os.getpid()}"
        facts = DeviceFacts(uuid=uuid, name="emulated GPU", arch=90, sms=4, driver_version=0)
        self.facts = pretence().claimed(facts)

    def close(self) -> None:
        """It holds nothing of its own."""

    def links(self, uuids: Sequence[str]) -> list[Link]:
        return ["nvlink"] * len(uuids)

    def free_bytes(self) -> int:
        with _lock:
            return _CAPACITY - sum(memory.size for memory in _memories.copy().values() if memory.is_own)

    def _new_memory(self, size: int) -> int:
        _require(size > 0, "a size of zero")
        if size > self.free_bytes():
            raise DriverError("CUDA_ERROR_OUT_OF_MEMORY")
        fd = os.memfd_create("tpfuse")
        os.ftruncate(fd, size)
        os.pwrite(fd, b"\xa5" * min(size, _DIRTY_BYTES), 0)
        return _adopt(fd, is_own=True)

    def allocate(self, size: int) -> int:
        with _lock:
            return _map_anywhere("allocation", self._new_memory(size))

    def free(self, address: int) -> None:
        with _lock:
            _remove(address, "allocation")

    def allocation_at(self, address: int) -> Allocation:
        with _lock:
            [(base, mapping)] = _covering(address, 1)
            return Allocation(base, mapping.size, mapping.memory, mapping.kind == "chunk mapping")

    def allocate_host_mapped(self, size: int) -> tuple[int, int]:
        with _lock:
            address = _map_anywhere("host allocation", self._new_memory(size))
            ctypes.memset(address, 0, size)
            return address, address

    def free_host_mapped(self, host_address: int) -> None:
        with _lock:
            _remove(host_address, "host allocation")

    def fill(self, address: int, word32: int, size_bytes: int) -> None:
        _require(address % 4 == 0 and size_bytes % 4 == 0, "not whole 32-bit words")
        with _lock:
            _require_accessible(address, size_bytes)
            words = (ctypes.c_uint32 * (size_bytes // 4)).from_address(address)
            numpy.ctypeslib.as_array(words).fill(word32)

    def write(self, address: int, data: bytes) -> None:
        with _lock:
            _require_accessible(address, len(data))
            ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        with _lock:
            _require_accessible(address, size)
            return ctypes.string_at(address, size)

    def export_ipc(self, base: int) -> bytes:
        with _lock:
            fd = _memories[_starting_at(base, "allocation").memory].fd
            return _IPC_HANDLE.pack(os.getpid(), fd, os.fstat(fd).st_ino)

    def open_ipc(self, handle: bytes) -> int:
        pid, owners_fd, inode = _IPC_HANDLE.unpack(handle)
        _require(pid != os.getpid(), "a process cannot open its own IPC handle")
        with _lock:
            for address, mapping in _mappings.copy().items():
                if mapping.ipc_handle == handle:
                    mapping.opens += 1
                    return address
            path = f"/proc/{pid}/fd/{owners_fd}"
            try:
                _require(os.stat(path).st_ino == inode, "the exported allocation was freed")
                fd = os.open(path, os.O_RDWR)
            except OSError as error:
                raise DriverError(f"CUDA_ERROR_INVALID_HANDLE: {error}") from None
            return _map_anywhere("IPC mapping", _adopt(fd, is_own=False), handle)

    def close_ipc(self, address: int) -> None:
        with _lock:
            _remove(address, "IPC mapping")

    def granularity(self) -> int:
        return _GRANULARITY

    def create(self, size: int) -> int:
        _require_granular(size)
        with _lock:
            handle = self._new_memory(size)
            _memories[handle].handles = 1
            return handle

    def retain(self, address: int) -> int:
        with _lock:
            [(_, mapping)] = _covering(address, 1)
            _require(mapping.kind == "chunk mapping", "not a mapped chunk")
            _memories[mapping.memory].handles += 1
            return mapping.memory

    def release(self, handle: int) -> None:
        with _lock:
            _held(handle).handles -= 1
            _drop_if_unused(handle)

    def export_fd(self, handle: int) -> int:
        with _lock:
            return os.dup(_held(handle).fd)

    def import_fd(self, fd: int) -> int:
        _require_granular(os.fstat(fd).st_size)
        with _lock:
            handle = _adopt(os.dup(fd), is_own=False)
            _memories[handle].handles = 1
            return handle

    def reserve(self, size: int) -> int:
        _require_granular(size)
        with _lock:
            padded = _mmap(None, size + _GRANULARITY, _NO_ACCESS)
            lead = -padded % _GRANULARITY
            if lead:
                _libc.munmap(padded, lead)
            _libc.munmap(padded + lead + size, _GRANULARITY - lead)
            _reservations[padded + lead] = size
            return padded + lead

    def unreserve(self, address: int, size: int) -> None:
        with _lock:
            _require(_reservations.get(address) == size, "not a whole reservation")
            _require(not _overlapping(address, size), "chunks are still mapped")
            del _reservations[address]
            _libc.munmap(address, size)

    def map(self, address: int, size: int, handle: int) -> None:
        _require_granular(address, size)
        with _lock:
            memory, ranges = _held(handle), _reservations.copy().items()
            _require(size == memory.size, "not the chunk's size")
            _require(any(base <= address <= base + length - size for base, length in ranges), "not reserved")
            _require(not _overlapping(address, size), "already mapped")
            _mmap(address, size, _NO_ACCESS, memory.fd)
            _mappings[address] = _Mapping("chunk mapping", handle, size, accessible=False)

    def set_access(self, address: int, size: int) -> None:
        with _lock:
            chunks = [_starting_at(base, "chunk mapping") for base, _ in _covering(address, size)]
            _require(sum(chunk.size for chunk in chunks) == size, "not whole chunks")
            _libc.mprotect(address, size, _READ_WRITE)
            for chunk in chunks:
                chunk.accessible = True

    def unmap(self, address: int, size: int) -> None:
        with _lock:
            _require(_starting_at(address, "chunk mapping").size == size, "not a whole mapping")
            _mmap(address, size, _NO_ACCESS)
            _drop_if_unused(_mappings.pop(address).memory)
