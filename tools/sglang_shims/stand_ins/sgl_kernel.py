"""Stands in for SGLang's compiled kernels. Any of them can be imported, and none can be called."""

from collections.abc import Callable
from typing import Any, NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"tools/sglang_shims has no {name} for a CPU")

    return missing
