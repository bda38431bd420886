// One call on a peer link: its epoch, the header that ranks compare, and the only loop that waits for a peer.
//
// Epoch. Every thread reads `progress` once. When done, each block adds its share, and the shares add up
// to one epoch. A block adds only after all its threads have read, so every read in call n gives epoch n,
// whichever of the other blocks' shares it includes; that is why a cached load will do.
//
// Two buffers. Call n uses the buffers of parity n. Rank A writes to them again in call n+2, which starts
// after A's call n+1 has ended. That call waited for B's header n+1, which B sent after its own call n had
// ended: reads, clears and all. "Ended" is the stream's order between kernels, or the dependent-launch wait;
// either makes a kernel's accesses performed before the next one's. Each header has one writer and is one
// 64-bit word, and it guards no data, so relaxed order at system scope is enough. That holds for a
// workspace in device memory, where all accesses meet in its owner's L2. host_buffer.cuh has the argument
// for host memory.
//
// Control warp. In the kernels for few tokens, each block has an extra warp that exchanges the headers and
// updates the counters, off the data's critical path. In the other kernels the data threads do that too.
#pragma once

#include <common/numeric.cuh>
#include <common/params.cuh>

namespace tpfuse {

template <class S>
class Call {
  using Control = tpfuse::Control<S::kWorld>;

 public:
  // Construct it after starting the first tile's loads, because the assembler waits for these two at once.
  DEVICE explicit Call(const CommParams& comm, bool is_control = !S::kControlWarp)
      : comm_(comm),
        progress_(ptx::load_now(&comm.state->progress)),
        failed_(ptx::load_now(&comm.state->failed)),
        is_control_(is_control) {}

  // For the control warp, which calls it before the dependent-launch wait.
  static DEVICE void warm(const CommParams& comm) {
    const bool wanted = header_peer() == 0;
    ptx::warm_l2(comm.state, wanted);
    if constexpr (!S::kInHostMemory)
      ptx::warm_l2(reinterpret_cast<const Control*>(comm.workspaces[0])->headers, wanted);
  }

  DEVICE const CommParams& comm() const { return comm_; }
  DEVICE u32 rank() const { return comm_.rank; }
  DEVICE u64 epoch(u32 calls_on = 0) const { return (progress_ + (calls_on << kBlockBits)) >> kBlockBits; }
  DEVICE u32 tag() const { return u32(epoch()) % kTagPeriod; }  // never all ones, as an empty word's is
  DEVICE bool failed() const { return failed_; }
  DEVICE Control& control(u32 peer) const { return *reinterpret_cast<Control*>(workspace(peer)); }
  DEVICE Control& own_control() const { return *reinterpret_cast<Control*>(own_workspace()); }
  DEVICE char* own_workspace() const { return comm_.workspaces[0]; }

  DEVICE char* workspace(u32 peer) const {
    const int distance = peer - rank();
    if constexpr (S::kWorld <= kListedRanks)
      return comm_.workspaces[distance < 0 ? distance + S::kWorld : distance];
    return own_workspace() + distance * (comm_.workspaces[1] - own_workspace());
  }

  // The workspace of the rank that is `step` ranks after this one.
  DEVICE char* rotated_workspace(u32 step) const {
    if constexpr (S::kWorld <= kListedRanks) return comm_.workspaces[step];
    return workspace((rank() + step) % S::kWorld);
  }

  // Where this call's push (0) or pull (1) buffer lies in any rank's workspace.
  DEVICE u32 buffer_offset(u32 kind) const {
    return u32(sizeof(Control)) + (2 * kind + parity()) * comm_.buffer_bytes;
  }

  // Sends the header. An exchange calls this for each row, before it waits.
  DEVICE void send_header(u32 row) const {
    if (!is_control_) return;
    // If another thread has already found a mismatch in this very call, the peers still need to see it too.
    UNROLL for (u32 pass = 0; pass < kHeaderPasses; ++pass) {
      u64* slot = &control(header_peer(pass) % Control::kPaddedWorld).headers[parity()][rank()];
      ptx::store_system(slot, header(),
                        is_header_lane(pass) && row == 0 && (!failed_ || failed_ == failure_mark()));
    }
  }

  // Counts the call as begun. An exchange calls this for each row, once its sends are on their way.
  DEVICE void begin(u32 row) {
    if (!is_counter_lane() || ptx::block_index() != 0 || row != 0) return;
    State& state = *comm_.state;
    started_ = ptx::fetch_increment(&state.started);
    ptx::add(&state.calls[comm_.strategy], comm_.counted_bytes != 0);
    ptx::add(&state.bytes[comm_.strategy], comm_.counted_bytes);
  }

  // Tells the control warp, if there is one, that this thread has all it needs from the peers.
  DEVICE void end_receiving() const {
    if constexpr (S::kControlWarp) ptx::pass_counting_barrier(kAllThreads, false);
  }

  // Repeats `poll` until it says that all has come, or the call fails. `missing` names a peer who has not.
  template <class Poll, class Missing>
  DEVICE void wait(Poll poll, Missing missing) {
    u64 since = 0;
    for (u32 polls = 1;; ++polls) {
      // The header is loaded beside the data, so that it costs no round trip of its own.
      if constexpr (S::kInHostMemory) {
        if (is_header_lane() && !is_current(peer_header_)) peer_header_ = header_from(header_peer());
      } else {
        if (is_header_lane()) peer_header_ = header_from(header_peer());
      }
      if (poll() || failed_) return;
      if (__builtin_expect(polls % kPollsPerCheck == 0, false)) check_peers(missing(), since);
      // A poll of host memory competes with the data for the link.
      if constexpr (S::kInHostMemory) ptx::idle_for(min(polls - 1, u32(kBackOffSteps)) * kBackOffCycles);
      ptx::pause();
    }
  }

  // Fails the call if `alarm`, where there is one, says that a rank of another island has failed.
  DEVICE void check_alarm(const u32* alarm) {
    if (alarm && *alarm && !failed_) fail(Failure::kElsewhere, rank(), 0);
  }

  // A barrier of the data threads that also tells each if any has failed.
  DEVICE void sync_block() { failed_ = ptx::sync_threads_any(S::kThreads, failed_); }

  // `blocks` is how many take part in the call. The all-to-all's link has no tagged words.
  template <bool kLinkHasTags = true>
  DEVICE void finish(u32 blocks = ptx::grid_blocks()) {
    if (!is_control_) return;
    // Unless two calls overlap, every call that has begun before this one has been counted into the epoch.
    if (is_counter_lane() && ptx::block_index() == 0 && started_ != epoch() % kCountLimit)
      fail(Failure::kOverlap, rank(), 0);
    if (is_header_lane() && peer_header_ != header()) {
      wait([&] { return is_current(peer_header_); }, [&] { return header_peer(); });
      if (!failed_ && peer_header_ != header()) fail(Failure::kMismatch, header_peer(), peer_header_);
    }
    for (u32 pass = 1; pass < kHeaderPasses && header_peer(pass) < S::kWorld; ++pass) {
      if (!is_header_lane(pass)) continue;
      u64 peer_header;
      wait([&] { return is_current(peer_header = header_from(header_peer(pass))); },
           [&] { return header_peer(pass); });
      if (!failed_ && peer_header != header()) fail(Failure::kMismatch, header_peer(pass), peer_header);
    }
    ptx::pass_counting_barrier(kAllThreads, ptx::thread_index() >= kAllThreads - kWarp);
    if constexpr (S::kInHostMemory && kLinkHasTags) wipe_old_tags();
    const u32 share = ptx::block_index() ? 1 : (1u << kBlockBits) - (blocks - 1);
    if (is_counter_lane()) ptx::add(&comm_.state->progress, share);
  }

 private:
  static constexpr u32 kAllThreads = S::kThreads + S::kControlWarp * kWarp;
  static constexpr u32 kHeaderPasses = ceil_div(S::kWorld, kWarp);
  static constexpr u32 kBlockBits = 12;
  static constexpr u32 kCountLimit = 1u << 31;
  static constexpr u32 kPollsPerCheck = 64;
  static constexpr u32 kBackOffSteps = 128, kBackOffCycles = 64;
  static constexpr u32 kTagPeriod = 1u << 31;
  static constexpr u32 kEpochShift = 56;  // a peer is at most one call ahead, so eight bits of it are plenty
  static_assert(kMaxBlocks < 1u << kBlockBits && !(S::kControlWarp && S::kLoops));

  // In each pass, the first lanes of one warp exchange headers with one peer each. The block's last thread
  // updates the counters.
  static DEVICE u32 header_peer(u32 pass = 0) {
    return ptx::thread_index() - S::kControlWarp * S::kThreads + pass * kWarp;
  }
  DEVICE bool is_counter_lane() const { return is_control_ && ptx::thread_index() == kAllThreads - 1; }
  DEVICE bool is_header_lane(u32 pass = 0) const {
    return is_control_ && ptx::block_index() == 0 && header_peer() < min(S::kWorld - pass * kWarp, kWarp) &&
           header_peer(pass) != rank();
  }

  DEVICE u32 failure_mark() const { return u32(epoch()) | kCountLimit; }
  DEVICE u32 parity() const { return u32(epoch()) & 1; }
  DEVICE u64 header() const { return comm_.header | epoch() << kEpochShift; }
  DEVICE u64 header_from(u32 peer) const { return ptx::load_system(&own_control().headers[parity()][peer]); }
  DEVICE bool is_current(u64 peer_header) const {
    return peer_header && (peer_header ^ header()) >> kEpochShift == 0;
  }

  // A tagged word (host_buffer.cuh) that no call has overwritten would pass for new once its tag came round.
  // So twice in each period, three calls in a row empty this rank's other push buffer. Every peer's header
  // has come, so none still reads it. The fence releases these stores to the next call's header, and acquires
  // those that the peers made in the last call.
  DEVICE void wipe_old_tags() const {
    if (__builtin_expect((tag() + 3) % (kTagPeriod / 2) >= 3, true)) return;
    if (ptx::block_index() != 0 || ptx::thread_index() < kAllThreads - kWarp) return;
    if (failed_ || ptx::load_device(&comm_.state->failed)) return;  // another lane may have timed out
    char* const buffer = own_workspace() + sizeof(Control) + (1 - parity()) * comm_.buffer_bytes;
    NO_UNROLL for (u32 i = ptx::thread_index() % kWarp; i < comm_.buffer_bytes / sizeof(WordPair);
                   i += kWarp) {
      ptx::store_system(reinterpret_cast<WordPair*>(buffer) + i, {{~0ull, ~0ull}});
    }
    ptx::fence_system();
  }

  DEVICE void check_peers(u32 missing, u64& since) {
    if (ptx::load_device(&comm_.state->failed)) {
      failed_ = true;
      return;
    }
    // Name a peer that has sent no header first: any other may only be waiting for that peer too.
    Failure failure = Failure::kNone;
    u64 peer_header = 0;
    NO_UNROLL for (u32 peer = 0; peer < S::kWorld && failure == Failure::kNone; ++peer) {
      if (peer == rank() || (peer_header = header_from(peer)) == header()) continue;
      missing = peer;
      if (is_current(peer_header)) failure = Failure::kMismatch;
    }
    const u64 now = ptx::nanoseconds();
    if (!since) since = now;
    if (failure == Failure::kNone && i64(now - since) > i64(ptx::load_system(&comm_.state->timeout_ns))) {
      failure = Failure::kTimeout;
    }
    if (failure != Failure::kNone) fail(failure, missing, peer_header);
  }

  // Only the first failure is reported: the rest follow from it.
  DEVICE void fail(Failure failure, u32 peer, u64 peer_header) {
    failed_ = true;
    if (ptx::fetch_increment(&comm_.state->reporters)) return;
    ptx::store_device(&comm_.state->failed, failure_mark());
    if (u32* alarm = comm_.state->alarm) ptx::store_device(alarm, ~0u);
    Status& status = *comm_.status;
    ptx::store_system(&status.peer, peer);
    ptx::store_system(&status.epoch, epoch());
    ptx::store_system(&status.own_header, header());
    ptx::store_system(&status.peer_header, peer_header);
    ptx::store_system(&status.timeout_ns, ptx::load_system(&comm_.state->timeout_ns));
    ptx::store_release(&status.failure, u64(failure));
  }

  const CommParams& comm_;
  const u64 progress_;
  u32 failed_;  // not a bool, which would be converted, and so waited for, as soon as it is loaded
  const bool is_control_;
  u64 peer_header_ = 0;
  u32 started_ = 0;
};

}  // namespace tpfuse
