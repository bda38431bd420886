"""Stands in for torchvision, which SGLang imports at start-up and a text model never calls."""

from unittest import mock

from _any_submodule import provide_submodules

__path__: list[str] = []
__version__ = "0"

provide_submodules(__name__, lambda name: mock.MagicMock(name=name, __path__=[]))
