"""Registering the inputs of captured graphs, and letting go of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from engine_plugin.memory._symmetric import free_unused
from engine_plugin.runtime._registration import GraphRegistry, Registration


class Registry(Protocol):
    def claim(self, address: int, size: int, allowed: bool, /) -> tuple[int, int] | None:
        """A number for the ranks to compare, and the address of a table row that locates their inputs."""


class CapturedGraphs:
    """What `Communicator.capture` yields: a handle on the graphs that were captured inside it."""

    def __init__(self) -> None:
        self._release: Callable[[], None] = lambda: None

    def release(self) -> None:
        """Collective. Unmap the peers' buffers. Later replays copy their inputs through the workspace."""
        self._release()


class Graphs:
    def __init__(
        self, registry: GraphRegistry | None = None, synchronize: Callable[[], None] = lambda: None
    ) -> None:
        """With no registry, every graph stages its inputs."""
        self.registry, self._synchronize = registry, synchronize
        self.open_registry: Registry | None = None  # set while graph inputs are being registered
        self.counts: Counter[str] = Counter(registered=0, staged=0)
        self._open: CapturedGraphs | None = None
        self._live: list[Registration] = []

    @contextmanager
    def capture(self) -> Iterator[CapturedGraphs]:
        if self._open is not None or self.registry is None:
            yield self._open or CapturedGraphs()
            return
        self.registry.begin()
        captured = self._open = CapturedGraphs()
        self.open_registry = self.registry
        try:
            yield captured
        except BaseException:
            self.registry.abandon()
            raise
        finally:
            self._open = self.open_registry = None
        # A row must not change under a replay that is still running.
        self._synchronize()
        free_unused()
        registration = self.registry.commit()
        self.counts.update(registered=registration.registered, staged=registration.staged)
        self._live.append(registration)
        captured._release = partial(self._release, registration)

    def release_all(self) -> None:
        for registration in list(self._live):
            self._release(registration)

    def close(self) -> None:
        self._live.clear()
        if self.registry is not None:
            self.registry.close()
            self.registry = None

    def _release(self, registration: Registration) -> None:
        if self.registry is not None and registration in self._live:
            self._synchronize()
            self._live.remove(registration)
            self.registry.release(registration)
