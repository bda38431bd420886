"""How GPUs are joined, from NVML. It is asked by UUID: its indices ignore CUDA_VISIBLE_DEVICES."""

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeVar

import pynvml

from engine_plugin.distributed._gpu import FabricInfo, Link

# Where NVML is missing, or a container hides the other GPU, assume the slower link.
# Mapping the workspace and the self-test then show whether there is one at all.
_UNKNOWN: Link = "pcie"
_CLUSTER_UUID_BYTES = 16
_READ = 0  # pynvml's NVML_P2P_CAPS_INDEX_READ is a tuple, by mistake

Value = TypeVar("Value")


def nvml_links(own: str, others: Sequence[str]) -> list[Link]:
    return _ask(lambda: [_link(own, other) for other in others], [_UNKNOWN] * len(others))


def nvml_fabric(uuid: str) -> FabricInfo | None:
    """None where NVML, the driver or the GPU knows of no fabric."""
    return _ask(lambda: _fabric(pynvml.nvmlDeviceGetHandleByUUID(uuid)), None)


def nvml_driver_release() -> str:
    return _ask(lambda: str(pynvml.nvmlSystemGetDriverVersion()), "")


def _ask(question: Callable[[], Value], otherwise: Value) -> Value:
    try:
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return otherwise


def _fabric(gpu: object) -> FabricInfo:
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    pynvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
    # Some releases of pynvml declare the UUID as text, which would end at its first zero byte.
    cluster = bytes(info)[type(info).clusterUuid.offset :][:_CLUSTER_UUID_BYTES]
    return FabricInfo(info.state, info.status, cluster.hex(), info.cliqueId)


def _link(own: str, other: str) -> Link:
    if _status(own, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
        return "nvlink"
    access = {_status(own, other, capability) for capability in (_READ, pynvml.NVML_P2P_CAPS_INDEX_WRITE)}
    if access - {pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_P2P_STATUS_UNKNOWN}:
        return "none"
    return _UNKNOWN if pynvml.NVML_P2P_STATUS_UNKNOWN in access else "pcie"


def _status(own: str, other: str, capability: int) -> int:
    try:
        gpus = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in (own, other)]
        return int(pynvml.nvmlDeviceGetP2PStatus(*gpus, capability))
    except pynvml.NVMLError:
        return int(pynvml.NVML_P2P_STATUS_UNKNOWN)
