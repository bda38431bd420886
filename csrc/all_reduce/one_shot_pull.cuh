// Every rank reads every other's whole input: (W-1)N bytes per rank. The closing handshake keeps a rank from
// overwriting an input that a peer still reads. barrier.cuh has the protocol's argument.
#pragma once

#include <all_reduce/pull.cuh>

namespace tpfuse {

template <class S>
class OneShotPull : Pull<S> {
 public:
  DEVICE explicit OneShotPull(const AllReduceParams& params) : Pull<S>(params) {}

  template <class Prologue, class Epilogue>
  DEVICE void run(const Prologue& prologue, Epilogue& epilogue, Tile<S> tile) {
    constexpr u32 kBatch = kGatherBatch<S>;
    Call<S> call(this->params_.comm);
    this->share_inputs(call, prologue, tile);
    do {
      const auto operands = epilogue.prefetch(tile);
      Packs<S> packs;
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) packs[v] = sentinel();
      if (!call.failed()) {
        UNROLL for (u32 first = 0; first < S::kPacks; first += kBatch) {
          const auto sums = this->template gather<kBatch>(
              call, [&](u32 b) { return tile.position(first + b); },
              [&](u32 b) { return tile.holds(first + b); });
          UNROLL for (u32 b = 0; b < kBatch; ++b) packs[first + b] = sums[b];
        }
      }
      // Before the last row's stores, which the release would have to wait for.
      if (tile.is_last()) Barrier<S>::signal(call, kDoneReading);
      epilogue.consume(tile, packs, operands, [] {});
    } while (tile.advance());
    Barrier<S>::await(call, kDoneReading);
    call.finish();
  }
};

}  // namespace tpfuse
