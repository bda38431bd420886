// Every collective is prologue -> exchange -> epilogue. engine_plugin/kernels/_spec.py writes the spec S that
// picks and shapes the stages, and the entry point that calls this.
#pragma once

#include <call.cuh>
#include <sink.cuh>
#include <source.cuh>

namespace tpfuse {

DEVICE void wait_for_stream_order(const Params& params) {
  ptx::wait_for_earlier_kernels();
  // The next kernel starts only once every block is here, so it cannot take the SMs that this one needs.
  if (params.dependent_launch) ptx::let_next_kernel_start();
}

template <class S, class Prologue, class Exchange>
DEVICE void collective(const Params& params) {
  // No constructor reads what an earlier kernel may have written.
  const Prologue prologue{params};
  Exchange exchange(params);
  Epilogue<S> epilogue(params);
  const Tile<S> tile(params);
  if (S::kControlWarp && ptx::thread_index() >= S::kThreads) {
    wait_for_stream_order(params);
    return Call<S>::run_control_warp(params, [&] { prologue.load_and_check(tile); });
  }
  // A norm's weight is cold in every layer of a model. This also gets the first addresses worked out early.
  prologue.warm(tile);
  epilogue.warm(tile);
  if constexpr (S::kControlWarp) Call<S>::warm(params);
  wait_for_stream_order(params);
  exchange.run(prologue, epilogue, tile);
  epilogue.finish();
}

}  // namespace tpfuse
