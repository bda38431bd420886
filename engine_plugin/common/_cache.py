"""A folder of things that are slow to make: compiled kernels and tuned plans."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import filelock

_log = logging.getLogger("tpfuse")

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# A process that holds a lock for longer has been stopped; making the entry twice does no harm.
_LOCK_SECONDS = 60


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class Cache:
    """Safe for many processes at once. A cache that is damaged or out of reach only costs time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._warned = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            # Whoever can write here chooses the code that we run.
            if status.st_uid != os.getuid() or status.st_mode & 0o022:
                raise PermissionError("other users can write to it")
            self._usable = True
        except OSError as error:
            self._usable = False
            self._warn(error)

    def read(self, name: str) -> bytes | None:
        try:
            stored = (self._folder / name).read_bytes() if self._usable else b""
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def write(self, name: str, content: bytes) -> None:
        """A reader that finds half of it sees a bad checksum, and so no entry."""
        try:
            if self._usable:
                (self._folder / name).write_bytes(hashlib.sha256(content).digest() + content)
        except OSError as error:
            self._warn(error)

    def read_or_make(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Of the processes that want a missing entry, one makes it and the others wait."""
        if (content := self.read(name)) is not None:
            return content
        with ExitStack() as lock:
            try:
                if self._usable:
                    lock.enter_context(filelock.FileLock(self._folder / f"{name}.lock", _LOCK_SECONDS))
            except OSError as error:
                self._warn(error)
            if (content := self.read(name)) is None:
                content = make()
                self.write(name, content)
            return content

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "tpfuse cannot use its cache %s, so each start is a cold one: %s", self._folder, error
            )
