// A sum or a maximum over a whole row, known to every thread of its team.
//
// Sums follow one binary tree of adjacent pairs, whatever the team's shape: a pack, a span and a warp's spans
// are each a whole subtree, and padding with zeros changes nothing. So a row's bits depend on neither the
// batch nor the strategy.
//
// Warps trade their results through shared memory, in two sets of slots used in turn: a warp can start
// round r+2 only when every warp has contributed to r+1, and so has read r. These waits need no deadline,
// since they are for threads of this rank, whose own waits all have one.
#pragma once

#include <numeric.cuh>

struct Add {
  DEVICE u32 operator()(u32 a, u32 b) const { return ptx::bits_of(ptx::float_of(a) + ptx::float_of(b)); }
};

// On the bits of magnitudes, so a NaN beats everything and is not hidden.
struct Max {
  DEVICE u32 operator()(u32 a, u32 b) const { return larger(a, b); }
};

template <u32 kCount, class Op>
DEVICE u32 reduce_pairwise(const u32* leaves, Op op) {
  if constexpr (kCount == 1) {
    return leaves[0];
  } else {
    return op(reduce_pairwise<kCount / 2>(leaves, op), reduce_pairwise<kCount / 2>(leaves + kCount / 2, op));
  }
}

// Over each aligned group of kCount lanes. The whole warp must call it.
template <u32 kCount, class Op>
DEVICE u32 reduce_lanes(u32 value, Op op) {
  UNROLL for (u32 distance = 1; distance < kCount; distance *= 2) value =
      op(value, ptx::shuffle_xor(value, distance));
  return value;
}

template <class S>
class RowReducer {
 public:
  // Touches only shared memory, so it may run before the dependent-launch wait.
  DEVICE RowReducer() {
    if constexpr (S::kCluster) {
      if (ptx::thread_index() == 0) {
        UNROLL for (u64& mailbox : ptx::block_shared<Shared>().mailboxes) ptx::mailbox_open(&mailbox);
      }
      ptx::sync_cluster();
    }
  }

  DEVICE float sum(Array<u32, S::kPacks> of_packs) {
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) of_packs[v] = reduce_lanes<kWarp>(of_packs[v], Add{});
    return ptx::float_of(across_warps(reduce_pairwise<S::kPacks>(of_packs.item, Add{}), Add{}));
  }

  DEVICE u32 max(u32 of_thread) { return across_warps(ptx::warp_max(of_thread), Max{}); }

 private:
  static constexpr u32 kBlockWarps = S::kThreads / kWarp;
  static constexpr u32 kWarps = S::kTeam * kBlockWarps;
  static constexpr u32 kLeaves = ceil_power_of_two(kWarps);
  static constexpr u32 kLaneLeaves = smaller(kLeaves, 8u);
  static_assert(S::kPacks == ceil_power_of_two(S::kPacks));

  struct alignas(16) Shared {
    u32 leaves[2][kLeaves];
    u64 mailboxes[2];
  };

  template <class Op>
  DEVICE u32 across_warps(u32 of_warp, Op op) {
    Shared& shared = ptx::block_shared<Shared>();
    const u32 lane = ptx::thread_index() % kWarp, round = round_++;
    u32* leaves = shared.leaves[round % 2];
    u32* own_leaf = leaves + ptx::block_index() % S::kTeam * kBlockWarps + ptx::thread_index() / kWarp;
    if constexpr (S::kCluster) {
      u64* mailbox = &shared.mailboxes[round % 2];
      if (lane < S::kTeam) ptx::mailbox_send(mailbox, lane, own_leaf, of_warp);
      if (ptx::thread_index() == 0) ptx::mailbox_expect(mailbox, kWarps);
      while (!ptx::mailbox_complete(mailbox, round / 2)) {
      }
    } else {
      if (lane == 0) *own_leaf = of_warp;
      ptx::sync_block();
    }
    const u32 first = lane * kLaneLeaves % kLeaves;
    Array<u32, kLaneLeaves> mine;
    UNROLL for (u32 i = 0; i < kLaneLeaves; ++i) mine[i] =
        kWarps == kLeaves || first + i < kWarps ? leaves[first + i] : 0;
    return reduce_lanes<kLeaves / kLaneLeaves>(reduce_pairwise<kLaneLeaves>(mine.item, op), op);
  }

  u32 round_ = 0;
};
