"""NCCL as the backend, called as the engines call it: out of place, on the caller's stream.

torch's process group would not do as a baseline. It reduces in place, which adds a copy, and is tied to the
NCCL that torch was built with, which may refuse ranks that share a GPU.
"""

import ctypes
import os
from pathlib import Path

import torch
import torch.distributed as dist

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.errors import SetupError
from engine_plugin.runtime._backend import Backend

FIRST_TO_SHARE_A_GPU = 23000
MOST_BLOCKS = 32
_DATA_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_BYTES, _SUM = 1, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


class Nccl(Backend):
    """Construction is collective, and raises `SetupError` on every rank or on none."""

    def __init__(self, bootstrap: Bootstrap, library: Path | None, sm_share: int | None) -> None:
        super().__init__(dist.group.WORLD)
        self.capturable = True
        self._handle = ctypes.c_void_p()
        unique_id = bootstrap.exchange("loading NCCL", lambda: self._load(library, sm_share))[0]
        bootstrap.step("starting NCCL", lambda: self._connect(_UniqueId.from_buffer_copy(unique_id)))

    def _load(self, library: Path | None, sm_share: int | None) -> bytes:
        if sm_share is not None:
            os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
            os.environ["NCCL_NVLS_ENABLE"] = "0"
            os.environ["NCCL_IB_DISABLE"] = "1"
            os.environ["NCCL_MAX_CTAS"] = str(min(sm_share, MOST_BLOCKS))
        self._library = ctypes.CDLL(str(library.absolute()) if library else "libnccl.so.2")
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        version, unique_id = ctypes.c_int(), _UniqueId()
        self._call("ncclGetVersion", ctypes.byref(version))
        self.version = f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
        if sm_share is not None and version.value < FIRST_TO_SHARE_A_GPU:
            raise SetupError(
                f"ranks that share a GPU need NCCL 2.30 or later, not {self.version} (see --nccl-library)"
            )
        if dist.get_rank() == 0:
            self._call("ncclGetUniqueId", ctypes.byref(unique_id))
        return bytes(unique_id)

    def _connect(self, unique_id: _UniqueId) -> None:
        self._call(
            "ncclCommInitRank", ctypes.byref(self._handle), dist.get_world_size(), unique_id, dist.get_rank()
        )
        self.all_reduce(torch.zeros(1, device="cuda")).item()  # NCCL connects at its first call.

    def identity(self) -> object:
        return "NCCL", self.version, os.environ.get("NCCL_MAX_CTAS")

    def exact_all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Under `deterministic` too the baseline is NCCL's own sum. The usual way would go through gloo."""
        return self.all_reduce(x)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in _DATA_TYPES:
            return super().all_reduce(x)
        out = torch.empty_like(x)
        self._collective("ncclAllReduce", x, out, x.numel(), _DATA_TYPES[x.dtype], _SUM)
        return out

    def all_gather(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        if dim != 0 or not x.is_contiguous():
            return super().all_gather(x, dim)
        out = x.new_empty((self.world * len(x), *x.shape[1:]))
        self._collective("ncclAllGather", x, out, x.nbytes, _BYTES)
        return out

    def reduce_scatter(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        if dim != 0 or not x.is_contiguous() or x.dtype not in _DATA_TYPES:
            return super().reduce_scatter(x, dim)
        out = x.new_empty((len(x) // self.world, *x.shape[1:]))
        self._collective("ncclReduceScatter", x, out, out.numel(), _DATA_TYPES[x.dtype], _SUM)
        return out

    def _collective(
        self, function: str, x: torch.Tensor, out: torch.Tensor, count: int, *options: int
    ) -> None:
        buffers = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr()), ctypes.c_size_t(count)
        stream = ctypes.c_void_p(torch.cuda.current_stream(x.device).cuda_stream)
        self._call(function, *buffers, *options, self._handle, stream)

    def all_to_all(self, out: torch.Tensor, x: torch.Tensor, received: list[int], sent: list[int]) -> None:
        """`torch.distributed.all_to_all_single`, as torch makes it: one group of sends and receives."""
        stream = ctypes.c_void_p(torch.cuda.current_stream(x.device).cuda_stream)
        self._call("ncclGroupStart")
        for function, tensor, counts in (("ncclSend", x, sent), ("ncclRecv", out, received)):
            address = tensor.data_ptr()
            for peer, count in enumerate(counts):
                if nbytes := count * tensor.itemsize:
                    message = ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _BYTES
                    self._call(function, *message, peer, self._handle, stream)
                address += nbytes
        self._call("ncclGroupEnd")

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            reason = self._library.ncclGetErrorString(status).decode()
            raise RuntimeError(f"{function}: {reason}")
