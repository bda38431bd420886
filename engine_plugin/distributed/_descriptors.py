"""File descriptors between the processes of one user on one host, over a Unix socket.

The socket's name is abstract, so there is no path to outgrow or leave behind. Such a name has no
permissions either, so each end checks who the other is.
"""

import os
import secrets
import select
import socket
import struct
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

TIMEOUT_S = 20.0
# One batch is in flight on a connection: the kernel caps a user's total at the open-file limit.
_BATCH = 32
_CREDENTIALS = struct.Struct("=iII")  # pid, uid, gid


@contextmanager
def serving(fds: Sequence[int]) -> Iterator[bytes]:
    """Hand out copies of `fds`, by index, from a thread. Gives the address for `fetched`."""
    address = b"\0tpfuse-" + secrets.token_hex(16).encode()
    stop, stopped = socket.socketpair()
    with stop, stopped, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.settimeout(TIMEOUT_S)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        thread = threading.Thread(
            target=_serve, args=(listener, stopped, fds), name="tpfuse-fds", daemon=True
        )
        thread.start()
        try:
            yield address
        finally:
            stop.send(b"!")
            thread.join()


@contextmanager
def fetched(address: bytes, indices: Sequence[int]) -> Iterator[list[int]]:
    """Copies of those descriptors of the server at `address`, which are closed at exit."""
    with ExitStack() as received:
        fds: list[int] = []
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(TIMEOUT_S)
            try:
                connection.connect(address)
            except ConnectionRefusedError:
                raise ConnectionRefusedError(
                    "cannot reach a peer's descriptor socket: it is gone, or in another network namespace"
                ) from None
            _require_same_user(connection)
            for start in range(0, len(indices), _BATCH):
                fds += _fetch_batch(connection, indices[start : start + _BATCH], received)
        yield fds


def _fetch_batch(connection: socket.socket, indices: Sequence[int], received: ExitStack) -> list[int]:
    connection.send(array("I", indices))
    fds = array("i")
    room = socket.CMSG_SPACE(len(indices) * fds.itemsize)
    for _, _, data in connection.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)[1]:
        fds.frombytes(data)
    for fd in fds:
        received.callback(os.close, fd)
    if len(fds) != len(indices):
        raise ConnectionError(
            f"got {len(fds)} of {len(indices)} descriptors: the peer refused, or too many files are open"
        )
    return list(fds)


def _serve(listener: socket.socket, stopped: socket.socket, fds: Sequence[int]) -> None:
    events = select.poll()
    events.register(listener, select.POLLIN)
    events.register(stopped, select.POLLIN)
    # If accepting fails, closing the listener tells the waiting peers at once.
    with listener, suppress(OSError):
        while stopped.fileno() not in dict(events.poll()):
            connection, _ = listener.accept()
            # A refused or broken client sees its connection close. The others are still served.
            with connection, suppress(OSError, IndexError, ValueError):
                _require_same_user(connection)
                connection.settimeout(TIMEOUT_S)
                while request := connection.recv(4 * _BATCH):
                    socket.send_fds(connection, [b"!"], [fds[index] for index in array("I", request)])


def _require_same_user(connection: socket.socket) -> None:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, uid, _ = _CREDENTIALS.unpack(credentials)
    if uid != os.geteuid():
        raise PermissionError(f"the descriptor socket's peer is user {uid}, and we are user {os.geteuid()}")
