"""The copy-engine strategy under a hostile scheduler, with its streams in one queue and in three."""

import itertools
import random
import sys

import pytest
import torch

from engine_plugin import CollectiveMismatch, CollectiveTimeout, reference
from engine_plugin.collectives._algorithms import COPY_ENGINE
from engine_plugin.collectives.all_reduce import _copy_engine
from engine_plugin.collectives.all_reduce._dispatcher import ALL_REDUCE
from engine_plugin.collectives.all_reduce._operation import Inputs, Scalars
from engine_plugin.jit import _abi
from engine_plugin.jit._runtime import MAIN
from tests.support.cases import BF16, EXCHANGES, assert_same_bits
from tests.support.copy_streams import Streams, simulation_with_copies
from tests.support.programs import HIDDEN, Program, Step
from tests.support.simulation import runtime_with_a_fault

EPOCHS = (0, 254, 2**31 - 40, 2**32 - 4, 2**52 - 4)
ROW_BYTES = HIDDEN * BF16.itemsize
STAGED_ROWS = 36
COPIES = (COPY_ENGINE, COPY_ENGINE)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_copy_engine, "_CHUNK_COST_BYTES", ROW_BYTES)


def simulate(world, queues, seed, **options):
    size = _abi.control_bytes(world) + 3 * STAGED_ROWS * ROW_BYTES
    return simulation_with_copies(
        world, queues, random.Random(seed), workspace_bytes=size + -size % 4096, **options
    )


def run_program(world, queues, steps, seed, **options):
    with simulate(world, queues, seed, **options) as simulation:
        program = Program(simulation, seed)
        for step in steps:
            program.add(step)
        program.check(seed)


@pytest.mark.parametrize("queues", [1, 3])
@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("in_host_memory", [False, True])
def test_copies_kernels_and_replays_mix_in_any_order(world, queues, in_host_memory):
    for seed, epoch in enumerate(EPOCHS):
        rng, steps = random.Random(seed), []
        for _ in range(3):
            operation, late_rank = rng.choice(("plain", "fused", "moe")), rng.choice([None, 0, 1])
            pair = rng.choice([COPIES, (COPY_ENGINE, rng.choice(EXCHANGES))])
            steps.append(Step(operation, rng.choice((1, 9, STAGED_ROWS + 7)), pair, "eager", late_rank))
        steps += [Step("fused", 1, (rng.choice(EXCHANGES), rng.choice(EXCHANGES)), "staged")] * 2
        run_program(
            world, queues, rng.sample(steps, len(steps)), seed, epoch=epoch, in_host_memory=in_host_memory
        )


def call(simulation, rank, x, strategy=COPY_ENGINE):
    out = torch.zeros_like(x)
    simulation.dispatchers[rank].run(ALL_REDUCE, Inputs(x), Scalars(), {"sum": out}, strategy)
    return out


@pytest.mark.parametrize("world", [2, 3, 8, 11])
def test_bytes_on_the_link_are_at_their_floor(world):
    parts = torch.randn(world, 2 * world + 5, HIDDEN, generator=torch.Generator().manual_seed(0)).to(BF16)
    with simulate(world, 3, 0) as simulation:
        sums = [call(simulation, rank, part) for rank, part in enumerate(parts)]
        assert simulation.run(0) == [None] * world
        staging, size = simulation.launchers[0].staging, simulation.launchers[0].staging_bytes

        def is_staged(address, owners):
            return any(0 <= address - staging[owner] < size for owner in owners)

        fetched = 0
        for rank, streams in enumerate(simulation.streams):
            peers = set(range(world)) - {rank}
            sent = sum(nbytes for target, _, nbytes in streams.copied if is_staged(target, [rank]))
            received = sum(nbytes for _, source, nbytes in streams.copied if is_staged(source, peers))
            assert sent == parts[rank].nbytes
            assert sent + received == sum(nbytes for *_, nbytes in streams.copied)
            fetched += received
    assert fetched == 2 * (world - 1) * parts[0].nbytes
    for total in sums:
        assert_same_bits(total, reference.all_reduce(list(parts)))


def test_a_rank_sends_at_most_two_chunks_ahead_of_its_peer():
    """Rank 1 is late, and notes what rank 0 has staged by then."""
    x = torch.ones(STAGED_ROWS, HIDDEN, dtype=BF16)  # six chunks
    seen = torch.zeros_like(x)
    with simulate(2, 3, 0) as simulation:
        staging = simulation.launchers[0].staging[0]
        simulation.streams[1].delays_s[0] = 0.5
        simulation.streams[1].copy(MAIN, seen.data_ptr(), staging, seen.nbytes)
        sums = [call(simulation, rank, x) for rank in range(2)]
        assert simulation.run(0) == [None] * 2
    assert (seen == 1).all(1).sum() == STAGED_ROWS // 3
    assert all((total == 2).all() for total in sums)


def stress(world, seeds=12, **options):
    for seed in range(seeds):
        steps = [Step("plain", STAGED_ROWS + 7, COPIES), Step("plain", 9, COPIES)]
        run_program(world, 3, steps, seed, **options)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("in_host_memory", [False, True])
def test_the_stress_program_passes(world, in_host_memory):
    stress(world, 4, in_host_memory=in_host_memory)


def test_the_stress_program_catches_the_loss_of_any_wait_between_streams(monkeypatch):
    wait, lines, lost = Streams.wait, set(), None

    def wait_unless_lost(self, *streams):
        lines.add(line := sys._getframe(1).f_lineno)
        if line != lost:
            wait(self, *streams)

    monkeypatch.setattr(Streams, "wait", wait_unless_lost)
    stress(3, 1)
    assert len(lines) == 6
    for lost in sorted(lines):  # noqa: B007
        with pytest.raises(AssertionError, match="differ"):
            stress(3)


def test_the_stress_program_catches_a_round_that_does_not_wait_for_its_readers(tmp_path, monkeypatch):
    edit = "Barrier<S>::template await<!S::kEndsRound>(call, kStage);\n  call.finish();"
    wrong = f"""if constexpr (S::kEndsRound) {{
        if (ptx::thread_index() == 0) ptx::add(&comm.state->progress, 1 << 12);
        return;
      }}
      {edit}"""
    faulty = runtime_with_a_fault("sync/copy_barrier.cuh", edit, wrong, tmp_path, monkeypatch)
    with pytest.raises(AssertionError, match="differ"):
        stress(2, runtime=faulty)


def stall_a_reader(world, queues, **options):
    """Rank 1 stalls past the deadline before each of its copies in turn, while its peers' copies go on."""
    parts = torch.randn(2, world, 4, HIDDEN, generator=torch.Generator().manual_seed(0)).to(BF16)
    for stalled in itertools.count():
        with simulate(world, queues, stalled, **options) as simulation:
            streams = simulation.streams[1]
            streams.delays_s[stalled] = 1000
            first = [call(simulation, rank, part) for rank, part in enumerate(parts[0])]
            if stalled == len(streams.copied):
                return
            second = [call(simulation, rank, part) for rank, part in enumerate(parts[1])]
            assert {type(failure) for failure in simulation.run(stalled)} == {CollectiveTimeout}
            assert all(total.isnan().all() for total in (*first, *second)), "a failed call gave a result"


@pytest.mark.parametrize("queues", [1, 3])
@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("in_host_memory", [False, True])
def test_a_stalled_reader_never_sums_what_a_failed_peer_has_overwritten(world, queues, in_host_memory):
    stall_a_reader(world, queues, in_host_memory=in_host_memory)


def test_that_needs_the_last_flag_to_be_taken_back(tmp_path, monkeypatch):
    edit = "has_signalled && call.failed()", "false"
    with pytest.raises(AssertionError, match="a failed call gave a result"):
        stall_a_reader(2, 3, runtime=runtime_with_a_fault("sync/barrier.cuh", *edit, tmp_path, monkeypatch))


def test_a_rank_that_has_failed_sets_no_flag():
    x = torch.ones(9, HIDDEN, dtype=BF16)
    with simulate(3, 3, 0, epoch=41) as simulation:
        kept = [call(simulation, rank, x) for rank in (0, 2)]
        failure = simulation.run(0)[0]
        assert "rank 0 waited 1 s for rank 1 in call 42 (all_reduce of 9216 bf16 values by copy_" in str(
            failure
        )
        launcher = simulation.launchers[0]
        sent = launcher.runtime.remote_bytes()
        launcher.set_timeout(1e6)
        kept.append(call(simulation, 0, x))
        assert str(simulation.run(1)[0]) == str(failure)
        assert launcher.runtime.remote_bytes() == sent
    assert all(total.isnan().all() for total in kept)


@pytest.mark.parametrize(
    ("tokens", "strategy"), [(0, COPY_ENGINE), (40, COPY_ENGINE), *zip([9] * 4, EXCHANGES, strict=True)]
)
def test_ranks_that_disagree_all_fail_at_once(tokens, strategy):
    x = torch.ones(40, HIDDEN, dtype=BF16)
    with simulate(3, 3, 0, timeout_s=1e6) as simulation:
        kept = [call(simulation, rank, x[:9]) for rank in (0, 2)], call(simulation, 1, x[:tokens], strategy)
        assert [type(failure) for failure in simulation.run(0)] == [CollectiveMismatch] * 3
    assert all(total.isnan().all() for total in kept[0])
