"""One rank's end of an ordered series of collectives: its device state, its launches and their failures."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from engine_plugin.errors import CollectiveError, CollectiveMismatch, CollectiveTimeout
from engine_plugin.kernels import _abi
from engine_plugin.kernels._runtime import Kernel, Runtime
from engine_plugin.memory._driver import Driver

_BUFFER_ALIGNMENT = 512
_EMPTY_WORD = 0xFFFFFFFF
_CALL_OFFSET = _abi.ADDRESSES.size
_pack_call = _abi.CALL_PARAMS.pack_into


class Launch:
    """One chunk of one shape. It has its own Params, so a call fills in only what changes."""

    def __init__(self, runtime: Runtime, prepared: Any, header: int, fixed_params: bytes) -> None:
        self._launch, self._prepared, self.header = runtime.launch, prepared, header
        self._params = (ctypes.c_char * _abi.PARAMS_BYTES).from_buffer_copy(
            fixed_params.rjust(_abi.PARAMS_BYTES, b"\0")
        )
        self._pointer = ctypes.c_void_p(ctypes.addressof(self._params))
        self._arguments = ctypes.addressof(self._pointer)
        self.addresses = memoryview(self._params).cast("B")[:_CALL_OFFSET].cast("Q")

    def start(
        self,
        scalars: Sequence[float],
        source_rows: int,
        scale_strides: Sequence[int],
        row: tuple[int, int] | None,
    ) -> None:
        """`row` is the number and address of a row of the graph table."""
        tag, table, header = 0, 0, self.header
        if row is not None:
            tag, table, header = row[0] + 1, row[1], header ^ (row[0] % _abi.ROW_NUMBERS + 1)
        # Starred arguments would double the cost of this line.
        (scale, eps, bias), (down, across) = scalars, scale_strides
        _pack_call(
            self._params, _CALL_OFFSET, table, tag, header, scale, eps, bias, source_rows, down, across
        )
        self._launch(self._prepared, self._arguments)


def buffer_bytes(workspace_bytes: int, world: int) -> int:
    """After the control block, a workspace holds two push buffers and two pull buffers of this size."""
    return (workspace_bytes - _abi.control_bytes(world)) // (4 * _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT


def _listed(addresses: list[int]) -> list[int]:
    return [*addresses, *[0] * _abi.LISTED_RANKS][: _abi.LISTED_RANKS]


class Channel:
    def __init__(self, runtime: Runtime, driver: Driver, rank: int, timeout_s: float) -> None:
        self.runtime, self._driver, self._rank = runtime, driver, rank
        self.timeout_s = timeout_s
        self.rank_names: Sequence[int] = range(
            _abi.MAX_RANKS
        )  # in errors, if the group is part of a larger one
        self._params = b""
        self._alarm = 0
        with ExitStack() as owned:
            self._state = driver.allocate(_abi.STATE.size)
            owned.callback(driver.free, self._state)
            host_status, self._device_status = driver.allocate_host_mapped(8 * len(_abi.Status._fields))
            owned.callback(driver.free_host_mapped, host_status)
            self.status = (ctypes.c_uint64 * len(_abi.Status._fields)).from_address(host_status)
            self.attach((), 0)
            self.restart()
            self._owned = owned.pop_all()

    def attach(self, workspaces: Sequence[int], workspace_bytes: int, multicast: int = 0) -> None:
        """Take every rank's workspace, and empty this rank's. No peer may send until that is done."""
        by_rank = list(workspaces)
        rotated = by_rank[self._rank :] + by_rank[: self._rank]
        own, size = (rotated[0], buffer_bytes(workspace_bytes, len(by_rank))) if by_rank else (0, 0)
        addresses = self._state, self._device_status, own, *_listed(by_rank), *_listed(rotated)
        early = self.runtime.dependent_launch
        self.buffers = (
            own + _abi.control_bytes(len(by_rank)),
            size,
        )  # where the four start, and each one's size
        self._params = _abi.CHANNEL_PARAMS.pack(*addresses, size, self._rank, early, multicast)
        if by_rank:
            control_bytes = _abi.control_bytes(len(by_rank))
            self._driver.fill(own, 0, control_bytes)
            self._driver.fill(own + control_bytes, _EMPTY_WORD, 2 * size)

    def restart(self, epoch: int = 0) -> None:
        """Forget every call, count and failure. All ranks must then `attach` again."""
        calls, counts = epoch % 2**31, [0] * (2 * _abi.MAX_STRATEGIES)
        self._driver.write(self._state, _abi.STATE.pack(epoch << _abi.BLOCK_BITS, 0, 0, calls, *counts))
        self.set_timeout(self.timeout_s)
        self.set_alarm(self._alarm)
        ctypes.memset(self.status, 0, ctypes.sizeof(self.status))

    def set_timeout(self, seconds: float) -> None:
        self.timeout_s = seconds
        self._driver.write(self._state + _abi.TIMEOUT_OFFSET, struct.pack("<Q", round(seconds * 1e9)))

    def set_alarm(self, address: int) -> None:
        """A word of device memory that a failing kernel sets to all ones."""
        self._alarm = address
        self._driver.write(self._state + _abi.ALARM_OFFSET, struct.pack("<Q", address))

    def prepare(self, spec: Kernel, grid: int, header: int, chunk: Sequence[int]) -> Launch:
        """`chunk` is Params from `packs` to `strategy`. It is good for the workspaces attached now."""
        return Launch(
            self.runtime,
            self.runtime.prepare(spec, grid),
            header,
            _abi.CHUNK_PARAMS.pack(*chunk) + self._params,
        )

    def counts(self) -> dict[str, tuple[int, int]]:
        """The calls and bytes that each exchange has served, graph replays included."""
        counts = _abi.STATE.unpack(self._driver.read(self._state, _abi.STATE.size))[
            -2 * _abi.MAX_STRATEGIES :
        ]
        return {name: (counts[i], counts[_abi.MAX_STRATEGIES + i]) for i, name in enumerate(_abi.EXCHANGES)}

    def failure(self) -> CollectiveError | None:
        """Reads only host memory."""
        if not self.status[0]:
            return None
        status = _abi.Status(*self.status)
        own, peer = f"rank {self.rank_names[self._rank]}", f"rank {self.rank_names[status.peer]}"
        number, ours = f"call {status.epoch + 1}", _abi.Header.decode(status.own_header)
        if status.failure == _abi.TIMEOUT:
            seconds = status.timeout_ns / 1e9
            return CollectiveTimeout(f"tpfuse: {own} waited {seconds:g} s for {peer} in {number} ({ours})")
        if status.failure == _abi.ELSEWHERE:
            return CollectiveError(
                f"tpfuse: {own} heard in {number} that a rank of another island has failed"
            )
        if status.failure == _abi.OVERLAP:
            return CollectiveError(
                f"tpfuse: on {own}, {number} ({ours}) overlapped another call of the same communicator. "
                "Order its graph replays with its other calls, or give each stream a communicator and max_sms"
            )
        theirs = str(_abi.Header.decode(status.peer_header))
        if theirs == str(ours):
            theirs = "the same with another shape, or from another registered graph"
        return CollectiveMismatch(
            f"tpfuse: the ranks disagree in {number}: {own} called {ours}, but {peer} called {theirs}"
        )

    def take_bad_token(self) -> int | None:
        """A token whose MoE index was out of range, if there was one since the last look."""
        if not (found := self.status[1]):
            return None
        self.status[1] = 0
        return int(found) - 1

    def close(self) -> None:
        # Another thread may be about to read it.
        self.status = type(self.status)()
        self._owned.close()
