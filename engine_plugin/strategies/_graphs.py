"""Registering the inputs of captured graphs, and letting go of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from engine_plugin.memory._registration import GraphRegistry, Registration
from engine_plugin.memory._symmetric import free_unused
from engine_plugin.strategies._dispatcher import Dispatcher


class CapturedGraphs:
    """What `Communicator.capture` yields: a handle on the graphs that were captured inside it."""

    def __init__(self) -> None:
        self._release: Callable[[], None] = lambda: None

    def release(self) -> None:
        """Collective. Unmap the peers' buffers. If the graphs are replayed after all, they stage."""
        self._release()


class Graphs:
    def __init__(self, dispatcher: Dispatcher, registry: GraphRegistry | None) -> None:
        """With no registry, every graph stages its inputs."""
        self._dispatcher, self.registry = dispatcher, registry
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
        self._dispatcher.registry = self.registry
        try:
            yield captured
        except BaseException:
            self.registry.abandon()
            raise
        finally:
            self._open = self._dispatcher.registry = None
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

    def _synchronize(self) -> None:
        assert self._dispatcher.launcher is not None
        self._dispatcher.launcher.channel.runtime.synchronize()
