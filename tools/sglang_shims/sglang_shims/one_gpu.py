"""Puts every rank on GPU 0. The ranks run at the same time only under an MPS daemon."""

import sgl_kernel
from sglang.kernels.fused_op import BaseFusedOp
from sglang.srt.distributed import bootstrap
from sglang.srt.entrypoints import engine
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.managers import data_parallel_controller


def apply() -> None:
    engine.compute_local_gpu_id = data_parallel_controller.local_worker_gpu_id = lambda *_, **__: 0
    # The NCCL inside torch may refuse two ranks on one device. SGLang's own collectives load NCCL themselves.
    bootstrap._resolve_backend = lambda device: "gloo"
    if getattr(sgl_kernel, "IS_STAND_IN", False):
        BaseFusedOp._resolve_forward_method = lambda op: op.forward_native
        UnquantizedFusedMoEMethod.forward_native = UnquantizedFusedMoEMethod.forward_cuda
