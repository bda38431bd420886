"""Checks that an engine's allreduce reaches our communicator."""

from typing import Any

import torch

from engine_plugin.communicator import Communicator


def require_reached(group: Any, communicator: Communicator, engine: str) -> None:
    """Collective. Makes one call through the engine's group, which the communicator must count."""
    before = communicator.stats()["operations"]
    group.all_reduce(torch.zeros(8, device=group.device))
    if communicator.stats()["operations"] == before:
        raise RuntimeError(
            f"tpfuse is on, but {engine}'s tensor-parallel allreduce does not reach it. "
            "Another plugin has probably replaced that call; "
            f"{engine.upper()}_PLUGINS lists the ones to load."
        )
