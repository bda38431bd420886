"""Turning an operation and an exchange into launches. Only facts that all ranks share go into them."""

import math
from collections.abc import Iterable, Sequence

import torch

from engine_plugin import _codecs
from engine_plugin.errors import Unsupported
from engine_plugin.kernels import _abi
from engine_plugin.kernels._channel import Channel, Launch, buffer_bytes
from engine_plugin.kernels._spec import PACK_BYTES, EpilogueSpec, KernelSpec, LaunchConfig, Signature
from engine_plugin.strategies import _launch_configs
from engine_plugin.strategies._exchanges import COMPRESSED, KERNELS, LOCAL

# A launch numbers its packs in 32 bits.
_LARGEST_LOCAL_PACKS = 1 << 30


class Launcher:
    def __init__(
        self,
        channel: Channel,
        rank: int,
        world: int,
        sms: int,
        arch: int,
        workspace_bytes: int,
        codec: str = "",
    ) -> None:
        self.channel, self.sms, self.world, self.codec = channel, sms, world, codec
        self._rank, self._has_clusters = rank, arch >= 90
        self._buffer_packs = buffer_bytes(workspace_bytes, world) // PACK_BYTES

    def compresses(self, dtype: torch.dtype, width: int = _codecs.BLOCK) -> bool:
        return self.codec in _codecs.CODECS and _codecs.saves_bytes(self.codec, dtype, width)

    def row_padding(self, signature: Signature, exchange: str, shape: Sequence[int]) -> int:
        """The zeros that each row needs at its end, since a plain kernel would code across rows."""
        if exchange != COMPRESSED or signature.hidden or math.prod(shape[:-1]) == 1:
            return 0
        return _codecs.row_padding(self.codec, shape[-1])

    def _spec(self, signature: Signature, exchange: str, launch_config: LaunchConfig) -> KernelSpec:
        world = 1 if exchange == LOCAL else self.world
        return KernelSpec(
            signature, exchange, world, launch_config, self.codec if exchange == COMPRESSED else ""
        )

    def _variants(self, signature: Signature, exchange: str) -> list[tuple[KernelSpec, float]]:
        """Each kernel, with the most packs that it is meant for."""
        return [
            (self._spec(signature, exchange, launch_config), packs_per_sm * self.sms)
            for launch_config, packs_per_sm in _launch_configs.size_classes(
                signature, exchange, self._has_clusters
            )
        ]

    def _unfused_variants(self, signature: Signature, exchange: str) -> list[KernelSpec]:
        if not signature.hidden or exchange == LOCAL:
            return []
        launch_configs = _launch_configs.peer_launch_configs(signature, exchange, self._has_clusters)
        return [self._spec(_unfused(signature), exchange, launch_config) for launch_config in launch_configs]

    def load(self, kernels: Iterable[tuple[Signature, str]]) -> None:
        """Load every variant of these signatures and exchanges, so that no later call has to."""
        if not self.channel.runtime.loads_ahead:
            return
        specs: list[KernelSpec] = []
        for signature, exchange in kernels:
            if exchange != COMPRESSED or self.compresses(signature.dtype, signature.hidden or _codecs.BLOCK):
                specs += [spec for spec, _ in self._variants(signature, exchange)]
                specs += self._unfused_variants(signature, exchange)
        # Ranks that share a cache each start on a part of their own.
        start = len(specs) * self._rank // self.world
        self.channel.runtime.load(specs[start:] + specs[:start])

    def fits(self, signature: Signature, exchanges: Iterable[str]) -> bool:
        """Whether each of these exchanges has room for one row."""
        room = self._buffer_packs, signature.row_packs, self.world
        return all(KERNELS[exchange].rows_that_fit(*room) > 0 for exchange in exchanges)

    def launches(
        self, signature: Signature, exchange: str, shape: Sequence[int], unfused: bool = False
    ) -> list[Launch]:
        """Those of an allreduce whose sum has this shape.

        `unfused` ones only sum a tensor, but the peers cannot tell them from the signature's own.
        """
        values = torch.Size(shape).numel()
        nbytes = values * signature.dtype.itemsize
        padding = self.row_padding(signature, exchange, shape) * math.prod(shape[:-1])
        packs = -(-(values + padding) * signature.dtype.itemsize // PACK_BYTES)
        if exchange == LOCAL and not packs:
            return []
        operation = signature.prologue.kind if signature.prologue.kind != "tensor" else "all_reduce"
        counted_as = _abi.EXCHANGES[0] if exchange == LOCAL else exchange
        header = _abi.Header.of(
            operation, counted_as, signature.dtype, values, tuple(shape), signature.epilogue != EpilogueSpec()
        )
        return self.cut(signature, exchange, packs, header, nbytes, unfused)

    def cut(
        self,
        signature: Signature,
        exchange: str,
        packs: int,
        header: _abi.Header,
        counted_bytes: int,
        unfused: bool = False,
    ) -> list[Launch]:
        """One launch a chunk. Even an empty message has one, so that the ranks compare their headers."""
        spec, rows, resident_rows = self._pick(
            signature if packs else Signature(signature.dtype), exchange, packs
        )
        if unfused:
            spec = spec._replace(signature=_unfused(spec.signature))
        chunks = -(-rows // self._rows_that_fit(spec))
        launches = []
        for chunk in range(chunks):
            first, end = rows * chunk // chunks, rows * (chunk + 1) // chunks
            digest = _abi.Header.digest_of(header.digest, spec.launch_config, first, end)
            grid = min(end - first, resident_rows) * spec.launch_config.blocks_per_row
            facts = (packs, 0 if chunk else counted_bytes, first, end - first, rows, header.exchange)
            launches.append(self.channel.prepare(spec, grid, header._replace(digest=digest).encode(), facts))
        return launches

    def handshake(self, closing: bool) -> None:
        """Trade headers with every peer, and nothing else."""
        (launch,) = self.launches(Signature(torch.bfloat16), "one_shot_push", (0,))
        if closing:
            header = _abi.Header.decode(launch.header)._replace(operation=_abi.OPERATIONS.index("close"))
            launch.header = header.encode()
        self.channel.runtime.enter_stream()
        launch.start((0, 0, 0), 0, (0, 0), None)

    def _pick(self, signature: Signature, exchange: str, packs: int) -> tuple[KernelSpec, int, int]:
        """The variant, the message's rows in it, and how many rows can be resident together."""
        for spec, most_packs in self._variants(signature, exchange):
            rows = max(-(-packs // spec.row_packs), 1)
            blocks = min(self.sms * spec.launch_config.blocks_per_sm, _abi.MAX_BLOCKS)
            if packs <= most_packs and (
                spec.launch_config.loops or rows * spec.launch_config.blocks_per_row <= blocks
            ):
                break
        return spec, rows, blocks // spec.launch_config.blocks_per_row

    def _rows_that_fit(self, spec: KernelSpec) -> int:
        if spec.exchange == LOCAL:
            return _LARGEST_LOCAL_PACKS // spec.row_packs
        rows = KERNELS[spec.exchange].rows_that_fit(self._buffer_packs, spec.row_packs, self.world)
        if rows < 1:
            raise Unsupported(f"{spec.exchange} cannot fit one row in the workspace; raise workspace_bytes")
        return rows


def _unfused(signature: Signature) -> Signature:
    return Signature(signature.dtype, signature.hidden)
