// Every collective is source -> exchange -> sink. engine_plugin/kernels/_spec.py writes the spec S that
// picks and shapes the stages, and the entry point that calls this.
#pragma once

#include <call.cuh>
#include <sink.cuh>
#include <source.cuh>

template <class S, class Source, class Exchange>
DEVICE void collective(const Params& params) {
  // No constructor reads what an earlier kernel may have written.
  const Source source{params};
  Exchange exchange(params);
  Sink<S> sink(params);
  const Tile<S> tile(params);
  constexpr bool kHoldsNextKernel = S::kSteward && Source::kHoldsNextKernel;
  const auto await_turn = [&] {
    ptx::wait_for_earlier_kernels();
    if constexpr (!kHoldsNextKernel) Call<S>::admit_next_kernel(params);
  };
  if (S::kSteward && ptx::thread_index() >= S::kThreads) {
    await_turn();
    return Call<S>::run_steward(params, kHoldsNextKernel);
  }
  // A norm's weight is cold in every layer of a model. This also gets the first addresses worked out early.
  source.warm(tile);
  sink.warm(tile);
  if constexpr (S::kSteward) Call<S>::warm(params);
  await_turn();
  exchange.run(source, sink, tile);
  sink.finish();
}
