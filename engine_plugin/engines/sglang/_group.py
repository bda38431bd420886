"""Routes the calls of one of SGLang's groups to a `Communicator`. SGLang's communicators are unchanged."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import sglang
import torch

from engine_plugin.communicator import Communicator
from engine_plugin.config import Config
from engine_plugin.engines._hooks import around
from engine_plugin.engines.sglang._state import KEY
from engine_plugin.runtime._backend import Backend

_PATHS = ("ca_comm", "pcie_ipc_comm", "pymscclpp_comm", "torch_symm_mem_comm", "pynccl_comm")


class StockBackend(Backend):
    """SGLang's own allreduce. Create this before patching the group: it saves `graph_capture`."""

    def __init__(self, group: Any) -> None:
        super().__init__(group.device_group)
        self._stock = group
        self._stock_capture = group.graph_capture
        self.capturable = self.capturable or group.get_available_pynccl_comm() is not None

    def identity(self) -> object:
        paths = {name: type(getattr(self._stock, name, None)).__qualname__ for name in _PATHS}
        switches = sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith("NCCL_") or (name.startswith("SGLANG_") and "REDUCE" in name)
        )
        return sglang.__version__, paths, switches

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        # The public `all_reduce` may sum in place. These are what it calls under torch.compile.
        stock = self._stock
        total: torch.Tensor = (
            stock._flashinfer_allreduce(x)
            if stock._can_use_flashinfer_allreduce(x)
            else stock._all_reduce_out_place(x, "auto")
        )
        return total

    def capture(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._stock_capture(stream=torch.cuda.current_stream())
        return context


def hook_group(group: Any, config: Config, cleanups: contextlib.ExitStack) -> Communicator:
    """Collective. `cleanups` runs when SGLang destroys the group, and closes the communicator."""
    communicator = Communicator(
        group.cpu_group, group.device, config, name=group.unique_name, _backend=StockBackend(group)
    )
    cleanups.callback(communicator.close)
    stock_all_reduce, device = group.all_reduce, communicator.device

    def all_reduce(input_: torch.Tensor) -> torch.Tensor:
        # SGLang lets a GPU's group sum a tensor that is on the host.
        return communicator.all_reduce(input_) if input_.device == device else stock_all_reduce(input_)

    @contextlib.contextmanager
    def capture(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        with communicator.capture(), original(*args, **kwargs) as context:
            yield context

    def destroy(original: Callable[[], None]) -> None:
        cleanups.close()
        original()

    setattr(group, KEY, communicator)
    group.all_reduce = all_reduce
    around(group, "graph_capture", capture)
    around(group, "destroy", destroy)
    return communicator
