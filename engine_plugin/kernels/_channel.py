"""One rank's end of an ordered series of collectives: its device state, its launches and their failures."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from engine_plugin.errors import CollectiveError, CollectiveMismatch, CollectiveTimeout
from engine_plugin.kernels import _abi
from engine_plugin.kernels._runtime import Runtime
from engine_plugin.memory._driver import Driver

_BUFFER_ALIGNMENT = 512
_EMPTY_WORD = 0xFFFFFFFF


class Launch(NamedTuple):
    """One kernel launch for one chunk of one shape; all but the call's tensors and scalars."""

    prepared: Any
    header: int
    chunk: tuple[int, int, int, int, int, int]  # Params, from `packs` to `strategy`


def buffer_bytes(workspace_bytes: int) -> int:
    """After the control block, a workspace holds two push buffers and two pull buffers of this size."""
    return (workspace_bytes - _abi.CONTROL_BYTES) // (4 * _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT


class Channel:
    def __init__(self, runtime: Runtime, driver: Driver, rank: int, timeout_s: float) -> None:
        self.runtime, self._driver, self._rank = runtime, driver, rank
        self.timeout_s = timeout_s
        self._workspace = self._buffer_bytes = 0
        with ExitStack() as owned:
            self._state = driver.allocate(_abi.STATE.size)
            owned.callback(driver.free, self._state)
            host_status, self._device_status = driver.allocate_host_mapped(8 * len(_abi.Status._fields))
            owned.callback(driver.free_host_mapped, host_status)
            self._status = (ctypes.c_uint64 * len(_abi.Status._fields)).from_address(host_status)
            self._params = ctypes.create_string_buffer(_abi.CALL_PARAMS.size + _abi.CHANNEL_PARAMS.size)
            self._params_address = ctypes.addressof(self._params)
            self.attach((), 0)
            self.restart()
            self._owned = owned.pop_all()

    def attach(self, workspaces: Sequence[int], workspace_bytes: int) -> None:
        """Take every rank's workspace, and empty this rank's. No peer may send until that is done."""
        by_rank = list(workspaces)
        rotated = by_rank[self._rank :] + by_rank[: self._rank]
        unused = [0] * (_abi.MAX_RANKS - len(by_rank))
        self._workspace = rotated[0] if by_rank else 0
        self._buffer_bytes = buffer_bytes(workspace_bytes) if by_rank else 0
        addresses = self._state, self._device_status, self._workspace, *by_rank, *unused, *rotated, *unused
        _abi.CHANNEL_PARAMS.pack_into(
            self._params, _abi.CALL_PARAMS.size, *addresses, self._buffer_bytes, self._rank
        )
        if by_rank:
            self._driver.fill(self._workspace, 0, _abi.CONTROL_BYTES)
            self._driver.fill(self._workspace + _abi.CONTROL_BYTES, _EMPTY_WORD, 2 * self._buffer_bytes)

    def restart(self, epoch: int = 0) -> None:
        """Forget every call, count and failure. All ranks must then `attach` again."""
        calls, counts = epoch % 2**31, [0] * (2 * _abi.MAX_STRATEGIES)
        self._driver.write(self._state, _abi.STATE.pack(epoch << _abi.BLOCK_BITS, 0, 0, calls, *counts))
        self.set_timeout(self.timeout_s)
        ctypes.memset(self._status, 0, ctypes.sizeof(self._status))

    def set_timeout(self, seconds: float) -> None:
        self.timeout_s = seconds
        self._driver.write(self._state + _abi.TIMEOUT_OFFSET, struct.pack("<Q", round(seconds * 1e9)))

    def launch(
        self,
        launches: Sequence[Launch],
        addresses: Sequence[int],
        scalars: Sequence[float],
        row: tuple[int, int] | None = None,
    ) -> None:
        """`addresses` and `scalars` are in the order of Params. `row` is a table row's number and address."""
        row_number, row_address = row or (-1, 0)
        for prepared, header, chunk in launches:
            _abi.CALL_PARAMS.pack_into(
                self._params, 0, *addresses, row_address, header ^ (row_number + 1), *scalars, *chunk
            )
            self.runtime.launch(prepared, self._params_address)

    def counts(self) -> dict[str, tuple[int, int]]:
        """The calls and bytes that each exchange has served, graph replays included."""
        counts = _abi.STATE.unpack(self._driver.read(self._state, _abi.STATE.size))[
            -2 * _abi.MAX_STRATEGIES :
        ]
        return {name: (counts[i], counts[_abi.MAX_STRATEGIES + i]) for i, name in enumerate(_abi.EXCHANGES)}

    def failure(self) -> CollectiveError | None:
        """Reads only host memory."""
        if not self._status[0]:
            return None
        status = _abi.Status(*self._status)
        own, peer = f"rank {self._rank}", f"rank {status.peer}"
        number, ours = f"call {status.epoch + 1}", _abi.Header.decode(status.own_header)
        if status.failure == _abi.TIMEOUT:
            seconds = status.timeout_ns / 1e9
            return CollectiveTimeout(f"tpfuse: {own} waited {seconds:g} s for {peer} in {number} ({ours})")
        if status.failure == _abi.OVERLAP:
            return CollectiveError(
                f"tpfuse: on {own}, {number} ({ours}) overlapped another call of the same communicator. "
                "Order its graph replays with its other calls, or give each stream a communicator"
            )
        theirs = str(_abi.Header.decode(status.peer_header))
        if theirs == str(ours):
            theirs = "the same with another shape, or from another registered graph"
        return CollectiveMismatch(
            f"tpfuse: the ranks disagree in {number}: {own} called {ours}, but {peer} called {theirs}"
        )

    def take_bad_token(self) -> int | None:
        """A token whose MoE index was out of range, if there was one since the last look."""
        if not (found := self._status[1]):
            return None
        self._status[1] = 0
        return int(found) - 1

    def close(self) -> None:
        # Another thread may be about to read it.
        self._status = type(self._status)()
        self._owned.close()
