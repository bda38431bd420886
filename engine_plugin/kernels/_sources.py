"""The text of csrc/."""

from functools import cache

from engine_plugin._cache import key_of
from engine_plugin._files import shipped


@cache
def sources() -> dict[str, bytes]:
    """Every file, by the name that an #include gives it."""
    root = shipped("csrc")
    files = sorted(path for path in root.rglob("*") if path.suffix in (".cuh", ".h", ".cpp"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


@cache
def source_hash() -> str:
    return key_of(sources())
