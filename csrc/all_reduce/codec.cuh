// Compressing a span (tile.cuh) for a slow link.
// engine_plugin/collectives/all_reduce/_codecs.py defines each codec, and bounds its error.
//
// A lane's codes make one string of bits, which is cut into words and then, for what is left, a half word and
// a byte. The slot holds piece i of all 32 lanes side by side, as one plane, so that every access is
// warp-contiguous. The scales come last.
#pragma once

#include <common/minifloat.cuh>

namespace tpfuse {

template <u32 kCodeBits>
struct IntCodec {
  static constexpr u32 kBits = kCodeBits;
  static constexpr bool kScaled = true;
  static constexpr float kLargest = (1 << (kBits - 1)) - 1;

  // Adding this leaves a whole number in the low bits, rounded to nearest even.
  static DEVICE u32 code(float value) { return ptx::bits_of(value + 0x1.8p23f) & ((1u << kBits) - 1); }
  static DEVICE float value(u32 code) { return float(int(code << (32 - kBits)) >> (32 - kBits)); }
};

using Int8Codec = IntCodec<8>;
using Int6Codec = IntCodec<6>;
using Int4Codec = IntCodec<4>;

struct Fp8Codec {
  static constexpr u32 kBits = 8;
  static constexpr bool kScaled = true;
  static constexpr float kLargest = E4m3::kLargest;

  static DEVICE u32 code(float value) { return E4m3::pair(value, 0.0f); }
  static DEVICE float value(u32 code) { return code & 0x80 ? -E4m3::value(code & 0x7f) : E4m3::value(code); }
};

struct Fp16Codec {
  static constexpr u32 kBits = 16;
  static constexpr bool kScaled = false;

  static DEVICE u32 code(float value) { return ptx::to_fp16_pair(value, 0.0f); }
  static DEVICE float value(u32 code) { return ptx::from_fp16(u16(code)); }
};

// One lane's part of a coded span.
template <class Codec, class Dtype>
class Coded {
  static constexpr u32 kValues = kLanes<Dtype>, kLaneBits = Codec::kBits * kValues;
  static constexpr u32 kWords = kLaneBits / 32;
  static constexpr bool kHasHalf = kLaneBits & 16, kHasByte = kLaneBits & 8;
  static constexpr u32 kLanesPerScale = 64 / kValues;
  static constexpr u32 kCodeBytes = kWarp * kLaneBits / 8;

 public:
  // Slots start on the link's 32-byte sectors.
  static constexpr u32 kSlotBytes = kCodeBytes + Codec::kScaled * 32;

  // The whole warp must call this, with zeros in lanes that hold nothing.
  DEVICE explicit Coded(Values<Dtype> values) {
    if constexpr (Codec::kScaled) {
      u32 peak = 0;
      UNROLL for (u32 i = 0; i < kValues; ++i) peak = max(peak, magnitude_bits(values[i]));
      UNROLL for (u32 lanes = 1; lanes < kLanesPerScale; lanes *= 2) peak =
          max(peak, ptx::shuffle_xor(peak, lanes));
      // An infinity or a NaN leaves no scale for its block, which then arrives as NaN.
      scale_ =
          peak >= 0x7f800000u ? ptx::float_of(~0u) : max(ptx::float_of(peak) / Codec::kLargest, 0x1p-126f);
      const float inverse = 1.0f / scale_;
      UNROLL for (u32 i = 0; i < kValues; ++i) values[i] *= inverse;
    }
    UNROLL for (u32 i = 0; i < kValues; ++i) {
      const u32 code = Codec::code(values[i]), bit = i * Codec::kBits;
      words_[bit / 32] |= code << bit % 32;
      if (bit % 32 + Codec::kBits > 32) words_[bit / 32 + 1] |= code >> (32 - bit % 32);
    }
  }

  DEVICE explicit Coded(const char* slot) {
    UNROLL for (u32 w = 0; w < kWords; ++w) words_[w] = ptx::load_system(plane<const u32>(slot, 4 * w));
    if constexpr (kHasHalf) words_[kWords] = ptx::load_system(plane<const u16>(slot, 4 * kWords));
    if constexpr (kHasByte) words_[kWords] |= ptx::load_system(plane<const u8>(slot, 4 * kWords + 2)) << 16;
    if constexpr (Codec::kScaled) scale_ = ptx::float_of(ptx::load_system(scale_in<const u32>(slot)));
  }

  DEVICE void store(char* slot) const {
    UNROLL for (u32 w = 0; w < kWords; ++w) ptx::store_system(plane<u32>(slot, 4 * w), words_[w]);
    if constexpr (kHasHalf) ptx::store_system(plane<u16>(slot, 4 * kWords), words_[kWords] & 0xffff);
    if constexpr (kHasByte) ptx::store_system(plane<u8>(slot, 4 * kWords + 2), words_[kWords] >> 16);
    if (Codec::kScaled && lane() % kLanesPerScale == 0)
      ptx::store_system(scale_in<u32>(slot), ptx::bits_of(scale_));
  }

  DEVICE float operator[](u32 i) const {
    const u32 bit = i * Codec::kBits;
    u32 code = words_[bit / 32] >> bit % 32;
    if (bit % 32 + Codec::kBits > 32) code |= words_[bit / 32 + 1] << (32 - bit % 32);
    const float value = Codec::value(code & ((1u << Codec::kBits) - 1));
    return Codec::kScaled ? value * scale_ : value;
  }

 private:
  static_assert(kHasHalf || !kHasByte);

  static DEVICE u32 lane() { return ptx::thread_index() % kWarp; }

  // This lane's piece in the plane that follows `bytes` of each lane.
  template <class Piece, class Byte>
  static DEVICE Piece* plane(Byte* slot, u32 bytes) {
    return reinterpret_cast<Piece*>(slot + bytes * kWarp) + lane();
  }

  template <class Word, class Byte>
  static DEVICE Word* scale_in(Byte* slot) {
    return reinterpret_cast<Word*>(slot + kCodeBytes) + lane() / kLanesPerScale;
  }

  u32 words_[kWords + 1] = {};
  float scale_ = 1.0f;
};

}  // namespace tpfuse
