"""Stands in for torchvision, which SGLang imports at start-up and a text model never calls."""

import importlib.machinery
import sys
from typing import Any
from unittest import mock

__path__: list[str] = []
__version__ = "0"


class _Submodules:
    @classmethod
    def find_spec(cls, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_ours = name.startswith(f"{__name__}.")
        return importlib.machinery.ModuleSpec(name, cls, is_package=True) if is_ours else None

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(name=spec.name, __path__=[])

    @staticmethod
    def exec_module(module: Any) -> None:
        pass


sys.meta_path.append(_Submodules)
