"""Hooks a function of SGLang's that its callers import by name."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from engine_plugin.engines._hooks import hooked, replace_everywhere

_hooked: set[str] = set()


def around_everywhere(home: ModuleType, name: str, hook: Callable[..., Any]) -> None:
    """Like `around`, in each module that has imported the function. Only the first call hooks."""
    if (function := f"{home.__name__}:{name}") not in _hooked and getattr(home, name) is not None:
        _hooked.add(function)
        replace_everywhere(function, partial(hooked, hook))
