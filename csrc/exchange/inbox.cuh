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

  DEVICE void send(u32 peer, u32 slot, const Pack& pack, bool wanted) const {
    ptx::store_system(at(call_.params().workspaces[peer], slot), pack, wanted && !call_.failed());
  }

  DEVICE void send_to_all(u32 slot, const Pack& pack, bool wanted = true) const {
    UNROLL for (u32 step = 1; step < S::kWorld; ++step) {
      ptx::store_system(at(call_.params().rotated[step], slot), pack, wanted && !call_.failed());
    }
  }

  // Fills each of `packs` that is all ones from `slot(i)`, where `sender(i)` puts it. After a failure, what
  // has not come stays NaN.
  template <u32 kCount, class Slot, class Sender>
  DEVICE void receive(Array<Pack, kCount>& packs, Slot slot, Sender sender) {
    call_.wait([&] {
      UNROLL for (u32 i = 0; i < kCount; ++i) {
        if (is_missing(packs[i])) packs[i] = ptx::load_system(at(call_.params().own_workspace, slot(i)));
      }
      int missing = Call<S>::kNobody;
      UNROLL for (u32 i = 0; i < kCount; ++i) missing = is_missing(packs[i]) ? int(sender(i)) : missing;
      return missing;
    });
  }

  DEVICE void clear(u32 slot, bool wanted) const {
    ptx::store_system(at(call_.params().own_workspace, slot), all_ones(), wanted);
  }

  // Empties `slot(peer)` for every other rank.
  template <class Slot>
  DEVICE void clear_from_all(Slot slot, bool wanted = true) const {
    UNROLL for (u32 other = 0; other + 1 < S::kWorld; ++other)
        clear(slot(other + (other >= call_.rank())), wanted);
  }

 private:
  static DEVICE bool is_missing(const Pack& pack) {
    return larger(larger(pack.word[0], pack.word[1]), larger(pack.word[2], pack.word[3])) == ~0u;
  }

  DEVICE Pack* at(char* workspace, u32 slot) const {
    return reinterpret_cast<Pack*>(workspace + (call_.buffer_offset(0) + slot * u32(sizeof(Pack))));
  }

  Call<S>& call_;
};
