// Where the messages of an all-to-all lie in its input and its output, both [batch, tokens, heads, row].
//
// A message is a box of one of them. Its rows are numbered in that order, and each is cut into units, which
// take one pack on the wire. A tile is kDepth units for each thread of a block. A box has the same extents
// at both ends, so the same thread sends and receives a unit.
#pragma once

#include <common/numeric.cuh>
#include <common/params.cuh>

namespace tpfuse {

// engine_plugin/collectives/all_to_all/_route.py writes these two.
struct Box {
  u32 first_token, tokens, first_head, heads;
  u32 cells_before;  // for the Triton kernels
};

template <u32 kWorld>
struct Route {
  Box sent[kWorld], received[kWorld];  // by peer
  u32 batch, out_tokens, out_heads;
};

// In packs.
struct Strides {
  u64 batch, token, head;
};

struct AllToAllArgs {
  const void* route;  // a Route
  const Pack* x;
  Pack* out;
  Strides x_strides;
  u32 row_packs;
  u32 row_lanes;  // threads per row: its units, and for FP8 idle ones up to a power of two
  u32 first_tile, tiles;
};

// The arguments, with what follows from their route.
template <class S>
struct Transfer {
  DEVICE explicit Transfer(const AllToAllArgs& args)
      : args(args),
        route(*static_cast<const Route<S::kWorld>*>(args.route)),
        batch(route.batch),
        out_strides{u64(route.out_tokens) * route.out_heads * args.row_packs,
                    u64(route.out_heads) * args.row_packs, args.row_packs} {}

  const AllToAllArgs& args;
  const Route<S::kWorld>& route;
  u32 batch;
  Strides out_strides;
};

// One thread's part of a tile.
template <class S>
class Units {
 public:
  static DEVICE bool exist(const Transfer<S>& transfer, const Box& box, u32 tile) {
    return tile * kTileLanes < transfer.batch * box.tokens * box.heads * transfer.args.row_lanes;
  }

  DEVICE Units(const Transfer<S>& transfer, const Box box, const Strides& strides, u32 tile)
      : row_units_(transfer.args.row_packs / S::Codec::kUnitPacks) {
    UNROLL for (u32 v = 0; v < S::kDepth; ++v) {
      const u32 lane = tile * kTileLanes + v * S::kThreads + ptx::thread_index();
      const u32 row = lane / transfer.args.row_lanes, unit = lane % transfer.args.row_lanes;
      const u32 place = row / box.heads, head = box.first_head + row % box.heads;
      const u32 item = place / box.tokens, token = box.first_token + place % box.tokens;
      holds_[v] = item < transfer.batch && unit < row_units_;
      offsets_[v] = item * strides.batch + token * strides.token + head * strides.head + unit;
    }
  }

  DEVICE bool holds(u32 v) const { return holds_[v]; }
  // A unit's packs are strided by the units per row, so neighbouring threads touch neighbouring packs.
  DEVICE u64 offset(u32 v, u32 pack) const { return offsets_[v] + pack * row_units_; }

 private:
  static constexpr u32 kTileLanes = S::kDepth * S::kThreads;

  const u32 row_units_;
  Array<u64, S::kDepth> offsets_;
  Array<bool, S::kDepth> holds_;
};

}  // namespace tpfuse
