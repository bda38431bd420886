// The epilogue: bias, norm, scale, residual, scale, norm and quantisation, each if the spec asks.
// reference.py defines them. A thread reads its packs of an input before it writes the same packs of an
// output, so the two may be one tensor.
#pragma once

#include <common/row_reducer.cuh>
#include <common/tile.cuh>
#include <epilogue/quantizer.cuh>

namespace tpfuse {

// Even unused, a member would change how the other kernels' registers are allocated.
template <class S, bool = S::kScalesLayer>
struct LayerScaleOperand {};

template <class S>
struct LayerScaleOperand<S, true> {
  Row<typename S::LayerScale, 1> layer_scale;
};

template <class S>
class Epilogue {
  using Dtype = typename S::Dtype;
  template <class Weight>
  using Weights = Array<Row<Weight, kLanes<Dtype>>, S::kPacks>;

 public:
  // What `consume` needs besides the sum. An exchange fetches it before its last wait.
  struct Operands : LayerScaleOperand<S> {
    Packs<S> bias, residual;
    Weights<typename S::PreWeight> pre_weight;
    Weights<typename S::Weight> weight;
    float quant_scale = 0;
    Pack* sum_out = nullptr;
  };

  DEVICE explicit Epilogue(const AllReduceArgs& args) : args_(args), quantizer_(args) {}

  DEVICE void arrive_at_cluster(bool initializes) const { reducer_.arrive_at_cluster(initializes); }
  DEVICE void wait_for_cluster() { reducer_.wait_for_cluster(); }

  // A norm's weight is cold in every layer of a model.
  DEVICE void warm(const Tile<S>& tile) const {
    if constexpr (S::kResidual) tile.warm(args_.residual);
    const auto* weight =
        Row<typename S::Weight, kLanes<Dtype>>::address(args_.weight, tile.column_to_read(0));
    if constexpr (S::kNorm) ptx::warm_l2(weight, tile.row() == 0);
    if constexpr (S::kScalesLayer) ptx::warm_l2(args_.layer_scale, tile.row() == 0);
  }

  DEVICE Operands prefetch(const Tile<S>& tile) const {
    Operands operands;
    if constexpr (S::kResidual) operands.residual = tile.load(args_.residual);
    if constexpr (kPrefetchesColumns) load_columns(tile, operands);
    if constexpr (Quantizer<S>::kTakesScale) operands.quant_scale = *args_.quant_scale;
    if constexpr (S::kScalesLayer) operands.layer_scale.load(args_.layer_scale, 0);
    if constexpr (S::kWritesSum) operands.sum_out = ptx::materialize(args_.sum_out);
    return operands;
  }

  // Calls `deferred_stores` once, at the moment when the exchange's own stores are least in the way.
  template <class DeferredStores>
  DEVICE void consume(const Tile<S>& tile, Packs<S> packs, Operands operands,
                      DeferredStores deferred_stores) {
    if constexpr (!kPrefetchesColumns) load_columns(tile, operands);
    if constexpr (S::kBias) add(packs, operands.bias);
    if constexpr (S::kWritesSum) tile.store(operands.sum_out, packs);
    if constexpr (S::kPreNorm) packs = normalize<false>(tile, packs, operands.pre_weight, [] {});
    if constexpr (S::kScalesBranch) scale(packs, args_.branch_scale);
    if constexpr (S::kResidual) add(packs, operands.residual);
    if constexpr (S::kScalesLayer) scale(packs, operands.layer_scale[0]);
    // Stores share a queue with the norm's shuffles, so they go out while its partial sums travel.
    const auto stores = [&] {
      if constexpr (S::kWritesResidual) tile.store(args_.residual_out, packs);
      deferred_stores();
    };
    if constexpr (S::kNorm) {
      packs = normalize<kPredictsAmax>(tile, packs, operands.weight, stores);
    } else {
      stores();
    }
    if constexpr (S::kWritesNorm)
      tile.store(tile.template past_padding<S::kOutputPadding>(args_.norm_out), packs);
    if constexpr (S::kQuant != Quant::kNone)
      quantizer_.write(tile, packs, operands.quant_scale, predicted_amax_, reducer_);
    if constexpr (S::kOutputPadding > 0) write_padding(tile);
  }

  DEVICE void zero_padding_rows(u32 warp, u32 warps) const { quantizer_.zero_padding_rows(warp, warps); }

 private:
  static constexpr bool kPredictsAmax = Quantizer<S>::kPredictsAmax;
  // A thread with many packs has many rows too: its weights come from L1, and registers are short.
  static constexpr bool kPrefetchesColumns = S::kPacks <= 2;

  DEVICE void load_columns(const Tile<S>& tile, Operands& operands) const {
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      const u32 column = tile.column_to_read(v);
      if constexpr (S::kBias) operands.bias[v] = args_.bias[column];
      if constexpr (S::kPreNorm) operands.pre_weight[v].load(args_.pre_weight, column);
      if constexpr (S::kNorm) operands.weight[v].load(args_.weight, column);
    }
  }

  static DEVICE void add(Packs<S>& packs, const Packs<S>& addend) {
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      const Pack parts[] = {packs[v], addend[v]};
      packs[v] = sum_in_order<Dtype, 2>(parts);
    }
  }

  static DEVICE void scale(Packs<S>& packs, float factor) {
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) packs[v] =
        round_to<Dtype>(times(widen<Dtype>(packs[v]), factor));
  }

  // The threads of a row's first block take one pack each.
  DEVICE void write_padding(const Tile<S>& tile) const {
    constexpr u32 kFirst = Tile<S>::kRowPacks, kEnd = kFirst + S::kOutputPadding;
    if (tile.block_column() != 0) return;
    NO_UNROLL for (u32 column = kFirst + ptx::thread_index(); column < kEnd; column += S::kThreads) {
      if constexpr (S::kWritesNorm) args_.norm_out[u64(tile.token()) * kEnd + column] = Pack{};
      if constexpr (S::kQuant != Quant::kNone) quantizer_.write_padding(tile, column);
    }
  }

  // The largest magnitude that the norm would have with a factor of one.
  template <class Weight>
  DEVICE u32 weighted_peak(const Tile<S>& tile, const Packs<S>& packs, const Weights<Weight>& weight) const {
    u32 peak = 0;
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      Values<Dtype> products = widen<Dtype>(packs[v]), weights;
      UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) {
        weights[i] = weight[v][i] + args_.weight_bias;
        products[i] *= weights[i];
      }
      peak = max(peak, peak_of(products, weights) & tile.mask(v));
    }
    return peak;
  }

  template <bool kPredicts, class Weight, class Meanwhile>
  DEVICE Packs<S> normalize(const Tile<S>& tile, Packs<S> packs, const Weights<Weight>& weight,
                            Meanwhile meanwhile) {
    Array<u32, S::kPacks> of_packs;
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      const Values<Dtype> values = widen<Dtype>(packs[v]);
      Array<u32, kLanes<Dtype>> squares;
      UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) squares[i] = ptx::bits_of(values[i] * values[i]);
      of_packs[v] = reduce_pairwise<kLanes<Dtype>>(squares.item, Add{}) & tile.mask(v);
    }
    u32 peak = 0;
    const auto own_peak = [&] { return weighted_peak(tile, packs, weight); };
    const float squares = kPredicts ? reducer_.sum_and_max(of_packs, own_peak, peak, meanwhile)
                                    : reducer_.sum(of_packs, meanwhile);
    const float factor = ptx::inverse_square_root(squares / float(S::kHidden) + args_.eps);
    if constexpr (kPredicts) predicted_amax_ = predict_amax<Dtype>(peak, factor);
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      Values<Dtype> values = widen<Dtype>(packs[v]);
      UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) {
        values[i] = values[i] * factor * (weight[v][i] + args_.weight_bias);
      }
      packs[v] = round_to<Dtype>(values);
    }
    return packs;
  }

  const AllReduceArgs& args_;
  const Quantizer<S> quantizer_;
  RowReducer<S, S::kPreNorm + S::kNorm + Quantizer<S>::kIsPerToken + kPredictsAmax> reducer_;
  u32 predicted_amax_ = 0;
};

}  // namespace tpfuse
