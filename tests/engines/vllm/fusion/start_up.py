"""What the workers settle as they start: whether to hook vLLM, its compile ranges, and what is fused."""

import contextlib
import copy
import functools
import sys
import types
from unittest import mock

import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationConfig
from vllm.distributed import get_tp_group
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

from engine_plugin import Communicator, Config
from engine_plugin.engines.vllm import _fusion
from engine_plugin.engines.vllm._fusion._hooks import adopt
from engine_plugin.engines.vllm._patch_points import check_workers
from engine_plugin.engines.vllm._report import CallRecorder
from engine_plugin.engines.vllm._state import KEY, options_of, tp_communicator
from tests.engines.vllm.fusion.graphs import HIDDEN, compiled, inputs, norm_layer


class Compiled(torch.nn.Module, TorchCompileWithNoGuardsWrapper):
    do_not_compile = False


def changed_on_one_rank(config):
    changed = types.SimpleNamespace(fused_allreduce_gemma_rms_norm_quant=lambda x: None)
    modules = {_fusion.QUANT_HELPER_MODULE: changed} if get_tp_group().rank_in_group == 1 else {}
    with mock.patch.dict(sys.modules, modules):
        return check_workers(config, options_of(config))


def report(config, *passes, model=Compiled, **compilation):
    """Each of `passes` is a function that takes a norm, a partial sum and a residual, and a token count."""
    recorder = CallRecorder(tp_communicator())
    with contextlib.closing(recorder):
        for function, tokens in passes:
            batch = BatchDescriptor(tokens) if tokens else None
            with set_forward_context(None, config, batch_descriptor=batch):
                function(norm_layer(torch.bfloat16), *inputs(tokens or 1, torch.bfloat16))
    other = copy.copy(config)
    other.compilation_config = CompilationConfig(
        **{"mode": 3, "backend": "inductor", "ir_enable_torch_wrap": True, **compilation}
    )
    return recorder.report(other, options_of(config), model()).to_dict()


def plain(norm, x, residual):
    return all_reduce(x)


def helper(norm, x, residual):
    return fused_allreduce_rms_norm(x, residual, norm)


def in_turn(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


def compiled_layers(config):
    def layers(norm, x, residual):
        x, residual = norm(all_reduce(x), residual)
        return norm(all_reduce(x).sin(), residual)

    return report(config, (compiled(config, layers)[0], 3))


def whole_pass_of_the_smallest_batch(config):
    prefill, decode = (in_turn(helper, plain), 8), (in_turn(helper, helper), 2)
    drafter, encoder = (plain, 1), (in_turn(plain, plain, plain), None)
    return report(config, encoder, prefill, decode, drafter, prefill)


def no_single_kernel(config):
    def odd_rows(norm, x, residual):
        tp_communicator().all_reduce_norm(x[:, :7], None, norm.weight.data[:7], 1e-6)

    return report(config, (odd_rows, 3))


def moe_finalize(norm, x, residual):
    tp_communicator().moe_finalize(x, torch.arange(len(x), dtype=torch.int32)[:, None], None)


def backend(config):
    """The helper is then vLLM's own, which makes a plain call."""
    context = tp_communicator()._dispatcher.context
    with (
        mock.patch.object(context, "backend_competes", True),
        mock.patch.object(type(context.plan), "preferences", return_value=["backend"]),
    ):
        return report(config, (helper, 11))


def flashinfer(config):
    """FlashInfer needs a GPU, so a plain function replaces its kernel."""
    module = types.SimpleNamespace(allreduce_fusion=lambda input: input)
    with mock.patch.multiple(
        flashinfer_all_reduce, fi_ar_available=True, flashinfer_comm=module, create=True
    ):
        return report(config, (lambda norm, x, residual: module.allreduce_fusion(input=x), 3))


class Uncompiled(torch.nn.Module):
    def forward(self, norm, x, residual, reads=False):
        norm(all_reduce(x), residual)
        total = all_reduce(x)
        get_tp_group().barrier()
        norm(total, residual)
        total = all_reduce(x)
        if reads:
            total.sum()
        norm(total, residual)


def uncompiled(config, leaves=False):
    """The watched pass has the smallest batch, and still is not the one to report."""
    model = Uncompiled()
    adopt(model)
    with mock.patch.object(tp_communicator()._context, "leaves", return_value=leaves):
        return report(config, (model, 1), (functools.partial(model, reads=True), 3), model=Uncompiled)


def one_plain_call(config, **settings):
    return report(config, (plain, 3), **settings)


_REPORTS = {
    "compiled": compiled_layers,
    "helpers": lambda config: report(config, (in_turn(plain, helper, helper), 3), model=torch.nn.Module),
    "whole_pass_of_the_smallest_batch": whole_pass_of_the_smallest_batch,
    "no_single_kernel": no_single_kernel,
    "backend": backend,
    "moe_finalize": lambda config: report(config, (moe_finalize, 3), mode=2),
    "flashinfer": flashinfer,
    "splitting_ops": functools.partial(one_plain_call, splitting_ops=["vllm::all_reduce"]),
    "uncompiled": uncompiled,
    "uncompiled_left": functools.partial(uncompiled, leaves=True),
    "mode": functools.partial(one_plain_call, mode=1),
}


@functools.cache
def _emulated():
    return Communicator(get_tp_group().cpu_group, config=Config(emulate=True), name="emulated")


def with_kernels(check, config):
    """The other checks do without them, and a call that no kernel serves is not fused."""
    ours = {KEY: _emulated(), "all_reduce": _emulated().all_reduce}
    with mock.patch.multiple(get_tp_group().device_communicator, **ours):
        return check(config)


def _with_vllms_fusion(config, endpoints):
    """A copy in which vLLM's own allreduce fusion is on, and takes up to 16 tokens."""
    model = mock.Mock(dtype=torch.bfloat16)
    model.get_hidden_size.return_value = HIDDEN
    passes = {"fuse_allreduce_rms": True, "fi_allreduce_fusion_max_size_mb": 16 * HIDDEN * 2 / 2**20}
    other = copy.copy(config)
    other.model_config = model
    other.compilation_config = CompilationConfig(pass_config=passes, compile_ranges_endpoints=endpoints)
    return other


def compile_ranges(config):
    other = _with_vllms_fusion(config, [8])
    other._set_compile_ranges()
    return other.compilation_config.compile_ranges_endpoints[:-1]


def compile_ranges_after_a_failed_start(config):
    other = _with_vllms_fusion(config, [8, 16, 2048])
    with contextlib.ExitStack() as undo:
        _fusion.install(other, options_of(other), undo)
        ours = list(other.compilation_config.compile_ranges_endpoints)
    _fusion.install(config, options_of(config), contextlib.ExitStack())  # for the other checks
    return ours, other.compilation_config.compile_ranges_endpoints


CHECKS = {
    "compile_ranges": compile_ranges,
    "compile_ranges_after_a_failed_start": compile_ranges_after_a_failed_start,
    "changed_on_one_rank": changed_on_one_rank,
}
CHECKS |= {f"report/{name}": functools.partial(with_kernels, check) for name, check in _REPORTS.items()}
