"""Ranks that share a GPU must leave room for the one that they wait for."""

from itertools import product

import pytest
import torch

from engine_plugin.collectives._chunks import cut
from engine_plugin.collectives.all_reduce._launch_configs import size_classes
from engine_plugin.collectives.all_reduce._spec import EpilogueSpec, Signature
from engine_plugin.runtime._header import Header
from tools.vllm_shims.vllm_shims import one_gpu_options


def blocks_of_a_call(max_sms, dtype, rows, hidden):
    signature = Signature(dtype, hidden, epilogue=EpilogueSpec(weight=dtype))
    (launch,) = cut(
        size_classes(signature, "one_shot_push", has_clusters=True),
        max_sms,
        rows * signature.row_packs,
        signature.row_packs,
        lambda width: rows,
        Header.of("all_reduce", 0, dtype, rows * hidden, (rows, hidden), True),
        0,
    )
    return launch.grid


def most_waiting_blocks(ranks, sms):
    max_sms = one_gpu_options(ranks, sms)["max_sms"]
    calls = product((torch.float32, torch.bfloat16), (1, 8, 172, 512), (256, 576, 1024, 4096))
    return (ranks - 1) * max(blocks_of_a_call(max_sms, *call) for call in calls)


@pytest.mark.parametrize(("ranks", "sms"), [(2, 132), (3, 132), (4, 132), (3, 108), (2, 58)])
def test_waiting_ranks_leave_half_of_the_sms_idle(ranks, sms):
    assert most_waiting_blocks(ranks, sms) <= sms // 2


@pytest.mark.parametrize(("ranks", "sms"), [(8, 132), (3, 58)])
def test_too_many_ranks_for_that_get_the_smallest_grids_and_leave_an_sm_idle(ranks, sms):
    assert one_gpu_options(ranks, sms)["max_sms"] == 1
    assert most_waiting_blocks(ranks, sms) < sms
