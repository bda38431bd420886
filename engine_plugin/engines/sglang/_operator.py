"""Distinguishes an NCCL_NVLS_ENABLE that the operator set from the "0" that SGLang sets at start-up."""

import os
from pathlib import Path

from engine_plugin.distributed._operator import NVLS, record_switches

_MARK = "SGLANG_RUN_ID"  # SGLang sets this together with that default


def record_operators_switches() -> None:
    """SGLang's commands and `Engine` load their plugins first, and its other processes inherit the record.

    A program that calls `launch_server` itself loads them too late. There, the variable is the operator's
    only if this process was started with it.
    """
    if _MARK in os.environ and NVLS in os.environ and not _started_with(NVLS):
        sglangs = os.environ.pop(NVLS)
        record_switches()
        os.environ[NVLS] = sglangs
    else:
        record_switches()


def _started_with(name: str) -> bool:
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    return any(entry.startswith(f"{name}=".encode()) for entry in entries)
