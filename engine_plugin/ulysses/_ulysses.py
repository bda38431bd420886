"""The public calls. This is the one file that reaches into the communicator."""

import itertools
import logging
import weakref
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from engine_plugin.collectives._algorithms import BACKEND
from engine_plugin.collectives.all_to_all import _backend
from engine_plugin.collectives.all_to_all._agreement import Agreement
from engine_plugin.collectives.all_to_all._layout import HeadSplit, Layout, checked_head_split
from engine_plugin.collectives.all_to_all._push import Push
from engine_plugin.collectives.all_to_all._reference import fp8_saves_bytes
from engine_plugin.collectives.all_to_all._route import Direction, Route, Routes
from engine_plugin.collectives.all_to_all._streams import TracedTransfer, Transfer, side_stream, untraced
from engine_plugin.common._tensors import in_memory, require_dense
from engine_plugin.common._torch import count_dispatch_modes, is_tracing
from engine_plugin.communicator import Communicator
from engine_plugin.errors import SetupError, Unsupported
from engine_plugin.jit._kernel import DTYPES
from engine_plugin.runtime._device import is_capturing
from engine_plugin.ulysses._op import TransferOp

PUSH = "push"

_log = logging.getLogger("tpfuse")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The kernels number a tensor's rows in 32 bits.
_MOST_ROWS = 1 << 31

# How compiled graphs find them.
_by_name: "weakref.WeakValueDictionary[str, Ulysses]" = weakref.WeakValueDictionary()
_numbers: "weakref.WeakKeyDictionary[Communicator, itertools.count[int]]" = weakref.WeakKeyDictionary()


class Ulysses:
    """Making one is collective, and so is every call: all ranks make the same calls in the same order.

    The communicator's `check`, `set_timeout`, `suspend`, `resume` and `close` cover it. Its workspace is
    also freed with its last reference, unless a graph has captured one of its calls.
    Calls are not differentiable. docs/ulysses.md has the details.

    Args:
        max_sms: The most SMs that a transfer may fill. By default half of what the communicator may.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        max_sms: int | None = None,
        _all_to_all: _backend.AllToAll | None = None,
        _workspace_bytes: int | None = None,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a Communicator, not {type(comm).__name__}")
        if max_sms is not None and (type(max_sms) is not int or max_sms < 1):
            raise ValueError(f"max_sms must be a positive integer or None, not {max_sms!r}")
        self._comm, self._lock, self._require_usable = comm, comm._lock, comm._require_usable
        endpoint = comm._endpoint
        bootstrap = endpoint.bootstrap
        self._all_to_all = _all_to_all or partial(dist.all_to_all_single, group=bootstrap.group)
        self._backend_is_capturable = endpoint.context.backend.capturable
        self._agreement = Agreement(bootstrap, bootstrap.group, comm.device)
        self._routes = Routes(comm.rank)
        self._push: Push | None = None
        self._why_no_push = ""
        with self._lock:
            self._require_usable()
            with bootstrap.section():
                bootstrap.agree("the all-to-all's options", {"max_sms": max_sms})
                self._side = bootstrap.step("making a stream", partial(side_stream, comm.device))
                try:
                    if isinstance(connection := endpoint.whole_group(), str):
                        raise SetupError(connection)
                    self._push = Push(connection, max_sms, _workspace_bytes)
                    endpoint.attach(self._push)
                    weakref.finalize(self, self._push.drop).atexit = False
                except SetupError as error:
                    self._why_no_push = str(error)
            if self._push is None and comm.rank == 0 and comm.world_size > 1:
                _log.warning("tpfuse leaves every all-to-all to the backend: %s", self._why_no_push)
            self._name = f"{comm.name}/{next(_numbers.setdefault(comm, itertools.count()))}"
            _by_name[self._name] = self

    @property
    def strategies(self) -> tuple[str, ...]:
        """Those that work on this group, of "push" and "backend". A call takes the first that can."""
        return (BACKEND,) if self._push is None else (PUSH, BACKEND)

    def layout(self, x: Tensor, heads: HeadSplit = "uneven") -> Layout:
        """Exchange the lengths of the ranks' shards. The host waits for the peers, so keep the result.

        Args:
            x: This rank's `[batch, tokens, heads, head_size]`. Only its shape and dtype are read.
            heads: "uneven" splits as `torch.tensor_split` does. "padded" gives each rank the rounded-up share
                until none is left. Or a count for each rank.

        Raises:
            ValueError: On every rank, if they disagree on anything but the number of tokens.
        """
        if torch.compiler.is_dynamo_compiling():
            return untraced(self.layout, x, heads)
        _require_four_dimensions(x)
        heads = checked_head_split(heads)
        with self._lock:
            self._require_usable()
            if is_capturing(self._comm.device):
                raise RuntimeError(
                    "a graph cannot capture layout(), which waits on the host; call it earlier"
                )
            return self._agreement.layout(x, heads)

    def to_heads(
        self, x: Tensor, layout: Layout, *, fp8: bool = False, strategy: str | None = None
    ) -> Transfer:
        """Start `[batch, own tokens, all heads, head_size] -> [batch, all tokens, own heads, head_size]`.

        Args:
            fp8: Send E4M3 with one scale per token and head. The result has the dtype of `x` all the same.
        """
        return self._start("to_heads", x, layout, fp8, strategy)

    def to_tokens(
        self, x: Tensor, layout: Layout, *, fp8: bool = False, strategy: str | None = None
    ) -> Transfer:
        """Start the inverse of `to_heads`."""
        return self._start("to_tokens", x, layout, fp8, strategy)

    def _start(
        self, direction: Direction, x: Tensor, layout: Layout, fp8: bool, strategy: str | None
    ) -> Transfer:
        is_traced = torch.compiler.is_dynamo_compiling() or (count_dispatch_modes() and is_tracing())
        # A DTensor would not reach the op, to be refused by name.
        if not is_traced or hasattr(type(x), "to_local"):
            return self._launch(direction, x, layout, fp8, strategy)
        # The op makes the other checks when it runs, so their errors are those of an eager call.
        self._check_signature(x, layout, fp8, strategy)
        out = _transfer(self._name, self._comm.rank, direction, x.detach(), layout, fp8, strategy)
        return TracedTransfer(out, self._raise_known_failure)

    def _launch(
        self, direction: Direction, x: Tensor, layout: Layout, fp8: bool, strategy: str | None
    ) -> Transfer:
        if torch.compiler.is_dynamo_compiling():
            return untraced(self._launch, direction, x, layout, fp8, strategy)
        device = self._comm.device
        with self._lock:
            self._require_usable()
            self._check_signature(x, layout, fp8, strategy)
            x = in_memory("x", x)
            self._check_values(x, layout, fp8)
            fp8 = fp8 and fp8_saves_bytes(layout)
            capturing = is_capturing(device)
            route = self._routes.get(layout, direction, capturing)
            if x.shape != route.x_shape:
                raise ValueError(
                    f"x is {list(x.shape)}, but with this layout {direction} takes {list(route.x_shape)} "
                    f"on rank {self._comm.rank}"
                )
            push = self._choose(route, fp8, strategy, capturing)
            if push is None and not capturing:
                # The kernel compares layouts as it runs, whereas the backend may hang on unequal messages.
                self._agreement.confirm(layout)
            # As integers, the values keep their bits through every copy, NaNs too.
            values = x if fp8 else x.view(_INTEGERS.get(x.itemsize, x.dtype))
            table = route.table(device, capturing)
            if push is None:
                work = _backend.prepare(self._all_to_all, values, route, table, fp8, capturing)
            else:
                work = push.prepare(values, route, table, fp8, capturing)
            return Transfer(work._replace(out=work.out.view(x.dtype)), self._side, self._raise_known_failure)

    def _check_signature(self, x: Tensor, layout: Layout, fp8: bool, strategy: str | None) -> None:
        comm = self._comm
        _require_four_dimensions(x)
        if not isinstance(layout, Layout):
            raise TypeError(
                f"layout must be a Layout, as Ulysses.layout returns, not {type(layout).__name__}"
            )
        if len(layout.tokens) != comm.world_size:
            raise ValueError(f"layout is for {len(layout.tokens)} ranks, but the group has {comm.world_size}")
        if not isinstance(fp8, bool):
            raise TypeError(f"fp8 must be True or False, not {fp8!r}")
        if strategy not in (None, PUSH, BACKEND):
            raise ValueError(f"strategy must be {PUSH!r}, {BACKEND!r} or None, not {strategy!r}")

    def _check_values(self, x: Tensor, layout: Layout, fp8: bool) -> None:
        comm = self._comm
        if max(layout.batch, 1) * max(sum(layout.tokens), 1) * max(sum(layout.heads), 1) >= _MOST_ROWS:
            raise ValueError("layout: batch x tokens x heads must be below 2^31")
        if x.device != comm.device:
            raise ValueError(f"x is on {x.device}, but the communicator is on {comm.device}")
        if x.dtype != layout.dtype:
            raise TypeError(f"x is {x.dtype}, but the layout is for {layout.dtype}")
        if fp8 and x.dtype not in DTYPES:
            raise TypeError(f"fp8 needs x in bfloat16, float16 or float32, not {x.dtype}")

    def _choose(self, route: Route, fp8: bool, strategy: str | None, capturing: bool) -> Push | None:
        """None is the backend."""
        if strategy != BACKEND:
            why_not = self._why_no_push if self._push is None else self._push.kernel.why_not(route, fp8)
            if not why_not:
                return self._push
            if strategy == PUSH:
                raise Unsupported(f"{PUSH} cannot serve this call: {why_not}")
        if capturing and not self._backend_is_capturable:
            raise Unsupported("this call needs the backend, and a graph can capture only NCCL")
        return None

    def _raise_known_failure(self) -> None:
        if failure := self._comm._failure():
            raise failure


def _require_four_dimensions(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    require_dense("x", x)
    if x.dim() != 4:
        raise ValueError(f"x must be [batch, tokens, heads, head_size], not {list(x.shape)}")


def _start_by_name(
    name: str, direction: Direction, x: Tensor, layout: Layout, fp8: bool, strategy: str | None
) -> Transfer:
    if (ulysses := _by_name.get(name)) is None:
        raise RuntimeError(f"the Ulysses object that this graph was compiled with is gone ({name})")
    return ulysses._launch(direction, x, layout, fp8, strategy)


_transfer = TransferOp("_ulysses_transfer", _start_by_name)
