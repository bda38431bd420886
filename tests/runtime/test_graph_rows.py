"""A released graph and the graph that took over its row of the table."""

import torch

from tests.support import device_tensor
from tests.support.cases import BF16, new_communicator, pattern
from tests.support.graphs import graph


def replay_both(ctx):
    with new_communicator(ctx) as comm:
        entries = []
        for _ in range(2):
            x = device_tensor((8, 4096), BF16)
            with comm.capture() as captured, graph(ctx) as replayable:
                entries.append((replayable, x, comm.all_reduce(x, strategy="two_shot_pull")))
            assert comm._context.graphs._live[0].rows == range(1)
            if len(entries) == 1:
                captured.release()
        for call, (replayable, x, result) in enumerate(entries * 2):
            own, total = pattern(ctx, call, x.shape)
            x.copy_(own)
            replayable.replay()
            comm.check()
            assert torch.equal(result, total)


def test_a_released_graph_does_not_read_the_inputs_of_the_one_that_has_its_row(ranks):
    ranks.run(2, replay_both)
