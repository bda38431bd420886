"""Child processes that report back, and that never outlive the command, however it ends."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from engine_plugin.cli._output import Failure
from engine_plugin.errors import SetupError


class _Crash(NamedTuple):
    cause: str
    summary: str


class Crashed(Failure):
    """A child raised an exception. The message has its traceback, and `summary` only what it said."""

    def __init__(self, name: str, crash: _Crash) -> None:
        super().__init__(f"{name} failed:\n{crash.cause}")
        self.summary = f"{name} failed: {crash.summary}"


class _Finished:
    pass


class Child:
    """Runs `work(connection)` in a session of its own, so that one signal also ends all that it starts."""

    def __init__(
        self,
        name: str,
        work: Callable[[Connection], None],
        start_method: str,
        environment: Mapping[str, str],
        log: Path | None = None,
    ) -> None:
        self.name = name
        self.finished = False
        self.connection, theirs = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context(start_method)
        self._process = context.Process(target=_run, args=(work, theirs, {**os.environ, **environment}, log))
        self._process.start()
        theirs.close()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # It has no group of its own while it starts.
            self._process.join()
            self._process = None

    @property
    def sentinel(self) -> int:
        return int(self._process.sentinel)

    def print_stacks(self) -> None:
        os.kill(self._process.pid, signal.SIGUSR1)
        self._process.join(0.2)

    def receive(self) -> Iterator[Any]:
        """Yield the next message, if it is one of the work's own. The child must be ready to read or dead."""
        try:
            if not self.connection.poll():
                raise EOFError
            message = self.connection.recv()
        except (EOFError, ConnectionResetError):
            self._process.join(5)
            code = self._process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise Failure(f"{self.name} {how}") from None
        if isinstance(message, _Crash):
            raise Crashed(self.name, message)
        if isinstance(message, _Finished):
            self.finished = True
        else:
            yield message


def messages(children: Sequence[Child], silence_s: float) -> Iterator[Any]:
    """Yield what the children send until all have finished. A crash or silence raises `Failure`."""
    while running := [child for child in children if not child.finished]:
        ready = wait([end for child in running for end in (child.connection, child.sentinel)], silence_s)
        if not ready:
            for child in running:
                child.print_stacks()
            raise Failure(f"no progress from {', '.join(child.name for child in running)} in {silence_s:g} s")
        # Read dead children first, since the others' errors follow from theirs.
        for child in sorted(running, key=lambda child: child.sentinel not in ready):
            if child.connection in ready or child.sentinel in ready:
                yield from child.receive()


def _run(
    work: Callable[[Connection], None], connection: Connection, environment: dict[str, str], log: Path | None
) -> None:
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()  # A fork server still has the variables that it started with.
    os.environ.update(environment)
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(descriptor, 2)
    os.dup2(2, 1)  # Standard output is for the report alone.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        work(connection)
    except Exception as error:
        cause = str(error) if isinstance(error, SetupError) else traceback.format_exc().rstrip()
        connection.send(_Crash(cause, _summary(error)))
        # Stay until the parent has read that, or the peers would fail on our exit and hide the cause.
        threading.Event().wait()
    connection.send(_Finished())
    threading.Event().wait()


def _summary(error: BaseException) -> str:
    """The error and its root cause, which libraries tend to wrap in a vaguer error."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    return "; caused by ".join(f"{type(each).__name__}: {each}" for each in dict.fromkeys([error, root]))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
