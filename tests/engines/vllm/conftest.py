import pytest

from tests.engines.vllm import harness


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return harness.random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def qwen3_moe(tmp_path_factory):
    return harness.random_model(tmp_path_factory.mktemp("qwen3_moe"), "qwen3_moe", **harness.SMALL_MOE)
