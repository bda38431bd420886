"""The vLLM plugin. Turn it on with `--additional-config '{"tpfuse": true}'`."""

from typing import Any

__all__ = ["register", "worker_stats"]


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""


def worker_stats(worker: Any) -> dict[str, Any] | None:
    """A worker's `Communicator.stats()`, or None if it has none. Pass this function to `LLM.collective_rpc`."""
    from engine_plugin.engines.vllm._state import tp_communicator

    communicator = tp_communicator()
    return None if communicator is None else communicator.stats()
