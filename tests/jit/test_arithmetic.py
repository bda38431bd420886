"""The GPU's shortcuts to IEEE results. The emulator divides for real, so only a GPU can check them."""

import ctypes

import pytest
import torch
from cuda.bindings import driver

from engine_plugin.jit import _nvrtc
from engine_plugin.memory._cuda_driver import check

SWEEP = """
#include <common/ptx.cuh>
using namespace tpfuse;
extern "C" __global__ void sweep(unsigned long long* counts) {
  u32 tried = 0, reciprocals = 0, roots = 0;
  const u32 first = ptx::bits_of(0x1p-60f) + blockIdx.x * blockDim.x + threadIdx.x;
  for (u32 bits = first; bits <= ptx::bits_of(0x1p120f); bits += gridDim.x * blockDim.x, ++tried) {
    const float value = ptx::float_of(bits);
    reciprocals += ptx::reciprocal_of_normal(value) != __frcp_rn(value);
    roots += ptx::inverse_square_root(value) != __frcp_rn(__fsqrt_rn(value));
  }
  atomicAdd(counts, tried);
  atomicAdd(counts + 1, reciprocals);
  atomicAdd(counts + 2, roots);
}
"""


@pytest.mark.gpu
def test_every_reciprocal_and_inverse_root_in_range_is_correctly_rounded():
    counts = torch.zeros(3, dtype=torch.int64, device="cuda")
    major, minor = torch.cuda.get_device_capability()
    module = check(driver.cuModuleLoadData(_nvrtc.compile_kernel(SWEEP, 10 * major + minor)))
    sweep = check(driver.cuModuleGetFunction(module, b"sweep"))
    arguments = (counts.data_ptr(),), (ctypes.c_void_p,)
    check(driver.cuLaunchKernel(sweep, 512, 1, 1, 256, 1, 1, 0, 0, arguments, 0))
    assert counts.tolist() == [180 * 2**23 + 1, 0, 0]
