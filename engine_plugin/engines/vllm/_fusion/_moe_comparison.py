"""Compares a layer's rows with its own finalize, since a library's next release may lay them out anew."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine_plugin import reference
from engine_plugin.collectives.all_reduce._operation import Inputs, Request, examine
from engine_plugin.communicator import Communicator
from engine_plugin.engines.vllm._state import logger
from engine_plugin.errors import SetupError

from ._moe_backends import TRITON_HOOK, ExpertBackend, experts_of, missing_names, receiving

# A decode batch, and one of the size at which DeepGEMM takes over from Triton.
_TOKENS = (3, 130)
# Of a token's norm. Rounding to bf16 moves it by 2^-8 at most, and one wrong row of 32 by about 2^-2.
_TOLERANCE = 2**-5


def why_not_proven(
    runner: Any, backend: ExpertBackend, comm: Communicator, like: Tensor, input_ids: Tensor | None
) -> str | None:
    """None if the layer passes the comparison, or needs none. `like` is the input of its experts.

    The first eager call is collective. It must come in a forward pass, whose context the experts read.
    """
    moe, kind = runner.moe_config, type(experts_of(runner))
    if backend is TRITON_HOOK and moe.hidden_dim == moe.hidden_dim_unpadded:
        return None
    verdicts: dict[type, str | None] = vars(runner).setdefault("tpfuse_verdicts", {})
    if kind not in verdicts:
        name = f"the comparison of {kind.__name__} with its own finalize"
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            return f"{name} needs an eager call"
        try:
            comm._endpoint.bootstrap.step(name, lambda: _compare(runner, backend, like, input_ids))
            verdicts[kind] = None
        except SetupError as failure:
            verdicts[kind] = str(failure)
            logger.warning("tpfuse: %s finalizes before the allreduce: %s", runner.layer_name, failure)
    return verdicts[kind]


def _compare(runner: Any, backend: ExpertBackend, like: Tensor, input_ids: Tensor | None) -> None:
    if problems := missing_names(backend):
        raise LookupError("; ".join(problems))
    hidden, has_values = runner.moe_config.hidden_dim_unpadded, False
    for tokens in _TOKENS:
        run = _random_call(runner, min(tokens, runner.moe_config.max_num_tokens), like, input_ids)
        own = run()[:, :hidden].clone()
        with receiving(runner, backend) as receiver:
            run()
        if receiver.rows is None:
            raise ValueError("the experts handed over no rows")
        rows, index, weights = receiver.rows
        rows = rows[:, :hidden]
        examine(Request("moe_finalize"), Inputs(rows, index, weights), like.device)
        if (rows.dtype, len(index), rows.shape[1]) != (own.dtype, *own.shape):
            raise ValueError("the rows have another dtype or shape than the output")
        if index.min() < -1 or index.max() >= len(rows):
            raise ValueError("the index names rows that do not exist")
        error = reference.moe_finalize(rows, index, weights).double() - own
        # A NaN on either side fails too.
        if not (error.norm(dim=1) <= _TOLERANCE * own.double().norm(dim=1)).all():
            raise ValueError("the rows do not add up to the output")
        has_values |= bool(own.any())
    if not has_values:
        raise ValueError("the output is all zeros, which proves nothing")


def _random_call(runner: Any, tokens: int, like: Tensor, input_ids: Tensor | None) -> Callable[[], Tensor]:
    """A call of the routed experts alone. Warm-up's own batch would send every token to the same ones."""
    routed, moe, device = runner.routed_experts, runner.moe_config, like.device
    generator = torch.Generator(device)

    def noise(width: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(tokens, width, generator=generator, device=device, dtype=dtype)

    routed._ensure_moe_quant_config_init()
    x = noise(like.shape[1], like.dtype)
    x[:, moe.hidden_dim_unpadded :] = 0
    if routed.quant_method.is_monolithic:
        logits = noise(moe.num_logical_experts, moe.router_logits_dtype)
        ids = None if input_ids is None else torch.arange(tokens, dtype=input_ids.dtype, device=device)
        return lambda: routed.forward_monolithic(x=x.clone(), router_logits=logits, input_ids=ids)
    scores, experts = noise(moe.num_experts, torch.float32).topk(moe.experts_per_token)
    weights, experts = scores.sigmoid(), experts.to(routed.quant_method.topk_indices_dtype or torch.int32)
    return lambda: routed.forward_modular(x=x.clone(), topk_weights=weights, topk_ids=experts)
