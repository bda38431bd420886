"""The text of csrc/."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from engine_plugin.common._cache import key_of
from engine_plugin.common._files import shipped


@cache
def sources() -> dict[str, bytes]:
    """Every file, by the name that an #include gives it."""
    root = shipped("csrc")
    files = sorted(path for path in _files_under(root) if path.suffix in (".cuh", ".h", ".cpp"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


@cache
def source_hash() -> str:
    return key_of(sources())


def _files_under(folder: Path) -> Iterator[Path]:
    """`Path.rglob` would skip a folder that it cannot open, as when the process has no descriptor left."""
    for path in folder.iterdir():
        yield from _files_under(path) if path.is_dir() else [path]
