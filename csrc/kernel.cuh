// Every collective is source -> exchange -> sink. engine_plugin/kernels/_spec.py writes the spec S that
// picks and shapes the stages, and the entry point that calls this.
#pragma once

#include <call.cuh>
#include <sink.cuh>
#include <source.cuh>

DEVICE void await_turn(const Params& params) {
  ptx::wait_for_earlier_kernels();
  // The next kernel starts only once every block is here, so it cannot take the SMs that this one needs.
  if (params.dependent_launch) ptx::let_next_kernel_start();
}

template <class S, class Source, class Exchange>
DEVICE void collective(const Params& params) {
  // No constructor reads what an earlier kernel may have written.
  const Source source{params};
  Exchange exchange(params);
  Sink<S> sink(params);
  const Tile<S> tile(params);
  if (S::kSteward && ptx::thread_index() >= S::kThreads) {
    await_turn(params);
    return Call<S>::run_steward(params, [&] { source.load_and_check(tile); });
  }
  // A norm's weight is cold in every layer of a model. This also gets the first addresses worked out early.
  source.warm(tile);
  sink.warm(tile);
  if constexpr (S::kSteward) Call<S>::warm(params);
  await_turn(params);
  exchange.run(source, sink, tile);
  sink.finish();
}
