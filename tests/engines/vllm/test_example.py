"""`make run`: a pretrained model gives its own tokens, with every allreduce fused."""

import argparse
import importlib.util
import os
import re
import sys
from unittest import mock

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from examples import vllm_generate
from tests.engines.vllm import harness
from tests.support.install import install


@pytest.fixture(scope="module")
def small_llama(tmp_path_factory):
    """A random model with the pretrained one's heads, a word for each token, and its prompts in words."""
    sizes = {"hidden_size": 576, "intermediate_size": 768, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = harness.random_model(
        tmp_path_factory.mktemp("words"), "llama", vocab_size=576, max_position_embeddings=512, **sizes
    )
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(576)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model.path)
    return model, [" ".join(f"w{token}" for token in prompt) for prompt in model.prompts]


def run_example(folder, *arguments, package_in=harness.ROOT):
    """What the terminal shows, and the engine's log."""
    terminal, log = folder / "terminal", folder / "engine.log"
    command = [sys.executable, vllm_generate.__file__, "--log", str(log), *arguments]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(package_in), os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "",  # the bytecode shows which copy of the package ran
        "VLLM_CACHE_ROOT": str(folder / "vllm-cache"),
    }
    with harness.process_tree(command, terminal, env) as process:
        status = process.wait(harness.DEADLINE_S)
    assert status == 0, log.read_text(errors="replace")
    return terminal.read_text(), log.read_text(errors="replace")


def assert_all_fused(terminal, log, allreduces):
    lines = terminal.splitlines()
    assert len(lines) < 30
    assert "3 ranks" in terminal
    assert "tokens equal transformers'" in lines
    assert f"tpfuse: {allreduces} of {allreduces} allreduces are fused" in lines
    assert harness.fusion_lines(log) == [f"{allreduces} of {allreduces} allreduces are fused"]
    calls = dict(re.findall(r"^  (\w+) +([\d,]+) calls", terminal, re.MULTILINE))
    ours = sum(int(count.replace(",", "")) for name, count in calls.items() if name != "backend")
    assert ours >= harness.NEW_TOKENS * allreduces


@pytest.mark.engine
def test_pretrained_model_answers_with_every_allreduce_fused(tmp_path):
    """From a wheel that is installed outside the checkout."""
    if harness.ON_GPU:
        try:
            hf_hub_download(vllm_generate.MODEL, "model.safetensors", etag_timeout=10)
        except OSError as error:
            pytest.skip(f"this GPU host cannot get the model: {error}")
    site = install(tmp_path, "wheel")
    terminal, log = run_example(tmp_path, package_in=site)
    bytecode = importlib.util.cache_from_source(site / "engine_plugin/engines/vllm/_worker.py")
    assert os.path.exists(bytecode), "the workers used another copy"
    assert "-> 'The capital of France is Paris.'" in terminal
    assert "Jupiter" in terminal
    assert_all_fused(terminal, log, 61)


@pytest.mark.engine
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_model_in_a_folder_on_a_gpu(small_llama, tmp_path, dtype):
    model, prompts = small_llama
    arguments = ["--model", str(model.path), "--tokens", str(harness.NEW_TOKENS), *prompts]
    assert_all_fused(*run_example(tmp_path, f"--dtype={dtype}", *arguments), 5)


def test_one_wrong_token_is_not_called_equal(small_llama):
    model, prompts = small_llama
    stats = {"transport": "vmm", "strategies": {}, "fusion": {"fused": 5, "unfused": {}}}

    def says_equal(tokens):
        arguments = argparse.Namespace(model=model.path, prompts=prompts, tokens=harness.NEW_TOKENS, tp=None)
        lines = []
        with (
            mock.patch("torch.cuda.device_count", return_value=3),
            mock.patch.object(vllm_generate, "serve", return_value=(tokens, stats, stats)),
        ):
            return vllm_generate.run(arguments, lines.append), "tokens equal transformers'" in lines

    first, second = model.tokens
    assert says_equal([first, second]) == (True, True)
    assert says_equal([first, [*second[:-1], second[-1] + 1]]) == (False, False)
