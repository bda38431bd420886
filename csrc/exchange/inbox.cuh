// Pushing with the data as its own flag.
//
// An empty slot holds all ones. A sender replaces that word, a NaN, with another NaN, so a slot has arrived
// once none of its four words is all ones. Each word is one relaxed access at system scope and vouches only
// for itself, so nothing needs ordering and a pack may land in pieces. The receiver empties a slot after
// reading it; call.cuh shows why nobody writes there again before that has landed.
#pragma once

#include <call.cuh>

template <class S>
class Inbox {
 public:
  DEVICE explicit Inbox(Call<S>& call) : call_(call) {}

  static DEVICE Pack sendable(Pack pack) {
    UNROLL for (u32 w = 0; w < 4; ++w) pack.word[w] = ptx::minimum(pack.word[w], ~1u);
    return pack;
  }

  // A buffer is an array of spans. This is the thread's slot in one of its own.
  DEVICE Pack* slot(u32 span) const { return ptx::settled(at(call_.params().own_workspace, span)); }

  DEVICE void send(u32 peer, u32 span, const Pack& pack, bool wanted) const {
    ptx::store_system(at(call_.params().workspaces[peer], span), pack, wanted && !call_.failed());
  }

  DEVICE void send_to_all(u32 span, const Pack& pack, bool wanted = true) const {
    UNROLL for (u32 step = 1; step < S::kWorld; ++step) {
      ptx::store_system(at(call_.params().rotated[step], span), pack, wanted && !call_.failed());
    }
  }

  // Fills each of `packs` that is all ones from the same lane of the spans that start at `slots`, where
  // `sender(i)` puts it. After a failure, what has not come stays NaN.
  template <u32 kCount, class Sender>
  DEVICE void receive(Array<Pack, kCount>& packs, const Pack* slots, Sender sender) {
    const auto poll = [&] {
      UNROLL for (u32 i = 0; i < kCount; ++i) {
        if (is_missing(packs[i])) packs[i] = ptx::load_system(slots + i * kWarp);
      }
      bool complete = true;
      UNROLL for (u32 i = 0; i < kCount; ++i) complete &= !is_missing(packs[i]);
      return complete;
    };
    call_.wait(poll, [&] {
      u32 missing = 0;
      UNROLL for (u32 i = 0; i < kCount; ++i) missing = is_missing(packs[i]) ? sender(i) : missing;
      return missing;
    });
  }

  // Empties those slots again, where `was_received(i)`.
  template <u32 kCount, class Received>
  static DEVICE void clear(Pack* slots, Received was_received) {
    UNROLL for (u32 i = 0; i < kCount; ++i) ptx::store_system(slots + i * kWarp, all_ones(), was_received(i));
  }

 private:
  static DEVICE bool is_missing(const Pack& pack) {
    return larger(larger(pack.word[0], pack.word[1]), larger(pack.word[2], pack.word[3])) == ~0u;
  }

  DEVICE Pack* at(char* workspace, u32 span) const {
    const u32 packs = span * kWarp + ptx::thread_index() % kWarp;
    return reinterpret_cast<Pack*>(workspace + (call_.buffer_offset(0) + packs * u32(sizeof(Pack))));
  }

  Call<S>& call_;
};
