"""Graph buffers: which rows are filled, that they lead to the peers' own bytes, and that nothing is kept."""

import struct
from contextlib import contextmanager

import pytest
import torch

from engine_plugin.errors import SetupError
from engine_plugin.runtime._registration import ROWS, GraphRegistry
from tests.support import Ranks, device_tensor
from tests.support.cases import warnings_of
from tests.support.rig import MIB, flat, held, refuse, rig


class Rank:
    """One rank's registry, and the rows that it was given."""

    def __init__(self, ctx, bootstrap, driver):
        self.ctx, self.bootstrap, self.driver = ctx, bootstrap, driver
        self.registry = GraphRegistry(bootstrap, driver)

    def tensor(self, kind="plain", size=4096):
        return device_tensor((size,), torch.uint8, kind)

    def claim(self, tensor, allowed=True):
        return self.registry.claim(tensor.data_ptr(), tensor.nbytes, allowed)

    def commit(self, registered, staged):
        registration = self.registry.commit()
        assert (registration.registered, registration.staged) == (registered, staged)
        return registration

    def addresses(self, row):
        """As the kernel of the call that claimed the row sees them."""
        world = self.ctx.world
        *addresses, tag = struct.unpack(f"{world + 1}Q", self.driver.read(row[1], 8 * (world + 1)))
        return tuple(addresses) if tag in (0, row[0] + 1) else (0,) * world

    def assert_staged(self, row):
        assert self.addresses(row) == (0,) * self.ctx.world

    def assert_registered(self, row, tensor, salt=0):
        """What each rank writes now at the two ends of its tensor shows through the row."""
        tensor[:8].fill_(salt + self.ctx.rank)
        tensor[-8:].fill_(salt + 100 + self.ctx.rank)
        self.ctx.synchronize()
        self.ctx.barrier()
        addresses = self.addresses(row)
        assert addresses[self.ctx.rank] == tensor.data_ptr()
        for rank, address in enumerate(addresses):
            assert self.driver.read(address, 8) == bytes([salt + rank]) * 8
            assert self.driver.read(address + tensor.nbytes - 8, 8) == bytes([salt + 100 + rank]) * 8
        self.ctx.barrier()


@contextmanager
def registering(ctx):
    with rig(ctx) as (bootstrap, driver):
        rank = Rank(ctx, bootstrap, driver)
        yield rank
        rank.registry.close()
        rank.registry.close()
        ctx.barrier()  # no tensor is freed while a peer maps it


def register_each_kind(ctx):
    with registering(ctx) as rank:
        plain, chunks = rank.tensor("plain"), rank.tensor("vmm", 7 * MIB)
        usable = [
            plain,
            plain[16 * ctx.rank :][:512],
            chunks,
            chunks[-64:],
            rank.tensor("vmm"),
            rank.tensor(["plain", "vmm"][ctx.rank % 2]),
        ]
        private = rank.tensor("private" if ctx.rank == ctx.world - 1 else "plain")
        calls = rank.driver.calls.copy()
        staged = [rank.claim(private), rank.claim(plain, allowed=ctx.rank != 0), rank.claim(plain[:0])]
        rows = [rank.claim(tensor) for tensor in usable]
        assert rank.driver.calls == calls
        assert [number for number, _ in staged + rows] == list(range(9))
        rank.assert_staged(rows[0])

        rank.commit(registered=6, staged=3)
        for row, tensor in zip(rows, usable, strict=True):
            rank.assert_registered(row, tensor)
        for row in staged:
            rank.assert_staged(row)


@pytest.mark.parametrize("world", [1, 3, 8])
def test_plain_and_chunked_memory_is_registered_and_the_rest_is_staged(ranks, world):
    ranks.run(world, register_each_kind)


def fail_on_rank_one(ctx, kind, call):
    with registering(ctx) as rank:
        failing, other = rank.tensor(kind), rank.tensor({"plain": "vmm", "vmm": "plain"}[kind])
        rows = [rank.claim(failing), rank.claim(other)]
        if ctx.rank == 1:
            refuse(ctx.monkeypatch, rank.driver, call, after=int(call in ("export_fd", "import_fd", "map")))
        rank.commit(registered=1, staged=1)
        rank.assert_staged(rows[0])
        rank.assert_registered(rows[1], other)
        assert ("close_ipc" if kind == "plain" else "unmap") not in held(rank.driver)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *[("plain", call) for call in ("export_ipc", "open_ipc")],
        *[("vmm", call) for call in ("export_fd", "reserve", "import_fd", "map", "set_access")],
    ],
)
def test_a_buffer_that_fails_on_one_rank_is_staged_on_all(ranks, kind, call):
    ranks.run(3, fail_on_rank_one, kind, call)


def fail_to_publish(ctx):
    with registering(ctx) as rank:
        tensor = rank.tensor()
        row = rank.claim(tensor)
        if ctx.rank == 1:
            refuse(ctx.monkeypatch, rank.driver, "write")
        with pytest.raises(SetupError, match="publish failed on rank 1"):
            rank.registry.commit()
        rank.assert_staged(row)
        assert held(rank.driver) == {"free": 1}


def test_a_table_that_one_rank_cannot_write_is_left_empty_on_all(ranks):
    ranks.run(2, fail_to_publish)


def free_before_commit(ctx, kind):
    with registering(ctx) as rank:
        kept, freed = rank.tensor(kind), rank.tensor(kind, 8 * MIB)
        rows = [rank.claim(kept), rank.claim(freed)]
        if ctx.rank == 1:
            del freed
        rank.commit(registered=1, staged=1)
        rank.assert_registered(rows[0], kept)
        rank.assert_staged(rows[1])


@pytest.mark.parametrize("kind", ["plain", "vmm"])
def test_a_buffer_freed_before_commit_is_staged(ranks, kind):
    ranks.run(2, free_before_commit, kind)


def fall_out_of_step(ctx, how):
    with registering(ctx) as rank:
        tensor = rank.tensor()
        if how == "an abandoned capture" and ctx.rank == 1:
            rank.claim(tensor)
            rank.registry.abandon()
        rows = [rank.claim(tensor[: 64 + 16 * ctx.rank] if how == "other sizes" else tensor)]
        if how == "an extra call" and ctx.rank == 1:
            rows.append(rank.claim(tensor))
        rank.commit(registered=0, staged=len(rows))

        later = rank.claim(tensor)
        rank.commit(registered=1, staged=0)
        rank.assert_registered(later, tensor)
        for row in rows:
            rank.assert_staged(row)
        return later[0]


@pytest.mark.parametrize(
    ("how", "row"), [("an extra call", 2), ("an abandoned capture", 2), ("other sizes", 1)]
)
def test_ranks_whose_claims_differ_stage_them_all_and_get_back_in_step(ranks, how, row):
    assert ranks.run(2, fall_out_of_step, how) == [row, row]


def release_one_of_two(ctx):
    with registering(ctx) as rank:
        tensor = rank.tensor()
        first_row, first = rank.claim(tensor), rank.commit(registered=1, staged=0)
        second_row, second = rank.claim(tensor), rank.commit(registered=1, staged=0)
        assert rank.driver.calls["open_ipc"] == 1
        with pytest.raises(SetupError, match="disagree on the graphs to release"):
            rank.registry.release([first, second][ctx.rank])

        rank.registry.release(first)
        rank.registry.release(first)
        rank.assert_registered(second_row, tensor)
        rank.registry.release(second)
        assert held(rank.driver) == {"free": 1}

        third_row, _ = rank.claim(tensor), rank.commit(registered=1, staged=0)
        rank.assert_registered(third_row, tensor, salt=10)
        rank.assert_staged(first_row)
        rank.assert_staged(second_row)


def test_captures_share_a_mapping_and_released_rows_stay_staged(ranks):
    ranks.run(2, release_one_of_two)


def put_a_new_chunk_at_the_address(ctx):
    with registering(ctx) as rank:
        driver, tensor = rank.driver, rank.tensor("vmm")
        rank.assert_registered((rank.claim(tensor), rank.commit(registered=1, staged=0))[0], tensor)
        chunk = driver.allocation_at(tensor.data_ptr())
        handle = driver.create(chunk.size)
        driver.unmap(chunk.base, chunk.size)
        driver.map(chunk.base, chunk.size, handle)
        driver.set_access(chunk.base, chunk.size)
        driver.release(handle)

        row, _ = rank.claim(tensor), rank.commit(registered=1, staged=0)
        rank.assert_registered(row, tensor, salt=10)


def test_new_pages_at_a_registered_address_are_mapped_anew(ranks):
    ranks.run(2, put_a_new_chunk_at_the_address)


def allocate_again_without_a_release(ctx):
    with registering(ctx) as rank:
        addresses = []
        for attempt in range(4):
            tensor = rank.tensor("plain", 4 * MIB)
            addresses.append(tensor.data_ptr())
            row, registration = rank.claim(tensor), rank.registry.commit()
            # A GPU may refuse the new handle while the old one is open. Then staging is the right answer.
            if registration.registered or ctx.emulate:
                rank.assert_registered(row, tensor, salt=10 * attempt)
            else:
                rank.assert_staged(row)
            del tensor
        return len(set(addresses)) < len(addresses)


def test_a_reused_address_never_leads_to_the_old_allocation():
    # In a pool of its own: CUDA does not define freeing memory that a peer still has open.
    with Ranks(2, mps=False) as pool:
        assert any(pool.run(2, allocate_again_without_a_release)), "no address was reused"


def fill_the_table(ctx):
    with registering(ctx) as rank:
        tensors = [rank.tensor(kind, MIB) for kind in ("plain", "vmm") * 12]
        votes, gather = [], rank.bootstrap.gather
        ctx.monkeypatch.setattr(rank.bootstrap, "gather", lambda value: votes.append(1) or gather(value))
        starts = [tensor.data_ptr() for tensor in tensors]
        rows = [
            rank.registry.claim(starts[row % 24] + row // 24 * 256, 1024, True) for row in range(ROWS + 2)
        ]
        assert rows[ROWS:] == [None, None]
        rank.commit(registered=ROWS, staged=2)
        assert len(votes) == 3
        assert rank.driver.calls["allocation_at"] <= 12 + 2 * 12
        for row in (0, 1, ROWS - 2, ROWS - 1):
            rank.assert_registered(rows[row], tensors[row % 24][row // 24 * 256 :][:1024])


def test_a_full_table_takes_three_votes_and_one_lookup_an_allocation(ranks):
    ranks.run(2, fill_the_table)


def use_rows_again(ctx):
    warnings = warnings_of(ctx)
    with registering(ctx) as rank:
        tensor = rank.tensor()

        def capture(calls, registered):
            rank.registry.begin()
            rows = [rank.claim(tensor) for _ in range(calls)]
            return rows, rank.commit(registered, calls - registered)

        (kept,), _ = capture(1, 1)
        for _ in range(9):
            rank.registry.release(capture(8192, 8192)[1])
        assert not warnings
        for calls, registered in ((ROWS, ROWS - 1), (3, 0)):
            capture(calls, registered)
        rank.assert_registered(kept, tensor)
    return warnings


def test_released_rows_are_used_again_and_a_full_table_warns_once(ranks):
    for (warning,) in ranks.run(2, use_rows_again):
        assert "the table of graph buffers is full, so 1 captured calls stage" in warning


def capture_and_discard(ctx, rounds):
    with registering(ctx) as rank:

        def one_round(salt):
            tensors = [rank.tensor("plain", 64 * MIB), rank.tensor("vmm", 8 * MIB)]
            rows = [rank.claim(tensor) for tensor in tensors]
            registration = rank.commit(registered=2, staged=0)
            for row, tensor in zip(rows, tensors, strict=True):
                rank.assert_registered(row, tensor, salt)
            rank.registry.release(registration)

        one_round(0)
        with flat(ctx, rank.driver, slack_bytes=rounds * 32 * MIB):
            for salt in range(rounds):
                one_round(salt)


def test_fifty_rounds_leave_memory_and_descriptors_flat(ranks):
    ranks.run(2, capture_and_discard, 50)


def register_torchs_own_memory(ctx, in_chunks):
    with registering(ctx) as rank:
        before = torch.zeros(50 * MIB, dtype=torch.uint8, device=ctx.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            tensors = [before, before[:4096].clone(), before.clone()]
            rows = [rank.claim(tensor) for tensor in tensors]
        torch.cuda.empty_cache()
        assert [rank.driver.allocation_at(tensor.data_ptr()).is_chunk for tensor in tensors] == [
            in_chunks
        ] * 3
        registration = rank.commit(registered=3, staged=0)
        for row, tensor in zip(rows, tensors, strict=True):
            rank.assert_registered(row, tensor)
        rank.registry.release(registration)


@pytest.mark.gpu
def test_torchs_ordinary_segments_are_registered(ranks):
    ranks.run(2, register_torchs_own_memory, False)


@pytest.mark.gpu
def test_torchs_expandable_segments_are_registered():
    with Ranks(2, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, mps=False) as pool:
        pool.run(2, register_torchs_own_memory, True)
