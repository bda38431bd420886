"""SGLang started from its command line, with schedulers that load the plugin themselves as in production."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from engine_plugin import __version__
from tests.engines.sglang import harness
from tests.engines.sglang.server import serve
from tests.engines.vllm.harness import NEW_TOKENS, SMALL, wait_until
from tests.support import alerts
from tests.support.ports import reserve_ports

pytestmark = harness.on_either_machine

CALLS_PER_STEP = 2 * SMALL["num_hidden_layers"] + 1  # with the embedding's


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return [sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]


def metered_calls(http):
    return sum(sample.value for sample in metric(http, "tpfuse_calls_total", rank="1", group="tp"))


def complete(http, prompt):
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    return http.post("/generate", json={"input_ids": prompt, "sampling_params": greedy})


def test_server_reports_its_calls(launcher, llama, tmp_path):
    port = reserve_ports()
    arguments = harness.engine_arguments(llama, host="127.0.0.1", port=port, enable_metrics=True)
    env = harness.switch(verify=True) | {"TPFUSE_SGLANG_SHIMS_START": "forkserver"}
    with (
        launcher.running(tmp_path, serve, harness.flags(arguments), env=env) as has_ended,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=harness.DEADLINE_S, trust_env=False
        ) as http,
    ):
        wait_until(
            lambda: "ready to roll" in harness.read_log(tmp_path) or has_ended(),
            "SGLang to start",
            harness.DEADLINE_S,
        )
        (info,) = metric(http, "tpfuse_info", rank="1")
        assert info.labels["version"] == __version__
        assert f"transport {info.labels['transport']}" in harness.read_log(tmp_path)
        for name in ("tpfuse_allreduces", "tpfuse_fused_allreduces"):
            wait_until(lambda name=name: len(metric(http, name)) == 2, "both ranks' reports")
            assert [sample.value for sample in metric(http, name, group="tp")] == [CALLS_PER_STEP] * 2
        assert not metric(http, "tpfuse_unfused_allreduces")
        at_start = metered_calls(http)

        assert [complete(http, prompt).json()["output_ids"] for prompt in llama.prompts] == llama.tokens
        expected = at_start + len(llama.prompts) * NEW_TOKENS * CALLS_PER_STEP
        wait_until(lambda: metered_calls(http) >= expected, "the metrics to catch up")
        assert [sample.value for sample in metric(http, "tpfuse_timeouts_total")] == [0, 0]
        alerts.assert_exported("sglang:", http.get("/metrics").text)
        for rank in "01":
            labels = {"operation": "all_reduce_norm", "rank": rank}
            assert sum(sample.value for sample in metric(http, "tpfuse_verified_total", **labels)) > 0
        assert {sample.value for sample in metric(http, "tpfuse_disagreements_total")} == {0}
