"""The layouts of csrc/params.cuh, and the header that ranks compare."""

import struct
import zlib
from typing import NamedTuple, Self

import torch

from engine_plugin.kernels._spec import DTYPES

MAX_RANKS = 72
LISTED_RANKS = 8  # the workspaces of more must lie at a fixed stride
MAX_BLOCKS = 2048
MAX_STRATEGIES = 8
BLOCK_BITS = 12


def control_bytes(world: int) -> int:
    return 8 * (world + -world % 8) * (2 + 2 * MAX_BLOCKS)


# Params, in its four parts.
ADDRESSES = struct.Struct("<14Q")
CALL_PARAMS = struct.Struct("<3Q3f3I")
CHUNK_PARAMS = struct.Struct("<2Q4I")
CHANNEL_PARAMS = struct.Struct(f"<{3 + 2 * LISTED_RANKS}Q2I2Q")
PARAMS_BYTES = ADDRESSES.size + CALL_PARAMS.size + CHUNK_PARAMS.size + CHANNEL_PARAMS.size

STATE = struct.Struct(f"<QI4xQ104xI4x{2 * MAX_STRATEGIES}Q")
TIMEOUT_OFFSET, ALARM_OFFSET = 16, 24

TIMEOUT, MISMATCH, OVERLAP, ELSEWHERE = 1, 2, 3, 4


class Status(NamedTuple):
    failure: int
    bad_token: int
    peer: int
    epoch: int
    own_header: int
    peer_header: int
    timeout_ns: int


OPERATIONS = (
    "close",
    "all_reduce",
    "moe_finalize",
    "moe_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
)
EXCHANGES = (
    "one_shot_push",
    "two_shot_push",
    "one_shot_pull",
    "two_shot_pull",
    "multicast_push",
    "switch_reduce",
    "compressed",
)

_DTYPE_NAMES = tuple(name.lower() for name in DTYPES.values())
_FIELD_BITS = (18, 29, 3, 2, 1, 3)  # from the lowest; the kernel puts the epoch in the top eight
ROW_NUMBERS = (1 << _FIELD_BITS[0]) - 1  # how many the digest can tell apart


class Header(NamedTuple):
    """Readable fields, for the error message, and a digest of all else that the ranks must share.

    A registered call XORs its row's number into the digest.
    """

    digest: int
    values: int
    exchange: int
    dtype: int  # from 1; 0 is raw bytes
    fused: int
    operation: int

    @classmethod
    def of(
        cls,
        operation: str,
        exchange: str,
        dtype: torch.dtype,
        values: int,
        facts: object,
        fused: bool = False,
    ) -> Self:
        number = list(DTYPES).index(dtype) + 1 if dtype in DTYPES else 0
        size = values if number else values * dtype.itemsize
        return cls(
            cls.digest_of(facts), size, EXCHANGES.index(exchange), number, fused, OPERATIONS.index(operation)
        )

    @staticmethod
    def digest_of(*facts: object) -> int:
        return zlib.crc32(repr(facts).encode())

    def encode(self) -> int:
        word = 0
        for value, bits in zip(reversed(self), reversed(_FIELD_BITS), strict=True):
            word = word << bits | value % (1 << bits)
        return word

    @classmethod
    def decode(cls, word: int) -> Self:
        fields = []
        for bits in _FIELD_BITS:
            word, value = divmod(word, 1 << bits)
            fields.append(value)
        return cls(*fields)

    def __str__(self) -> str:
        name = OPERATIONS[self.operation]
        if name == "close":
            return "close()"
        if not self.dtype:
            return f"{name} of {self.values} bytes"
        suffix = "_norm" if self.fused else ""
        dtype, exchange = _DTYPE_NAMES[self.dtype - 1], EXCHANGES[self.exchange]
        return f"{name}{suffix} of {self.values} {dtype} values by {exchange}"
