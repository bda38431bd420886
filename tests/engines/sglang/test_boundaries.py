"""SGLang's own stage boundaries, in the cases that no small model reaches."""

from types import SimpleNamespace

import pytest
import torch

from tests.engines.sglang import harness

pytestmark = pytest.mark.engine

TOKENS, HIDDEN, TOP_K = 3, 256, 2
DTYPE = torch.bfloat16 if harness.ON_GPU else torch.float32
TOLERANCE = {"atol": 0.06, "rtol": 0.02} if harness.ON_GPU else {"atol": 1e-5, "rtol": 1e-5}


class Stack:
    """Two layers' boundaries, with the same norm before every stage, and numbers in place of compute."""

    def __init__(self, group, norm, provider=None):
        from sglang.srt.layers.layer_boundary import append_stages, declare_attn, declare_ffn, layer_stack
        from sglang.srt.model_executor.forward_mode import ForwardMode

        self.group, self.generator = group, torch.Generator().manual_seed(0)
        self.norm = norm.to(group.device, DTYPE)
        norm.weight.data = self.draw(HIDDEN)
        options = {"fusions": provider}
        with layer_stack():
            (self.attention, self.ffn), (self.next_attention, _) = (
                append_stages((declare_attn(), norm, options), (declare_ffn(), norm, options))
                for _ in range(2)
            )
        self.batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, input_ids=torch.zeros(TOKENS))

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.group.device, DTYPE)

    def run(self, handoff=None, addition=None):
        """Check the input of the FFN and of the next attention. Returns the calls that we served."""
        from sglang.srt.layers.layer_boundary.residual import batch as residual_batch

        communicator, rank = self.group.tpfuse, self.group.rank_in_group
        before = communicator.stats()["operations"]
        embedding, attention, ffn = self.draw(TOKENS, HIDDEN), *self.draw(2, 2, TOKENS, HIDDEN)
        residual_batch.start(self.batch)
        self.attention.prepare(embedding.clone(), self.batch)
        owed = self.attention.finish(attention[rank].clone(), self.batch)
        self._expect(self.ffn.prepare(owed, self.batch), residual := embedding + attention.sum(0))

        output, total = (ffn[rank].clone(), ffn.sum(0)) if handoff is None else handoff(self)
        owed = self.ffn.exit(self.batch).finish(output)
        normed = self.next_attention.prepare(owed, self.batch, post_residual_addition=addition)
        self._expect(normed, residual + total + (0 if addition is None else addition))
        after = communicator.stats()["operations"]
        return {
            name: count - before.get(name, 0) for name, count in after.items() if count != before.get(name)
        }

    def _expect(self, normed, residual):
        torch.testing.assert_close(self.batch.residual_stream.residual, residual, **TOLERANCE)
        torch.testing.assert_close(normed, self.norm.forward_native(residual), **TOLERANCE)


class Provider:
    """A model's own, which takes the FFN's input and declines the attention's."""

    def __init__(self):
        self.asked = []

    def can_defer_finalize(self, plan, batch):
        return True

    def attn_input_fusions(self, plan):
        return (lambda *_: self.asked.append("attention"),)

    def ffn_input_fusions(self, plan):
        from sglang.srt.layers.layer_boundary import FfnInputFusion, SumGroup
        from sglang.srt.runtime_context import get_parallel

        def fuse(partial, residual, batch):
            self.asked.append("ffn")
            group = get_parallel().tp_group
            return plan.norm(type(group).all_reduce(group, partial), residual)

        return (FfnInputFusion(completes=SumGroup.ATTN_TP, run=fuse),)


def trtllm_handoff(stack):
    """What the `flashinfer_trtllm` runner returns: rows in the experts' order, and -1 for another rank's."""
    from sglang.srt.layers.layer_boundary.fusions.moe_finalize import MoeDeferredFinalize

    rows, weights, shared = stack.draw(2, 8, HIDDEN), stack.draw(TOKENS, TOP_K), stack.draw(2, TOKENS, HIDDEN)
    index = torch.tensor([[5, 0], [-1, 7], [2, 3]], dtype=torch.int32, device=rows.device)
    total = (rows[:, index] * (weights * (index >= 0))[..., None]).sum((0, 2)) + shared.sum(0)
    rank = stack.group.rank_in_group
    return MoeDeferredFinalize(rows[rank], weights, index, shared[rank], TOKENS, finish=None), total


def _cross_boundaries(group):
    from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

    class Doubling(RMSNorm):
        def forward_native(self, *args):
            result = super().forward_native(*args)
            return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result

        forward = forward_native

    plain, provider = Stack(group, RMSNorm(HIDDEN)), Provider()
    provided = Stack(group, RMSNorm(HIDDEN), provider)
    return {
        "plain": plain.run(),
        "addition": plain.run(addition=plain.draw(TOKENS, HIDDEN)),
        "gemma": Stack(group, GemmaRMSNorm(HIDDEN)).run(),
        "subclass": Stack(group, Doubling(HIDDEN)).run(),
        "cast first": Stack(group, RMSNorm(HIDDEN, cast_x_before_out_mul=True)).run(),
        "part of a row": Stack(group, RMSNorm(HIDDEN, var_hidden_size=64)).run(),
        "provider": provided.run(),
        "trtllm": provided.run(trtllm_handoff),
        "provider stays": provided.ffn.fusions is provider and provider.asked,
        "misuse": _misuse_rows(group),
    }


def _misuse_rows(group):
    from engine_plugin.engines.sglang._rows import ExpertRows

    rows = ExpertRows(group, torch.ones(6, 8), torch.arange(6).view(3, 2))
    shared, messages = torch.ones(3, 8), []
    for misuse in (lambda: rows.view(4, 6), lambda: rows[:1], lambda: rows + shared + shared):
        with pytest.raises(RuntimeError, match='"fuse_moe": false') as refusal:
            misuse()
        messages.append(str(refusal.value))
    with pytest.raises(TypeError):
        shared.add_(rows)
    return messages


@pytest.fixture(scope="module")
def calls(launcher, llama, tmp_path_factory):
    first, second = launcher.on_ranks(llama, tmp_path_factory.mktemp("boundaries"), _cross_boundaries)
    assert first == second
    return first


@pytest.mark.parametrize("case", ["plain", "addition", "gemma"])
def test_both_boundaries_are_fused(calls, case):
    assert calls[case] == {"all_reduce_norm": 2}


@pytest.mark.parametrize("case", ["subclass", "cast first", "part of a row"])
def test_a_norm_that_computes_something_else_is_left_to_sglang(calls, case):
    assert calls[case] == {"all_reduce": 2}


def test_a_models_own_provider_goes_first_and_we_take_what_it_declines(calls):
    assert calls["provider stays"] == ["ffn", "attention"] * 2
    assert calls["provider"] == {"all_reduce_norm": 1}
    assert calls["trtllm"] == {"moe_finalize_norm": 1}


def test_unsummed_rows_refuse_what_they_cannot_stand_for(calls):
    for message, action in zip(
        calls["misuse"], ["view them", "index them", "add more than one"], strict=True
    ):
        assert action in message
