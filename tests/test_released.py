"""What was released keeps working. The files in released/ are records of it, so never update them."""

import json
from pathlib import Path

import pytest

from engine_plugin import Config
from engine_plugin.collectives._algorithms import STRATEGIES
from engine_plugin.common._files import read_yaml
from engine_plugin.engines import _metrics
from engine_plugin.engines._options import options_in_variable, parse_options
from engine_plugin.tuning._plan import Plan
from tests.support import interface
from tests.support.cases import communicator

FOLDER = Path(__file__).parent / "released"
RELEASED = json.loads((FOLDER / "interface.json").read_text())


def test_every_name_takes_its_released_arguments():
    names = interface.names()
    for name, released in RELEASED["names"].items():
        positional = [each for each in released if not each.startswith("*")]
        assert names[name][: len(positional)] == positional and {*released} <= {*names[name]}, name
        assert all("=" in added for added in {*names[name]} - {*released}), name


def test_the_ops_keep_their_schemas():
    assert {*RELEASED["op_schemas"]} <= {*interface.op_schemas()}


def test_the_options_keep_their_names_and_defaults():
    assert RELEASED["options"].items() <= interface.options().items()
    assert Config(**RELEASED["options"]).model_dump() == Config().model_dump()


def test_the_commands_keep_their_flags():
    commands = interface.commands()
    for name, flags in RELEASED["commands"].items():
        assert {*flags} <= {*commands[name]}, name


def test_the_strategies_and_the_metrics_keep_their_names():
    assert {*STRATEGIES} >= {
        *("one_shot_push", "two_shot_push", "one_shot_pull", "two_shot_pull"),
        *("multicast_push", "switch_reduce", "compressed", "hierarchical", "backend"),
    }
    assert {name: labels for name, (_, labels) in _metrics.COUNTERS.items()}.items() >= {
        "tpfuse_calls": ["strategy"],
        "tpfuse_bytes": ["strategy"],
        "tpfuse_fallbacks": ["reason"],
        "tpfuse_timeouts": [],
    }.items()
    assert _metrics.INFO_LABELS == ("version", "transport", "plan")


def statistics(ctx):
    return communicator(ctx).stats()


def test_the_statistics_keep_their_keys(ranks):
    stats = ranks.run(2, statistics)[0]
    assert {*stats} >= {
        *("version", "topology", "transport", "plan", "strategies"),
        *("operations", "fallbacks", "graph_buffers", "timeouts", "refused"),
    }
    assert {*stats["strategies"]["one_shot_push"]} == {*stats["strategies"]["backend"]} == {"calls", "bytes"}
    assert {*stats["graph_buffers"]} == {"registered", "staged"}


@pytest.mark.parametrize(
    ("world", "topology", "digest"),
    [
        (2, "nvlink", "b396cdae"),
        (8, "nvlink", "402edb8c"),
        (4, "pcie", "9b49d832"),
        (16, "mnnvl", "89c335a2"),
        (16, "islands", "ac7efd86"),
    ],
)
def test_a_released_plan_file_gives_the_same_plan(world, topology, digest):
    assert Plan.from_file(FOLDER / "plan.yaml", world, topology).hash == digest


def test_released_option_files_open_whole(monkeypatch):
    def in_vllm(name):
        return parse_options(read_yaml(FOLDER / name)["additional-config"]["tpfuse"])

    monkeypatch.setenv("TPFUSE", str(FOLDER / "sglang.yaml"))
    for options in (in_vllm("vllm.yaml"), options_in_variable("TPFUSE")):
        assert (options.timeout_s, options.on_incompatible) == (30, "stock")
    assert in_vllm("vllm_deterministic.yaml").deterministic
