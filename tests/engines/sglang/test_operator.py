"""SGLang turns NCCL's NVLS off by default. Only an operator's setting may turn our multicast off."""

import os
import subprocess
import sys

import pytest

from engine_plugin.distributed._operator import NVLS, turned_off
from tests.engines.sglang import harness

pytestmark = [pytest.mark.engine, harness.cpu_only]

MULTICAST = {"multicast_push", "switch_reduce"}


@pytest.mark.parametrize(
    ("operators", "kept"), [({}, MULTICAST), ({NVLS: "0"}, set())], ids=["default", "off"]
)
def test_the_engine(launcher, llama, tmp_path, operators, kept):
    env = harness.switch() | {"TPFUSE_PRETEND": "multicast", **operators}
    run = launcher.generate(llama, tmp_path, env=env, then=_read_the_variable)
    assert run.tokens == llama.tokens
    assert run.extra == "0"
    assert MULTICAST & run.stats[0]["tp"]["strategies"].keys() == kept
    assert (f"{NVLS}=0" in run.log) == bool(operators)


def _read_the_variable(engine, prompts):
    return os.environ[NVLS]


def _start_as_launch_server_does(arguments):
    """That function sets SGLang's variables, and only then loads the plugins."""
    from sglang.srt.entrypoints.engine import _set_envs_and_config
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    settings = ServerArgs(**arguments)
    settings.resolve_once()
    _set_envs_and_config(settings)
    load_plugins()
    return os.environ[NVLS], sorted(turned_off())


@pytest.mark.parametrize("switch", ["1", ""], ids=["on", "on only for a later engine"])
def test_plugins_that_load_after_sglang_has_set_its_default(launcher, llama, tmp_path, switch):
    arguments = harness.engine_arguments(llama)
    assert launcher.call(tmp_path, _start_as_launch_server_does, arguments, env={"TPFUSE": switch}) == [
        "0",
        [],
    ]


def test_the_operators_value_counts_there_too():
    program = (
        "from engine_plugin.distributed import _operator; from engine_plugin.engines import sglang; "
        "sglang.register(); print(*_operator.turned_off())"
    )
    env = harness.environment(SGLANG_RUN_ID="set by now", **{NVLS: "0"})
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split() == [NVLS]
