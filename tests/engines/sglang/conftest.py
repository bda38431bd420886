import contextlib

import pytest

from engine_plugin.cli._shared_gpu import mps_daemon
from tests.engines.sglang import harness
from tests.engines.vllm.harness import SMALL_MOE, random_model


@pytest.fixture(scope="session")
def launcher():
    with (
        mps_daemon() if harness.ON_GPU else contextlib.nullcontext(),
        contextlib.closing(harness.Launcher()) as one,
    ):
        yield one


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def qwen3_moe(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("qwen3_moe"), "qwen3_moe", **SMALL_MOE)
