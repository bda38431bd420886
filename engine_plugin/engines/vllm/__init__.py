"""The vLLM plugin. Turn it on with `--additional-config '{"tpfuse": true}'`."""

from typing import Any

__all__ = ["register", "worker_stats"]


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from engine_plugin.engines.vllm import _entry

    _entry.install()


def worker_stats(worker: Any) -> dict[str, Any] | None:
    """For `LLM.collective_rpc`: a worker's `Communicator.stats()`, or None if it has no communicator.

    After warm-up, the key "fusion" tells how many allreduces are fused, and why the rest are not.
    """
    from engine_plugin.engines.vllm._state import tp_stats

    return tp_stats()
