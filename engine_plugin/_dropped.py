"""Freeing the communicators that were dropped without `close`.

A finalizer runs on any thread, between any two lines, and at another time on each rank. So it takes no lock,
waits for a peer only briefly, and leaves what it cannot safely free for the next call of `free_dropped`.
"""

import logging
import os
import threading
import time
import warnings
import weakref
from collections import deque
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from engine_plugin._endpoint import Endpoint

_log = logging.getLogger("tpfuse")

# Ample for a kernel whose peers have all arrived, and too short to matter if one has not.
_WAIT_S = 0.05


class _Dropped(NamedTuple):
    endpoint: Endpoint
    owned: ExitStack
    process: int
    thread: int  # the one that made the communicator


_waiting: deque[_Dropped] = deque()
_needed_by_graphs: list[_Dropped] = []


def free_when_dropped(
    communicator: object, name: str, endpoint: Endpoint, owned: ExitStack
) -> "weakref.finalize[Any, Any]":
    """`owned` closes the endpoint. Detach the result when the communicator is closed."""
    dropped = _Dropped(endpoint, owned, os.getpid(), threading.get_ident())
    finalizer = weakref.finalize(communicator, _finalize, name, dropped)
    finalizer.atexit = False
    return finalizer


def free_dropped() -> None:
    """Free those that are idle. In a graph capture it frees nothing."""
    for _ in range(len(_waiting)):
        try:
            dropped = _waiting.popleft()
        except IndexError:
            return
        try:
            _free(dropped)
        except Exception:
            # Its owner is gone, and the caller may be on its way to a vote.
            _log.exception("tpfuse could not free a communicator that was never closed")


def _finalize(name: str, dropped: _Dropped) -> None:
    if dropped.process != os.getpid():
        return  # in a forked child, all of it is still the parent's
    message = f"tpfuse: the communicator {name!r} was never closed"
    if dropped.endpoint.was_captured:
        # A graph holds bare addresses, and nothing tells when the last one is gone.
        _needed_by_graphs.append(dropped)
        message += ". Its memory is kept until the process ends, since a captured graph may still use it"
    else:
        _waiting.append(dropped)
        # Another thread cannot tell whether the owner is capturing.
        if threading.get_ident() == dropped.thread:
            free_dropped()
    warnings.warn(message, ResourceWarning, stacklevel=1)


def _free(dropped: _Dropped) -> None:
    if dropped.process != os.getpid():
        return
    context = dropped.endpoint.context
    # Entering torch's current stream also puts that stream behind the communicator's last call.
    if context.enter_stream() or not _becomes_idle(context.device):
        _waiting.append(dropped)
        return
    with dropped.owned:
        # The shorter deadline is only for the closing handshake, not for a transfer on another stream.
        dropped.endpoint.synchronize()
        dropped.endpoint.set_timeout(_WAIT_S)


def _becomes_idle(device: torch.device) -> bool:
    deadline = time.monotonic() + _WAIT_S
    while device.type == "cuda" and not torch.cuda.current_stream(device).query():
        if time.monotonic() > deadline:
            return False
        time.sleep(_WAIT_S / 50)
    return True
