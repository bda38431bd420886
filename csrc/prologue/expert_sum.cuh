// The arithmetic that the two MoE prologues share.
#pragma once

#include <all_reduce/args.cuh>
#include <common/tile.cuh>

namespace tpfuse {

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

}  // namespace tpfuse
