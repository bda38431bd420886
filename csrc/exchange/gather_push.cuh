// All-gather of bf16, fp16 or fp32: every rank sends its shard to every other. One hop, N(W-1)/W bytes a
// rank. The buffer and the argument are those of one_shot_push.cuh.
#pragma once

#include <exchange/one_shot_push.cuh>
#include <exchange/shards.cuh>

template <class S>
class GatherPush {
 public:
  DEVICE explicit GatherPush(const Params& params) : params_(params) {}

  template <class Source, class Sink>
  DEVICE void run(const Source& source, Sink&, Tile<S> tile) const {
    constexpr u32 kWorld = S::kWorld, kHeld = smaller(kWorld, kHeldRanks);
    Packs<S> packs = source.prefetch(tile);
    Call<S> call(params_);
    Inbox<S> inbox(call);
    // In a hierarchical allreduce, a shard that a failed island has spoilt must not be passed on.
    call.heed(static_cast<const u32*>(params_.index));
    for (;;) {
      call.greet(tile.row());
      OneHop<S, false>(call).send(tile, packs);
      call.check_in(tile.row());

      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        if (!tile.holds(v)) continue;
        const Shards<S> shards(params_, tile, v);
        Pack* const slots = inbox.slot(tile.span(v) * kWorld);
        for (u32 first = 0; first < kWorld; first += kHeld) {
          const auto parts = inbox.template receive_from<kHeld>(first, slots, packs[v]);
          UNROLL for (u32 i = 0; i < kHeld; ++i) {
            if (first + i < kWorld) params_.sum_out[shards.offset(first + i)] = parts[i];
          }
        }
        inbox.template clear<kWorld>(slots, [&](u32 sender) { return inbox.is_awaited(sender); });
      }
      if (!tile.advance()) break;
      packs = source.prefetch(tile);
    }
    call.check_out();
    call.finish();
  }

 private:
  const Params& params_;
};
