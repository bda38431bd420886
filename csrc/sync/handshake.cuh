// A call that only exchanges headers. It shows that the peers can be reached, or tells them of a close.
#pragma once

#include <sync/call.cuh>

namespace tpfuse {

template <class S>
DEVICE void handshake(const CommParams& comm) {
  ptx::wait_for_earlier_kernels();
  Call<S> call(comm);
  call.send_header(0);
  call.begin(0);
  call.finish();
}

}  // namespace tpfuse
