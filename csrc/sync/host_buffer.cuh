// The two kinds of buffer in host memory. A rank writes its data once, to its own workspace, for all readers.
// They have run only with all ranks on one GPU, and so on one link.
//
// Each GPU reaches host memory over a link of its own, so no cache puts two ranks' stores in one order, and
// a kernel's end is not taken to order its stores for others. A reader's clear could thus land on top of
// the next sender's data, which rules out lamport.cuh. Three rules take its place; the names are axioms of
// the PTX memory model. Every access is at system scope, and none is a read-modify-write.
//
// 1. A load sees this call's store. Either the word carries the call's tag, and an aligned 8-byte element of
//    a vector is read whole (Atomicity), or a release and an acquire stand between the two (Causality).
// 2. No earlier store lands on top of it. A header, a flag and a tagged word have one writer for the life of
//    the link, whose stores to one address keep the order of its stream (Coherence). A pull buffer may change
//    writers between calls, since each store to one is followed, in the same call, by a release that every
//    peer acquires.
// 3. No later store reaches the load. Rank A writes to the buffers of call n again in call n+2, after it has
//    read B's header n+1. B stored that header in a later kernel than its loads of call n. The model does not
//    order those for A, so this rule rests on the hardware: a kernel's loads have returned before it ends.
//    No call then needs a closing handshake, and the header can stay relaxed.
//
// Both kinds are arrays of packs, with the same three methods. After a failure `write` does nothing, and
// `read` gives NaN for what has not come.
#pragma once

#include <sync/barrier.cuh>

namespace tpfuse {

// A pack in some rank's buffer.
struct Part {
  u32 rank;
  u32 position;
  bool wanted;
};

// Each 8-byte word has four bytes of data and the call's tag, as in NCCL's LL protocol. That doubles the
// bytes, but needs no fence and no flag. These are the push buffers, which hold nothing else in host memory.
// Call::wipe_old_tags keeps a word from outliving its tag.
template <class S>
class TaggedBuffer {
 public:
  static constexpr bool kReadWaits = true;
  static constexpr u32 kPacksAtOnce = 4;  // that a thread has the registers to read

  DEVICE explicit TaggedBuffer(Call<S>& call) : call_(call) {}

  DEVICE void write(u32 position, const Pack& pack, bool wanted) const {
    UNROLL for (u32 half = 0; half < 2; ++half) {
      ptx::store_system(at(call_.own_workspace(), position, half), tagged(pack, half, call_.tag()),
                        wanted && !call_.failed());
    }
  }

  DEVICE void sync() {}

  // Replaces `packs[i]` with `part(i)`, where that is wanted.
  template <u32 kCount, class Parts>
  DEVICE void read(Array<Pack, kCount>& packs, Parts part) {
    UNROLL for (u32 first = 0; first + kPacksAtOnce <= kCount; first += kPacksAtOnce) {
      receive<kPacksAtOnce>(&packs[first], [&](u32 i) { return part(first + i); });
    }
    if constexpr (constexpr u32 kLeft = kCount % kPacksAtOnce; kLeft > 0) {
      receive<kLeft>(&packs[kCount - kLeft], [&](u32 i) { return part(kCount - kLeft + i); });
    }
  }

 private:
  // Each warp polls its own words. Loads of one address in host memory take a round trip each, one after
  // another, so warps that all waited on a late peer's header would queue for hundreds of microseconds.
  template <u32 kCount, class Parts>
  DEVICE void receive(Pack* packs, Parts part) {
    const u32 tag = call_.tag();
    Array<WordPair, 2 * kCount> words;
    UNROLL for (u32 i = 0; i < 2 * kCount; ++i) {
      words[i] = tagged(packs[i / 2], i % 2, part(i / 2).wanted ? ~tag : tag);
    }
    const auto is_missing = [&](u32 i) {
      return (u32(words[i].word[0] >> 32) ^ tag) | (u32(words[i].word[1] >> 32) ^ tag);
    };
    u32 late_peer = 0;
    const auto poll = [&] {
      UNROLL for (u32 i = 0; i < 2 * kCount; ++i) {
        const Part from = part(i / 2);
        if (is_missing(i)) words[i] = ptx::load_system(at(call_.workspace(from.rank), from.position, i % 2));
      }
      bool complete = true;
      UNROLL for (u32 i = 0; i < 2 * kCount; ++i) {
        if (is_missing(i)) complete = false, late_peer = part(i / 2).rank;
      }
      return complete;
    };
    call_.wait(poll, [&] { return late_peer; });
    UNROLL for (u32 i = 0; i < 2 * kCount; ++i) {
      UNROLL for (u32 w = 0; w < 2; ++w) {
        packs[i / 2].word[i % 2 * 2 + w] = is_missing(i) ? ~0u : u32(words[i].word[w]);
      }
    }
  }

  static DEVICE WordPair tagged(const Pack& pack, u32 half, u32 tag) {
    return {{u64(tag) << 32 | pack.word[2 * half], u64(tag) << 32 | pack.word[2 * half + 1]}};
  }

  // Each half of a pack lies in its half of the buffer, so that accesses are warp-contiguous.
  DEVICE WordPair* at(char* workspace, u32 position, u32 half) const {
    const u32 start = call_.buffer_offset(0) + half * (call_.comm().buffer_bytes / 2);
    return reinterpret_cast<WordPair*>(workspace + (start + position * u32(sizeof(WordPair))));
  }

  Call<S>& call_;
};

// Plain data behind flags, in the pull buffers. A block reads only what the same block of a peer has written.
// One thread per peer polls.
template <class S>
class FlaggedBuffer {
 public:
  static constexpr bool kReadWaits = false;
  static constexpr u32 kPacksAtOnce = 8;

  DEVICE explicit FlaggedBuffer(Call<S>& call) : call_(call) {}

  DEVICE void write(u32 position, const Pack& pack, bool wanted) const {
    ptx::store_system(at(call_.own_workspace(), position), pack, wanted && !call_.failed());
  }

  // The whole block calls it, after which it may read all that its partners wrote before they did.
  DEVICE void sync() { Barrier<S>::step(call_, steps_++); }

  template <u32 kCount, class Parts>
  DEVICE void read(Array<Pack, kCount>& packs, Parts part) const {
    UNROLL for (u32 i = 0; i < kCount; ++i) {
      const Part from = part(i);
      if (from.wanted) packs[i] = sentinel();
      if (from.wanted && !call_.failed())
        packs[i] = ptx::load_system(at(call_.workspace(from.rank), from.position));
    }
  }

 private:
  DEVICE Pack* at(char* workspace, u32 position) const {
    return reinterpret_cast<Pack*>(workspace + (call_.buffer_offset(1) + position * u32(sizeof(Pack))));
  }

  Call<S>& call_;
  u32 steps_ = 0;
};

// The packs at `position` of kCount ranks from `first` on. `own` is this rank's, and stays off the link.
template <u32 kCount, class S, class Buffer>
DEVICE Array<Pack, kCount> read_ranks(const Call<S>& call, Buffer& buffer, u32 first, u32 position,
                                      const Pack& own) {
  Array<Pack, kCount> parts;
  UNROLL for (u32 i = 0; i < kCount; ++i) parts[i] = own;
  buffer.read(parts, [&](u32 i) {
    return Part{first + i, position, first + i < S::kWorld && first + i != call.rank()};
  });
  return parts;
}

// Their sum over all ranks, in rank order.
template <class S, class Buffer>
DEVICE Pack read_sum(const Call<S>& call, Buffer& buffer, u32 position, const Pack& own) {
  constexpr u32 kCount = min(S::kWorld, kRanksPerPass);
  const auto pass = [&](u32 first) { return read_ranks<kCount>(call, buffer, first, position, own); };
  if constexpr (S::kWorld <= kRanksPerPass) {
    return sum_in_order<typename S::Dtype, kCount>(pass(0).item);
  } else {
    return sum_in_passes<typename S::Dtype, S::kWorld>(pass);
  }
}

}  // namespace tpfuse
