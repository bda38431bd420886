"""Bad arguments, ranks that disagree, failed set-up, and the communicator's life cycle."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from engine_plugin import CollectiveMismatch, CollectiveTimeout, SetupError, Unsupported
from engine_plugin.collectives.all_to_all import _selftest
from engine_plugin.ulysses import Layout, Ulysses
from tests.support.all_to_all import Case, assert_same, check_case, shared_ulysses
from tests.support.cases import BF16, FP16, new_communicator

CASE = Case((3, 2), 4)


def bad_arguments(ctx):
    """Only rank 0 makes these calls, so the last one would fail if any had sent something."""
    ulysses, layout = shared_ulysses(ctx), CASE.layout
    x = torch.zeros(1, 3, 4, 16, dtype=BF16, device=ctx.device)
    to_heads, integers = ulysses.to_heads, replace(layout, dtype=torch.int16)
    calls = [
        (TypeError, "comm must be a Communicator", lambda: Ulysses(ctx.group)),
        (ValueError, "max_sms must be", lambda: Ulysses(ulysses._comm, max_sms=0)),
        (TypeError, "x must be a tensor", lambda: to_heads([1], layout)),
        (TypeError, "x must be a dense tensor", lambda: to_heads(x.to_sparse(), layout)),
        (ValueError, r"x must be \[batch, tokens", lambda: ulysses.layout(x[0])),
        (ValueError, "heads must be 'uneven', 'padded'", lambda: ulysses.layout(x, "even")),
        (TypeError, "heads must be a count for each rank", lambda: ulysses.layout(x, 4)),
        (ValueError, "heads: -1 is negative", lambda: ulysses.layout(x, [5, -1])),
        (TypeError, "layout must be a Layout", lambda: to_heads(x, (3, 2))),
        (ValueError, "layout is for 3 ranks", lambda: to_heads(x, Case((3, 2, 1), 4).layout)),
        (ValueError, r"must be below 2\^31", lambda: to_heads(x, replace(layout, tokens=(3, 1 << 30)))),
        (ValueError, r"to_heads takes \[1, 3, 4, 16\] on rank 0", lambda: to_heads(x[:, :2], layout)),
        (ValueError, r"to_tokens takes \[1, 5, 2, 16\]", lambda: ulysses.to_tokens(x, layout)),
        (ValueError, "x is on meta", lambda: to_heads(x.to("meta"), layout)),
        (TypeError, "x is torch.float16, but the layout", lambda: to_heads(x.half(), layout)),
        (TypeError, "fp8 must be True or False", lambda: to_heads(x, layout, fp8="e4m3")),
        (TypeError, "fp8 needs x in bfloat16", lambda: to_heads(x.short(), integers, fp8=True)),
        (ValueError, "strategy must be", lambda: to_heads(x, layout, strategy="nccl")),
    ]
    for error, message, call in calls if ctx.rank == 0 else ():
        with pytest.raises(error, match=message):
            call()
    check_case(ctx, ulysses, CASE, ["push"])


def test_bad_arguments_are_named_before_anything_is_sent(ranks):
    ranks.run(2, bad_arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": (1,)}, ValueError, "one count per rank"),
        ({"tokens": (1, 2.5)}, TypeError, "tokens: 2.5 is not an integer"),
        ({"batch": -1}, ValueError, "batch: -1 is negative"),
        ({"dtype": "bf16"}, TypeError, "dtype must be a torch.dtype"),
    ],
)
def test_a_layout_checks_its_fields(change, error, message):
    with pytest.raises(error, match=message):
        replace(CASE.layout, **change)


def test_a_layout_made_from_lists_is_the_same_layout():
    assert {Layout(batch=1, tokens=[3, 2], heads=[2, 2], head_size=16, dtype=BF16)} == {CASE.layout}


def disagreeing_shapes(ctx):
    ulysses = shared_ulysses(ctx)
    usual = torch.empty(1, 3, 4, 16, dtype=BF16, device="meta")
    for odd, heads, text in [
        (usual.new_empty(2, 3, 4, 16), "uneven", "[2, tokens, 4, 16] of torch.bfloat16"),
        (usual.new_empty(1, 3, 5, 16), "uneven", "[1, tokens, 5, 16]"),
        (usual.new_empty(1, 3, 4, 8), "uneven", "[1, tokens, 4, 8]"),
        (usual.to(FP16), "uneven", "torch.float16"),
        (usual, (1, 3), "heads=(1, 3) on rank 1"),
    ]:
        with pytest.raises(ValueError, match="the ranks disagree") as caught:
            ulysses.layout(odd, heads) if ctx.rank == 1 else ulysses.layout(usual)
        assert text in str(caught.value) and "heads='uneven' on rank 0" in str(caught.value)
    with pytest.raises(ValueError, match="add up to x's 4 heads"):
        ulysses.layout(usual, (1, 1))
    check_case(ctx, ulysses, CASE, ["push", "backend"])


def test_shapes_that_disagree_are_an_error_on_every_rank(ranks):
    ranks.run(2, disagreeing_shapes)


def start(ctx, ulysses, case):
    x = case.placed(case.inputs_and_outputs("to_heads")[0][ctx.rank], ctx.device)
    return ulysses.to_heads(x, case.layout)


def stale_lengths(ctx):
    with new_communicator(ctx) as comm:
        ulysses = Ulysses(comm)
        transfer = start(ctx, ulysses, replace(CASE, tokens=(3, 2 + ctx.rank)))
        with pytest.raises(CollectiveMismatch, match=r"rank 0 called all_to_all of 640 bytes"):
            comm.check()
        for call in (transfer.wait, lambda: start(ctx, ulysses, CASE)):
            with pytest.raises(CollectiveMismatch):
                call()


def test_layouts_that_disagree_fail_the_communicator(ranks):
    ranks.run(2, stale_lengths)


def stale_lengths_on_the_backend(ctx):
    with new_communicator(ctx, transport="none") as comm:
        ulysses = Ulysses(comm)
        with pytest.raises(ValueError, match=r"disagree: .*tokens=\(3, 2\).* rank 0 and .*\(3, 3\).* rank 1"):
            start(ctx, ulysses, replace(CASE, tokens=(3, 2 + ctx.rank)))
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as exchange:
            results = [start(ctx, ulysses, CASE).wait() for _ in range(3)]
            assert exchange.call_count == 1
            check_case(ctx, ulysses, replace(CASE, tokens=(1, 4)), [None])
            assert exchange.call_count == 2  # that of `layout()`
        for result in results:
            assert_same(result, CASE.inputs_and_outputs("to_heads")[1][ctx.rank], fp8=False)


def test_the_backend_compares_each_layout_once(ranks):
    ranks.run(2, stale_lengths_on_the_backend)


def absent_peer(ctx, closes):
    with new_communicator(ctx) as comm:
        ulysses = Ulysses(comm)
        comm.set_timeout(0.3 if ctx.rank == 1 or not closes else 1e4)
        if ctx.rank == 0:
            start(ctx, ulysses, CASE)
            error, message = (
                (CollectiveMismatch, "close") if closes else (CollectiveTimeout, "0.3 s for rank 1")
            )
            with pytest.raises(error, match=message):
                comm.check()
            comm.set_timeout(0.3)
        if not closes:
            ctx.barrier()
    ctx.barrier()


@pytest.mark.parametrize("closes", [False, True])
def test_a_peer_that_is_silent_or_has_closed_is_not_waited_for(ranks, closes):
    ranks.run(2, absent_peer, closes)


def after_a_failed_allreduce(ctx):
    with new_communicator(ctx) as comm:
        ulysses = Ulysses(comm)
        earlier, x = start(ctx, ulysses, CASE), torch.ones(1, 3, 4, 16, dtype=BF16, device=ctx.device)
        ctx.synchronize()
        ctx.barrier()
        comm.set_timeout(0.2)
        if ctx.rank == 0:
            comm.all_reduce(x)
            ctx.synchronize()
            for call in (
                earlier.wait,
                lambda: ulysses.layout(x),
                lambda: ulysses.to_heads(x, CASE.layout),
                lambda: ulysses.to_heads(x, CASE.layout, strategy="backend"),
                lambda: Ulysses(comm),
            ):
                with pytest.raises(CollectiveTimeout, match="all_reduce"):
                    call()
        ctx.barrier()


def test_every_call_raises_the_failure_of_an_allreduce(ranks):
    ranks.run(2, after_a_failed_allreduce)


def life_cycle(ctx):
    with new_communicator(ctx) as comm:
        with pytest.raises(SetupError, match="max_sms is 1 on rank 0 and 2 on rank 1"):
            Ulysses(comm, max_sms=1 + ctx.rank)
        ulysses = Ulysses(comm, max_sms=3)
        check_case(ctx, ulysses, CASE, ["push"])
        comm.suspend()
        with pytest.raises(RuntimeError, match="is suspended"):
            start(ctx, ulysses, CASE)
        comm.resume()
        check_case(ctx, ulysses, replace(CASE, seed=1), ["push"])
        assert comm.all_reduce(torch.ones(8, device=ctx.device)).tolist() == [2] * 8
    assert ulysses._push._link.workspace.addresses == ()
    with pytest.raises(RuntimeError, match="is closed"):
        start(ctx, ulysses, CASE)


def test_it_is_suspended_resumed_and_closed_with_its_communicator(ranks):
    ranks.run(2, life_cycle)


def failed_self_test(ctx):
    """Rank 1 sends other data than its peer expects, as over a link that corrupts it."""
    draw = _selftest._draw
    if ctx.rank == 1:
        ctx.monkeypatch.setattr(_selftest, "_draw", lambda *a: [c._replace(x=-c.x) for c in draw(*a)])
    with new_communicator(ctx) as comm:
        ulysses = Ulysses(comm)
        assert ulysses.strategies == ("backend",)
        with pytest.raises(Unsupported, match=r"self-test of the all-to-all failed .* wrong values"):
            check_case(ctx, ulysses, CASE, ["push"])
        check_case(ctx, ulysses, CASE, [None])
        comm.check()


def test_a_failed_self_test_sends_all_ranks_to_the_backend(ranks):
    ranks.run(2, failed_self_test)
