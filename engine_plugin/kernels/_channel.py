"""One rank's end of an ordered series of collectives: its device state, its launches and their failures."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from engine_plugin.errors import CollectiveError, CollectiveMismatch, CollectiveTimeout
from engine_plugin.kernels import _abi
from engine_plugin.kernels._kernel import WARP, Kernel, LaunchConfig, Spec, entry_point
from engine_plugin.kernels._runtime import Runtime
from engine_plugin.memory._driver import Driver

_BUFFER_ALIGNMENT = 512
_EMPTY_WORD = 0xFFFFFFFF


class Launch:
    """One chunk of one shape. It keeps its parameters, so a call sets only those of `args` that change."""

    def __init__(
        self, runtime: Runtime, spec: Spec, grid: int, args: ctypes.Structure, comm: _abi.CommParams
    ) -> None:
        params = _abi.params_of(type(args))(args, comm)
        self.args: Any = params.args
        self.comm: _abi.CommParams = params.comm
        self.start = runtime.prepare(spec, grid, params)


class HandshakeSpec(NamedTuple):
    world: int

    def kernel(self) -> Kernel:
        return entry_point(
            "tpfuse_handshake",
            ("handshake",),
            "handshake<Spec>",
            "CommParams",
            self.world,
            LaunchConfig(WARP, 1),
            {},
        )


def buffer_bytes(workspace_bytes: int, world: int) -> int:
    """After the control block, a workspace holds two push buffers and two pull buffers of this size."""
    return (workspace_bytes - _abi.control_bytes(world)) // (4 * _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT


class Channel:
    def __init__(self, runtime: Runtime, driver: Driver, rank: int, timeout_s: float) -> None:
        self.runtime, self._driver, self._rank = runtime, driver, rank
        self.timeout_s = timeout_s
        self.rank_names: Sequence[int] = range(
            _abi.MAX_RANKS
        )  # in errors, if the group is part of a larger one
        self._alarm = 0
        with ExitStack() as owned:
            self._state = driver.allocate(ctypes.sizeof(_abi.State))
            owned.callback(driver.free, self._state)
            host_status, self._device_status = driver.allocate_host_mapped(ctypes.sizeof(_abi.Status))
            owned.callback(driver.free_host_mapped, host_status)
            self.status = _abi.Status.from_address(host_status)
            self.attach((), 0)
            self.restart()
            self._owned = owned.pop_all()

    def attach(self, workspaces: Sequence[int], workspace_bytes: int, multicast: int = 0) -> None:
        """Take every rank's workspace, and empty this rank's. No peer may send until that is done."""
        by_rank = list(workspaces)
        rotated = by_rank[self._rank :] + by_rank[: self._rank]
        own, size = (rotated[0], buffer_bytes(workspace_bytes, len(by_rank))) if by_rank else (0, 0)
        self.buffers = own + _abi.control_bytes(len(by_rank)), size  # where the four start, and their size
        self._comm = _abi.CommParams(
            dependent_launch=self.runtime.dependent_launch,
            state=self._state,
            status=self._device_status,
            own_workspace=own,
            workspaces=tuple(by_rank[: _abi.LISTED_RANKS]),
            rotated=tuple(rotated[: _abi.LISTED_RANKS]),
            buffer_bytes=size,
            rank=self._rank,
            multicast=multicast,
        )
        if by_rank:
            control_bytes = _abi.control_bytes(len(by_rank))
            self._driver.fill(own, 0, control_bytes)
            self._driver.fill(own + control_bytes, _EMPTY_WORD, 2 * size)

    def restart(self, epoch: int = 0) -> None:
        """Forget every call, count and failure. All ranks must then `attach` again."""
        self._driver.write(
            self._state, bytes(_abi.State(progress=epoch << _abi.BLOCK_BITS, started=epoch % 2**31))
        )
        self.set_timeout(self.timeout_s)
        self.set_alarm(self._alarm)
        ctypes.memset(ctypes.addressof(self.status), 0, ctypes.sizeof(self.status))

    def set_timeout(self, seconds: float) -> None:
        self.timeout_s = seconds
        self._driver.write(
            self._state + _abi.State.timeout_ns.offset, struct.pack("<Q", round(seconds * 1e9))
        )

    def set_alarm(self, address: int) -> None:
        """A word of device memory that a failing kernel sets to all ones."""
        self._alarm = address
        self._driver.write(self._state + _abi.State.alarm.offset, struct.pack("<Q", address))

    def prepare(
        self, spec: Spec, grid: int, args: ctypes.Structure, header: _abi.Header, counted_bytes: int = 0
    ) -> Launch:
        """It is good for the workspaces attached now."""
        launch = Launch(self.runtime, spec, grid, args, self._comm)
        comm = launch.comm
        comm.header, comm.strategy, comm.counted_bytes = header.encode(), header.exchange, counted_bytes
        return launch

    def handshake(self, world: int, closing: bool) -> Launch:
        """It exchanges headers with every peer, and nothing else."""
        header = _abi.Header(0, 0, 0, 1, 0, _abi.OPERATIONS.index("close" if closing else "handshake"))
        self.runtime.enter_stream()
        return self.prepare(HandshakeSpec(world), 1, _abi.NoArgs(), header)

    def counts(self) -> dict[str, tuple[int, int]]:
        """The calls and bytes that each exchange has served, graph replays included."""
        state = _abi.State.from_buffer_copy(self._driver.read(self._state, ctypes.sizeof(_abi.State)))
        return dict(zip(_abi.EXCHANGES, zip(state.calls, state.bytes, strict=True), strict=False))

    def failure(self) -> CollectiveError | None:
        """Reads only host memory."""
        if not self.status.failure:
            return None
        status = _abi.Status.from_buffer_copy(self.status)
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
        if not (found := self.status.bad_token):
            return None
        self.status.bad_token = 0
        return int(found) - 1

    def close(self) -> None:
        # Another thread may be about to read it.
        self.status = type(self.status)()
        self._owned.close()
