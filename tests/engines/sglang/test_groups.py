"""SGLang's own groups and graph capture, with no model. On a GPU the graphs are CUDA's."""

import json
from unittest import mock

import pytest
import torch

from tests.engines.sglang import harness
from tests.support import device_tensor
from tests.support.graphs import graph

pytestmark = harness.on_either_machine


@pytest.fixture
def pulling(tmp_path):
    """Messages this small are usually pushed, and a push never reads a peer's input."""
    rules = {"eager": {"larger": "one_shot_pull"}}
    plan = {"format": 1, "plans": [{"ranks": [2], "topologies": ["nvlink", "shared"], "plain": rules}]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    return harness.switch(plan=str(tmp_path / "plan.json"))


def capture_two_graphs(group):
    from sglang.srt.distributed.parallel_state import graph_capture

    inputs, outputs, graphs = [device_tensor((4, 256), torch.float32).zero_() for _ in range(2)], [], []
    with graph_capture():
        for x in inputs:
            group.all_reduce(x)
            with graph(harness.HOST) as captured:
                outputs.append(group.all_reduce(x))
            graphs.append(captured)
    group.tpfuse.check()  # or a replay could overtake the eager calls, which were on another stream
    return inputs, outputs, graphs


def replay_in_turn(group, shift):
    """Rank 1 replays the graph that is `shift` after rank 0's."""
    inputs, outputs, graphs = capture_two_graphs(group)
    rank, sums = group.rank_in_group, []
    for turn in range(4):
        chosen = (turn + rank * shift) % 2
        inputs[chosen].fill_(10 * turn + rank)
        inputs[1 - chosen].fill_(1000)
        graphs[chosen].replay()
        group.tpfuse.check()
        sums.append(outputs[chosen].unique().tolist())
    return {"sums": sums, "buffers": group.tpfuse.stats()["graph_buffers"]}


def _replay_the_same_graph(group):
    return replay_in_turn(group, shift=0)


def _replay_different_graphs(group):
    return replay_in_turn(group, shift=1)


@pytest.mark.parametrize(
    ("function", "arguments", "registered"),
    [
        (_replay_the_same_graph, {}, 2),
        (_replay_the_same_graph, {"enable_memory_saver": True}, 0),
        (_replay_different_graphs, {"attn_dp_size": 2}, 0),
    ],
    ids=["registered", "memory saver", "dp attention"],
)
def test_graphs(launcher, llama, pulling, tmp_path, function, arguments, registered):
    for result in launcher.on_ranks(llama, tmp_path, function, env=pulling, **arguments):
        assert result["sums"] == [[1], [21], [41], [61]]
        assert result["buffers"]["registered"] == registered


_stock_attributes = {}


def _remember_stock_attributes():
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    from engine_plugin.engines._hooks import around

    def remember(original, group, *args, **kwargs):
        original(group, *args, **kwargs)
        _stock_attributes[group] = dict(vars(group))

    around(GroupCoordinator, "__init__", remember)


def _use_the_group(group):
    from sglang.srt.distributed import tensor_model_parallel_all_reduce
    from sglang.srt.runtime_context import get_parallel

    stock, communicator = _stock_attributes[group], group.tpfuse
    torch.compiler.set_stance("default")
    x = torch.full((3, 8), group.rank_in_group + 1.0, device=group.device)
    compiled = torch.compile(lambda x: group.all_reduce(2 * x) + 1, backend="aot_eager", fullgraph=True)
    sums = {
        "ours": tensor_model_parallel_all_reduce(x),
        "strided": group.all_reduce(x.T),
        "integers": group.all_reduce(x.int()),
        "backend": communicator.all_reduce(x, strategy="backend"),
        "compiled": compiled(x),
        "input": x / (group.rank_in_group + 1),
    }
    strategies = communicator.stats()["strategies"]
    return {
        "sums": {name: total.unique().tolist() for name, total in sums.items()},
        "calls": {name: counts["calls"] for name, counts in strategies.items() if counts["calls"]},
        "changed": sorted(name for name, value in vars(group).items() if stock.get(name, ...) is not value),
        "roles": [group is getattr(get_parallel(), f"{role}_group") for role in ("attn_tp", "moe_tp")],
    }


def test_the_group_sums_through_us_and_keeps_its_stock_objects(launcher, llama, tmp_path):
    for result in launcher.on_ranks(llama, tmp_path, _use_the_group, first=_remember_stock_attributes):
        plain = dict.fromkeys(["ours", "strided", "integers", "backend"], [3])  # noqa: RUF024
        assert result["sums"] == plain | {"compiled": [7], "input": [1]}
        assert result["calls"] == {"one_shot_push": 3, "backend": 2}
        assert result["changed"] == ["all_reduce", "destroy", "graph_capture", "tpfuse"]
        assert result["roles"] == [True, True]


def _options_in_force(group):
    return group.tpfuse.config.deterministic


def test_deterministic_inference_makes_the_communicator_deterministic(launcher, llama, tmp_path):
    assert (
        launcher.on_ranks(llama, tmp_path, _options_in_force, enable_deterministic_inference=True)
        == [True] * 2
    )


def _gather_through_the_backend(group):
    x = torch.tensor([[1.0], [2.0]]) * 10**group.rank_in_group
    with mock.patch.object(group, "_all_gather_into_tensor", wraps=group._all_gather_into_tensor) as stock:
        wholes = [group.tpfuse.all_gather(x, dim, strategy="backend").tolist() for dim in (0, 1)]
    return wholes, stock.call_count


@pytest.mark.skipif(harness.ON_GPU, reason="there, the server's test verifies calls in real graphs")
def test_the_backend_gathers_with_sglangs_own_code_which_a_graph_can_hold(launcher, llama, tmp_path):
    wholes = [[[1], [2], [10], [20]], [[1, 10], [2, 20]]]
    assert launcher.on_ranks(llama, tmp_path, _gather_through_the_backend) == [[wholes, 2]] * 2
