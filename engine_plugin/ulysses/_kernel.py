"""The kernel of csrc/all_to_all/push.cuh: what names it, and how a call becomes its launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine_plugin.kernels import _abi
from engine_plugin.kernels._channel import Channel, Launch, buffer_bytes
from engine_plugin.kernels._spec import DTYPES, PACK_BYTES, WARP, LaunchConfig
from engine_plugin.ulysses._layout import Layout
from engine_plugin.ulysses._route import Route
from engine_plugin.ulysses._streams import Work

_THREADS, _DEPTH = 512, 4
TILE_LANES = _THREADS * _DEPTH
# A row's lanes find its largest value by shuffles.
_LARGEST_FP8_HEAD = WARP * PACK_BYTES
# The kernel numbers a message's lanes in 32 bits, and takes strides in as many.
_MOST_LANES = _MOST_STRIDE_PACKS = 1 << 31
_NO_SCALARS = (0.0, 0.0, 0.0)
# Where Params has x, index and sum_out.
_X, _ROUTE, _OUT = 0, 1, 9


class AllToAllSpec(NamedTuple):
    """Shapes are run-time arguments, so a group has four kernels and loads them all at set-up."""

    world: int
    coded: torch.dtype | None  # the dtype that travels as FP8, or None for raw bytes

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(_THREADS, _DEPTH, blocks_per_row=1, blocks_per_sm=1, loops=True)

    @property
    def cluster(self) -> int:
        return 1

    @property
    def slot_bytes(self) -> int:
        return (_DEPTH + (self.coded is not None)) * _THREADS * PACK_BYTES

    @property
    def name(self) -> str:
        return "tpfuse_all_to_all" + (f"_fp8_{DTYPES[self.coded].lower()}" if self.coded else "")

    def code(self) -> str:
        lines = [
            "#include <all_to_all/push.cuh>",
            "namespace tpfuse {",
            "namespace {",
            "struct Spec {",
            f"  using Codec = {f'Fp8<{DTYPES[self.coded]}>' if self.coded else 'Raw'};",
            f"  static constexpr u32 kWorld = {self.world}, kThreads = {_THREADS}, kDepth = {_DEPTH};",
            "  static constexpr bool kControlWarp = false, kLoops = true;",
            "};",
            "}",
            f"KERNEL({self.name}, Params, {self.launch_config.block}, {self.launch_config.blocks_per_sm}, ) {{",
            "  AllToAll<Spec>::run(params);",
            "}",
            "}",
        ]
        return "\n".join(lines) + "\n"


def all_specs(world: int) -> list[AllToAllSpec]:
    return [AllToAllSpec(world, coded) for coded in (None, *DTYPES)]


class _Row(NamedTuple):
    """A head of a token, padded to whole units."""

    nbytes: int
    lanes: int

    @staticmethod
    def of(layout: Layout, fp8: bool) -> "_Row":
        unit_bytes = PACK_BYTES * (layout.dtype.itemsize if fp8 else 1)
        units = -(-layout.head_size * layout.dtype.itemsize // unit_bytes)
        return _Row(units * unit_bytes, 1 << (units - 1).bit_length() if fp8 and units else units)


class PushKernel:
    """Only facts that all ranks share go into a launch's grid, chunks and header."""

    def __init__(self, channel: Channel, world: int, sms: int, workspace_bytes: int) -> None:
        self._channel, self._world = channel, world
        self._blocks = min(sms, _abi.MAX_BLOCKS)
        self._buffer_bytes = buffer_bytes(workspace_bytes, world)
        if not all(map(self._tiles_per_launch, all_specs(world))):
            raise ValueError(f"workspace_bytes is too small for an all-to-all of {world} ranks")

    def why_not(self, route: Route, fp8: bool) -> str:
        """Empty if it can serve the call."""
        if fp8 and route.layout.head_size > _LARGEST_FP8_HEAD:
            return f"it codes heads of up to {_LARGEST_FP8_HEAD} values as FP8, not {route.layout.head_size}"
        if route.most_rows * _Row.of(route.layout, fp8).lanes >= _MOST_LANES:
            return "a message to one peer must be smaller than 32 GiB"
        return ""

    def prepare(self, x: Tensor, route: Route, table: Tensor, fp8: bool) -> Work:
        if (self, fp8) not in route.prepared:
            route.prepared[self, fp8] = _Row.of(route.layout, fp8), self._launches(route, fp8)
        row, launches = route.prepared[self, fp8]
        out = x.new_empty(route.out_shape)
        if row.nbytes == x.shape[3] * x.itemsize:
            x, padded_out = x if _is_in_packs(x) else x.clone(memory_format=torch.contiguous_format), out
        else:
            x, padded_out = _padded(x, row.nbytes), x.new_empty(*out.shape[:3], row.nbytes // x.itemsize)
        batch_stride, *strides = (stride // PACK_BYTES for stride in _byte_strides(x))

        def launch() -> None:
            self._channel.runtime.enter_stream()
            for chunk in launches:
                addresses = chunk.addresses
                addresses[_X], addresses[_ROUTE] = x.data_ptr(), table.data_ptr()
                addresses[_OUT] = padded_out.data_ptr()
                chunk.start(_NO_SCALARS, batch_stride, strides, None)
            if padded_out is not out:
                out.copy_(padded_out[..., : out.shape[3]])

        return Work(out, launch)

    def say_goodbye(self, table: Tensor) -> None:
        """Trade a header that says "close" with every peer."""
        header = _abi.Header(0, 0, 0, 1, 0, _abi.OPERATIONS.index("close"))
        launch = self._channel.prepare(AllToAllSpec(self._world, None), 1, header.encode(), (0,) * 6)
        launch.addresses[_ROUTE] = table.data_ptr()
        self._channel.runtime.enter_stream()
        launch.start(_NO_SCALARS, 0, (0, 0), None)

    def _tiles_per_launch(self, spec: AllToAllSpec) -> int:
        return 2 * (self._buffer_bytes // spec.slot_bytes) // (self._world - 1)

    def _launches(self, route: Route, fp8: bool) -> list[Launch]:
        """One a chunk. Even an empty call has one, so that the ranks compare their headers."""
        layout = route.layout
        spec, row = AllToAllSpec(self._world, layout.dtype if fp8 else None), _Row.of(layout, fp8)
        tiles = -(-route.most_rows * row.lanes // TILE_LANES)
        chunks = max(-(-tiles // self._tiles_per_launch(spec)), 1)
        cells = layout.batch * sum(layout.tokens) * sum(layout.heads)
        launches = []
        for chunk in range(chunks):
            first, end = tiles * chunk // chunks, tiles * (chunk + 1) // chunks
            header = _abi.Header(
                digest=_abi.Header.digest_of(layout, route.direction, fp8, first),
                values=cells * layout.head_size * layout.dtype.itemsize,
                exchange=0,
                dtype=0,
                fused=0,
                operation=_abi.OPERATIONS.index("all_to_all"),
            )
            grid = max(min((end - first) * self._world, self._blocks), 1)
            facts = (row.nbytes // PACK_BYTES, 0, first, end - first, row.lanes, 0)
            launches.append(self._channel.prepare(spec, grid, header.encode(), facts))
        return launches


def _byte_strides(x: Tensor) -> list[int]:
    """Of the first three dimensions. That of a dimension with one entry may be anything, and is not used."""
    return [x.stride(dim) * x.itemsize * (x.shape[dim] > 1) for dim in range(3)]


def _is_in_packs(x: Tensor) -> bool:
    strides = _byte_strides(x)
    is_aligned = not any(offset % PACK_BYTES for offset in (x.data_ptr(), *strides))
    return is_aligned and x.stride(3) == 1 and max(strides) < _MOST_STRIDE_PACKS * PACK_BYTES


def _padded(x: Tensor, row_bytes: int) -> Tensor:
    """Zeros leave a row's FP8 scale as it is. They are made as bytes, which every dtype can be viewed as."""
    padded = torch.zeros(*x.shape[:3], row_bytes, dtype=torch.uint8, device=x.device).view(x.dtype)
    padded[..., : x.shape[3]] = x
    return padded
