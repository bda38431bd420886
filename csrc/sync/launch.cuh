// How a kernel starts under programmatic dependent launch.
#pragma once

#include <sync/call.cuh>

namespace tpfuse {

// Nothing that an earlier kernel wrote may be read before this.
DEVICE void wait_for_stream_order(const CommParams& comm) {
  ptx::wait_for_earlier_kernels();
  // The next kernel starts only once every block is here, so it cannot take the SMs that this one needs.
  if (comm.dependent_launch) ptx::let_next_kernel_start();
}

// A data thread calls `warm`, waits for the earlier kernels, and gets true. A control warp does all its work
// here, calling `meanwhile` while the headers travel, and gets false.
template <class S, class Warm, class Meanwhile>
DEVICE bool begin_kernel(const CommParams& comm, Warm warm, Meanwhile meanwhile) {
  if (S::kControlWarp && ptx::thread_index() >= S::kThreads) {
    wait_for_stream_order(comm);
    Call<S>::run_control_warp(comm, meanwhile);
    return false;
  }
  warm();
  if constexpr (S::kControlWarp) Call<S>::warm(comm);
  wait_for_stream_order(comm);
  return true;
}

}  // namespace tpfuse
