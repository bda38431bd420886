// Reduce-scatter: every rank sends each other rank that rank's shard, and adds up what it receives. One hop,
// N(W-1)/W bytes per rank. The buffer and the argument are those of one_shot_push.cuh.
#pragma once

#include <gather_scatter/shards.cuh>
#include <sync/lamport.cuh>

namespace tpfuse {

template <class S>
class ScatterPush {
 public:
  static DEVICE void run(const ShardArgs& args, const CommParams& comm, Tile<S> tile) {
    constexpr u32 kWorld = S::kWorld;
    Call<S> call(comm);
    LamportBuffer<S> lamport(call);
    do {
      Packs<S> packs;
      call.send_header(tile.row());
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) packs[v] = send_shards(args, call, lamport, tile, v);
      call.begin(tile.row());

      Pack* const slots = lamport.slot(tile.span(0) * kWorld);
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        if (tile.holds(v)) packs[v] = lamport.receive_sum(slots + v * kWorld * kWarp, packs[v]);
      }
      tile.store(args.output, packs);
      call.end_receiving();
      lamport.template clear<S::kPacks * kWorld>(
          slots, [&](u32 i) { return tile.holds(i / kWorld) && lamport.is_awaited(i % kWorld); });
    } while (tile.advance());
    call.finish();
  }

 private:
  // Returns this rank's part of its own shard.
  static DEVICE Pack send_shards(const ShardArgs& args, const Call<S>& call, const LamportBuffer<S>& lamport,
                                 const Tile<S>& tile, u32 v) {
    constexpr u32 kWorld = S::kWorld, kPassRanks = min(kWorld, kRanksPerPass);
    const Shards<S> shards(args, tile, v);
    const auto peer = [&](u32 step) { return (call.rank() + step) % kWorld; };
    Pack own;
    for (u32 first = 0; first < kWorld; first += kPassRanks) {
      // All the loads go out before the first store, which would hold up those after it.
      Array<Pack, kPassRanks> parts = {};
      UNROLL for (u32 i = 0; i < kPassRanks; ++i) {
        if (tile.holds(v) && first + i < kWorld) parts[i] = args.input[shards.offset(peer(first + i))];
      }
      if (first == 0) own = lamport.without_sentinel(parts[0]);
      UNROLL for (u32 i = 0; i < kPassRanks; ++i) {
        const bool is_foreign = tile.holds(v) && first + i != 0 && first + i < kWorld;
        lamport.send(peer(first + i), tile.span(v) * kWorld + call.rank(), lamport.without_sentinel(parts[i]),
                     is_foreign);
      }
    }
    return own;
  }
};

}  // namespace tpfuse
