"""Loading and launching kernels: the part of the driver boundary that runs code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, cast

import torch

from engine_plugin._cache import Cache, key_of
from engine_plugin.kernels._sources import source_hash
from engine_plugin.memory._driver import Driver

_COMPILER_THREADS = 4


class Block(Protocol):
    @property
    def block(self) -> int:
        """Its threads."""

    @property
    def blocks_per_sm(self) -> int: ...


class Kernel(Protocol):
    """What names one compiled kernel. It must be hashable, and its one argument is a Params."""

    @property
    def name(self) -> str: ...

    @property
    def launch_config(self) -> Block: ...

    @property
    def cluster(self) -> int: ...

    def code(self) -> str: ...


class Runtime(ABC):
    # On a GPU, loading a kernel can block behind one that waits for a peer, so all are loaded ahead.
    loads_ahead = True
    dependent_launch = True
    was_captured = False  # whether `enter_stream` has ever met a capture

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._functions: dict[Kernel, Any] = {}

    @property
    def identity(self) -> str:
        """Changes with the kernels' source and with the compiler."""
        return key_of(source_hash(), self._compiler())

    def load(self, specs: Sequence[Kernel]) -> None:
        """Compile, or find in the cache, and load whichever of these are not loaded yet."""
        missing = [spec for spec in dict.fromkeys(specs) if spec not in self._functions]
        with ThreadPoolExecutor(_COMPILER_THREADS) as pool:
            for spec, binary in zip(missing, pool.map(self._binary, missing), strict=True):
                self._functions[spec] = self._load(spec, binary)

    def prepare(self, spec: Kernel, grid: int) -> Any:
        """What `launch` takes."""
        if spec not in self._functions:
            self.load([spec])
        return self._prepare(self._functions[spec], spec, grid)

    def _binary(self, spec: Kernel) -> bytes:
        code = spec.code()
        name = f"{spec.name}-{key_of(self.identity, code)}"
        return self._cache.read_or_make(name, lambda: self._compile(code))

    @abstractmethod
    def _compiler(self) -> object:
        """All besides the source that decides what the binary is."""

    @abstractmethod
    def _compile(self, code: str) -> bytes: ...

    @abstractmethod
    def _load(self, spec: Kernel, binary: bytes) -> Any: ...

    @abstractmethod
    def _prepare(self, function: Any, spec: Kernel, grid: int) -> Any: ...

    @abstractmethod
    def enter_stream(self) -> bool:
        """Take torch's current stream for the next launches, after all earlier ones. Is it capturing?"""

    @abstractmethod
    def launch(self, prepared: Any, arguments: int) -> None:
        """`arguments` is the address of the address of the Params, as the driver takes it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the whole device, since a graph may have been replayed on any stream."""

    @abstractmethod
    def close(self) -> None: ...


def open_runtime(cache: Cache, driver: Driver, device: torch.device, dependent_launch: bool) -> Runtime:
    if device.type == "cpu":
        from engine_plugin.kernels._emulator import EmulatedRuntime

        return EmulatedRuntime(cache)
    from engine_plugin.kernels._cuda import CudaRuntime

    return CudaRuntime(cache, cast(Any, driver), device.index, dependent_launch)
