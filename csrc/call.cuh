// One call on a channel: its epoch, the header that the ranks compare, and the only loop that waits for a
// peer.
//
// Epoch. Every thread reads `progress` once. When done, each block adds its share, and the shares add up
// to one epoch. A block adds only after all its threads have read, so every read in call n gives epoch n,
// whichever of the other blocks' shares it includes; that is why a cached load will do.
//
// Two buffers. Call n uses the buffers of parity n. Rank A writes to them again in call n+2, which starts
// after A's call n+1 has ended. That call waited for B's header n+1, which B sent after its own call n had
// ended: reads, clears and all. "Ended" is the stream's order between kernels, or the dependent-launch wait;
// either makes a kernel's accesses performed before the next one's. Each header has one writer and is one
// 64-bit word, and it guards no data, so relaxed order at system scope is enough.
//
// Headers and counting are the books. In the kernels for few tokens a block has an extra warp, the steward,
// to keep them off the critical path; in the others the working threads keep them on the side.
#pragma once

#include <numeric.cuh>
#include <params.cuh>

template <class S>
class Call {
  using Control = ::Control<S::kWorld>;

 public:
  // Make it after starting the first tile's loads: the assembler waits for these at once.
  DEVICE explicit Call(const Params& params, bool keeps_books = !S::kSteward)
      : params_(params),
        progress_(ptx::load_now(&params.state->progress)),
        failed_(ptx::load_now(&params.state->failed)),
        keeps_books_(keeps_books) {}

  // Also brings the parameters that locate these into the constant cache.
  static DEVICE void warm(const Params& params) {
    const bool wanted = ptx::thread_index() == 0;
    ptx::warm_l2(params.state, wanted);
    ptx::warm_l2(&reinterpret_cast<const Control*>(params.own_workspace)->headers[0][params.rank], wanted);
  }

  // Calls `meanwhile` while the headers travel.
  template <class Meanwhile>
  static DEVICE void run_steward(const Params& params, Meanwhile meanwhile) {
    Call call(params, true);
    call.greet(0);
    call.check_in(0);
    meanwhile();
    call.finish();
  }

  DEVICE const Params& params() const { return params_; }
  DEVICE u32 rank() const { return params_.rank; }
  DEVICE u64 epoch(u32 calls_on = 0) const { return (progress_ + (calls_on << kBlockBits)) >> kBlockBits; }
  DEVICE bool failed() const { return failed_; }
  DEVICE Control& control(u32 peer) const { return *reinterpret_cast<Control*>(workspace(peer)); }
  DEVICE Control& own_control() const { return *reinterpret_cast<Control*>(params_.own_workspace); }

  DEVICE char* workspace(u32 peer) const {
    if constexpr (S::kWorld <= kListedRanks) return params_.workspaces[peer];
    return params_.workspaces[0] + peer * (params_.workspaces[1] - params_.workspaces[0]);
  }

  // That of the rank which is `step` ranks after this one.
  DEVICE char* rotated_workspace(u32 step) const {
    if constexpr (S::kWorld <= kListedRanks) return params_.rotated[step];
    return workspace((rank() + step) % S::kWorld);
  }

  // Where this call's push (0) or pull (1) buffer lies in any rank's workspace.
  DEVICE u32 buffer_offset(u32 kind) const {
    return u32(sizeof(Control)) + (2 * kind + parity()) * params_.buffer_bytes;
  }

  // Sends the header. An exchange calls this for each row, before it waits.
  DEVICE void greet(u32 row) const {
    if (!keeps_books_) return;
    // If another thread has already found a mismatch in this very call, the peers still need to see it too.
    UNROLL for (u32 turn = 0; turn < kTurns; ++turn) {
      u64* slot = &control(greeted(turn) % Control::kSeats).headers[parity()][rank()];
      ptx::store_system(slot, header(),
                        is_greeter(turn) && row == 0 && (!failed_ || failed_ == failure_mark()));
    }
  }

  // Counts the call as begun. An exchange calls this for each row, once its sends are on their way.
  DEVICE void check_in(u32 row) {
    if (!is_clerk() || ptx::block_index() != 0 || row != 0) return;
    State& state = *params_.state;
    started_ = ptx::fetch_increment(&state.started);
    ptx::add(&state.calls[params_.strategy], params_.counted_bytes != 0);
    ptx::add(&state.bytes[params_.strategy], params_.counted_bytes);
  }

  // Tells the steward, if there is one, that this thread has all it needs from the peers.
  DEVICE void check_out() const {
    if constexpr (S::kSteward) ptx::pass_counting_barrier(kAllThreads, false);
  }

  // Repeats `poll` until it says that all has come, or the call fails. `missing` names a peer who has not.
  template <class Poll, class Missing>
  DEVICE void wait(Poll poll, Missing missing) {
    u64 since = 0;
    for (u32 polls = 1;; ++polls) {
      // Riding along with the data's loads spares the header a round trip of its own.
      if (is_greeter()) heard_ = header_from(greeted());
      if (poll() || failed_) return;
      if (__builtin_expect(polls % kPollsPerCheck == 0, false)) check_on_peers(missing(), since);
      ptx::pause();
    }
  }

  // Fails the call if `alarm`, where there is one, says that a rank beyond this channel has failed.
  DEVICE void heed(const u32* alarm) {
    if (alarm && *alarm && !failed_) fail(Failure::kElsewhere, rank(), 0);
  }

  // A barrier of the working threads that also tells each if any has failed.
  DEVICE void sync_block() { failed_ = ptx::sync_threads_any(S::kThreads, failed_); }

  DEVICE void finish() {
    if (!keeps_books_) return;
    // Unless two calls overlap, every call that has begun before this one has been counted into the epoch.
    if (is_clerk() && ptx::block_index() == 0 && started_ != epoch() % kCountLimit)
      fail(Failure::kOverlap, rank(), 0);
    if (is_greeter() && heard_ != header()) {
      wait([&] { return is_current(heard_); }, [&] { return greeted(); });
      if (!failed_ && heard_ != header()) fail(Failure::kMismatch, greeted(), heard_);
    }
    for (u32 turn = 1; turn < kTurns && greeted(turn) < S::kWorld; ++turn) {
      if (!is_greeter(turn)) continue;
      u64 heard;
      wait([&] { return is_current(heard = header_from(greeted(turn))); }, [&] { return greeted(turn); });
      if (!failed_ && heard != header()) fail(Failure::kMismatch, greeted(turn), heard);
    }
    ptx::pass_counting_barrier(kAllThreads, ptx::thread_index() >= kAllThreads - kWarp);
    const u32 share = ptx::block_index() ? 1 : (1u << kBlockBits) - (ptx::grid_blocks() - 1);
    if (is_clerk()) ptx::add(&params_.state->progress, share);
  }

 private:
  static constexpr u32 kAllThreads = S::kThreads + S::kSteward * kWarp;
  static constexpr u32 kTurns = ceil_div(S::kWorld, kWarp);
  static constexpr u32 kBlockBits = 12;
  static constexpr u32 kCountLimit = 1u << 31;
  static constexpr u32 kPollsPerCheck = 64;
  static constexpr u32 kEpochShift = 56;  // a peer is at most one call ahead, so eight bits of it are plenty
  static_assert(kMaxBlocks < 1u << kBlockBits && !(S::kSteward && S::kLoops));

  // The first lanes of one warp each trade headers with one peer a turn. The block's last thread counts.
  static DEVICE u32 greeted(u32 turn = 0) {
    return ptx::thread_index() - S::kSteward * S::kThreads + turn * kWarp;
  }
  DEVICE bool is_clerk() const { return keeps_books_ && ptx::thread_index() == kAllThreads - 1; }
  DEVICE bool is_greeter(u32 turn = 0) const {
    return keeps_books_ && ptx::block_index() == 0 && greeted() < smaller(S::kWorld - turn * kWarp, kWarp) &&
           greeted(turn) != rank();
  }

  DEVICE u32 failure_mark() const { return u32(epoch()) | kCountLimit; }
  DEVICE u32 parity() const { return u32(epoch()) & 1; }
  DEVICE u64 header() const { return params_.header | epoch() << kEpochShift; }
  DEVICE u64 header_from(u32 peer) const { return ptx::load_system(&own_control().headers[parity()][peer]); }
  DEVICE bool is_current(u64 heard) const { return heard && (heard ^ header()) >> kEpochShift == 0; }

  DEVICE void check_on_peers(u32 missing, u64& since) {
    if (ptx::load_device(&params_.state->failed)) {
      failed_ = true;
      return;
    }
    // A peer that has sent no header is to blame before one that may only be waiting for it too.
    Failure failure = Failure::kNone;
    u64 heard = 0;
    NO_UNROLL for (u32 peer = 0; peer < S::kWorld && failure == Failure::kNone; ++peer) {
      if (peer == rank() || (heard = header_from(peer)) == header()) continue;
      missing = peer;
      if (is_current(heard)) failure = Failure::kMismatch;
    }
    const u64 now = ptx::nanoseconds();
    if (!since) since = now;
    if (failure == Failure::kNone && i64(now - since) > i64(ptx::load_system(&params_.state->timeout_ns))) {
      failure = Failure::kTimeout;
    }
    if (failure != Failure::kNone) fail(failure, missing, heard);
  }

  // Only the first failure is reported: the rest follow from it.
  DEVICE void fail(Failure failure, u32 peer, u64 peer_header) {
    failed_ = true;
    if (ptx::fetch_increment(&params_.state->reporters)) return;
    ptx::store_device(&params_.state->failed, failure_mark());
    if (u32* alarm = params_.state->alarm) ptx::store_device(alarm, ~0u);
    Status& status = *params_.status;
    ptx::store_system(&status.peer, peer);
    ptx::store_system(&status.epoch, epoch());
    ptx::store_system(&status.own_header, header());
    ptx::store_system(&status.peer_header, peer_header);
    ptx::store_system(&status.timeout_ns, ptx::load_system(&params_.state->timeout_ns));
    ptx::store_release(&status.failure, u64(failure));
  }

  const Params& params_;
  const u64 progress_;
  u32 failed_;  // not a bool, which would be converted, and so waited for, as soon as it is loaded
  const bool keeps_books_;
  u64 heard_ = 0;
  u32 started_ = 0;
};
