"""Several ranks on one GPU: MPS lets them run at the same time, and a green context keeps them apart."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver

MPS_CONTROL = "nvidia-cuda-mps-control"
SM_GRANULARITY = 8

# Waits for its input to end, which no way of dying can prevent, SIGKILL included.
_JANITOR = f'read -r _; echo "quit -t 5" | timeout 20 {MPS_CONTROL}; rm -rf "$0"'


@contextlib.contextmanager
def mps_daemon() -> Iterator[None]:
    """Serve the processes started inside this block by a private MPS daemon, unless one is set already."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        yield
        return
    folder = Path(tempfile.mkdtemp(prefix="tpfuse-mps-"))
    folders = {"CUDA_MPS_PIPE_DIRECTORY": str(folder / "pipe"), "CUDA_MPS_LOG_DIRECTORY": str(folder / "log")}
    for path in folders.values():
        os.mkdir(path)
    outer = {name: os.environ[name] for name in folders if name in os.environ}
    os.environ.update(folders)
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        _start_daemon(folder / "start.log")
        yield
    finally:
        for name in folders:
            os.environ.pop(name, None)
        os.environ.update(outer)
        janitor.communicate(b"\n")


def _start_daemon(log: Path) -> None:
    # A file, because the daemon would hold a pipe open.
    with log.open("w") as output:
        try:
            subprocess.run([MPS_CONTROL, "-d"], stdout=output, stderr=output, check=True, timeout=30)
        except (OSError, subprocess.SubprocessError) as error:
            raise RuntimeError(
                f"ranks that share a GPU need MPS, which did not start: {error} {log.read_text()}".strip()
            ) from error


def own_sms(device_index: int, slot: int, slots: int) -> tuple[torch.cuda.Stream, int]:
    """Return a stream whose kernels run on SMs that no other slot uses, and how many SMs those are.

    Plain MPS lets shares overlap, and then two grids that wait for each other may never both be resident.
    """
    if not 0 <= slot < slots:
        raise ValueError(f"slot must be from 0 to {slots - 1}, not {slot}")
    torch.zeros(1, device=torch.device("cuda", device_index))  # Makes the primary context.
    (device,) = _call(driver.cuDeviceGet, device_index)
    (sms,) = _call(driver.cuDeviceGetDevResource, device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    total = torch.cuda.get_device_properties(device_index).multi_processor_count
    share = total // slots // SM_GRANULARITY * SM_GRANULARITY
    groups, count, _ = _call(driver.cuDevSmResourceSplitByCount, slots, sms, 0, max(share, SM_GRANULARITY))
    if count < slots:
        raise RuntimeError(f"the {total} SMs of GPU {device_index} split into {count} shares, not {slots}")
    (description,) = _call(driver.cuDevResourceGenerateDesc, [groups[slot]], 1)
    default_stream = int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    (context,) = _call(driver.cuGreenCtxCreate, description, device, default_stream)
    non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    (stream,) = _call(driver.cuGreenCtxStreamCreate, context, non_blocking, 0)
    return torch.cuda.ExternalStream(int(stream), device_index), share


def _call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status!r}")
    return results
