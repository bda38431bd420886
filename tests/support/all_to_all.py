"""Seeded all-to-alls, with the results that the reference gives for them."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from hypothesis import strategies as st

from engine_plugin.collectives.all_to_all import _reference
from engine_plugin.collectives.all_to_all._layout import split_heads
from engine_plugin.memory._workspace import Workspace
from engine_plugin.ulysses import Layout, Ulysses
from tests.support.cases import BF16, FP16, FP32, assert_same_bits, communicator

RAW_DTYPES = (BF16, FP16, FP32, torch.float64, torch.int8, torch.float8_e4m3fn, torch.complex128)


def shared_ulysses(ctx, **options):
    """One that later tests share. A test that makes it fail needs a communicator of its own."""
    comm = communicator(ctx, **options)
    if (key := ("ulysses", comm.name)) not in ctx.cache:
        ctx.cache[key] = Ulysses(comm)
    return ctx.cache[key]


@contextmanager
def workspaces():
    """Yields a function that lists the sizes of the workspaces made in the block that are still open."""
    made, original = [], Workspace.__init__

    def make(workspace, *args, **kwargs):
        original(workspace, *args, **kwargs)
        made.append(workspace)

    with mock.patch.object(Workspace, "__init__", make):
        yield lambda: sorted(workspace.size for workspace in made if workspace.addresses)


@dataclass(frozen=True)
class Case:
    tokens: tuple
    heads: int
    split: str | tuple = "uneven"
    batch: int = 1
    head_size: int = 16
    dtype: torch.dtype = BF16
    fp8: bool = False
    memory: str = "contiguous"
    seed: int = 0

    @property
    def layout(self):
        heads = split_heads(self.heads, len(self.tokens), self.split)
        return Layout(
            batch=self.batch, tokens=self.tokens, heads=heads, head_size=self.head_size, dtype=self.dtype
        )

    def whole(self):
        """Any bits at all; for FP8, finite values whose rows and columns differ widely in size."""
        shape = self.batch, sum(self.tokens), self.heads, self.head_size
        generator = torch.Generator().manual_seed(self.seed)
        if not self.fp8:
            shape = *shape[:3], self.head_size * self.dtype.itemsize
            return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(self.dtype)
        exponents = torch.randint(-14, 1, shape, generator=generator)
        exponents += torch.randint(-8, 12, (*shape[:3], 1), generator=generator)
        return (torch.randn(shape, generator=generator) * 2.0**exponents).to(self.dtype)

    def inputs_and_outputs(self, direction):
        """Both by rank, on the CPU."""
        sizes, dim = (self.tokens, 1) if direction == "to_heads" else (self.layout.heads, 2)
        shards = self.whole().split(list(sizes), dim)
        return shards, getattr(_reference, direction)(shards, self.layout, self.fp8)

    def placed(self, shard, device):
        """The same values on the device, laid out in memory as a model might have them."""
        batch, tokens, heads, size = shard.shape
        x = {
            "contiguous": lambda new: new(batch, tokens, heads, size),
            "heads first": lambda new: new(batch, heads, tokens, size).transpose(1, 2),
            "fused qkv": lambda new: new(batch, tokens, 3, heads, size)[:, :, 1],
            "misaligned": lambda new: new(shard.numel() + 1)[1:].view(shard.shape),
            "every other": lambda new: new(batch, tokens, heads, 2 * size)[..., ::2],
        }[self.memory](lambda *shape: torch.empty(shape, dtype=self.dtype, device=device))
        return x.copy_(shard)


@st.composite
def cases(draw, world, coded_dtypes=(BF16, FP16, FP32)):
    counts = st.tuples(*[st.integers(0, 5)] * world)
    split = draw(st.sampled_from(["uneven", "padded"]) | counts)
    fp8 = draw(st.booleans())
    return Case(
        tokens=draw(st.tuples(*[st.sampled_from([3, 0, 1, 7, 41])] * world)),
        heads=draw(st.integers(1, 3 * world)) if isinstance(split, str) else sum(split),
        split=split,
        batch=draw(st.sampled_from([2, 1, 3])),
        head_size=draw(st.sampled_from([128, 1, 3, 16, 40, 96])),
        dtype=draw(st.sampled_from(coded_dtypes if fp8 else RAW_DTYPES)),
        fp8=fp8,
        memory=draw(st.sampled_from(["contiguous", "heads first", "fused qkv", "misaligned", "every other"])),
        seed=draw(st.integers(0, 999)),
    )


def assert_same(actual, expected, fp8, what=""):
    """Raw bytes are kept to the last bit of a NaN."""
    actual = actual.cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    assert actual.is_contiguous(), what
    if not fp8:
        actual, expected = (tensor.flatten().clone().view(torch.uint8) for tensor in (actual, expected))
    assert_same_bits(actual, expected, what)


def check_case(ctx, ulysses, case, strategies):
    """Both directions on each strategy, all in flight together, and waited for in the other order."""
    started = []
    for direction in ("to_heads", "to_tokens"):
        inputs, outputs = case.inputs_and_outputs(direction)
        x = case.placed(inputs[ctx.rank], ctx.device)
        if direction == "to_heads":
            assert ulysses.layout(x, case.split) == case.layout
        for strategy in strategies:
            transfer = getattr(ulysses, direction)(x, case.layout, fp8=case.fp8, strategy=strategy)
            started.append((transfer, outputs[ctx.rank], f"{direction} by {strategy}"))
    for transfer, expected, what in reversed(started):
        assert_same(transfer.wait(), expected, case.fp8, what)


def every_value(dtype):
    """[1, 1024, 4, 16]: all 16-bit patterns, or in fp32 the same with random low halves."""
    bits = torch.arange(1 << 16, dtype=torch.int32)
    generator = torch.Generator().manual_seed(0)
    # Neighbours in the first half meet each other in a row, and strangers in the second.
    bits = torch.cat([bits[: 1 << 15], bits[1 << 15 :][torch.randperm(1 << 15, generator=generator)]])
    if dtype == FP32:
        bits = bits << 16 | torch.randint(1 << 16, bits.shape, generator=generator, dtype=torch.int32)
    values = (bits if dtype == FP32 else bits.short()).view(dtype).view(1, 1024, 4, 16).clone()
    values[0, 0, 0], values[0, 0, 1] = 0.0, -0.0
    values[0, 0, 2, 0], values[0, 0, 3, 0] = torch.finfo(dtype).max, -torch.inf
    # With a scale of one: ties between codes, normal and subnormal.
    values[0, 1, 0] = torch.tensor([448, 17, 19, 432, 1.0625, *(n / 1024 for n in range(-3, 18, 2))])
    return values


def check_every_value(ctx, ulysses, strategy):
    for dtype in (BF16, FP16, FP32):
        shards = every_value(dtype).tensor_split(ctx.world, 1)
        x = shards[ctx.rank].to(ctx.device)
        layout = ulysses.layout(x)
        for fp8 in (False, True):
            actual = ulysses.to_heads(x, layout, fp8=fp8, strategy=strategy).wait()
            assert_same(actual, _reference.to_heads(shards, layout, fp8)[ctx.rank], fp8, f"{dtype}, {fp8=}")
