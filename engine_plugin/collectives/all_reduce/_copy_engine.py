"""The copy-engine strategy: copies move the message, and one kernel then adds it up and runs the epilogue.

A message goes in rounds that fit the staging area, and a round in chunks, so that one chunk is sent while
another is received. Two ranks exchange whole chunks. With more, each rank owns a shard of every chunk, adds
that up, and sends the sum. csrc/sync/copy_barrier.cuh has the protocol's argument.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engine_plugin.collectives._algorithms import COPY_ENGINE, LOCAL
from engine_plugin.collectives._chunks import cut
from engine_plugin.collectives.all_reduce._buffers import Outputs
from engine_plugin.collectives.all_reduce._kernel_call import KernelCall
from engine_plugin.collectives.all_reduce._launch_configs import size_classes
from engine_plugin.collectives.all_reduce._launches import LARGEST_LOCAL_PACKS
from engine_plugin.collectives.all_reduce._operation import Inputs, Operation
from engine_plugin.collectives.all_reduce._spec import EpilogueSpec, KernelSpec, PrologueSpec, Signature
from engine_plugin.common._formats import round_up
from engine_plugin.common._tensors import packed
from engine_plugin.common._torch import allocator
from engine_plugin.jit._abi import AllReduceArgs, NoArgs
from engine_plugin.jit._kernel import PACK_BYTES, WARP, Kernel, LaunchConfig, Spec, entry_point
from engine_plugin.jit._runtime import MAIN, RECEIVING, SENDING, CopyStreams
from engine_plugin.runtime._graphs import Registry
from engine_plugin.runtime._header import Header
from engine_plugin.runtime._launcher import Launch, Launcher

# About what PCIe moves in the time that a chunk costs for each peer. The first chunk is sent while nothing is
# received, so the best number of chunks is the square root of a round's size in units of that cost.
_CHUNK_COST_BYTES = 256 << 10
# Beside a GEMM that fills the GPU, each chunk's barrier may have to wait for the end of a kernel.
_MOST_OVERLAPPED_CHUNKS = 4
_COPY_ALIGNMENT = 512
_X, _SHARED, _FIRST_OF_EPILOGUE = map(Inputs._fields.index, ("x", "shared", "bias"))


class BarrierSpec(NamedTuple):
    world: int
    ends_round: bool
    in_host_memory: bool

    def kernel(self) -> Kernel:
        return entry_point(
            "tpfuse_copy_barrier",
            ("sync/copy_barrier",),
            "copy_barrier<Spec>",
            "CommParams",
            self.world,
            LaunchConfig(WARP, 1),
            {"EndsRound": self.ends_round},
            in_host_memory=self.in_host_memory,
        )


class _Copy(NamedTuple):
    staged: int  # an address in some rank's staging area
    offset: int  # in the input or in the scratch tensor
    nbytes: int


class _ShardSum(NamedTuple):
    launches: list[Launch]
    offset: int  # of this rank's part in the input, and of the sum in the scratch tensor
    others: int  # where the peers' parts lie in the scratch tensor
    send: _Copy


@dataclass(slots=True)
class _Step:
    """A barrier, the copies that it guards, and the sum of the shard that the step before it received."""

    barrier: Launch | None = None
    sends: list[_Copy] = field(default_factory=list)
    receives: list[_Copy] = field(default_factory=list)
    shard_sum: _ShardSum | None = None


def specs_of(signature: Signature, launcher: Launcher) -> list[Spec]:
    """Every kernel that a call needs, but for its prologue."""
    world = launcher.world
    barriers = [BarrierSpec(world, ends_round, launcher.in_host_memory) for ends_round in (False, True)]
    shard_sum = _sum_spec(Signature(signature.dtype), world, launcher)
    return [*barriers, shard_sum, _sum_spec(signature, _parts_left(world), launcher)]


class CopyEngineCall(KernelCall):
    """`prologue` is the local kernel that makes this rank's part, if the input is not that already."""

    def __init__(
        self,
        operation: Operation,
        launcher: Launcher,
        device: torch.device,
        prologue: KernelCall | None,
        overlapped: bool = False,
    ) -> None:
        signature, shape = operation.signature, tuple(operation.shape)
        self._launcher, self._prologue, self._dtype = launcher, prologue, signature.dtype
        self._header = Header.of(
            "all_reduce" if prologue is None else signature.prologue.kind,
            launcher.strategies.index(COPY_ENGINE),
            signature.dtype,
            math.prod(shape),
            shape,
            signature.epilogue != EpilogueSpec(),
            overlapped,
        )
        # The scratch tensor starts with the peer's part, or with the sum. The peers' shards follow.
        nbytes = self._scratch_bytes = round_up(operation.nbytes, PACK_BYTES)
        rounds = _split(0, nbytes, max(-(-nbytes // launcher.staging_bytes), 1))
        barrier, self._last_barrier = self._barrier(False), self._barrier(True)
        self._rounds = [self._plan_round(start, end, barrier) for start, end in rounds]
        self._rounds[0][0].barrier = self._barrier(False, operation.nbytes)

        places = [_X, _SHARED, *(place for place in operation.places if place >= _FIRST_OF_EPILOGUE)]
        super().__init__(
            replace(operation, signature=signature._replace(prologue=PrologueSpec()), places=places),
            self._sum_launches(signature, _parts_left(launcher.world), nbytes),
            device,
        )

    def run(
        self,
        inputs: Sequence[Any],
        scalars: Sequence[float],
        given: Outputs | None = None,
        registry: Registry | None = None,
        prefetch: bytes | None = None,
    ) -> Outputs:
        x = inputs[0] if self._prologue is None else cast(Tensor, self._prologue.run(inputs, scalars)[0])
        if x.nbytes % PACK_BYTES:
            return self._call_padded(x, scalars, None)
        x, operands = packed(x), [None if t is None else packed(t) for t in inputs[_FIRST_OF_EPILOGUE:]]
        # Both tensors belong to the caller's stream. The side streams use them only between a wait for that
        # stream and a wait by it, so torch's allocator need not know of those streams.
        scratch = allocator(self._gpu)((self._scratch_bytes,), (1,), torch.uint8)
        with self._launcher.runtime.copy_streams() as streams:
            for steps in self._rounds:
                self._issue_round(streams, steps, x.data_ptr(), scratch.data_ptr())
        part = x if self._launcher.world == 2 else scratch
        return super().run((part, None, None, scratch, *operands), scalars, given)

    def _issue_round(self, streams: CopyStreams, steps: list[_Step], x: int, scratch: int) -> None:
        def send(copies: Iterable[_Copy], tensor: int) -> None:
            for staged, offset, nbytes in copies:
                streams.copy(SENDING, staged, tensor + offset, nbytes)

        streams.wait(SENDING, MAIN)
        send(steps[0].sends, x)
        for number, (step, following) in enumerate(pairwise([*steps, _Step()])):
            streams.wait(MAIN, SENDING)
            # Ahead of the barrier, so that it is under way even where all streams share one queue.
            send(following.sends, x)
            if step.barrier is not None:
                step.barrier.start()
                streams.wait(RECEIVING, MAIN)
            if step.shard_sum is not None:
                streams.wait(MAIN, RECEIVING)
            for staged, offset, nbytes in step.receives:
                streams.copy(RECEIVING, scratch + offset, staged, nbytes)
            if (shard := step.shard_sum) is not None:
                for launch in shard.launches:
                    launch.args.x, launch.args.shared = x + shard.offset, scratch + shard.others
                    launch.args.sum_out = scratch + shard.offset
                    launch.start()
            # A shard's sum must be complete before it is sent. Other sends stay within two chunks of the
            # peers', which they would hold up on a shared link.
            if shard is not None or number + 2 < len(steps):
                streams.wait(SENDING, MAIN)
            if shard is not None:
                send([shard.send], scratch)
        streams.wait(MAIN, RECEIVING)
        self._last_barrier.start()

    def _plan_round(self, start: int, end: int, barrier: Launch) -> list[_Step]:
        rank, world, staging = self._launcher.rank, self._launcher.world, self._launcher.staging
        # Each rank starts with another peer.
        peers = [(rank + distance) % world for distance in range(1, world)]
        count = max(round(math.sqrt((end - start) / (_CHUNK_COST_BYTES * len(peers)))), 1)
        chunks = _split(start, end, min(count, _MOST_OVERLAPPED_CHUNKS) if self._header.overlapped else count)

        def staged_by(owner: int, first: int, last: int) -> list[_Copy]:
            return [_Copy(staging[owner] + first - start, first, last - first)] if last > first else []

        if world == 2:
            return [_Step(barrier, staged_by(rank, *chunk), staged_by(peers[0], *chunk)) for chunk in chunks]
        # A shard is added up while the next chunk arrives, and its sum travels with the chunk after that.
        steps = [_Step() for _ in range(len(chunks) + 2)]
        for number, (first, last) in enumerate(chunks):
            scatter, reduce, gather = steps[number : number + 3]
            scatter.barrier = gather.barrier = barrier
            shards = _split(first, last, world)
            scatter.sends = staged_by(rank, first, shards[rank][0]) + staged_by(rank, shards[rank][1], last)
            gather.receives += [copy for peer in peers for copy in staged_by(peer, *shards[peer])]
            for own in staged_by(rank, *shards[rank]):
                others = round_up(self._scratch_bytes, _COPY_ALIGNMENT)
                self._scratch_bytes = others + len(peers) * own.nbytes
                scatter.receives += [
                    copy._replace(offset=others + (peer - (peer > rank)) * own.nbytes)
                    for peer in peers
                    for copy in staged_by(peer, *shards[rank])
                ]
                launches = self._sum_launches(Signature(self._dtype), world, own.nbytes)
                reduce.shard_sum = _ShardSum(launches, own.offset, others, own)
        return steps

    def _barrier(self, ends_round: bool, counted_bytes: int = 0) -> Launch:
        spec = BarrierSpec(self._launcher.world, ends_round, self._launcher.in_host_memory)
        return self._launcher.prepare(spec, 1, NoArgs(), self._header, counted_bytes)

    def _sum_launches(self, signature: Signature, parts: int, nbytes: int) -> list[Launch]:
        launcher = self._launcher
        spec = _sum_spec(signature, parts, launcher)
        cuts = cut(
            size_classes(spec.signature, LOCAL, launcher.has_clusters)[-1:],
            launcher.sms,
            nbytes // PACK_BYTES,
            spec.signature.row_packs,
            lambda row_packs: LARGEST_LOCAL_PACKS // row_packs,
            self._header,
            0,
        )
        return [
            launcher.prepare(spec, each.grid, AllReduceArgs(chunk=each.chunk), each.header)
            for each in cuts
            if nbytes
        ]


def _parts_left(world: int) -> int:
    """How many the last kernel adds up."""
    return 2 if world == 2 else 1


def _sum_spec(signature: Signature, parts: int, launcher: Launcher) -> KernelSpec:
    """The strategy is for large messages, so it has only the launch configuration for those."""
    hidden = signature.hidden if signature.epilogue != EpilogueSpec() else 0
    signature = Signature(signature.dtype, hidden, PrologueSpec("rank_sum"), signature.epilogue)
    bulk = size_classes(signature, LOCAL, launcher.has_clusters)[-1]
    return KernelSpec(signature, LOCAL, parts, bulk.launch_config)


def _split(start: int, end: int, count: int) -> list[tuple[int, int]]:
    """That many ranges of about equal size, some of which may be empty."""
    units = -(-(end - start) // _COPY_ALIGNMENT)
    return list(pairwise(min(start + units * n // count * _COPY_ALIGNMENT, end) for n in range(count + 1)))
