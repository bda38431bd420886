"""The size from which steps are split, against a scripted clock, and the log's suggestion."""

import logging
from unittest import mock

from engine_plugin.engines import _overlap
from engine_plugin.engines._options import EngineOptions
from tests.support.cases import new_communicator


def lines_of(logger):
    return [call.args[0] % call.args[1:] for call in logger.info.call_args_list]


def choose(ctx):
    def chosen(split_seconds, max_tokens=4096, **options):
        """A whole step takes a second per token. Returns the threshold, the sizes timed and the log."""
        sizes, logger = [], mock.Mock(logging.Logger)

        def step(tokens, split):
            sizes.extend([tokens] * split)
            return split_seconds(tokens) if split else tokens

        options = EngineOptions(overlap=True, **options)
        return _overlap.choose_min_tokens(comm, options, step, max_tokens, logger), sizes, lines_of(logger)

    def on_rank_0(line):
        return [f"tpfuse: overlap splits {line}"] * (ctx.rank == 0)

    ctx.monkeypatch.setattr(_overlap, "clock_for", lambda device: lambda run: run())
    with new_communicator(ctx) as comm:
        # By its own clock, rank 0 would split from 256 tokens.
        assert chosen(lambda tokens: tokens / 2 + (100, 700)[ctx.rank]) == (
            1536,
            [4096, 2048, 1024, 1536, 1280, 1408],
            on_rank_0(
                "steps of 1536 tokens or more (measured: 0.84x at 1024, "
                "0.96x at 1280, 1.00x at 1408, 1.05x at 1536, 1.19x at 2048, 1.49x at 4096)"
            ),
        )
        assert chosen(lambda tokens: tokens / 2 + 900)[0] == 1920
        # A prompt of 2,048 tokens gains, though the sizes that are timed first lie on either side of it.
        assert chosen(lambda tokens: tokens / 2 + 850, 4352)[0] == 1904
        never = on_rank_0("no step (measured: 1.01x at 4096)")
        assert chosen(lambda tokens: tokens * 0.99) == (None, [4096], never)
        assert chosen(lambda tokens: tokens / 2, 1 << 20)[:2] == (128, [8192 >> n for n in range(7)])
        assert chosen(lambda tokens: tokens / 2, 100)[:2] == (100, [100])

        assert chosen(None, overlap_min_tokens=7)[:2] == (7, [])
        too_large = on_rank_0("no step (a step has at most 4096 tokens, and the threshold is 5000)")
        assert chosen(None, overlap_min_tokens=5000) == (None, [], too_large)
        assert chosen(None, deterministic=True)[:2] == (_overlap.UNMEASURED_MIN_TOKENS, [])


def test_the_ranks_agree_on_a_threshold_by_the_slowest_ones_times(ranks):
    ranks.run(2, choose)


def suggest(ctx):
    counts = []
    for options in ({}, {"transport": "host"}):
        logger = mock.Mock(logging.Logger)
        with new_communicator(ctx, **options) as comm:
            _overlap.suggest_overlap(comm, logger)
        counts.append(sum('"overlap": true' in line for line in lines_of(logger)))
    return counts


def test_one_rank_suggests_overlap_and_only_over_a_slow_link(ranks):
    assert ranks.run(2, suggest) == [[0, 1], [0, 0]]
