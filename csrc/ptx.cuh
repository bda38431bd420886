// Every PTX instruction and CUDA built-in that the kernels use. emulator/ptx.cuh replaces this header.
#pragma once

#include <types.cuh>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define CLUSTER_OF(blocks) __cluster_dims__(blocks)
#define KERNEL(name, Params, threads, blocks_per_sm, cluster)                  \
  extern "C" __global__ void cluster __launch_bounds__(threads, blocks_per_sm) \
      name(const __grid_constant__ Params params)

#define HAS_E4M3 (__CUDA_ARCH__ >= 890)
#define HAS_E2M1 (__CUDA_ARCH__ >= 1000)

// Opens a scope whose instruction runs only if that operand is not zero. Unlike a branch, it lets the
// assembler work out addresses while loads are still in flight.
#define IF(operand) "{ .reg .pred wanted; setp.ne.u32 wanted, %" #operand ", 0; @wanted "

namespace ptx {

// Threads, warps and blocks.

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 grid_blocks() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
DEVICE u32 shuffle_xor(u32 value, u32 lanes) { return __shfl_xor_sync(~0u, value, lanes); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }

template <class T>
DEVICE T& block_shared() {
  __shared__ T value;
  return value;
}

// Programmatic dependent launch. Without it, the stream has already ordered the kernels.

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reads nothing, so it is safe before the wait: L2 is where earlier kernels' stores land.
DEVICE void warm_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Memory that a peer or the host also touches. A pack is atomic only word by word.

DEVICE Pack load_system(const Pack* from) {
  Pack pack;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
               : "l"(from)
               : "memory");
  return pack;
}

DEVICE void store_system(Pack* to, const Pack& pack, bool wanted = true) {
  asm volatile(IF(5) "st.relaxed.sys.global.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(pack.word[0]),
               "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]), "l"(to), "r"(u32(wanted))
               : "memory");
}

DEVICE u64 load_system(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void store_system(u64* to, u64 value, bool wanted = true) {
  asm volatile(IF(2) "st.relaxed.sys.global.u64 [%0], %1; }" ::"l"(to), "l"(value), "r"(u32(wanted))
               : "memory");
}

DEVICE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

// Atomics, on this rank's private memory only: PCIe may have no remote ones.

DEVICE void add(u64* to, u64 amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(amount) : "memory");
}

// Counts modulo 2^31. The assembler would gather a plain addition across the warp, and so wait for it.
DEVICE u32 fetch_increment(u32* counter) {
  u32 old;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

// Waiting.

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A poll is a trip to L2, which is pause enough. The emulator switches threads here.
DEVICE void pause() {}

// Mailboxes between the blocks of a cluster (sm_90+). Unlike a cluster barrier with release order, they do
// not wait for the thread's earlier global stores.

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void mailbox_open(u64* mailbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mailbox)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// One thread says how many words complete this round.
DEVICE void mailbox_expect(u64* mailbox, u32 words) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mailbox)),
               "r"(words * 4)
               : "memory");
}

// Writes `value` to the cluster's `block`, at the place that `slot` has in this block.
DEVICE void mailbox_send(u64* mailbox, u32 block, u32* slot, u32 value) {
  asm volatile(
      "{ .reg .u32 slot, mailbox;\n"
      "  mapa.shared::cluster.u32 slot, %0, %2;\n"
      "  mapa.shared::cluster.u32 mailbox, %1, %2;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [slot], %3, [mailbox]; }" ::"r"(
          shared_address(slot)),
      "r"(shared_address(mailbox)), "r"(block), "r"(value)
      : "memory");
}

DEVICE bool mailbox_complete(u64* mailbox, u32 round) {
  u32 complete;
  asm volatile(
      "{ .reg .pred complete;\n"
      "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 complete, [%1], %2;\n"
      "  selp.u32 %0, 1, 0, complete; }"
      : "=r"(complete)
      : "r"(shared_address(mailbox)), "r"(round & 1)
      : "memory");
  return complete;
}

// Arithmetic and conversions, all rounding to nearest even. A pair has its first value in the low bits.

// The compiler turns a minimum with a constant into two instructions.
DEVICE u32 minimum(u32 a, u32 b) {
  asm("min.u32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE float square_root(float value) { return __fsqrt_rn(value); }
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

DEVICE u32 to_bf16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE u32 to_fp16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if HAS_E4M3
DEVICE u32 to_e4m3_pair(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}
#endif

#if HAS_E2M1
DEVICE u32 to_e2m1_pair(float first, float second) {
  u32 pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(first), "f"(second));
  return pair;
}
#endif

}  // namespace ptx

#undef IF
