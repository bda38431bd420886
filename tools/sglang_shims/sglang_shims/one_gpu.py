"""Puts every rank on GPU 0. The ranks run at the same time only under an MPS daemon."""

from typing import Any

import msgspec
import sgl_kernel
import torch
from sglang.srt.distributed import bootstrap
from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator
from sglang.srt.distributed.device_communicators.triton_symm_mem_ag import MultimemAllGatherer
from sglang.srt.entrypoints import engine
from sglang.srt.managers import data_parallel_controller
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables.user_defined import UserDefinedClassVariable


def apply() -> None:
    engine.compute_local_gpu_id = data_parallel_controller.local_worker_gpu_id = lambda *_, **__: 0
    MultimemAllGatherer._create_state = lambda *_, **__: None  # multicast needs one GPU per rank
    _do_without_torchs_nccl()
    if torch.__version__ < "2.13":
        _break_graphs_at_structs()
    if getattr(sgl_kernel, "IS_STAND_IN", False):
        from . import no_kernels

        no_kernels.apply()


def _do_without_torchs_nccl() -> None:
    """It may refuse two ranks on one device. SGLang loads its own for graphs, and now uses it always."""
    bootstrap._resolve_backend = lambda device: "gloo"
    connect = PyNcclCommunicator.__init__

    def connect_and_enable(communicator: Any, *args: Any, **kwargs: Any) -> None:
        connect(communicator, *args, **kwargs)
        communicator.disabled = not communicator.available

    PyNcclCommunicator.__init__ = connect_and_enable


def _break_graphs_at_structs() -> None:
    """As torch 2.13 does. An older Dynamo crashes when traced code makes a msgspec struct."""
    trace_call = UserDefinedClassVariable.call_function

    def call_function(variable: Any, *args: Any, **kwargs: Any) -> Any:
        if issubclass(variable.value, msgspec.Struct):
            unimplemented(gb_type="msgspec struct", context=str(variable), explanation="", hints=[])
        return trace_call(variable, *args, **kwargs)

    UserDefinedClassVariable.call_function = call_function
