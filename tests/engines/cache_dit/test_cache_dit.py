"""Real cache-dit and diffusers on two ranks: the adapter changes no bit of a transformer's output."""

import functools
import gc
import logging
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from engine_plugin import CollectiveMismatch, Config
from engine_plugin.collectives.all_to_all import _reference
from engine_plugin.collectives.all_to_all._agreement import Agreement
from engine_plugin.collectives.all_to_all._kernel import PushKernel
from tests.support import Ranks
from tests.support.all_to_all import workspaces
from tests.support.cases import BF16, FP32, assert_same_bits, config
from tests.support.graphs import graph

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


def gather_without_functional_collectives(tensor, dim, group):
    shards = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(shards, tensor, group)
    return torch.cat(shards, dim)


def flux(ctx, heads, image_tokens, text_tokens, dtype=FP32, attention_backend="native", **parallelism):
    """A transformer with two attentions, as a function of nothing; and its output on one rank."""
    import cache_dit
    from diffusers import FluxTransformer2DModel

    # The gather at the model's end stays cache-dit's, and its functional form crashes gloo on CUDA tensors.
    if ctx.device.type == "cuda":
        ctx.monkeypatch.setattr(
            "cache_dit.distributed.core._context_parallel.funcol",
            SimpleNamespace(all_gather_tensor=gather_without_functional_collectives),
        )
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
    model, inputs = (
        model.to(ctx.device, dtype).eval(),
        {name: x.to(ctx.device, dtype) for name, x in inputs.items()},
    )

    @torch.inference_mode()
    def forward():
        return model(**inputs, return_dict=False)[0]

    unsharded = forward()
    cache_dit.enable_cache(
        cache_dit.BlockAdapter(transformer=model),
        parallelism_config=cache_dit.ParallelismConfig(
            ulysses_size=2, attention_backend=attention_backend, **parallelism
        ),
    )
    forward.model = model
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


def parallel_config(ctx, mesh=None, **options):
    from cache_dit.distributed.core import _ContextParallelConfig

    parallel = _ContextParallelConfig(ulysses_degree=2, **options)
    mesh = mesh or init_device_mesh(ctx.device.type, (1, 2), mesh_dim_names=parallel.mesh_dim_names)
    parallel.setup(ctx.rank, 2, ctx.device, mesh)
    return parallel


def one_attention(ctx, strategy, kv_heads, return_lse, transfers):
    """Rank 1 has as many keys as queries, and rank 0 has not."""
    from cache_dit.distributed.core._templated_ulysses import UlyssesAttention

    parallel = parallel_config(ctx, **ANY)
    torch.manual_seed(ctx.rank)
    query = torch.randn(2, 5 - ctx.rank, 6, HEAD_SIZE).to(ctx.device, BF16)
    key, value = torch.randn(2, 2, 4, kv_heads, HEAD_SIZE).to(ctx.device, BF16)

    def forward():
        options = None, 0.0, False, None, kv_heads != 6, return_lse, strategy, attend, None, parallel
        result = UlyssesAttention.apply(query, key, value, *options)
        return result if return_lse else (result,)

    stock = forward()
    for lengths_repeat in (False, True):
        with adapter(ctx, lengths_repeat=lengths_repeat) as counts:
            forward()
            counts.clear()
            for ours, theirs in zip(forward(), stock, strict=True):
                assert_same_bits(ours, theirs)
            assert counts["prepare"] == transfers and bool(counts["layout"]) != lengths_repeat


@pytest.mark.parametrize(
    ("strategy", "kv_heads", "return_lse", "transfers"),
    [
        ("group_aligned_flash_varlen", 3, False, 4),
        ("group_aligned_flash_varlen", 6, False, 4),
        ("replicate_kv_sequence", 1, False, 2),
        (None, 6, True, 5),
    ],
)
def test_grouped_queries_cross_attention_and_lse(pair, strategy, kv_heads, return_lse, transfers):
    pair.run(2, one_attention, strategy, kv_heads, return_lse, transfers, timeout=300)


def compiled_blocks(ctx, shape, parallelism):
    """Compiled first without the adapter, where stock can be, then with it, then without it again."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    forward, _ = flux(ctx, *shape, **parallelism)
    stock, counter = forward(), CompileCounterWithBackend("aot_eager")
    forward.model.compile_repeated_blocks(fullgraph=True, backend=counter)
    compiles_alone = not parallelism
    if compiles_alone:
        forward()
    counter.frame_count = 0
    with adapter(ctx) as counts:
        torch.testing.assert_close(forward(), stock)
        counts.clear()
        torch.testing.assert_close(forward(), stock)
        assert counts["prepare"] == 8 and counter.frame_count == 2  # a graph for each kind of block
    if compiles_alone:
        torch.testing.assert_close(forward(), stock)


@pytest.mark.parametrize(
    ("shape", "parallelism"), [((4, 12, 6), {}), ((5, 12, 7), ANY | ASYNC)], ids=["even", "any length, async"]
)
def test_each_block_compiles_to_one_graph_with_our_transfers(pair, shape, parallelism):
    pair.run(2, compiled_blocks, shape, parallelism, timeout=600)


def grouped_and_compiled(ctx, fullgraph):
    """Without `fullgraph`, reading the exchanged lengths breaks the graph."""
    from cache_dit.distributed.core import _All2AllComm

    parallel = parallel_config(ctx)

    def there_and_back(query, key):
        sender = _All2AllComm(parallel)
        query, key, _, _, split, own_tokens = sender.send_group_aligned_gqa_qkv(query, key, key)
        return sender.send_group_aligned_gqa_o(query + key.sum(), split, own_tokens)

    compiled = torch.compile(there_and_back, fullgraph=fullgraph, dynamic=True, backend="aot_eager")
    inputs = [
        [torch.randn(2, tokens + ctx.rank, heads, HEAD_SIZE).to(ctx.device) for heads in (6, 3)]
        for tokens in (4, 9)
    ]
    stock = [there_and_back(*each) for each in inputs]
    with adapter(ctx):
        torch.testing.assert_close([compiled(*each) for each in inputs], stock)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_group_aligned_heads_compile_for_any_length(pair, fullgraph):
    pair.run(2, grouped_and_compiled, fullgraph, timeout=300)


def gradients(ctx, shape, parallelism, compiles):
    forward, _ = flux(ctx, *shape, **parallelism)
    block = forward.model.transformer_blocks[0]
    _, image_tokens, text_tokens = shape
    torch.manual_seed(ctx.rank)
    own_tokens = image_tokens // 2, (text_tokens + 1 - ctx.rank) // 2
    width = shape[0] * HEAD_SIZE
    image, text = (torch.randn(2, tokens, width).to(ctx.device).requires_grad_() for tokens in own_tokens)
    attention, leaves = block.attn, [image, text, *block.attn.parameters()]

    def differentiate():
        return torch.autograd.grad(sum(out.square().sum() for out in attention(image, text)), leaves)

    stock = differentiate()
    with adapter(ctx) as counts:
        if compiles:
            attention = torch.compile(attention, fullgraph=True, backend="aot_eager")
        differentiate()
        counts.clear()
        torch.testing.assert_close(differentiate(), stock)
        assert counts["prepare"] == 8


@pytest.mark.parametrize(
    ("shape", "parallelism", "compiles"),
    [((4, 12, 6), ASYNC, False), ((5, 12, 7), ASYNC | ANY, False), ((4, 12, 6), ASYNC, True)],
    ids=["even", "any length", "compiled"],
)
def test_a_backward_pass_gives_stocks_gradients(pair, shape, parallelism, compiles):
    pair.run(2, gradients, shape, parallelism, compiles, timeout=300)


@contextmanager
def flash_attention_on_the_cpu():
    """torch has it there too, under another name."""

    def flash(query, key, value, *_args, **_kwargs):
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
        return out, lse, *[torch.empty(0)] * 2, 0, 0, *[torch.empty(0)] * 3

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
        yield


def a_backend_of_diffusers(ctx, shape, parallelism, exchanges):
    with flash_attention_on_the_cpu():
        forward, _ = flux(ctx, *shape, dtype=BF16, attention_backend="_native_flash", **parallelism)
        stock = forward()
        with adapter(ctx) as counts:
            forward()
            counts.clear()
            assert_same_bits(forward(), stock)
            assert counts == Counter(prepare=8, layout=exchanges)


@pytest.mark.parametrize(("shape", "parallelism", "exchanges"), [((4, 12, 6), {}, 0), ((5, 12, 7), ANY, 4)])
def test_a_backend_that_only_diffusers_has_is_served(pair, shape, parallelism, exchanges):
    pair.run(2, a_backend_of_diffusers, shape, parallelism, exchanges, timeout=300)


def templates_of_diffusers(ctx):
    """Its template with a backward pass, that pass compiled, and the exchange around its ring attention."""
    from diffusers.models import attention_dispatch as dispatch

    parallel = parallel_config(ctx)
    torch.manual_seed(ctx.rank)
    inputs = [torch.randn(2, 5, 4, HEAD_SIZE).to(ctx.device).requires_grad_() for _ in range(3)]
    ops = {
        "forward_op": dispatch._native_attention_forward_op,
        "backward_op": dispatch._native_attention_backward_op,
    }

    def forward():
        return dispatch._templated_context_parallel_attention(*inputs, **ops, _parallel_config=parallel)

    def run():
        out = dispatch.SeqAllToAllDim.apply(parallel._ulysses_mesh.get_group(), forward(), 2, 1)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    stock, stock_forward = run(), forward()
    with adapter(ctx) as counts:
        run()
        counts.clear()
        for ours, theirs in zip(run(), stock, strict=True):
            assert_same_bits(ours, theirs)
        with torch.no_grad():
            torch.testing.assert_close(
                torch.compile(forward, fullgraph=True, backend="eager")(), stock_forward
            )
        assert counts["prepare"] == 10 + 4


def test_the_other_all_to_alls_of_diffusers_are_served(pair):
    pair.run(2, templates_of_diffusers, timeout=300)


def silence(ctx):
    with mock.patch.object(logging.getLogger("tpfuse"), "warning") as warning:
        ctx.monkeypatch.delattr("diffusers.models.attention_dispatch._all_to_all_single")
        with adapter(ctx):
            pass
    first, second = (call.args[0] % call.args[1:] for call in warning.call_args_list)
    assert "_native_flash" in first and "_all_to_all_single is missing" in first
    assert "served no transfer" in second


def test_what_is_not_served_is_warned_of(pair):
    pair.run(2, silence, timeout=300)


def broken_promise(ctx):
    from engine_plugin.engines import cache_dit

    eight, nine = (flux(ctx, 4, 12, tokens, **ANY)[0] for tokens in (8, 9))
    with pytest.raises(CollectiveMismatch) as caught, adapter(ctx, lengths_repeat=True):
        eight()
        nine.model.transformer_blocks[0].attn(
            *(torch.ones(2, tokens, 64, device=ctx.device) for tokens in (6, 5 - ctx.rank))
        )
        cache_dit.check()
    assert ctx.rank == 1 or "lengths_repeat=True does not hold" in str(caught.value)


def test_lengths_that_do_not_repeat_are_an_error_at_once(pair):
    pair.run(2, broken_promise, timeout=300)


def captured(ctx):
    from cache_dit.distributed.core import _All2AllComm

    parallel = parallel_config(ctx, **ANY)
    x = torch.full((1, 5 - ctx.rank, 2, HEAD_SIZE), 1.0 + ctx.rank, device=ctx.device)

    def there_and_back(x):
        sender = _All2AllComm(parallel)
        return sender.send_o(sender.send_q(x).wait()).wait()

    def refused(x, advice):
        with graph(ctx), pytest.raises(RuntimeError, match=advice):
            there_and_back(x)

    with adapter(ctx):
        refused(x, "run one forward pass before")
        there_and_back(x)
        refused(x, "lengths_repeat=True")
    with adapter(ctx, lengths_repeat=True):
        there_and_back(x)
        refused(x[:, :2], "run these shapes once before")
        with graph(ctx) as recorded:
            out = there_and_back(x)
        x += 5
        recorded.replay()
        assert torch.equal(out, x)


def test_a_graph_captures_it_or_the_error_says_what_to_do(pair):
    pair.run(2, captured, timeout=300)


def discarded_meshes(ctx):
    from cache_dit.distributed.core import _All2AllComm

    def use(parallel):
        x = torch.full((1, 3, 2, HEAD_SIZE), 1.0 + ctx.rank, device=ctx.device)
        assert _All2AllComm(parallel).send_q(x).wait()[0, :, 0, 0].tolist() == [1, 1, 1, 2, 2, 2]

    def with_a_new_group():
        mesh = DeviceMesh.from_group(
            [dist.new_subgroups(1)[0], dist.new_group()],
            ctx.device.type,
            mesh=[[0, 1]],
            mesh_dim_names=("ring", "ulysses"),
        )
        return parallel_config(ctx, mesh)

    small, large = 1 << 20, 8 << 20
    gc.freeze()  # hides the meshes of earlier tests that torch's compiler still holds
    earlier = with_a_new_group()
    with workspaces() as held, adapter(ctx):
        use(with_a_new_group())
        gc.collect()
        assert held() == [small, large]
        use(earlier)
        del earlier
        for destroys in (False, True, False):
            parallel = with_a_new_group()
            use(parallel)
            assert held() == [small, large]
            if destroys:
                dist.destroy_process_group(parallel._ulysses_mesh.get_group())
            # Rank 1 lets go of each mesh only when the next one exists.
            late = parallel if ctx.rank == 1 else None
            del parallel
            gc.collect()
        del late
        gc.collect()
        assert held() == [small]
    gc.unfreeze()
    assert held() == []


def test_meshes_share_a_workspace_and_the_last_one_frees_it(pair):
    pair.run(2, discarded_meshes, timeout=300)


def deadline(ctx):
    from engine_plugin.engines import cache_dit

    forward, _ = flux(ctx, 4, 12, 6)
    cache_dit.enable(Config(emulate=ctx.emulate, max_sms=ctx.sms, workspace_bytes="8MiB"))
    try:
        forward()
        (group,) = cache_dit._groups.active._groups.values()
        assert group.comm.config.timeout_s == 0.95 * dist.default_pg_timeout.total_seconds()
    finally:
        cache_dit.disable()


def test_the_default_deadline_is_just_under_the_process_groups(pair):
    pair.run(2, deadline, timeout=300)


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
