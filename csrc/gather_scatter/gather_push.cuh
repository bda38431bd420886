// All-gather of bf16, fp16 or fp32: every rank sends its shard to every other. One hop, N(W-1)/W bytes per
// rank. The buffer and the argument are those of one_shot_push.cuh.
#pragma once

#include <all_reduce/one_shot_push.cuh>
#include <gather_scatter/shards.cuh>

namespace tpfuse {

template <class S>
class GatherPush {
 public:
  static DEVICE void run(const ShardArgs& args, const CommParams& comm, Tile<S> tile) {
    constexpr u32 kWorld = S::kWorld, kPassRanks = min(kWorld, kRanksPerPass);
    Packs<S> packs = tile.load(args.input);
    Call<S> call(comm);
    LamportBuffer<S> lamport(call);
    // In a hierarchical allreduce, a shard that a failed island has spoilt must not be passed on.
    call.check_alarm(args.alarm);
    for (;;) {
      call.send_header(tile.row());
      OneHop<S, false>(call, tile).send(tile, packs);
      call.begin(tile.row());

      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        if (!tile.holds(v)) continue;
        const Shards<S> shards(args, tile, v);
        Pack* const slots = lamport.slot(tile.span(v) * kWorld);
        for (u32 first = 0; first < kWorld; first += kPassRanks) {
          const auto parts = lamport.template receive_from<kPassRanks>(first, slots, packs[v]);
          UNROLL for (u32 i = 0; i < kPassRanks; ++i) {
            if (first + i < kWorld) args.output[shards.offset(first + i)] = parts[i];
          }
        }
        lamport.template clear<kWorld>(slots, [&](u32 sender) { return lamport.is_awaited(sender); });
      }
      if (!tile.advance()) break;
      packs = tile.load(args.input);
    }
    call.end_receiving();
    call.finish();
  }
};

}  // namespace tpfuse
