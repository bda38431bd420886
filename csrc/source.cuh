// Prologues: what a rank contributes to the sum. reference.py defines each.
// `prefetch` starts the loads that depend on nothing, and `load` does the rest. `check` reports bad input,
// and can wait until the result is on its way. A control warp, where there is one, runs `load_and_check`
// instead.
#pragma once

#include <all_reduce_args.cuh>
#include <tile.cuh>

namespace tpfuse {

template <class S>
struct TensorPrologue {
  static constexpr bool kGathers = false;
  const AllReduceArgs& args;
  const CommParams& comm;

  DEVICE void warm(const Tile<S>& tile) const { tile.warm(args.x); }
  DEVICE Packs<S> prefetch(const Tile<S>& tile) const { return tile.load(args.x); }
  DEVICE Packs<S> load(const Tile<S>&, const Packs<S>& packs) const { return packs; }
  DEVICE void check(const Tile<S>&, const Packs<S>&) const {}
  DEVICE void load_and_check(const Tile<S>&) const {}
};

// A weighted sum of expert rows, then the routed scale and the shared expert.
template <class S>
class ExpertSum {
 public:
  DEVICE void add(const Pack& row, float weight) {
    UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) {
      const float value = Dtype::get(row.word, i);
      total_[i] += S::kWeighted ? weight * value : value;
    }
  }

  DEVICE Pack finish(float routed_scale, const Pack& shared) {
    UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) {
      total_[i] *= routed_scale;
      if constexpr (S::kShared) total_[i] += Dtype::get(shared.word, i);
    }
    return round_to<Dtype>(total_);
  }

 private:
  using Dtype = typename S::Dtype;
  Values<Dtype> total_ = {};
};

template <class S>
struct MoeFinalizePrologue {
  static constexpr bool kGathers = true;
  const AllReduceArgs& args;
  const CommParams& comm;

  static constexpr u32 kRowBytes = Tile<S>::kRowPacks * sizeof(Pack);
  using Index = Row<Fp32, S::kTopK*(S::kWideIndex ? 2 : 1)>;  // as raw words
  using Weights = Row<typename S::ExpertWeight, S::kTopK>;

  struct Routing {
    Index index;
    Weights weights;
    Packs<S> shared;
  };

  DEVICE void warm(const Tile<S>& tile) const {
    const bool is_first = ptx::thread_index() == 0;
    ptx::warm_l2(Index::address(args.index, tile.token()), is_first);
    if constexpr (S::kWeighted) ptx::warm_l2(Weights::address(args.weights, tile.token()), is_first);
    // With one pack a thread, the load hides behind the index's anyway.
    if constexpr (S::kShared && S::kPacks > 1) tile.warm(args.shared);
  }

  DEVICE Routing prefetch(const Tile<S>& tile) const {
    Routing routing = {};
    routing.index.load(args.index, tile.token());
    if constexpr (S::kWeighted) routing.weights.load(args.weights, tile.token());
    if constexpr (S::kShared) routing.shared = tile.load_now(args.shared);
    return routing;
  }

  DEVICE Packs<S> load(const Tile<S>& tile, Routing routing) const {
    auto& [index, weights, packs] = routing;
    const char* column = ptx::materialize(reinterpret_cast<const char*>(args.x + tile.column(0)));
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      Array<Pack, S::kTopK> parts;
      UNROLL for (u32 k = 0; k < S::kTopK; ++k) {
        const Pack* from = reinterpret_cast<const Pack*>(column + u64(row(index, k)) * kRowBytes);
        parts[k] = ptx::load_once(from + v * kWarp, row(index, k) < args.x_rows && tile.holds(v));
      }
      ExpertSum<S> sum;
      // A skipped expert's weight may be anything, even NaN.
      UNROLL for (u32 k = 0; k < S::kTopK; ++k)
          sum.add(parts[k], row(index, k) < args.x_rows ? weights[k] : 0.0f);
      packs[v] = sum.finish(args.routed_scale, packs[v]);
    }
    return packs;
  }

  // As an unsigned number, so that one comparison excludes all that names no row. -1 stays all ones.
  static DEVICE u32 row(const Index& index, u32 k) {
    if constexpr (!S::kWideIndex) return index.word(k);
    const u32 low = index.word(2 * k), high = index.word(2 * k + 1);
    return high == u32(int(low) >> 31) ? low : ~1u;
  }

  DEVICE void check(const Tile<S>& tile, const Routing& routing) const {
    if (tile.column(0) == 0) check_index(tile, routing.index);
  }

  DEVICE void load_and_check(const Tile<S>& tile) const {
    if (tile.block_column() != 0 || ptx::thread_index() != S::kThreads) return;
    Index index;
    index.load(args.index, tile.token());
    check_index(tile, index);
  }

  DEVICE void check_index(const Tile<S>& tile, const Index& index) const {
    u32 rows_needed = 0;
    UNROLL for (u32 k = 0; k < S::kTopK; ++k) rows_needed = max(rows_needed, row(index, k) + 1);
    if (rows_needed > args.x_rows) ptx::store_system(&comm.status->bad_token, tile.token() + 1ull);
  }
};

template <class S>
struct MoeReducePrologue {
  static constexpr bool kGathers = true;
  const AllReduceArgs& args;
  const CommParams& comm;

  DEVICE void warm(const Tile<S>&) const {}
  DEVICE void check(const Tile<S>&, const Packs<S>&) const {}
  DEVICE void load_and_check(const Tile<S>&) const {}
  DEVICE Packs<S> prefetch(const Tile<S>& tile) const {
    return S::kShared ? tile.load(args.shared) : Packs<S>{};
  }

  DEVICE Packs<S> load(const Tile<S>& tile, Packs<S> packs) const {
    constexpr u32 kBatch = max(8 / S::kPacks, 1u);
    Array<ExpertSum<S>, S::kPacks> sums;
    for (u32 first = 0; first < args.x_rows; first += kBatch) {
      Array<Packs<S>, kBatch> parts = {};
      Array<Row<typename S::ExpertWeight, 1>, kBatch> scales;
      UNROLL for (u32 b = 0; b < kBatch; ++b) {
        if (first + b >= args.x_rows) continue;
        parts[b] = tile.load(args.x + (first + b) * args.chunk.packs);
        scales[b].load(args.weights, u64(first + b) * args.chunk.total_rows + tile.token());
      }
      UNROLL for (u32 b = 0; b < kBatch; ++b) {
        UNROLL for (u32 v = 0; v < S::kPacks; ++v) sums[v].add(parts[b][v], scales[b][0]);
      }
    }
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      if (tile.holds(v)) packs[v] = sums[v].finish(args.routed_scale, packs[v]);
    }
    return packs;
  }
};

}  // namespace tpfuse
