"""Makes cache-dit's Ulysses context parallelism use `engine_plugin.ulysses`; see docs/ulysses.md."""

import importlib.metadata
import logging
from contextlib import ExitStack

import torch

from engine_plugin.config import Config
from engine_plugin.engines._hooks import missing_patch_points, untested_version
from engine_plugin.engines.cache_dit import _groups, _patches

__all__ = ["check", "disable", "enable"]

_TESTED = ("1.5.3",)

_log = logging.getLogger("tpfuse")
_undo = ExitStack()


def enable(config: Config | None = None, *, lengths_repeat: bool = False) -> None:
    """Call it on every rank. The next forward pass makes a communicator for each set of ranks.

    Whatever torch.compile has compiled so far is compiled again at its next call.

    Args:
        lengths_repeat: A promise, for the modes that allow uneven lengths: whenever one rank's shard has a
            shape that it had before, so does every rank's, as at that time. Lengths are then exchanged once
            for each shape, not in every attention. Breaking it is an error.
    """
    if not isinstance(config, Config | None):
        raise TypeError(f"config must be a Config, not {type(config).__name__}")
    if not isinstance(lengths_repeat, bool):
        raise TypeError(f"lengths_repeat must be True or False, not {lengths_repeat!r}")
    if _groups.active is not None:
        raise RuntimeError("tpfuse is already enabled in cache-dit; call disable() first")
    if problems := missing_patch_points(_patches.CACHE_DIT_PATCH_POINTS):
        raise RuntimeError(f"tpfuse needs cache-dit 1.5 (pip install 'cache-dit>=1.5,<1.6'): {problems[0]}")
    if warning := untested_version("cache-dit", importlib.metadata.version("cache_dit"), _TESTED):
        _log.warning("%s", warning)
    _undo.enter_context(_groups.Groups(config or Config(), lengths_repeat))
    _patches.patch_cache_dit(_undo)
    if problems := missing_patch_points(_patches.DIFFUSERS_PATCH_POINTS):
        _log.warning(
            "tpfuse leaves the all-to-all of attention backends that only diffusers has, such as "
            "_native_flash, to diffusers: %s",
            problems[0],
        )
    else:
        _patches.patch_diffusers(_undo)
    # Compiled code does not notice that a method which it inlined has been replaced.
    torch.compiler.reset()
    _undo.callback(torch.compiler.reset)


def check() -> None:
    """Wait for the GPU, and raise `CollectiveError` if any transfer so far has failed.

    It warns, once, if there has been no transfer.
    """
    if _groups.active is not None:
        _groups.active.check()


def disable() -> None:
    """Give cache-dit its own all-to-all back, and close the communicators. Call it on every rank."""
    _undo.close()
