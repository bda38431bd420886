"""SGLang started from its command line, with processes that it spawns as it does in production."""

import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine_plugin import __version__
from tests.engines.sglang import harness
from tests.engines.vllm.harness import NEW_TOKENS, SMALL, _process_tree, wait_until

pytestmark = pytest.mark.engine

CALLS_A_STEP = 2 * SMALL["num_hidden_layers"] + 2  # with the embedding's, and the roll call


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return [sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]


def metered_calls(http):
    return sum(sample.value for sample in metric(http, "tpfuse_calls_total", rank="1", group="tp"))


def complete(http, prompt):
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    return http.post("/generate", json={"input_ids": prompt, "sampling_params": greedy})


def test_server_reports_its_calls(llama, tmp_path, gpu_sharing):
    port = harness.free_port()
    arguments = harness.engine_arguments(llama, host="127.0.0.1", port=port, enable_metrics=True)
    command = [sys.executable, "-m", "sglang.launch_server", *harness.flags(arguments)]
    env = harness.environment(**harness.switch(), TPFUSE_SGLANG_SHIMS_SPAWN="1")
    with (
        _process_tree(command, tmp_path / "sglang.log", env) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=harness.DEADLINE_S, trust_env=False
        ) as http,
    ):
        wait_until(
            lambda: "ready to roll" in harness.read_log(tmp_path) or server.poll() is not None,
            "SGLang to start",
            harness.DEADLINE_S,
        )
        (info,) = metric(http, "tpfuse_info", rank="1")
        assert info.labels["version"] == __version__
        assert f"transport {info.labels['transport']}" in harness.read_log(tmp_path)
        at_start = metered_calls(http)

        assert [complete(http, prompt).json()["output_ids"] for prompt in llama.prompts] == llama.tokens
        expected = at_start + len(llama.prompts) * NEW_TOKENS * CALLS_A_STEP
        wait_until(lambda: metered_calls(http) >= expected, "the metrics to catch up")
        assert [sample.value for sample in metric(http, "tpfuse_timeouts_total")] == [0, 0]
