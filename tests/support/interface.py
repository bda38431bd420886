"""The public interface as plain data. tests/released/interface.json is what this gave for the release."""

import importlib
import inspect

import torch
import typer.main

from engine_plugin import Config
from engine_plugin.cli._app import app

MODULES = ("", ".reference", ".ulysses", ".engines.vllm", ".engines.sglang", ".engines.cache_dit")


def names():
    """Each public name, with its parameters if it is a function or a class of ours."""
    found = {}
    for module in map(importlib.import_module, (f"engine_plugin{suffix}" for suffix in MODULES)):
        own = (name for name, value in vars(module).items() if _home(value) == module.__name__)
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith(("_", "model_")):
                    found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member))
    return found


def op_schemas():
    importlib.import_module("engine_plugin.communicator")
    return sorted(str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("tpfuse::"))


def options():
    return Config().model_dump(mode="json")


def commands():
    root = typer.main.get_command(app)
    return {
        name: [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
        for name, command in {"tpfuse": root, **root.commands}.items()
    }


def _home(value):
    return getattr(value, "__module__", None)


def _parameters(value):
    if not callable(value) or value is Config or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    return [
        f"{'*' * (each.kind == each.KEYWORD_ONLY)}{each.replace(annotation=each.empty)}"
        for each in inspect.signature(value).parameters.values()
        if not each.name.startswith("_")
    ]
