"""The protocols in host memory, where a store may outlive its kernel and a load may be stale."""

import random
from contextlib import nullcontext

import pytest
import torch

from engine_plugin import CollectiveMismatch, CollectiveTimeout, reference
from engine_plugin.collectives._algorithms import algorithms
from engine_plugin.collectives.all_reduce._dispatcher import ALL_REDUCE
from engine_plugin.collectives.all_reduce._operation import Inputs, Scalars
from engine_plugin.jit import _abi
from tests.collectives.all_reduce.test_protocol import one_call
from tests.support.cases import BF16, EXCHANGES, assert_same_bits
from tests.support.programs import HIDDEN, Program, Step, run_program
from tests.support.simulation import QueueingRuntime, Simulation, runtime_with_a_fault, runtime_with_edits

# The tag comes round at 2^31, and old tags are wiped just before each multiple of 2^30.
EPOCHS = (0, 254, 2**31 - 6, 2**32 - 4, 2**52 - 4)
STRATEGIES = tuple(algorithms(in_host_memory=True))
SMALL_WORKSPACE = _abi.control_bytes(8) + 4 * (72 << 10)


def in_host_memory(world, **options):
    return Simulation(world, in_host_memory=True, **options)


@pytest.mark.parametrize("epoch", EPOCHS)
def test_any_sequence_of_calls_gives_the_reference_bits(epoch):
    """The most tokens go in chunks of tagged words, and give each block several rows."""
    rng = random.Random(epoch)
    for seed in range(3):
        steps = [
            Step(
                rng.choice(["fused", "plain"]),
                rng.choice([1, 3, 9, 21]),
                tuple(rng.choices(STRATEGIES, k=2)),
                rng.choice(["eager", "staged"]),
                rng.choice([None, 0, 1, 2]),
            )
            for _ in range(4)
        ]
        options = {"in_host_memory": True, "workspace_bytes": SMALL_WORKSPACE, "sms": 1}
        run_program(3, epoch, steps + rng.choices(steps, k=2), seed, **options)


@pytest.mark.parametrize("world", [2, 9])
def test_the_narrowest_and_a_wide_group(world):
    pairs = zip(EXCHANGES, EXCHANGES[::-1], strict=True)
    steps = [Step("fused", 9, pair, "eager", turn) for turn, pair in enumerate(pairs)]
    run_program(world, 0, steps, 0, in_host_memory=True, sms=1, workspace_bytes=2 << 20)


def stress(strategy, seeds=12, **options):
    """Each block takes several rows behind flags. Tagged words go in a call with few tokens."""
    tokens = 17 if strategy.endswith("pull") else 1
    for seed in range(seeds):
        rng = random.Random(seed)
        with in_host_memory(3, sms=1, **options) as simulation:
            program = Program(simulation, seed)
            for _ in range(4):
                program.add(Step("fused", tokens, (strategy,) * 2, "eager", rng.choice([None, None, 0, 1])))
            program.check(seed)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_stress_program_passes(strategy):
    stress(strategy, seeds=4)


@pytest.mark.parametrize("strategy", EXCHANGES[:2])
def test_the_stress_program_catches_the_lamport_buffer_of_device_memory(strategy):
    with pytest.raises(AssertionError):
        stress(strategy, host_kernels=False)


# Each fault: the file, the right text, the wrong text, and a strategy that it breaks.
FAULTS = {
    "a dropped release": ("sync/barrier.cuh", "ptx::store_release(", "ptx::store_system(", "one_shot_pull"),
    "a dropped acquire": (
        "sync/barrier.cuh",
        "ptx::load_acquire(&call",
        "ptx::load_system(&call",
        "one_shot_pull",
    ),
    "no block barrier before the flag": (
        "sync/barrier.cuh",
        "call.sync_block();\n    announce(call, kInputReady,",
        "announce(call, kInputReady,",
        "two_shot_pull",
    ),
    "no block barrier after the poll": (
        "sync/barrier.cuh",
        "call.sync_block();\n  }\n\n private:",
        "}\n private:",
        "two_shot_pull",
    ),
    "one flag value for all steps": ("sync/host_buffer.cuh", "steps_++", "steps_", "two_shot_pull"),
    "a peer may not be a step ahead": (
        "sync/barrier.cuh",
        "seen == token_of(number + 1) ||",
        "",
        "one_shot_pull",
    ),
    "a tag in only one word of two": (
        "sync/host_buffer.cuh",
        " | (u32(words[i].word[1] >> 32) ^ tag)",
        "",
        "one_shot_push",
    ),
    "a tag that a graph freezes": (
        "sync/call.cuh",
        "u32(epoch()) % kTagPeriod",
        "u32(comm_.header) % 1024",
        "two_shot_push",
    ),
    "one buffer in place of two": ("sync/call.cuh", "(2 * kind + parity())", "(2 * kind)", "one_shot_push"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_stress_program_catches_a_planted_fault(fault, tmp_path, monkeypatch):
    *edit, strategy = FAULTS[fault]
    faulty = runtime_with_a_fault(*edit, tmp_path, monkeypatch)
    with pytest.raises(AssertionError):
        stress(strategy, runtime=faulty)


def come_round_to_the_same_tags(runtime):
    """Nothing but the wipe touches the tagged words of the first two calls until their tags are due again."""
    with in_host_memory(3, runtime=runtime, workspace_bytes=SMALL_WORKSPACE) as simulation:
        program = Program(simulation, 0)
        for epoch, strategy in ((0, "one_shot_push"), *((2**30 - n, "one_shot_pull") for n in (4, 2))):
            for launcher in simulation.launchers:
                launcher.restart(epoch)
            program.add(Step("fused", 1, (strategy,) * 2))
            program.check(0)
        for launcher in simulation.launchers:
            launcher.restart(2**31)
        program.add(Step("fused", 1, ("one_shot_push",) * 2, late_rank=1))
        program.check(0)


def test_a_tag_that_comes_round_finds_no_old_word(tmp_path, monkeypatch):
    come_round_to_the_same_tags(QueueingRuntime)
    faulty = runtime_with_a_fault("sync/call.cuh", ") wipe_old_tags();", ") {}", tmp_path, monkeypatch)
    with pytest.raises(AssertionError, match="differ"):
        come_round_to_the_same_tags(faulty)


@pytest.mark.parametrize("strategy", EXCHANGES)
def test_no_value_is_taken_for_a_tag_or_a_flag(strategy):
    """Every bit pattern, and then 32-bit words that equal the tags of the next calls."""
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16)
    tags = (torch.arange(512, dtype=torch.int32) % 8).view(BF16)
    with in_host_memory(2) as simulation:
        calls = []
        for x in (every_value, tags, tags, tags.flip(0), tags.roll(2)):
            simulation.delay(0, 200e-6)
            for dispatcher, part in zip(simulation.dispatchers, (x, -torch.zeros_like(x)), strict=True):
                calls.append(
                    (x, part, dispatcher.run(ALL_REDUCE, Inputs(part), Scalars(), None, strategy)[0])
                )
        assert simulation.run(0) == [None] * 2
    for x, _, total in calls:
        assert_same_bits(total, reference.all_reduce([x, -torch.zeros_like(x)]))


@pytest.mark.parametrize("strategy", EXCHANGES)
def test_a_rank_writes_the_message_once_and_reads_no_more_than_it_needs(strategy):
    with in_host_memory(3) as simulation:
        program = Program(simulation, 0)
        program.add(Step("plain", 24, (strategy,) * 2))
        program.check(0)
        moved = [launcher.runtime.data_bytes() for launcher in simulation.launchers]
    messages, is_tagged = 2 * 24 * HIDDEN * BF16.itemsize, strategy.endswith("push")
    floor = round(algorithms(in_host_memory=True)[strategy].traffic(3) * messages)
    for loaded, stored in moved:
        assert stored == messages * (1 + is_tagged)
        # A tagged word that is polled too soon is read again.
        assert loaded + stored >= floor if is_tagged else loaded + stored == floor


def bytes_while_waiting(strategy):
    """For a peer that never comes: the data that is loaded, and all that goes to headers and flags."""
    with in_host_memory(2, timeout_s=600) as simulation:
        kept = [one_call(simulation, 0, strategy, tokens=1)]
        assert isinstance(simulation.run(len(kept))[0], CollectiveTimeout)
        runtime = simulation.launchers[0].runtime
        loaded, stored = runtime.data_bytes()
        assert stored
        return loaded, runtime.remote_bytes() - loaded - stored


def test_a_pull_does_not_poll_the_data_of_a_late_rank():
    loaded, control = bytes_while_waiting("one_shot_pull")
    assert control and not loaded


@pytest.mark.parametrize("strategy", ["one_shot_push", "two_shot_push"])
def test_the_warps_of_a_push_do_not_all_poll_one_header(strategy):
    """On a GPU such loads queue, which made a call of 128 KiB take ten times as long."""
    loaded, control = bytes_while_waiting(strategy)
    assert control < loaded / 20


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_lost_rank_is_named_and_nothing_more_is_sent(strategy):
    with in_host_memory(3, epoch=41) as simulation:
        kept = [one_call(simulation, rank, strategy, tokens=9) for rank in (0, 2)]
        first, _, third = simulation.run(0)
        assert isinstance(first, CollectiveTimeout) and isinstance(third, CollectiveTimeout)
        assert "rank 2 waited 1 s for rank 1 in call 42 (all_reduce_norm of 9216 bf16 values" in str(third)
        assert all(outputs[2].isnan().all() for _, outputs in kept)

        stored = simulation.launchers[0].runtime.data_bytes()[1]
        simulation.launchers[0].set_timeout(1e6)
        kept = [one_call(simulation, 0, name, tokens=9) for name in STRATEGIES]
        assert str(simulation.run(1)[0]) == str(first)
        assert simulation.launchers[0].runtime.data_bytes()[1] == stored


@pytest.mark.parametrize("ours", EXCHANGES)
def test_ranks_that_disagree_all_fail_at_once(ours):
    others = [{"strategy": name} for name in STRATEGIES if name != ours]
    for change in ({"tokens": 1}, {"tokens": 40}, {"tokens": 0}, {"request": ALL_REDUCE}, *others):
        with in_host_memory(3, timeout_s=1e6) as simulation:
            kept = [
                one_call(simulation, rank, **{"strategy": ours} | (change if rank == 1 else {}))
                for rank in range(3)
            ]
            assert [type(failure) for failure in simulation.run(len(kept))] == [CollectiveMismatch] * 3, (
                change
            )


def test_the_lamport_buffer_lacks_only_a_fence_after_its_clears(tmp_path, monkeypatch):
    """With every load an acquire, none is stale. What then breaks it is a clear that outlives its kernel."""
    load = "packs[i] = ptx::load_system(slots + i * kWarp);"
    clear = "sentinel(), was_received(i));"
    for name, fence in (("bare", ""), ("fenced", "ptx::fence_system();")):
        edits = [(load, "emulator::acquire(), " + load), (clear, clear + fence)]
        runtime = runtime_with_edits("sync/lamport.cuh", edits, tmp_path / name, monkeypatch)
        with nullcontext() if fence else pytest.raises(AssertionError):
            stress("one_shot_push", host_kernels=False, runtime=runtime)
