// Where the messages of an all-to-all lie in its input and its output, both [batch, tokens, heads, row].
//
// A message is a box of one of them. Its rows are numbered in that order, and each is cut into units, which
// take one pack on the wire. A tile is kDepth units for each thread of a block. A box has the same extents
// at both ends, so the same thread sends and receives a unit.
#pragma once

#include <numeric.cuh>
#include <params.cuh>

namespace tpfuse {

// engine_plugin/ulysses/_route.py writes these two.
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

// What the fields of Params mean to an all-to-all.
template <class S>
struct Arguments {
  DEVICE explicit Arguments(const Params& params)
      : route(*static_cast<const Route<S::kWorld>*>(params.index)),
        x(params.x),
        out(params.sum_out),
        row_packs(u32(params.packs)),
        row_lanes(params.total_rows),
        first_tile(params.first_row),
        tiles(params.rows),
        batch(route.batch),
        x_strides{params.source_rows, params.scale_row_stride, params.scale_column_stride},
        out_strides{u64(route.out_tokens) * route.out_heads * row_packs, u64(route.out_heads) * row_packs,
                    row_packs} {}

  const Route<S::kWorld>& route;
  const Pack* x;
  Pack* out;
  u32 row_packs;
  u32 row_lanes;  // threads a row: its units, and for FP8 idle ones up to a power of two
  u32 first_tile, tiles;
  u32 batch;
  Strides x_strides, out_strides;
};

// One thread's part of a tile.
template <class S>
class Units {
 public:
  static DEVICE bool exist(const Arguments<S>& arguments, const Box& box, u32 tile) {
    return tile * kTileLanes < arguments.batch * box.tokens * box.heads * arguments.row_lanes;
  }

  DEVICE Units(const Arguments<S>& arguments, const Box box, const Strides& strides, u32 tile)
      : row_units_(arguments.row_packs / S::Codec::kUnitPacks) {
    UNROLL for (u32 v = 0; v < S::kDepth; ++v) {
      const u32 lane = tile * kTileLanes + v * S::kThreads + ptx::thread_index();
      const u32 row = lane / arguments.row_lanes, unit = lane % arguments.row_lanes;
      const u32 place = row / box.heads, head = box.first_head + row % box.heads;
      const u32 item = place / box.tokens, token = box.first_token + place % box.tokens;
      holds_[v] = item < arguments.batch && unit < row_units_;
      offsets_[v] = item * strides.batch + token * strides.token + head * strides.head + unit;
    }
  }

  DEVICE bool holds(u32 v) const { return holds_[v]; }
  // A unit's packs lie a row's units apart, so that neighbouring threads touch neighbouring packs.
  DEVICE u64 offset(u32 v, u32 pack) const { return offsets_[v] + pack * row_units_; }

 private:
  static constexpr u32 kTileLanes = S::kDepth * S::kThreads;

  const u32 row_units_;
  Array<u64, S::kDepth> offsets_;
  Array<bool, S::kDepth> holds_;
};

}  // namespace tpfuse
