"""What the parts of the vLLM adapter share: an engine's options, and this worker's communicator."""

from typing import TYPE_CHECKING, Any

from engine_plugin.engines._options import EngineOptions, parse_options

if TYPE_CHECKING:
    from engine_plugin.communicator import Communicator

KEY = "tpfuse"


def options_of(vllm_config: Any) -> EngineOptions | None:
    """The options under "tpfuse" in `additional_config`, or None if the plugin is off."""
    additional = vllm_config.additional_config
    return parse_options(additional.get(KEY)) if isinstance(additional, dict) else None


def tp_communicator() -> "Communicator | None":
    """The communicator of this worker's tensor-parallel group, or None if the plugin is off or TP is 1."""
    from vllm.distributed import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return None
    return getattr(parallel_state.get_tp_group().device_communicator, KEY, None)
