"""Real cache-dit and diffusers on two ranks: the adapter changes no bit of a transformer's output."""

import functools
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from engine_plugin.ulysses import Ulysses, _reference
from engine_plugin.ulysses._agreement import Agreement
from engine_plugin.ulysses._kernel import PushKernel
from tests.support import Ranks
from tests.support.cases import BF16, assert_same_bits, config, new_communicator

pytestmark = pytest.mark.engine

HEAD_SIZE = 16


@pytest.fixture(scope="module")
def pair():
    """cache-dit makes its groups from the whole world, and patches diffusers for good."""
    with Ranks(2) as pool:
        yield pool


@contextmanager
def adapter(ctx, **options):
    """Yields counts of the push kernel's calls and of the exchanges of lengths."""
    from engine_plugin.engines import cache_dit

    counts = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((PushKernel, "prepare"), (Agreement, "layout")):
            patch.setattr(owner, name, counted(getattr(owner, name), name, counts))
        cache_dit.enable(config(ctx), **options)
        try:
            yield counts
            cache_dit.check()
        finally:
            cache_dit.disable()


def counted(function, name, counts):
    def wrapper(*args):
        counts[name] += 1
        return function(*args)

    return wrapper


def flux(ctx, heads, image_tokens, text_tokens, **parallelism):
    """A transformer with two attentions, as a function of nothing; and its output on one rank."""
    import cache_dit
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=HEAD_SIZE,
        num_attention_heads=heads,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, image_tokens, 4),
        "encoder_hidden_states": torch.randn(2, text_tokens, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(9, (image_tokens, 3)).float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }
    model, inputs = model.to(ctx.device).eval(), {name: x.to(ctx.device) for name, x in inputs.items()}

    @torch.inference_mode()
    def forward():
        return model(**inputs, return_dict=False)[0]

    unsharded = forward()
    cache_dit.enable_cache(
        cache_dit.BlockAdapter(transformer=model),
        parallelism_config=cache_dit.ParallelismConfig(
            ulysses_size=2, attention_backend="native", **parallelism
        ),
    )
    return forward, unsharded


def with_fp8_rounding(ctx):
    """cache-dit's FP8 has other scales, so here its plain all-to-all moves what our codec would give."""
    from cache_dit.distributed.core import _distributed_primitives as primitives

    for name in ("qkv", "o", "any_qkv", "any_o"):
        plain = getattr(primitives, f"_all_to_all_single_{name}_async")
        rounding = functools.partial(lambda send, x, *a, **k: send(_reference.through_fp8(x), *a, **k), plain)
        ctx.monkeypatch.setattr(primitives, f"_all_to_all_single_{name}_fp8_async", rounding)


def same_output(ctx, shape, parallelism, exchanges):
    forward, unsharded = flux(ctx, *shape, **parallelism)
    with_fp8_rounding(ctx)
    stock = forward()
    with adapter(ctx) as counts:
        assert_same_bits(forward(), stock)
        counts.clear()
        assert_same_bits(forward(), stock)
        assert counts == Counter(prepare=8, layout=exchanges)
    assert_same_bits(forward(), stock)
    if parallelism.get("ulysses_float8"):
        assert 1e-4 < (stock - unsharded).norm() / unsharded.norm() < 1 / 15
    else:
        torch.testing.assert_close(stock, unsharded)


ANY, FP8, ASYNC = {"ulysses_anything": True}, {"ulysses_float8": True}, {"ulysses_async": True}


# The text makes the lengths uneven: gloo cannot gather uneven shards of the image at the model's end.
@pytest.mark.parametrize(
    ("shape", "parallelism", "exchanges"),
    [
        ((4, 12, 6), {}, 0),
        ((5, 12, 7), ANY, 4),
        ((5, 12, 6), FP8, 0),
        ((4, 12, 6), ASYNC, 0),
        ((5, 12, 7), ANY | FP8 | ASYNC, 4),
    ],
    ids=["even", "any length", "fp8", "async", "all at once"],
)
def test_a_transformer_gives_the_same_output(pair, shape, parallelism, exchanges):
    pair.run(2, same_output, shape, parallelism, exchanges, timeout=300)


def repeated_lengths(ctx):
    forward, _ = flux(ctx, 4, 12, 7, **ANY)
    stock = forward()
    with adapter(ctx, lengths_repeat=True) as counts:
        for _ in range(2):
            assert_same_bits(forward(), stock)
        assert counts["layout"] == 2


def test_lengths_that_repeat_are_exchanged_once(pair):
    pair.run(2, repeated_lengths, timeout=300)


def attend(_ctx, query, key, value, _mask, _dropout, _causal, _scale, gqa, return_lse, **_options):
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=gqa).transpose(1, 2)
    return (out, (query @ key.mT).float().logsumexp(3).transpose(1, 2)) if return_lse else out


def one_attention(ctx, strategy, kv_heads, return_lse, transfers):
    """Rank 1 has as many keys as queries, and rank 0 has not."""
    from cache_dit.distributed.core import _ContextParallelConfig
    from cache_dit.distributed.core._templated_ulysses import UlyssesAttention
    from torch.distributed.device_mesh import init_device_mesh

    parallel = _ContextParallelConfig(ulysses_degree=2, ulysses_anything=True)
    mesh = init_device_mesh(ctx.device.type, (1, 2), mesh_dim_names=parallel.mesh_dim_names)
    parallel.setup(ctx.rank, 2, ctx.device, mesh)
    torch.manual_seed(ctx.rank)
    query = torch.randn(2, 5 - ctx.rank, 6, HEAD_SIZE).to(ctx.device, BF16)
    key, value = torch.randn(2, 2, 4, kv_heads, HEAD_SIZE).to(ctx.device, BF16)

    def forward():
        options = None, 0.0, False, None, kv_heads != 6, return_lse, strategy, attend, None, parallel
        result = UlyssesAttention.apply(query, key, value, *options)
        return result if return_lse else (result,)

    stock = forward()
    with adapter(ctx) as counts:
        forward()
        counts.clear()
        for ours, theirs in zip(forward(), stock, strict=True):
            assert_same_bits(ours, theirs)
        assert counts["prepare"] == transfers


@pytest.mark.parametrize(
    ("strategy", "kv_heads", "return_lse", "transfers"),
    [("group_aligned_flash_varlen", 3, False, 4), ("replicate_kv_sequence", 1, False, 2), (None, 6, True, 5)],
)
def test_grouped_queries_cross_attention_and_lse(pair, strategy, kv_heads, return_lse, transfers):
    pair.run(2, one_attention, strategy, kv_heads, return_lse, transfers, timeout=300)


def compiled(ctx):
    """Here because these ranks have imported the compiler already."""
    with new_communicator(ctx) as comm:
        ulysses = Ulysses(comm)

        def block(x):
            layout = ulysses.layout(x)
            return ulysses.to_tokens(ulysses.to_heads(x + 1, layout).wait() * 2, layout).wait() - 2

        x = torch.arange(96.0 * (1 + ctx.rank), device=ctx.device).view(1, -1, 3, 16)
        assert torch.equal(torch.compile(block, backend="eager")(x), 2 * x)


def test_under_torch_compile(pair):
    pair.run(2, compiled, timeout=300)


def misuse(ctx):
    from engine_plugin.engines import cache_dit

    with pytest.raises(TypeError, match="config must be a Config"):
        cache_dit.enable({"timeout_s": 1})
    with adapter(ctx), pytest.raises(RuntimeError, match="already enabled"):
        cache_dit.enable()
    ctx.monkeypatch.delattr(
        "cache_dit.distributed.core._distributed_primitives._all_to_all_single_o_custom_heads"
    )
    with pytest.raises(RuntimeError, match=r"needs cache-dit 1\.5 .*o_custom_heads is missing"):
        cache_dit.enable()


def test_misuse_is_named(pair):
    pair.run(2, misuse, timeout=300)
