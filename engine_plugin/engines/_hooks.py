"""Patches an engine's functions, and checks that each patch point exists with the right parameters."""

import functools
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from engine_plugin._version import __version__


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Make calls of `owner.name` go to `hook(original, ...)`. The owner is a class or one object."""
    setattr(owner, name, hooked(hook, getattr(owner, name)))


def hooked(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return call


def around_until(undo: ExitStack, owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Like `around`, until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    around(owner, name, hook)


def replace_everywhere(function: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap the function "module:name", there and in every module that has imported it, under any name."""
    stock = pkgutil.resolve_name(function)
    ours = wrap(stock)
    for module in list(sys.modules.values()):
        # Not `vars`, which would make a lazily imported module load.
        names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        names.update({name: ours for name, value in list(names.items()) if value is stock})


def members(owner: str, *names: str) -> tuple[str, ...]:
    """The patch points that share a prefix."""
    return tuple(owner + name for name in names)


def missing_patch_points(patch_points: Iterable[str]) -> list[str]:
    """One line for each name that cannot be found, or whose parameters no longer fit our use of it.

    A name has the form "module:attribute.attribute". A function's may end in a list of parameters:

    - `(self, x)`: exactly these. For a function that we replace, where a new parameter would be dropped.
    - `(self, x, eps=, ...)`: we pass `x` by position and `eps` by keyword. Any other must be optional.
    - `(self, x, *args)`: it starts with these. For a wrapper that reads them and passes all the rest on.

    A torch op is held to its schema. None, which engines put in place of an optional function, fits any list.
    """
    problems = []
    for patch_point in patch_points:
        name, has_list, listed = patch_point.removesuffix(")").partition("(")
        try:
            found = pkgutil.resolve_name(name)
            signature = _signature(found) if has_list and found is not None else None
        except Exception as error:  # importing an engine's module can raise anything
            problems.append(f"{name} is missing ({type(error).__name__}: {error})")
            continue
        if signature is not None and not _fits(signature, listed.replace(",", " ").split()):
            problems.append(f"{name} takes ({', '.join(signature.parameters)}), not ({listed})")
    return problems


def _signature(function: Any) -> inspect.Signature:
    from engine_plugin.common._torch import (
        schema_arguments,  # late, since this module loads with the plugin off too
    )

    if (arguments := schema_arguments(function)) is None:
        return inspect.signature(function)
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                each.name,
                parameter.KEYWORD_ONLY if each.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=None if each.has_default_value() else parameter.empty,
            )
            for each in arguments
        ]
    )


def _fits(signature: inspect.Signature, listed: list[str]) -> bool:
    keywords = [word.removesuffix("=") for word in listed if word.endswith("=")]
    positional = [word for word in listed if word.isidentifier()]
    # Another plugin's wrapper may take `*args, **kwargs`, which hides the names that follow.
    named = [
        each.name
        for each in signature.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    bind = signature.bind_partial if "*args" in listed else signature.bind
    try:
        bound = bind(*positional, **dict.fromkeys(keywords)).arguments
    except TypeError:
        return False
    in_order = all(bound[name] == name for name in named if name in bound and name not in keywords)
    allows_more = "..." in listed or "*args" in listed
    return in_order and (allows_more or all(name in bound for name in named))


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
