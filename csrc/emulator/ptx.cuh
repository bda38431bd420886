// ../ptx.cuh for the host compiler. Its folder comes first on the include path.
#pragma once

#include <runtime.h>

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define CLUSTER_OF(blocks)
#define KERNEL(name, Params, threads, blocks_per_sm, cluster) \
  extern "C" __attribute__((visibility("default"))) void name(const Params& params)

#define HAS_E4M3 0
#define HAS_E2M1 0

namespace ptx {

using emulator::let_next_kernel_start;
using emulator::nanoseconds;
using emulator::pause;
using emulator::sync_cluster;
using emulator::wait_for_earlier_kernels;

inline u32 thread_index() { return emulator::place().thread; }
inline u32 block_index() { return emulator::place().block; }
inline u32 grid_blocks() { return emulator::place().blocks; }
inline void sync_block() { emulator::meet_block(false); }
inline bool sync_block_any(bool vote) { return emulator::meet_block(vote); }
inline u32 shuffle_xor(u32 value, u32 lanes) {
  return emulator::meet_warp(value)[thread_index() % kWarp ^ lanes];
}

inline u32 warp_max(u32 value) {
  const u32* values = emulator::meet_warp(value);
  for (u32 lane = 0; lane < kWarp; ++lane) value = values[lane] > value ? values[lane] : value;
  return value;
}

template <class T>
T& block_shared() {
  static_assert(sizeof(T) <= 4096);
  return *static_cast<T*>(emulator::shared_memory(block_index()));
}

inline Pack load_system(const Pack* from) {
  Pack pack;
  emulator::load(&pack, from, sizeof pack, 4);
  return pack;
}

inline u64 load_system(const u64* from) {
  u64 value;
  emulator::load(&value, from, sizeof value, 8);
  return value;
}

inline u64 load_acquire(const u64* from) { return load_system(from); }
inline void warm_l2(const void*) {}

inline void store_system(Pack* to, const Pack& pack, bool wanted = true) {
  if (wanted) emulator::store(to, &pack, sizeof pack, 4, false);
}

inline void store_system(u64* to, u64 value, bool wanted = true) {
  if (wanted) emulator::store(to, &value, sizeof value, 8, false);
}

inline void store_release(u64* to, u64 value) { emulator::store(to, &value, sizeof value, 8, true); }

inline void add(u64* to, u64 amount) { __atomic_fetch_add(to, amount, __ATOMIC_RELAXED); }

inline u32 fetch_increment(u32* counter) {
  const u32 old = *counter;
  *counter = (old + 1) & 0x7fffffff;
  return old;
}

struct __attribute__((may_alias)) Mailbox {
  short missing_words;
  bool announced;
  u32 round;

  void count(int words) {
    missing_words += words;
    if (!announced || missing_words) return;
    *this = {0, false, round + 1};
    emulator::note_progress();
  }
};

inline void mailbox_open(u64* mailbox) { *reinterpret_cast<Mailbox*>(mailbox) = {}; }

inline void mailbox_expect(u64* mailbox, u32 words) {
  reinterpret_cast<Mailbox*>(mailbox)->announced = true;
  reinterpret_cast<Mailbox*>(mailbox)->count(words);
}

inline void mailbox_send(u64* mailbox, u32 block, u32* slot, u32 value) {
  char* const there = static_cast<char*>(emulator::shared_memory(emulator::cluster_start() + block));
  const char* const here = static_cast<char*>(emulator::shared_memory(block_index()));
  *reinterpret_cast<u32*>(there + (reinterpret_cast<char*>(slot) - here)) = value;
  reinterpret_cast<Mailbox*>(there + (reinterpret_cast<char*>(mailbox) - here))->count(-1);
}

inline bool mailbox_complete(u64* mailbox, u32 round) {
  if ((reinterpret_cast<Mailbox*>(mailbox)->round ^ round) & 1) return true;
  pause();
  return false;
}

inline u32 minimum(u32 a, u32 b) { return a < b ? a : b; }
inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float square_root(float value) { return __builtin_sqrtf(value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline u32 to_bf16(float value) {
  const u32 bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_fp16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
inline u32 to_bf16_pair(float first, float second) { return to_bf16(first) | to_bf16(second) << 16; }
inline u32 to_fp16_pair(float first, float second) { return to_fp16(first) | to_fp16(second) << 16; }
inline float from_fp16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

}  // namespace ptx
