"""Serving one call: pick a route, then run a kernel, the backend, or the general path."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from engine_plugin import reference
from engine_plugin._formats import Layout
from engine_plugin._tensors import plain_key
from engine_plugin.errors import Unsupported
from engine_plugin.kernels._spec import Signature, SinkSpec
from engine_plugin.quant import Quant
from engine_plugin.strategies import _buffers
from engine_plugin.strategies._backend import Backend
from engine_plugin.strategies._buffers import Outputs
from engine_plugin.strategies._exchanges import (
    BACKEND,
    COMPRESSED,
    EXCHANGES,
    HIERARCHICAL,
    LOCAL,
    STRATEGIES,
)
from engine_plugin.strategies._kernel_call import KernelCall, Registry
from engine_plugin.strategies._launcher import Launcher
from engine_plugin.strategies._operation import (
    OUTPUTS,
    Inputs,
    Operation,
    Request,
    Scalars,
    as_floats,
    as_plain,
    examine,
)
from engine_plugin.strategies._plan import Plan, kind_of

_log = logging.getLogger("tpfuse")

ALL_REDUCE = Request("all_reduce")
_GENERAL = "general"  # reference.py for the source and the sink, around a plain allreduce
_REMEMBERED_OPERATIONS = 4096
# The other modes are "eager", and "symmetric": eager, with an input that the peers can read in place.
_CAPTURED = ("graph", "registered")


class Summer(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor: ...


class _Route(NamedTuple):
    strategy: str
    reason: str = ""  # why it is a fallback
    kernel: KernelCall | None = None  # for an exchange
    claims: bool = False  # whether the peers read its input in place
    before: KernelCall | None = None  # the source, before the backend
    after: KernelCall | None = None  # the sink, after the backend


class Dispatcher:
    def __init__(self, device: torch.device, backend: Backend, deterministic: bool) -> None:
        self.device, self.backend, self.deterministic = device, backend, deterministic
        self.launcher: Launcher | None = None
        self.admitted: tuple[str, ...] = ()  # strategies, besides the backend
        self.hierarchy: Summer | None = None
        self.registry: Registry | None = None  # set while graph inputs are being registered
        self.symmetric: Registry | None = None  # set once there is symmetric memory
        self.compression_min_bytes = 0
        # A backend that cannot be captured is gloo, which goes through the host: it is only a last resort.
        self.backend_competes = backend.capturable and not deterministic
        self.methods: dict[str, int] = defaultdict(int)
        self.fallbacks: Counter[str] = Counter()
        self.backend_traffic: Counter[str] = Counter(calls=0, bytes=0)
        # For the general path, which has no kernel to report it: one more than a token with a bad MoE index.
        with torch.inference_mode(False):
            self._bad_token = torch.zeros((), dtype=torch.int64, device=device)
        self._has_seen_index = False
        self._plan: Plan | None = None
        self._loaded: set[Signature] = set()
        self._operations: dict[object, Operation] = {}

    @property
    def exchanges(self) -> tuple[str, ...]:
        return tuple(name for name in self.admitted if name in EXCHANGES)

    def adopt(self, admitted: tuple[str, ...], plan: Plan | None) -> None:
        self.admitted, self._plan = admitted, plan
        self._operations.clear()

    def load(self, *signatures: Signature) -> None:
        """Load all that any later call of these signatures may need, under capture too."""
        if self.launcher is not None:
            kernels = [(signature, exchange) for signature in signatures for exchange in self.exchanges]
            local = [part for signature in signatures for part in _around_backend(signature) if part]
            self.launcher.load(kernels + [(part, LOCAL) for part in local])
            self._loaded.update(signatures)

    def run(
        self,
        request: tuple[Any, ...],
        inputs: tuple[Any, ...],
        scalars: tuple[Any, ...],
        out: Mapping[str, Tensor] | None,
        strategy: str | None,
    ) -> Outputs:
        """Takes a Request, Inputs and Scalars, or plain tuples like them, which are quicker to make."""
        if (key := plain_key(request, inputs)) is None:
            inputs = as_plain(request[0], inputs, self.device)
            key = plain_key(request, inputs)
        if (operation := self._operations.get(key)) is None:
            operation = examine(Request(*request), Inputs(*inputs), self.device)
            if len(self._operations) >= _REMEMBERED_OPERATIONS:
                self._operations.clear()
            if key is not None:
                self._operations[key] = operation
        routed_scale, eps, weight_bias = scalars
        if not (type(routed_scale) is type(eps) is type(weight_bias) is float):
            scalars = as_floats(scalars)
        method = request[0]
        given = (
            None if out is None else _buffers.take_out(operation, out, self.device, method.endswith("_norm"))
        )

        mode, registry, buffers = "eager", None, given
        if self.enter_stream() if self.launcher is None else self.launcher.channel.runtime.enter_stream():
            registry = self.registry if operation.signature.source.kind == "tensor" else None
            mode = "graph" if registry is None else "registered"
        if self.symmetric is not None and self._is_symmetric(operation, inputs[0]):
            mode, registry = "symmetric" if mode == "eager" else "registered", self.symmetric
            # Whether a rank sums in place is its own affair, and must not decide how the peers read.
            buffers = given and [None if b is None or _buffers.overlap(b, inputs[0]) else b for b in given]
        route = operation.routes.get((mode, strategy)) or self._route(operation, mode, strategy)
        if route.kernel is not None:
            results = route.kernel.run(inputs, scalars, buffers, registry if route.claims else None)
        elif route.strategy != _GENERAL:
            results = self._through_backend(operation, route, _detached(inputs), Scalars(*scalars), given)
        else:
            results = self._in_torch(operation, _detached(inputs), Scalars(*scalars), strategy)
            self.methods[ALL_REDUCE.method] -= 1
        self.methods[method] += 1
        if route.reason:
            self.fallbacks[route.reason] += 1
        return results if out is None or given is None else _buffers.deliver(results, given, out)

    def enter_stream(self) -> bool:
        """Order this call after the earlier ones. Is torch's current stream capturing?"""
        if self.launcher is not None:
            return self.launcher.channel.runtime.enter_stream()
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def require_backend(self, is_capturing: bool) -> None:
        if is_capturing and not self.backend.capturable:
            raise Unsupported(
                "this call needs the backend, and the process group's cannot be captured in a graph"
            )

    def prefers_backend(self, nbytes: int) -> bool:
        plan = self._plan
        return self.backend_competes and (
            plan is None or plan.preferences("plain", "graph", nbytes)[0] == BACKEND
        )

    def _is_symmetric(self, operation: Operation, x: Tensor) -> bool:
        assert self.symmetric is not None
        is_tensor = operation.signature.source.kind == "tensor"
        return is_tensor and self.symmetric.claim(x.data_ptr(), x.nbytes, True) is not None

    def _route(self, operation: Operation, mode: str, forced: str | None) -> _Route:
        signature, obstacle = operation.signature, operation.obstacle
        if forced is not None and forced not in STRATEGIES:
            raise Unsupported(f"strategy {forced!r} is unknown; the strategies are {', '.join(STRATEGIES)}")
        if forced not in (None, BACKEND) and (obstacle or forced not in self.admitted):
            raise Unsupported(
                f"strategy {forced} cannot serve this call: {obstacle or 'it was not admitted on this group'}"
            )
        if signature.hidden and (obstacle or self.launcher is None):
            return _Route(_GENERAL, obstacle or "no kernels")
        # The plain kernels are loaded at set-up, wherever an exchange can run.
        if signature.hidden and signature not in self._loaded:
            if mode in _CAPTURED:
                _log.warning(
                    "tpfuse: a call was captured with no eager call like it before, so it is not fused"
                )
                return _Route(_GENERAL, "first seen under capture")
            self.load(signature)

        if forced or obstacle or self._plan is None:
            route = self._build(operation, mode, forced or BACKEND)
            reason = "" if forced else obstacle or "no peer memory"
        else:
            route, reason = self._planned(operation, mode, self._plan)
        route = operation.routes[mode, forced] = route._replace(reason=reason)
        return route

    def _planned(self, operation: Operation, mode: str, plan: Plan) -> tuple[_Route, str]:
        kind = kind_of(operation.signature)
        usable = {*self.admitted, *[BACKEND] * self.backend_competes}
        if operation.nbytes < self.compression_min_bytes:
            usable.discard(COMPRESSED)
        planned = plan.preferences(kind, "registered" if mode == "symmetric" else mode, operation.nbytes)
        for name in [COMPRESSED, *planned, *self.admitted]:
            with suppress(Unsupported):
                if name in usable:
                    return self._build(operation, mode, name), "the plan prefers the backend" * (
                        name == BACKEND
                    )
        return self._build(operation, mode, BACKEND), "a row does not fit the workspace"

    def _build(self, operation: Operation, mode: str, strategy: str) -> _Route:
        if strategy in EXCHANGES:
            claims = mode in ("registered", "symmetric") and EXCHANGES[strategy].pulls
            return _Route(strategy, kernel=self._kernel_call(operation, strategy), claims=claims)
        self.require_backend(mode in _CAPTURED)
        source, sink = _around_backend(operation.signature)
        total = [(0, Layout(tuple(operation.shape), operation.signature.dtype))]
        return _Route(
            strategy,
            before=source and self._kernel_call(replace(operation, signature=source, layouts=total), LOCAL),
            after=sink and self._kernel_call(replace(operation, signature=sink), LOCAL),
        )

    def _kernel_call(self, operation: Operation, exchange: str) -> KernelCall:
        assert self.launcher is not None
        return KernelCall(
            operation, self.launcher.launches(operation.signature, exchange, operation.shape), self.device
        )

    def _through_backend(
        self, operation: Operation, route: _Route, inputs: Inputs, scalars: Scalars, given: Outputs | None
    ) -> Outputs:
        partial = inputs.x if route.before is None else cast(Tensor, route.before.run(inputs, scalars)[0])
        if route.strategy == HIERARCHICAL:
            total = cast(Summer, self.hierarchy).all_reduce(partial)
        else:
            self.backend_traffic.update(calls=1, bytes=operation.nbytes)
            if fused := self._backends_own_norm(operation.signature.sink, partial, inputs, scalars):
                return [None, fused[1], fused[0], None, None]
            is_exact = self.deterministic and partial.is_floating_point()
            total = self.backend.exact_all_reduce(partial) if is_exact else self.backend.all_reduce(partial)
        if route.after is None:
            return [total, None, None, None, None]
        return route.after.run(inputs._replace(x=total.contiguous()), scalars, given)

    def _backends_own_norm(
        self, sink: SinkSpec, partial: Tensor, inputs: Inputs, scalars: Scalars
    ) -> tuple[Tensor, Tensor] | None:
        usual = SinkSpec(frozenset({"residual", "norm"}), residual=True, weight=partial.dtype)
        if sink != usual or scalars.weight_bias or self.deterministic:
            return None
        assert inputs.residual is not None and inputs.weight is not None
        return self.backend.all_reduce_norm(partial, inputs.residual, inputs.weight, scalars.eps)

    def _in_torch(
        self, operation: Operation, inputs: Inputs, scalars: Scalars, strategy: str | None
    ) -> Outputs:
        _, _, source, sink = operation.signature
        x, index, weights, shared, bias, pre_weight, residual, weight, quant_scale = inputs
        if index is not None:
            self._note_bad_tokens(((index < -1) | (index >= len(x))).any(1))
            x = reference.moe_finalize(x, index, weights, shared, scalars.routed_scale)
        elif source.kind == "moe_reduce" and weights is not None:
            x = reference.moe_reduce(x, weights, shared, scalars.routed_scale)
        total = self.run(ALL_REDUCE, Inputs(x), Scalars(), None, strategy)[0]
        assert total is not None
        results: Outputs = [total]
        if sink != SinkSpec():
            quant = Quant(sink.quant, sink.layout, quant_scale) if sink.quant else None
            options = {"bias": bias, "pre_weight": pre_weight}
            results = list(
                reference.sink(
                    total,
                    residual,
                    weight,
                    scalars.eps,
                    weight_bias=scalars.weight_bias,
                    quant=quant,
                    **options,
                )
            )
        written = dict(operation.layouts)
        return [results[place] if place in written else None for place in range(len(OUTPUTS))]

    def _note_bad_tokens(self, is_bad: Tensor) -> None:
        if len(is_bad):
            numbers = torch.arange(1, len(is_bad) + 1, device=self.device)
            torch.maximum(self._bad_token, (numbers * is_bad).amax(), out=self._bad_token)
            self._has_seen_index = True

    def take_bad_token(self, synchronize: bool) -> int | None:
        """A token whose MoE index was out of range, if there was one since the last look."""
        if synchronize and self._has_seen_index and (found := int(self._bad_token)):
            self._bad_token.zero_()
            return found - 1
        return None if self.launcher is None else self.launcher.channel.take_bad_token()


def _detached(inputs: tuple[Any, ...]) -> Inputs:
    """Through torch's own steps a result would get a gradient, and a wrong one."""
    return Inputs._make([t.detach() if t is not None and t.requires_grad else t for t in inputs])


def _around_backend(signature: Signature) -> tuple[Signature | None, Signature | None]:
    """The kernels that run before and after the backend's allreduce, where there is work for them."""
    dtype, hidden, source, sink = signature
    before = Signature(dtype, hidden, source) if source.kind != "tensor" else None
    return before, Signature(dtype, hidden, sink=sink) if sink != SinkSpec() else None
