"""Puts every rank on GPU 0. The ranks run at the same time only under an MPS daemon."""

import inspect
from typing import Any

import torch
from torch.fx.passes import split_module
from vllm.platforms import current_platform


def adjust(arguments: Any) -> None:
    arguments.attention_backend = "TRITON_ATTN"
    # FlashInfer's workspace cannot be set up between ranks on one device.
    arguments.compilation_config.pass_config.fuse_allreduce_rms = False


def apply() -> None:
    platform = type(current_platform)
    # The NCCL inside torch may refuse two ranks on one device. vLLM's own allreduce loads NCCL by itself.
    platform.dist_backend = "gloo"
    # Gloo cannot send a CUDA tensor, so pipeline stages must use vLLM's copy-engine transport.
    platform.is_fully_connected = staticmethod(lambda physical_device_ids: True)
    update_config = platform.check_and_update_config

    def assign_first_gpu(vllm_config: Any) -> None:
        update_config(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.assigned_physical_gpu_ids is None:
            first_gpu = platform.visible_device_id_to_physical_device_id(0)
            parallel.assigned_physical_gpu_ids = [first_gpu] * parallel.world_size_across_dp

    platform.check_and_update_config = staticmethod(assign_first_gpu)
    _sample_without_a_cooperative_launch()
    _accept_torch_2_11()


def _sample_without_a_cooperative_launch() -> None:
    """vLLM 0.36 sizes its top-k kernel for a whole GPU, which a rank does not have here."""
    from vllm.v1.sample.ops import topk_topp_triton

    if hasattr(topk_topp_triton, "_supported_device"):
        topk_topp_triton._supported_device = lambda: False


def _accept_torch_2_11() -> None:
    """vLLM pins a newer torch, and uses two things that 2.11 lacks."""
    if not hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = lambda: None
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:

        def split_without_tuple_return(*args: Any, **kwargs: Any) -> Any:
            kwargs.pop("tuple_return", None)
            return split(*args, **kwargs)

        split_module.split_module = split_without_tuple_return
