"""Makes NCCL go through host memory between ranks on one GPU, as it does between GPUs with no peer access."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from engine_plugin.cli._output import Failure

_IPC_FUNCTION = b"cuIpcGetMemHandle"
NO_VMM = {"NCCL_CUMEM_ENABLE": "0"}  # or NCCL would share device memory without CUDA IPC


@contextmanager
def over_host_memory(library: Path) -> Iterator[Path]:
    """Yields the library for the processes that start in this block. At its end, NCCL's logs must agree.

    NCCL ignores NCCL_P2P_DISABLE between ranks on one GPU. A copy that cannot find CUDA IPC takes its
    shared-memory transport.
    """
    code = library.read_bytes()
    if _IPC_FUNCTION not in code:
        raise ValueError(f"{library} does not look up {_IPC_FUNCTION.decode()}, as a build of NCCL does")
    with tempfile.TemporaryDirectory(prefix="tpfuse-nccl-") as folder:
        copy = Path(folder, "libnccl.so.2")
        copy.write_bytes(code.replace(_IPC_FUNCTION, _IPC_FUNCTION[:-1] + b"_"))
        variables = {**NO_VMM, "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/%p.log"}
        with mock.patch.dict(os.environ, variables):
            yield copy
        logs = "".join(log.read_text(errors="replace") for log in Path(folder).glob("*.log"))
    if "via SHM" not in logs or "via P2P" in logs:
        raise Failure("NCCL's log does not say that it used only shared memory, so its times are no baseline")
