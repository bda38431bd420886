"""Graph capture that reads the same on a GPU and on the emulator."""

from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine_plugin.emulator._runtime import EmulatedRuntime

_graphs = WeakSet()


@contextmanager
def graph(ctx):
    """Yields an object whose `replay` repeats what the block did."""
    if ctx.emulate:
        with _HostGraph() as recorded:
            yield recorded
        return
    # Destroying a graph, as rebinding its name would, invalidates a capture that is under way.
    earlier = list(_graphs)
    _graphs.add(captured := torch.cuda.CUDAGraph())
    captured.capture_begin(capture_error_mode="thread_local")
    try:
        yield captured
    finally:
        captured.capture_end()
        earlier.clear()


class _HostGraph(TorchDispatchMode):
    """Records the emulator's launches and torch's operations, and keeps their tensors alive."""

    def __enter__(self):
        self._steps = EmulatedRuntime.recording = []
        return super().__enter__()

    def __exit__(self, *exception):
        EmulatedRuntime.recording = None
        return super().__exit__(*exception)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        if op._schema.is_mutable:
            self._steps.append(lambda: op(*args, **kwargs or {}))
            return (kwargs or {}).get("out", args[0])
        outputs = op(*args, **kwargs or {})

        def repeat():
            if not op.is_view and "empty" not in op.name():
                for old, new in zip(
                    tree_leaves(outputs), tree_leaves(op(*args, **kwargs or {})), strict=True
                ):
                    old.copy_(new)

        self._steps.append(repeat)
        return outputs

    def replay(self):
        for step in self._steps:
            step()
