// Reduce-scatter: every rank sends each other rank that rank's shard, and adds up what it receives. One hop,
// N(W-1)/W bytes a rank. The buffer and the argument are those of one_shot_push.cuh.
#pragma once

#include <exchange/inbox.cuh>
#include <exchange/shards.cuh>

template <class S>
class ScatterPush {
 public:
  DEVICE explicit ScatterPush(const Params& params) : params_(params) {}

  template <class Source, class Sink>
  DEVICE void run(const Source&, Sink& sink, Tile<S> tile) const {
    constexpr u32 kWorld = S::kWorld;
    Call<S> call(params_);
    Inbox<S> inbox(call);
    do {
      Packs<S> packs;
      call.greet(tile.row());
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) packs[v] = send_shards(call, inbox, tile, v);
      call.check_in(tile.row());

      Pack* const slots = inbox.slot(tile.span(0) * kWorld);
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        if (tile.holds(v)) packs[v] = inbox.receive_sum(slots + v * kWorld * kWarp, packs[v]);
      }
      sink.consume(tile, packs, sink.prefetch(tile), [&] {
        call.check_out();
        inbox.template clear<S::kPacks * kWorld>(
            slots, [&](u32 i) { return tile.holds(i / kWorld) && inbox.is_awaited(i % kWorld); });
      });
    } while (tile.advance());
    call.finish();
  }

 private:
  // Returns this rank's part of its own shard.
  DEVICE Pack send_shards(const Call<S>& call, const Inbox<S>& inbox, const Tile<S>& tile, u32 v) const {
    constexpr u32 kWorld = S::kWorld, kHeld = smaller(kWorld, kHeldRanks);
    const Shards<S> shards(params_, tile, v);
    const auto peer = [&](u32 step) { return (call.rank() + step) % kWorld; };
    Pack own;
    for (u32 first = 0; first < kWorld; first += kHeld) {
      // All the loads go out before the first store, which would hold up those after it.
      Array<Pack, kHeld> parts = {};
      UNROLL for (u32 i = 0; i < kHeld; ++i) {
        if (tile.holds(v) && first + i < kWorld) parts[i] = params_.x[shards.offset(peer(first + i))];
      }
      if (first == 0) own = inbox.sendable(parts[0]);
      UNROLL for (u32 i = 0; i < kHeld; ++i) {
        const bool is_foreign = tile.holds(v) && first + i != 0 && first + i < kWorld;
        inbox.send(peer(first + i), tile.span(v) * kWorld + call.rank(), inbox.sendable(parts[i]),
                   is_foreign);
      }
    }
    return own;
  }

  const Params& params_;
};
