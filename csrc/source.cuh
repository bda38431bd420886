// Sources: what a rank contributes to the sum. reference.py defines each.
// `prefetch` starts the loads that depend on nothing, and `load` does the rest.
#pragma once

#include <tile.cuh>

template <class S>
struct TensorSource {
  const Params& params;

  DEVICE void warm(const Tile<S>& tile) const { tile.warm(params.x); }
  DEVICE Packs<S> prefetch(const Tile<S>& tile) const { return tile.load(params.x); }
  DEVICE Packs<S> load(const Tile<S>&, const Packs<S>& packs) const { return packs; }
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
struct MoeFinalizeSource {
  const Params& params;

  static constexpr u32 kSkipped = ~0u;
  static constexpr u32 kIndexWords = S::kWideIndex ? 2 : 1;
  using Index = Row<Fp32, S::kTopK * kIndexWords>;  // as raw words

  struct Routing {
    Index index;
    Row<typename S::ExpertWeight, S::kTopK> weights;
    Packs<S> shared;
  };

  DEVICE void warm(const Tile<S>& tile) const { ptx::warm_l2(Index::address(params.index, tile.token())); }

  DEVICE Routing prefetch(const Tile<S>& tile) const {
    Routing routing = {};
    routing.index.load(params.index, tile.token());
    if constexpr (S::kWeighted) routing.weights.load(params.weights, tile.token());
    if constexpr (S::kShared) routing.shared = tile.load(params.shared);
    return routing;
  }

  DEVICE Packs<S> load(const Tile<S>& tile, Routing routing) const {
    auto& [index, weights, packs] = routing;
    Array<u32, S::kTopK> rows;
    bool out_of_range = false;
    UNROLL for (u32 k = 0; k < S::kTopK; ++k) {
      const u32 low = index.word(k * kIndexWords);
      const u32 high = S::kWideIndex ? index.word(k * kIndexWords + kIndexWords - 1) : u32(int(low) >> 31);
      rows[k] = high == 0 && low < params.source_rows ? low : kSkipped;
      out_of_range |= rows[k] == kSkipped && (low & high) != ~0u;
    }

    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      if (!tile.holds(v)) continue;
      Array<Pack, S::kTopK> parts = {};
      UNROLL for (u32 k = 0; k < S::kTopK; ++k) {
        if (rows[k] != kSkipped) parts[k] = params.x[u64(rows[k]) * Tile<S>::kRowPacks + tile.column(v)];
      }
      ExpertSum<S> sum;
      // A skipped expert's weight may be anything, even NaN.
      UNROLL for (u32 k = 0; k < S::kTopK; ++k) sum.add(parts[k], rows[k] != kSkipped ? weights[k] : 0.0f);
      packs[v] = sum.finish(params.routed_scale, packs[v]);
    }
    if (out_of_range && tile.column(0) == 0)
      ptx::store_system(&params.status->bad_token, tile.token() + 1ull);
    return packs;
  }
};

template <class S>
struct MoeReduceSource {
  const Params& params;

  DEVICE void warm(const Tile<S>&) const {}
  DEVICE Packs<S> prefetch(const Tile<S>& tile) const {
    return S::kShared ? tile.load(params.shared) : Packs<S>{};
  }

  DEVICE Packs<S> load(const Tile<S>& tile, Packs<S> packs) const {
    constexpr u32 kBatch = larger(8 / S::kPacks, 1u);
    Array<ExpertSum<S>, S::kPacks> sums;
    for (u32 first = 0; first < params.source_rows; first += kBatch) {
      Array<Packs<S>, kBatch> parts = {};
      Array<Row<typename S::ExpertWeight, 1>, kBatch> scales;
      UNROLL for (u32 b = 0; b < kBatch; ++b) {
        if (first + b >= params.source_rows) continue;
        parts[b] = tile.load(params.x + (first + b) * params.packs);
        scales[b].load(params.weights, u64(first + b) * params.total_rows + tile.token());
      }
      UNROLL for (u32 b = 0; b < kBatch; ++b) {
        UNROLL for (u32 v = 0; v < S::kPacks; ++v) sums[v].add(parts[b][v], scales[b][0]);
      }
    }
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      if (tile.holds(v)) packs[v] = sums[v].finish(params.routed_scale, packs[v]);
    }
    return packs;
  }
};
