"""How an adapter enters an engine, and how it finds out that it no longer can."""

import functools
import logging
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from engine_plugin._version import __version__


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Make calls of `owner.name` go to `hook(original, ...)`. The owner is a class or one object."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)


def members(owner: str, *names: str) -> tuple[str, ...]:
    """Seams that start alike."""
    return tuple(owner + name for name in names)


def missing_seams(seams: Iterable[str]) -> list[str]:
    """One line for each name of the form "module:attribute.attribute" that cannot be found."""
    problems = []
    for seam in seams:
        try:
            pkgutil.resolve_name(seam)
        except Exception as error:  # importing an engine's module can raise anything
            problems.append(f"{seam} is missing ({type(error).__name__}: {error})")
    return problems


def untested_version(engine: str, version: str, tested: tuple[str, ...]) -> str | None:
    """The warning for a version of an engine that we have not run. A build's local suffix does not count."""
    if version.partition("+")[0] in tested:
        return None
    return f"tpfuse {__version__} is tested with {engine} {', '.join(tested)}, not with {version}"


def refuse_or_warn(message: str, remedy: str, on_incompatible: str, logger: logging.Logger) -> None:
    """Stop start-up, unless the user prefers the engine as it ships. The caller then turns the plugin off."""
    if on_incompatible == "error":
        raise RuntimeError(f'{message}. {remedy}, or set "on_incompatible": "stock" to run without tpfuse.')
    logger.warning("%s. Running without tpfuse.", message)
