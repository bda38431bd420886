"""Puts every rank on GPU 0. The ranks run at the same time only under an MPS daemon."""

from sglang.srt.entrypoints import engine
from sglang.srt.managers import data_parallel_controller


def apply() -> None:
    engine.compute_local_gpu_id = data_parallel_controller.local_worker_gpu_id = lambda *_, **__: 0
