"""The options of a `Communicator`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, TypeAdapter, field_validator, model_validator

from engine_plugin.common._cache import trusted_group
from engine_plugin.common._files import Options, cache_folder, read_yaml, validated
from engine_plugin.common._values import byte_size, number, path_option, seconds, word

__all__ = ["Config"]


class Config(Options):
    """Every rank of a group must pass the same options; only the two paths may differ.

    A size is a count of bytes, or text such as "64 MiB". A path may start with `~`. A value that cannot be
    read whole raises a `ValueError` that names it. docs/options.md lists the spellings.

    The defaults of `multicast` and `transport` follow NCCL_NVLS_ENABLE=0, NCCL_MNNVL_ENABLE=0 and
    NCCL_P2P_DISABLE. An option that is given wins over them, and also lets multicast or "fabric" run where
    no isolated first trial is possible. See docs/scaling-out.md.

    Attributes:
        timeout_s: How long a kernel waits for a peer before the call fails. In an engine, the default
            is just under the engine's own limit.
        deterministic: Use only strategies that give the bits of `engine_plugin.reference`.
        verify: Recompute calls from inputs that the backend gathers, and count those that disagree.
            True for every call, or a share of them such as 0.01.
        max_sms: The most SMs that one call may fill. By default all, or this rank's share of a shared GPU.
        emulate: Run the kernels on CPU tensors, in the emulator.
        tune: Time the strategies at first start on a topology, instead of using the built-in plan.
        tune_overlap: When tuning, also time them beside GEMMs, for calls with `async_op`.
        plan: A plan file to use instead of tuning.
        transport: How workspaces are shared. "auto" tries "fabric" where the GPUs are in an NVLink
            fabric, then "vmm", then "ipc". Without peer access it takes "host", pinned host memory.
            "none" uses only the backend.
        multicast: Try the strategies that go through NVSwitch, where the GPUs report multicast.
        compression: A lossy codec for allreduces of `compression_min_bytes` or more, for slow links.
        workspace_bytes: Device memory per rank for messages in flight, or host memory with the "host"
            transport. Larger messages go in chunks.
        register_graph_buffers: Let graphs read the peers' inputs in place. Turn it off where graph memory
            may be remapped, or where ranks may replay different graphs at the same time.
        dependent_launch: Overlap each launch with the kernels around it, on sm_90 and later.
        prefetch_bytes: How much of a call's `prefetch=` tensors its kernel pulls into L2. By default the
            plan says; 0 or "off" turns it off.
        nvtx: Put an NVTX range around each call, for profilers.
        cache_dir: Where compiled kernels and tuned plans are kept.
    """

    timeout_s: float = Field(default=60, gt=0, le=1e6)
    deterministic: bool = False
    verify: float = Field(default=0, ge=0, le=1)
    max_sms: int | None = Field(default=None, ge=1)
    emulate: bool = False
    tune: bool = True
    tune_overlap: bool = False
    plan: Path | None = None
    transport: Literal["auto", "fabric", "vmm", "ipc", "host", "none"] = "auto"
    multicast: bool = True
    compression: Literal["none", "fp16", "fp8", "int8", "int6", "int4"] = "none"
    compression_min_bytes: ByteSize = ByteSize(1 << 20)
    workspace_bytes: ByteSize = ByteSize(64 << 20)
    register_graph_buffers: bool = True
    dependent_launch: bool = True
    prefetch_bytes: ByteSize | None = Field(default=None, le=1 << 30)
    nvtx: bool = False
    cache_dir: Path | None = None

    _read_seconds = field_validator("timeout_s", mode="before")(seconds)
    _read_sizes = field_validator("compression_min_bytes", "workspace_bytes", mode="before")(byte_size)
    _read_words = field_validator("transport", "compression", mode="before")(word)
    _read_paths = field_validator("plan", "cache_dir", mode="before")(path_option)

    @field_validator("max_sms", mode="before")
    @classmethod
    def _read_sms(cls, value: Any) -> Any:
        return None if isinstance(value, str) and word(value) == "all" else number(value)

    @field_validator("verify", mode="before")
    @classmethod
    def _read_share(cls, value: Any) -> Any:
        if isinstance(value, str) and (percent := re.fullmatch(r"(\d{1,3}(\.\d{1,9})?) ?%", value.strip())):
            return float(percent[1]) / 100
        with suppress(ValueError):
            return float(TypeAdapter(bool).validate_python(word(value)))
        return value

    @field_validator("prefetch_bytes", mode="before")
    @classmethod
    def _read_prefetch(cls, value: Any) -> Any:
        if value is False or (isinstance(value, str) and word(value) == "off"):
            return 0
        return None if value is None else byte_size(value)

    @field_validator("workspace_bytes")
    @classmethod
    def _require_usable_size(cls, size: ByteSize) -> ByteSize:
        if not 1 << 20 <= size <= 2 << 30:
            raise ValueError(f"must be from 1 MiB to 2 GiB, not {size:,} bytes")
        return size

    @model_validator(mode="after")
    def _require_exact_if_deterministic(self) -> Self:
        if self.deterministic and self.compression != "none":
            raise ValueError(f"compression is {self.compression!r}, but deterministic allows only 'none'")
        return self

    @model_validator(mode="after")
    def _require_readable_cache_variable(self) -> Self:
        """Later, a bad variable for the cache would fail in the middle of a collective set-up."""
        cache_folder(self.cache_dir)
        trusted_group()
        return self

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read the options from a YAML or JSON file."""
        values = read_yaml(path)
        return validated(cls, {} if values is None else values, path)
