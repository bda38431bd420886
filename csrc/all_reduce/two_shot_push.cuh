// Each span has an owner, who receives it from all, adds it up and sends the sum to all: two hops,
// 2N(W-1)/W bytes per rank. Owning spans rather than rows shares out even a single token.
//
// The buffer has two halves. W consecutive spans have W different owners, so in the first half an owner uses
// their W places for its W senders. The second half takes each sum at the span's own place.
// push.cuh and lamport.cuh have the protocol's argument.
#pragma once

#include <all_reduce/push.cuh>

namespace tpfuse {

template <class S>
class TwoHops {
  static constexpr u32 kWorld = S::kWorld;

 public:
  DEVICE TwoHops(Call<S>& call, const Tile<S>& tile)
      : call_(call),
        lamport_(call),
        second_half_(ceil_div(tile.rows() * Tile<S>::kRowSpans, kWorld) * kWorld) {}

  // Leaves the sentinel in the packs whose sums will come from a peer.
  DEVICE void send(const Tile<S>& tile, Packs<S>& packs) const {
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      packs[v] = lamport_.without_sentinel(packs[v]);
      lamport_.send(owner(tile, v), tile.span(v) - owner(tile, v) + call_.rank(), packs[v],
                    is_foreign(tile, v));
      if (is_foreign(tile, v)) packs[v] = sentinel();
    }
  }

  DEVICE void delay_first_poll(const Tile<S>&) const {}

  DEVICE void relay(const Tile<S>& tile, Packs<S>& packs) {
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      if (!tile.holds(v) || is_foreign(tile, v)) continue;
      Pack* const slots = lamport_.slot(tile.span(v) - call_.rank());
      packs[v] = lamport_.without_sentinel(lamport_.receive_sum(slots, packs[v]));
      lamport_.send_to_all(second_half_ + tile.span(v), packs[v]);
      lamport_.template clear<kWorld>(slots, [&](u32 sender) { return sender != call_.rank(); });
    }
  }

  DEVICE void receive(const Tile<S>& tile, Packs<S>& packs) {
    sums_ = lamport_.slot(second_half_ + tile.span(0));
    lamport_.receive(packs, sums_, [&](u32 v) { return owner(tile, v); });
  }

  DEVICE void clear(const Tile<S>& tile) const {
    lamport_.template clear<S::kPacks>(sums_, [&](u32 v) { return is_foreign(tile, v); });
  }

 private:
  static DEVICE u32 owner(const Tile<S>& tile, u32 v) { return tile.span(v) % kWorld; }
  DEVICE bool is_foreign(const Tile<S>& tile, u32 v) const {
    return tile.holds(v) && owner(tile, v) != call_.rank();
  }

  const Call<S>& call_;
  LamportBuffer<S> lamport_;
  const u32 second_half_;
  Pack* sums_;  // of the row that was last received
};

template <class S>
using TwoShotPush = Push<S, TwoHops<S>>;

}  // namespace tpfuse
