// What a unit of a row becomes on the wire.
// engine_plugin/collectives/all_to_all/_reference.py defines the FP8 form.
#pragma once

#include <common/minifloat.cuh>
#include <common/row_reducer.cuh>

namespace tpfuse {

struct Coded {
  Pack pack;
  u32 scale;  // the row's, as the bits of a float
};

struct Raw {
  static constexpr u32 kUnitPacks = 1;
  static constexpr bool kScaled = false;
  using Unit = Array<Pack, kUnitPacks>;

  static DEVICE Coded encode(const Unit& unit, u32) { return {unit[0], 0}; }
  static DEVICE Unit decode(const Coded& coded) { return {{coded.pack}}; }
};

template <class Dtype>
struct Fp8 {
  static constexpr u32 kUnitPacks = sizeof(Pack) / kLanes<Dtype>;
  static constexpr bool kScaled = true;
  using Unit = Array<Pack, kUnitPacks>;

  // The whole warp must call it. A row is an aligned group of `row_lanes` lanes, whose idle ones hold zeros.
  static DEVICE Coded encode(const Unit& unit, u32 row_lanes) {
    Array<float, sizeof(Pack)> values;
    u32 largest = 0;
    UNROLL for (u32 i = 0; i < sizeof(Pack); ++i) {
      values[i] = Dtype::get(unit[i / kLanes<Dtype>].word, i % kLanes<Dtype>);
      largest = Max{}(largest, magnitude_bits(values[i]));
    }
    for (u32 distance = 1; distance < row_lanes; distance *= 2) {
      largest = Max{}(largest, ptx::shuffle_xor(largest, distance));
    }
    const float scale = max(ptx::float_of(largest) / E4m3::kLargest, kSmallestScale);
    const float reciprocal = 1.0f / scale;
    Coded coded = {{}, ptx::bits_of(scale)};
    UNROLL for (u32 i = 0; i < sizeof(Pack); i += 2) {
      coded.pack.word[i / 4] |= E4m3::pair(values[i] * reciprocal, values[i + 1] * reciprocal) << (i % 4 * 8);
    }
    return coded;
  }

  static DEVICE Unit decode(const Coded& coded) {
    Unit unit;
    UNROLL for (u32 p = 0; p < kUnitPacks; ++p) {
      Values<Dtype> values;
      UNROLL for (u32 lane = 0; lane < kLanes<Dtype>; ++lane) {
        const u32 i = p * kLanes<Dtype> + lane, code = coded.pack.word[i / 4] >> (i % 4 * 8);
        const float value = ptx::float_of(ptx::bits_of(E4m3::value(code & 0x7f)) | (code & 0x80) << 24);
        values[lane] = value * ptx::float_of(coded.scale);
      }
      unit[p] = round_to<Dtype>(values);
    }
    return unit;
  }

 private:
  static constexpr float kSmallestScale = 0x1p-100f;
};

}  // namespace tpfuse
