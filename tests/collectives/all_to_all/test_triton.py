"""The Triton pack and unpack kernels give the reference's bits: on a GPU, or else in Triton's interpreter."""

import warnings

import pytest
import torch
from hypothesis import given, settings

from engine_plugin.ulysses import Ulysses
from tests.support import Ranks
from tests.support.all_to_all import Case, cases, check_case, check_every_value
from tests.support.cases import new_communicator


@pytest.fixture(scope="module")
def triton_ranks(request):
    if torch.cuda.is_available():
        yield request.getfixturevalue("ranks")
        return
    # Triton reads this when it is imported, so the shared workers will not do.
    with Ranks(2, env={"TRITON_INTERPRET": "1"}) as pool:
        yield pool


def only_triton(ctx):
    """With torch's pack and unpack taken away."""
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # numpy's, on infinities
    for name in ("_pack", "_unpack"):
        ctx.monkeypatch.delattr(f"engine_plugin.collectives.all_to_all._backend.{name}")
    if "triton" not in ctx.cache:
        ctx.cache["triton"] = Ulysses(new_communicator(ctx, emulate=False, transport="none"))
    return ctx.cache["triton"]


def one_case(ctx, case):
    check_case(ctx, only_triton(ctx), case, ["backend"])


def test_any_shape_and_split(triton_ranks):
    @settings(max_examples=15)
    @given(cases(2).filter(lambda case: case.dtype.itemsize <= 8))
    def check(case):
        triton_ranks.run(2, one_case, case)

    check()


@pytest.mark.parametrize("fp8", [False, True])
def test_a_row_wider_than_a_program(triton_ranks, fp8):
    triton_ranks.run(2, one_case, Case((2, 1), 3, head_size=5001, fp8=fp8))


def every_value(ctx):
    check_every_value(ctx, only_triton(ctx), "backend")


def test_every_bit_pattern(triton_ranks):
    triton_ranks.run(2, every_value)
