"""Traces the norm and quantisation layers of vLLM, runs the compiler passes, and runs the result."""

import contextlib
import functools
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from vllm import _custom_ops
from vllm.compilation.passes.inductor_pass import InductorPass, pass_context
from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config.utils import Range
from vllm.distributed import get_ep_group, get_tp_group
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization import input_quant_fp8
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils, mxfp8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from engine_plugin import reference
from engine_plugin.quant import Quant
from tests.engines.vllm.fusion import cuda_ops

HIDDEN = 512
# These launch no kernel.
FREE = ("getitem", "reshape", "view", "slice", "permute", "squeeze", "empty", "sym_size", "built-in function")


class UsersPass(InductorPass):
    """Runs as a user's own pass, and records what is left of the graph."""

    graphs = 0

    def __call__(self, graph):
        self.graphs += 1
        self.fused, self.others = [], []
        for node in graph.nodes:
            name = str(node.args[0] if "auto_functionalized" in str(node.target) else node.target)
            if node.op != "call_function" or any(word in name for word in FREE):
                continue
            if name.startswith("tpfuse.") and "outputs" in node.kwargs:
                options = node.kwargs
                words = [name.split(".")[1], options["outputs"], options["quant"], options["quant_layout"]]
                words += [
                    key for key in ("weight_bias", "pre_weight", "layer_scale", "pad_to") if options[key]
                ]
                words += ["branch_scale"] * (options["branch_scale"] != 1)
                self.fused.append(" ".join(filter(None, words)))
            else:
                self.others.append(name.split(".")[1])
        self.code = graph.python_code("self", verbose=True).src


def _interpreted(module, inputs, **_):
    """Inductor's passes without its code generation, which takes seconds per graph."""
    view_to_reshape(module)
    with V.set_fake_mode(detect_fake_mode(inputs)):
        post_grad_passes(module, is_inference=True)
    return make_boxed_func(module.forward)


def compiled(config, function, generate_code=False):
    """`function` as vLLM would compile it, and the user's pass that saw it."""
    manager, users_pass = PostGradPassManager(), UsersPass()
    manager.configure(config)
    manager.add(users_pass)
    patches = {
        "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(config),
        "post_grad_custom_post_pass": manager,
        "enable_auto_functionalized_v2": False,
        "force_disable_caches": True,
    }

    def backend(module, inputs, **_):
        inner = {} if generate_code else {"inner_compile": _interpreted}
        with pass_context(Range(1, 1024)):
            return compile_fx(module, inputs, config_patches=patches, **inner)

    torch._dynamo.reset()
    # As in vLLM, no guard is checked: the graph that is traced first serves every token count.
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    return torch.compile(
        function, backend=backend, fullgraph=True, dynamic=False, options=options
    ), users_pass


def difference(ours, stock):
    """The share of elements that differ: in any bit for codes, by more than fp32 rounding for the rest."""
    assert (ours.shape, ours.dtype, ours.stride()) == (stock.shape, stock.dtype, stock.stride())
    if ours.element_size() == 1 or not ours.is_floating_point():
        same = (
            ours.view(torch.uint8) == stock.view(torch.uint8) if ours.element_size() == 1 else ours == stock
        )
    else:
        same = torch.isclose(ours.float(), stock.float(), rtol=1e-4, atol=1e-5)
    return (~same).float().mean().item()


# vLLM rounds at other steps than we do. With sums that are exact in bf16, and weights that are powers of two,
# that changes nothing, so the two can be compared closely.
def inputs(tokens, dtype):
    """A partial sum that differs between the ranks, and a residual that does not."""
    *partials, residual = (16 * torch.randn(3, tokens, HIDDEN)).round().clamp(-50, 50).to(dtype) / 16
    return partials[get_tp_group().rank_in_group].clone(), residual.clone()


def norm_layer(dtype, kind=RMSNorm, eps=1e-6, **options):
    norm = kind(HIDDEN, eps, **options).to(dtype)
    norm.weight.data.copy_(torch.tensor([-1, 0.5, 1, 2])[torch.randint(4, (HIDDEN,))])
    return norm


def check_graph(config, build, dtype, generate_code=False):
    layer = build(dtype)
    fused, users_pass = compiled(config, layer, generate_code)
    errors = []
    for tokens in (7, 130):
        x, residual = inputs(tokens, dtype)
        expected = layer(x.clone(), residual.clone())
        for tensor in (x, residual):
            torch._dynamo.mark_dynamic(tensor, 0)
        errors += map(difference, fused(x, residual), expected)
    return {**vars(users_pass), "error": max(errors)}


def with_norm(function, **options):
    """Build `function(norm, x, residual)` into a layer."""

    def build(dtype):
        norm = norm_layer(dtype, **options)
        return lambda x, residual: function(norm, x, residual)

    return build


def add_norm(norm, x, residual):
    return norm(all_reduce(x), residual)


def embedding(norm, x, residual):
    total = all_reduce(x).view(x.dtype)  # as VocabParallelEmbedding ends
    return norm(total), total


def transformers_backend(norm, x, residual):
    total = residual[None] + all_reduce(x.view(1, -1, HIDDEN))
    return norm(total).view(-1, HIDDEN), total


def sum_read_again(norm, x, residual):
    total = all_reduce(x)
    return norm(total + residual), total


def residual_from_sum(norm, x, residual):
    total = all_reduce(x)
    return (norm(total + total.sin()),)


def two_collectives(norm, x, residual):
    return (norm(all_reduce(x) + all_reduce(2 * x)),)


def other_group(norm, x, residual):
    return norm(get_ep_group().all_reduce(x), residual)


def padded_sum(norm, x, residual):
    """As a MoE layer ends whose experts pad the hidden size."""
    wide = torch.nn.functional.pad(x, (0, 64), value=torch.nan)
    return norm(all_reduce(wide)[..., :HIDDEN][:, :HIDDEN], residual)


def padded_norm(norm, x, residual):
    """As such a layer starts: the router reads the norm, and the experts a padded copy."""
    normed, residual = add_norm(norm, x, residual)
    return torch.nn.functional.pad(normed, (0, 64)), normed.amax(-1), residual


def scaled_by(factor):
    """The sum and the residual are added and then scaled by `factor(norm, residual)`."""
    return with_norm(lambda norm, x, residual: (norm((all_reduce(x) + residual) * factor(norm, residual)),))


def sandwich(second_eps):
    def build(dtype):
        first, second = norm_layer(dtype, GemmaRMSNorm), norm_layer(dtype, GemmaRMSNorm, second_eps)
        return lambda x, residual: second(first(all_reduce(x)), residual)

    return build


def per_head(dtype):
    norm = RMSNorm(64, dtype=dtype)
    return lambda x, residual: (norm(all_reduce(x).view(-1, 8, 64)),)


def quantised(make, shape=add_norm, keep_norm=False, **options):
    """`make()` gives a function from the norm to its quantised tensors."""

    def build(dtype):
        layer, quantise = with_norm(shape, **options)(dtype), make()

        def run(x, residual):
            norm, residual = layer(x, residual)
            return (*quantise(norm), residual, *([norm] if keep_norm else []))

        return run

    return build


def fp8(form, shape, scale=None, upper_bound=None, **options):
    def make():
        layer = QuantFP8(scale is not None, shape, compile_native=False, **{"use_ue8m0": False} | options)
        given = [None if number is None else torch.tensor(number) for number in (scale, upper_bound)]
        return lambda x: getattr(layer, f"forward_{form}")(x, *given)

    return make


def fp4(**options):
    def make():
        global_scale = torch.tensor(300.0)
        return lambda x: _custom_ops.scaled_fp4_quant(x, global_scale, **options)

    return make


def int8(**options):
    return lambda: (
        lambda x: [each for each in _custom_ops.scaled_int8_quant(x, **options) if each is not None]
    )


def mxfp8(**options):
    return lambda: lambda x: mxfp8_utils.mxfp8_e4m3_quantize(x, **options)


def packed():
    return lambda x: fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(x, 128, use_ue8m0=True)


def twice(first, second):
    def make():
        both = first(), second()
        return lambda x: (*both[0](x), *both[1](x))

    return make


TENSOR, TOKEN, GROUP = GroupShape.PER_TENSOR, GroupShape.PER_TOKEN, GroupShape(1, 128)
LAYERS = {
    "add_norm": with_norm(add_norm),
    "embedding": with_norm(embedding),
    "transformers_backend": with_norm(transformers_backend),
    "odd_eps": with_norm(add_norm, eps=0.25),
    "gemma": with_norm(add_norm, kind=GemmaRMSNorm),
    "gemma_embedding": with_norm(embedding, kind=GemmaRMSNorm),
    "sandwich": sandwich(1e-6),
    "sandwich_two_eps": sandwich(0.25),
    "last_layer": with_norm(lambda *arguments: add_norm(*arguments)[:1]),
    "sum_read_again": with_norm(sum_read_again),
    "two_collectives": with_norm(two_collectives),
    "residual_from_sum": with_norm(residual_from_sum),
    "broadcast_add": with_norm(lambda norm, x, residual: (norm(all_reduce(x) + norm.weight),)),
    "scaled_add": with_norm(lambda norm, x, residual: (norm(torch.add(residual, all_reduce(x), alpha=2)),)),
    "partial_variance": with_norm(add_norm, var_hidden_size=64),
    "per_head": per_head,
    "other_group": with_norm(other_group),
    "fp4_128x4": quantised(fp4()),
    "fp4_linear": quantised(fp4(is_sf_swizzled_layout=False)),
    "fp4_padded": quantised(fp4(padded_n=HIDDEN + 64)),
    "fp4_padded_and_norm": quantised(fp4(padded_n=HIDDEN + 32, is_sf_swizzled_layout=False), keep_norm=True),
    "int8": quantised(int8()),
    "int8_transformers": quantised(int8(), transformers_backend),
    "int8_asymmetric": quantised(int8(symmetric=False)),
    "mxfp8_128x4": quantised(mxfp8(is_sf_swizzled_layout=True)),
    "mxfp8_linear": quantised(mxfp8()),
    "mxfp8_aligned": quantised(mxfp8(alignment=256)),
    "padded_sum": with_norm(padded_sum),
    "padded_norm": with_norm(padded_norm),
    "scale_of_each_column": scaled_by(lambda norm, residual: norm.weight),
    "scale_of_each_row": scaled_by(lambda norm, residual: residual[:, :1].sign()),
    "packed": quantised(packed),
    "aligned_cuda": quantised(fp8("cuda", GROUP, column_major_scales=True, tma_aligned_scales=True)),
    "gemma_static": quantised(fp8("native", TENSOR, 0.01), kind=GemmaRMSNorm),
    "transformers_token": quantised(fp8("native", TOKEN), transformers_backend),
    "embedding_token": quantised(fp8("native", TOKEN), embedding),
    "norm_read_again": quantised(fp8("native", TOKEN), keep_norm=True),
    "same_twice": quantised(twice(fp8("cuda", TOKEN), fp8("native", TOKEN))),
    "two_scales": quantised(twice(fp8("cuda", TENSOR, 0.01), fp8("cuda", TENSOR, 0.02))),
}
for form in ("native", "cuda"):
    LAYERS |= {
        f"static_{form}": quantised(fp8(form, TENSOR, 0.01)),
        f"token_{form}": quantised(fp8(form, TOKEN)),
        f"row_{form}": quantised(fp8(form, GROUP)),
        f"column_{form}": quantised(fp8(form, GROUP, column_major_scales=True)),
        f"bounded_{form}": quantised(fp8(form, TOKEN, upper_bound=2.0)),
        f"tensor_{form}": quantised(fp8(form, TENSOR)),
        f"group64_{form}": quantised(fp8(form, GroupShape(1, 64))),
        f"power_of_two_{form}": quantised(fp8(form, GROUP, use_ue8m0=True)),
    }


@contextlib.contextmanager
def as_on_cuda():
    with mock.patch.object(type(fp8_utils.current_platform), "is_cuda_alike", lambda _: True):
        yield


def _check(name, dtype, config, **options):
    with as_on_cuda() if "cuda" in name or name == "packed" else contextlib.nullcontext():
        return check_graph(config, LAYERS[name], dtype, **options)


class _CudaPlatform:
    def __getattr__(self, name):
        return getattr(fp8_utils.current_platform, name)

    def is_cuda(self):
        return True


def traced_for_cuda(name, dtype, config, **options):
    """`QuantFP8` traces to other ops on CUDA than on a CPU."""
    with mock.patch.object(input_quant_fp8, "current_platform", _CudaPlatform()):
        return _check(name, dtype, config, **options)


def pass_order(config):
    manager = PostGradPassManager()
    manager.configure(config)
    with pass_context(Range(1, 1024)):
        return {"passes": [type(step).__name__ for step in manager.passes], "uuid": manager.uuid()}


def fp4_layouts(config):
    errors = []
    for tokens, hidden in ((1, 64), (130, 80), (257, 512)):
        x, global_scale = torch.randn(tokens, hidden).bfloat16(), torch.tensor(300.0)
        for layout in ("linear", "128x4"):
            expected = _custom_ops.scaled_fp4_quant(x, global_scale, is_sf_swizzled_layout=layout != "linear")
            ours = reference.quantize(x, Quant.nvfp4(global_scale, layout))
            errors.append(list(map(difference, ours, expected)))
        linear = reference.quantize(x, Quant.nvfp4(global_scale, "linear"))[1]
        errors.append([0.0, difference(ours[1], cuda_ops.swizzle(linear))])
    return errors


def mxfp8_layouts(config):
    errors = []
    for tokens, hidden in ((1, 64), (130, 160), (257, 512)):
        x = (torch.randn(tokens, hidden) * torch.logspace(-6, 6, hidden)).bfloat16()
        for layout in ("linear", "128x4"):
            codes, scale = mxfp8_utils.mxfp8_e4m3_quantize(x, is_sf_swizzled_layout=layout != "linear")
            ours = reference.quantize(x, Quant.mxfp8(layout))
            errors.append([difference(ours[0], codes), difference(ours[1].flatten(), scale.flatten())])
    return errors


# These add a value that is not exact in bf16.
DTYPES = dict.fromkeys(LAYERS, torch.bfloat16) | {
    "sandwich": torch.float32,
    "sandwich_two_eps": torch.float32,
}
CHECKS = {
    f"graph/{name}": functools.partial(_check, name, dtype)
    for name, dtype in DTYPES.items()
    if name != "padded_sum"
} | {
    "fp32/gemma_static": functools.partial(_check, "gemma_static", torch.float32),
    "fp32/token_native": functools.partial(_check, "token_native", torch.float32),
    "inductor/column_native": functools.partial(_check, "column_native", torch.bfloat16, generate_code=True),
    "inductor/fp4_128x4": functools.partial(_check, "fp4_128x4", torch.bfloat16, generate_code=True),
    "inductor/padded_sum": functools.partial(_check, "padded_sum", torch.bfloat16, generate_code=True),
    "cuda_trace/row": functools.partial(traced_for_cuda, "row_native", torch.bfloat16),
    "cuda_trace/column": functools.partial(traced_for_cuda, "column_native", torch.float16),
    "cuda_trace/fp32": functools.partial(traced_for_cuda, "row_native", torch.float32),
    "pass_order": pass_order,
    "fp4_layouts": fp4_layouts,
    "mxfp8_layouts": mxfp8_layouts,
}
