// The epilogue's last step: FP8, FP4 or INT8 codes and their scales. reference.py defines each format.
#pragma once

#include <all_reduce/args.cuh>
#include <common/minifloat.cuh>
#include <common/row_reducer.cuh>
#include <common/tile.cuh>

namespace tpfuse {

enum class Quant { kNone, kStaticFp8, kTokenFp8, kTokenInt8, kGroupFp8, kGroupFp8Pow2, kNvfp4, kMxfp8 };

DEVICE bool is_infinite(float magnitude) { return ptx::bits_of(magnitude) == 0x7f800000u; }

template <u32 N>
DEVICE float amax(const float* values) {
  if constexpr (N == 2) {
    return ptx::max_magnitude(values[0], values[1]);
  } else {
    return ptx::max_magnitude(amax<N / 2>(values), amax<N / 2>(values + N / 2));
  }
}

template <u32 N>
DEVICE Array<float, N> times(Array<float, N> values, float factor) {
  UNROLL for (u32 i = 0; i < N; ++i) values[i] *= factor;
  return values;
}

// IEEE division by a positive number, with one reciprocal for many quotients and no branch. Two corrections
// by the exact remainder give the correctly rounded result (Markstein) unless something overflows, which
// callers exclude, or underflows, which happens only far below the smallest code.
class Divisor {
 public:
  // From 2^-60 to 2^120, or infinite, or NaN.
  DEVICE explicit Divisor(float value)
      : Divisor(is_infinite(value) ? 0.0f : value,
                is_infinite(value) ? 0.0f : ptx::reciprocal_of_normal(value)) {}
  DEVICE Divisor(float value, float reciprocal) : value_(value), reciprocal_(reciprocal) {}

  DEVICE float reciprocal() const { return reciprocal_; }

  DEVICE float into(float dividend) const {
    float quotient = dividend * reciprocal_;
    // The remainder has this sign so that -0.0 stays.
    UNROLL for (u32 step = 0; step < 2; ++step) {
      quotient = ptx::multiply_add(-ptx::multiply_add(value_, quotient, -dividend), reciprocal_, quotient);
    }
    return quotient;
  }

  template <u32 N>
  DEVICE Array<float, N> into(Array<float, N> dividends) const {
    UNROLL for (u32 i = 0; i < N; ++i) dividends[i] = into(dividends[i]);
    return dividends;
  }

 private:
  float value_, reciprocal_;
};

// For any divisor. `bound` is at least every value's magnitude.
template <u32 N>
DEVICE Array<float, N> divide(Array<float, N> values, float divisor, float bound) {
  if (__builtin_expect(divisor > 0x1p-60f && divisor < 0x1p60f && bound < 0x1p60f, true)) {
    return Divisor(divisor).into(values);
  }
  UNROLL for (u32 i = 0; i < N; ++i) values[i] /= divisor;
  return values;
}

// A per-token scale needs the norm's largest magnitude, and the norm needs the sum of squares. To find both
// in one round, the threads also exchange `peak`, the largest |value * weight|. Times the norm's factor, that
// is the wanted magnitude but for the order of two roundings: within five ulps of fp32, while nothing
// underflows or overflows. So unless the dtype's rounding falls in that range, it gives the same bits.

template <u32 N>
DEVICE u32 peak_of(const Array<float, N>& products, const Array<float, N>& weights) {
  // A huge weight would magnify an underflow, so it makes the peak NaN.
  return ptx::bits_of(amax<N>(products.item)) | -u32(!(amax<N>(weights.item) < 0x1p30f));
}

// Zero if it cannot be predicted.
template <class Dtype>
DEVICE u32 predict_amax(u32 peak_bits, float factor) {
  const float peak = ptx::float_of(peak_bits);
  const u32 near = ptx::bits_of(peak * factor);
  const float span[] = {ptx::float_of(near - 8), ptx::float_of(near + 8)};
  const u32 ends = Dtype::word(span, 0);
  const bool in_range = peak > 0x1p-40f && peak < 0x1p60f && factor > 0x1p-40f && factor < 0x1p40f;
  return in_range && ends >> 16 == (ends & 0xffff) ? ptx::bits_of(Dtype::get(&ends, 0)) : 0;
}

template <class S>
class Quantizer {
 public:
  static constexpr bool kTakesScale = S::kQuant == Quant::kStaticFp8 || S::kQuant == Quant::kNvfp4;
  static constexpr bool kIsPerToken = S::kQuant == Quant::kTokenFp8 || S::kQuant == Quant::kTokenInt8;
  // A round between a cluster's blocks is slow enough to be worth saving.
  static constexpr bool kPredictsAmax =
      kIsPerToken && S::kNorm && S::kCluster && kLanes<typename S::Dtype> == 8;

  DEVICE explicit Quantizer(const AllReduceArgs& args) : args_(args) {}

  template <class Reducer>
  DEVICE void write(const Tile<S>& tile, const Packs<S>& norm, float given_scale, u32 predicted_amax,
                    Reducer& reducer) const {
    Array<Values<Dtype>, S::kPacks> values;
    Array<float, S::kPacks> largest;
    UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
      values[v] = widen<Dtype>(norm[v]);
      if constexpr (S::kQuant == Quant::kNvfp4) values[v] = times(values[v], given_scale);
      largest[v] = tile.holds(v) ? amax<kLanes<Dtype>>(values[v].item) : 0.0f;
    }
    if constexpr (kIsPerToken) {
      // The codes are written before the prediction is tested, since a branch would delay them. In the rare
      // case that there was no prediction, they are written again below.
      if constexpr (kPredictsAmax) write_token(tile, values, predicted_amax);
      if (__builtin_expect(predicted_amax != 0, kPredictsAmax)) return;
      u32 of_thread = 0;
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) of_thread = max(of_thread, ptx::bits_of(largest[v]));
      write_token(tile, values, reducer.row_max(of_thread));
    } else {
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) write_pack(tile, v, values[v], largest[v], given_scale);
    }
  }

  // Zeros for the codes of a pack past the row's end, and for the scale of a group that starts there.
  DEVICE void write_padding(const Tile<S>& tile, u32 column) const {
    constexpr u32 kBits = S::kQuant == Quant::kNvfp4 ? E2m1::kBits : 8;
    store_pack_codes<kBits>(u64(tile.token()) * kPaddedPacks + column, 0);
    if constexpr (S::kQuant == Quant::kNvfp4 || kIsMx) {
      if (column % kBlockPacks == 0) store_block_scale(tile.token(), column / kBlockPacks, 0);
    } else if constexpr (S::kQuant == Quant::kGroupFp8 || S::kQuant == Quant::kGroupFp8Pow2) {
      if (column % kGroupPacks == 0) store_group_scale(tile, column / kGroupPacks, 0.0f, 0);
    }
  }

  // The swizzled layouts pad the tokens to a whole tile, and a GEMM reads that padding. `warps` share the
  // work, of which this thread's is number `warp`.
  DEVICE void zero_padding_rows(u32 warp, u32 warps) const {
    if constexpr (kTileRows > 1) {
      const u32 used = args_.chunk.total_rows % kTileRows;
      if (used == 0 || args_.chunk.first_row + args_.chunk.rows < args_.chunk.total_rows) return;
      constexpr u32 kTileWords = kTileRows * kBlockWords;
      u32* words = static_cast<u32*>(args_.scale_out) + u64(args_.chunk.total_rows / kTileRows) * kTileWords;
      // A whole number of tiles, so that a lane has the same rows in each turn.
      constexpr u32 kTurn = 128;
      NO_UNROLL for (u32 first = warp * kTurn; first < kTileWords; first += warps * kTurn) {
        UNROLL for (u32 step = 0; step < kTurn; step += kWarp) {
          const u32 w = step + ptx::thread_index() % kWarp, place = w % kTileRows;
          const u32 row = kTileRows == 128 ? place / 4 + place % 4 * 32 : place;
          if (row >= used && (kTileWords % kTurn == 0 || first + w < kTileWords)) words[first + w] = 0;
        }
      }
    }
  }

 private:
  using Dtype = typename S::Dtype;
  static constexpr u32 kTileRows = S::kScaleTileRows;  // 1 in the linear layout
  static constexpr bool kIsMx = S::kQuant == Quant::kMxfp8;
  // NVFP4 and MXFP8 have one byte of scale for a block of values.
  static constexpr u32 kBlockValues = kIsMx ? 32 : 16, kBlockPacks = kBlockValues / kLanes<Dtype>;
  static constexpr u32 kGroupPacks = 128 / kLanes<Dtype>;
  static constexpr u32 kPaddedPacks = Tile<S>::kRowPacks + S::kOutputPadding;
  static constexpr u32 kBlocks = kPaddedPacks / kBlockPacks, kBlockWords = ceil_div(kBlocks, 4);

  static DEVICE float over(u32 amax_bits, float divisor) {
    const float peak = ptx::float_of(amax_bits);
    return is_infinite(peak) ? peak : Divisor(divisor, 1.0f / divisor).into(peak);
  }

  static DEVICE float fp8_scale(u32 amax_bits, float smallest) {
    return max(over(amax_bits, E4m3::kLargest), smallest);
  }

  static DEVICE u32 exponent_above(float scale) {
    return min((magnitude_bits(scale) + 0x7fffffu) >> 23, 255u);
  }

  DEVICE u64 scale_offset(const Tile<S>& tile, u32 column) const {
    return u64(tile.token()) * args_.scale_row_stride + u64(column) * args_.scale_column_stride;
  }

  // Stores scale `group` of a row's `kGroups`, four per word. The last one zeroes the rest of its word.
  template <u32 kGroups>
  static DEVICE void store_scale_byte(u32* word, u32 group, u32 code) {
    u8* bytes = reinterpret_cast<u8*>(word);
    bytes[group % 4] = u8(code);
    if (kGroups % 4 && group == kGroups - 1) {
      UNROLL for (u32 padding = kGroups % 4; padding < 4; ++padding) bytes[padding] = 0;
    }
  }

  // For the formats whose scales need nothing from another warp.
  DEVICE void write_pack(const Tile<S>& tile, u32 v, const Values<Dtype>& values, float largest,
                         float given_scale) const {
    if constexpr (S::kQuant == Quant::kNvfp4) {
      store_codes<E2m1>(tile, v, divide(values, fp4_group_scale(tile, v, largest), largest));
    } else if constexpr (kIsMx) {
      store_codes<E4m3>(tile, v, times(values, inverse_mx_scale(tile, v, largest)));
    } else if constexpr (S::kQuant == Quant::kStaticFp8) {
      store_codes<E4m3>(tile, v, divide(values, given_scale, largest));
    } else {
      write_fp8_group(tile, v, values, largest);
    }
  }

  DEVICE void write_token(const Tile<S>& tile, const Array<Values<Dtype>, S::kPacks>& values,
                          u32 amax_bits) const {
    float scale;
    if constexpr (S::kQuant == Quant::kTokenInt8) {
      amax_bits = max(amax_bits, ptx::bits_of(1e-10f));
      scale = over(amax_bits, Int8::kLargest);
      const float factor = Int8::kLargest / ptx::float_of(amax_bits);
      // A row with an infinity or a NaN gets codes of zero.
      const u64 mask = -u64(amax_bits < 0x7f800000u);
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) store_codes<Int8>(tile, v, times(values[v], factor), mask);
    } else {
      scale = fp8_scale(amax_bits, 1.0f / (512 * E4m3::kLargest));
      const Divisor divisor(scale);
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) store_codes<E4m3>(tile, v, divisor.into(values[v]));
    }
    if (tile.column(0) == 0) static_cast<float*>(args_.scale_out)[scale_offset(tile, 0)] = scale;
  }

  DEVICE void write_fp8_group(const Tile<S>& tile, u32 v, const Values<Dtype>& values, float largest) const {
    float scale = fp8_scale(max_of_lanes<kGroupPacks>(ptx::bits_of(largest)), 1e-10f);
    const u32 exponent = exponent_above(scale);
    if constexpr (S::kQuant == Quant::kGroupFp8Pow2) scale = ptx::float_of(exponent << 23);
    store_codes<E4m3>(tile, v, times(values, Divisor(scale).reciprocal()));
    const u32 group = tile.column(v) / kGroupPacks;
    if (tile.holds(v) && tile.column(v) % kGroupPacks == 0) store_group_scale(tile, group, scale, exponent);
  }

  DEVICE void store_group_scale(const Tile<S>& tile, u32 group, float scale, u32 exponent) const {
    if constexpr (S::kPackedScales) {
      u32* word = static_cast<u32*>(args_.scale_out) + scale_offset(tile, group / 4);
      store_scale_byte<kPaddedPacks / kGroupPacks>(word, group, exponent);
    } else {
      static_cast<float*>(args_.scale_out)[scale_offset(tile, group)] = scale;
    }
  }

  DEVICE void store_block_scale(const Tile<S>& tile, u32 v, u32 code) const {
    const u32 block = tile.column(v) / kBlockPacks, token = tile.token();
    if (!tile.holds(v) || tile.column(v) % kBlockPacks != 0) return;
    store_block_scale(token, block, code);
  }

  DEVICE void store_block_scale(u32 token, u32 block, u32 code) const {
    if constexpr (kTileRows == 1) {
      static_cast<u8*>(args_.scale_out)[u64(token) * kBlocks + block] = u8(code);
    } else {
      const u32 place = kTileRows == 128 ? token % 32 * 4 + token % 128 / 32 : token % kTileRows;
      const u64 word = (u64(token / kTileRows) * kBlockWords + block / 4) * kTileRows + place;
      store_scale_byte<kBlocks>(static_cast<u32*>(args_.scale_out) + word, block, code);
    }
  }

  // The scale is the power of two at or above peak / 448, which takes no division: 448 is 1.75 * 2^8.
  DEVICE float inverse_mx_scale(const Tile<S>& tile, u32 v, float largest) const {
    const u32 peak = reduce_lanes<kBlockPacks>(ptx::bits_of(largest), Max{});
    const u32 exponent = peak < 0x7f800000u ? max((peak + 0x1fffffu) >> 23, 9u) - 8 : 255;
    store_block_scale(tile, v, exponent);
    return ptx::float_of((254 - min(exponent, 254u)) << 23);
  }

  // `largest` already includes the global scale.
  DEVICE float fp4_group_scale(const Tile<S>& tile, u32 v, float largest) const {
    const u32 code =
        E4m3::pair(over(reduce_lanes<kBlockPacks>(ptx::bits_of(largest), Max{}), E2m1::kLargest), 0.0f);
    store_block_scale(tile, v, code);
    // A group too small for any scale becomes zeros.
    return code ? E4m3::value(code) : ptx::float_of(0x7f800000u);
  }

  template <class Format>
  DEVICE void store_codes(const Tile<S>& tile, u32 v, const Values<Dtype>& values, u64 mask = ~0ull) const {
    if (!tile.holds(v)) return;
    u64 codes = 0;
    UNROLL for (u32 i = 0; i < kLanes<Dtype>; i += 2) codes |= u64(Format::pair(values[i], values[i + 1]))
                                                               << (i * Format::kBits);
    store_pack_codes<Format::kBits>(tile.offset(v) + u64(tile.token()) * S::kOutputPadding, codes & mask);
  }

  template <u32 kCodeBits>
  DEVICE void store_pack_codes(u64 pack, u64 codes) const {
    constexpr u32 kBits = kLanes<Dtype> * kCodeBits;
    if constexpr (kBits == 64) static_cast<u64*>(args_.quant_out)[pack] = codes;
    if constexpr (kBits == 32) static_cast<u32*>(args_.quant_out)[pack] = u32(codes);
    if constexpr (kBits == 16) static_cast<u16*>(args_.quant_out)[pack] = u16(codes);
  }

  const AllReduceArgs& args_;
};

}  // namespace tpfuse
