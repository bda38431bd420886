// Packs of bf16, fp16 or fp32, and their fp32 values.
#pragma once

#include <common/ptx.cuh>

namespace tpfuse {

// An array that can be passed by value. Index it only with constants, so that it stays in registers.
template <class T, u32 N>
struct Array {
  T item[N];
  DEVICE T& operator[](u32 i) { return item[i]; }
  DEVICE const T& operator[](u32 i) const { return item[i]; }
};

template <class T>
DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

DEVICE constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE constexpr u32 ceil_power_of_two(u32 n) { return n <= 1 ? 1 : 2 * ceil_power_of_two(ceil_div(n, 2)); }

// Each dtype says how its values lie in an array of 32-bit words.

struct Bf16 {
  using Bits = u16;
  static DEVICE float get(const u32* words, u32 i) {
    return ptx::float_of(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  static DEVICE u32 word(const float* values, u32 w) {
    return ptx::to_bf16_pair(values[2 * w], values[2 * w + 1]);
  }
  static DEVICE u32 add(u32 a, u32 b) { return ptx::add_bf16_pairs(a, b); }
  static DEVICE Pack nvls_sum(const Pack* all) { return ptx::multicast_sum_bf16(all); }
};

struct Fp16 {
  using Bits = u16;
  static DEVICE float get(const u32* words, u32 i) {
    return ptx::from_fp16(u16(words[i / 2] >> (i % 2 * 16)));
  }
  static DEVICE u32 word(const float* values, u32 w) {
    return ptx::to_fp16_pair(values[2 * w], values[2 * w + 1]);
  }
  static DEVICE u32 add(u32 a, u32 b) { return ptx::add_fp16_pairs(a, b); }
  static DEVICE Pack nvls_sum(const Pack* all) { return ptx::multicast_sum_fp16(all); }
};

struct Fp32 {
  using Bits = u32;
  static DEVICE float get(const u32* words, u32 i) { return ptx::float_of(words[i]); }
  static DEVICE u32 word(const float* values, u32 w) { return ptx::bits_of(values[w]); }
  static DEVICE u32 add(u32 a, u32 b) { return ptx::bits_of(ptx::float_of(a) + ptx::float_of(b)); }
  static DEVICE Pack nvls_sum(const Pack* all) { return ptx::multicast_sum_fp32(all); }
};

template <class Dtype>
constexpr u32 kLanes = sizeof(Pack) / sizeof(typename Dtype::Bits);

template <class Dtype>
using Values = Array<float, kLanes<Dtype>>;

template <class Dtype>
DEVICE Values<Dtype> widen(const Pack& pack) {
  Values<Dtype> values;
  UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) values[i] = Dtype::get(pack.word, i);
  return values;
}

template <class Dtype>
DEVICE Pack round_to(const Values<Dtype>& values) {
  Pack pack;
  UNROLL for (u32 w = 0; w < 4; ++w) pack.word[w] = Dtype::word(values.item, w);
  return pack;
}

// round(parts[0] + parts[1] + ...), added in that order. Starting from parts[0], not zero, keeps -0.0.
template <class Dtype, u32 kCount>
DEVICE Pack sum_in_order(const Pack* parts) {
  if constexpr (kCount == 2) {
    // fp32 has over twice the digits of either narrow dtype, so one sum rounded twice is one rounded once.
    Pack sum;
    UNROLL for (u32 w = 0; w < 4; ++w) sum.word[w] = Dtype::add(parts[0].word[w], parts[1].word[w]);
    return sum;
  }
  Values<Dtype> total = widen<Dtype>(parts[0]);
  UNROLL for (u32 part = 1; part < kCount; ++part) {
    UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) total[i] += Dtype::get(parts[part].word, i);
  }
  return round_to<Dtype>(total);
}

// How many ranks' packs a thread holds at once. A wider group's are added that many at a time.
constexpr u32 kRanksPerPass = 8;

// The same sum over more ranks than that. `fetch(first)` gives the packs of the ranks from `first` on.
template <class Dtype, u32 kWorld, class Fetch>
DEVICE Pack sum_in_passes(Fetch fetch) {
  Values<Dtype> total;
  UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) total[i] = -0.0f;  // adding to this changes no value
  NO_UNROLL for (u32 first = 0; first < kWorld; first += kRanksPerPass) {
    const Array<Pack, kRanksPerPass> parts = fetch(first);
    UNROLL for (u32 part = 0; part < kRanksPerPass; ++part) {
      if (first + part >= kWorld) break;
      UNROLL for (u32 i = 0; i < kLanes<Dtype>; ++i) total[i] += Dtype::get(parts[part].word, i);
    }
  }
  return round_to<Dtype>(total);
}

// Row `row` of a table with N values per row, in as few loads as its width allows.
template <class Dtype, u32 N>
class Row {
  using Bits = typename Dtype::Bits;

 public:
  static DEVICE const Bits* address(const void* table, u64 row) {
    return static_cast<const Bits*>(table) + row * N;
  }

  DEVICE void load(const void* table, u64 row) {
    const Bits* from = address(table, row);
    if constexpr (N % kLanes<Dtype> == 0) {
      UNROLL for (u32 i = 0; i < N / kLanes<Dtype>; ++i) {
        const Pack pack = reinterpret_cast<const Pack*>(from)[i];
        UNROLL for (u32 w = 0; w < 4; ++w) words_[4 * i + w] = pack.word[w];
      }
    } else {
      UNROLL for (u32 i = 0; i < N; ++i) {
        words_[i / kPerWord] = i % kPerWord ? words_[i / kPerWord] | u32(from[i]) << 16 : from[i];
      }
    }
  }

  DEVICE float operator[](u32 i) const { return Dtype::get(words_, i); }
  DEVICE u32 word(u32 w) const { return words_[w]; }

 private:
  static constexpr u32 kPerWord = 4 / sizeof(Bits);
  u32 words_[ceil_div(N, kPerWord)] = {};
};

// The mark of an empty slot in a Lamport buffer. All ones is also a NaN in every lane of every dtype.
DEVICE Pack sentinel() { return {{~0u, ~0u, ~0u, ~0u}}; }

}  // namespace tpfuse
