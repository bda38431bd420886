"""Lets a stand-in for a package answer the import of anything below it."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, package: str, make: Callable[[str], Any]) -> None:
        self._prefix = f"{package}."
        self._make = make

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_ours = name.startswith(self._prefix)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return self._make(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def provide_submodules(package: str, make: Callable[[str], Any]) -> None:
    sys.meta_path.append(_Finder(package, make))
