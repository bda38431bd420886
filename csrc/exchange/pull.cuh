// What the two pulls share: where each rank's input lies, and the flags between a block and its partners.
//
// An input is either registered, and read where the caller has it, or staged in the rank's pull buffer.
// A block reads only what the same block of other ranks has staged, so only those blocks meet.
//
// To meet, a block passes a barrier, then one thread a peer stores the epoch to that peer with release order
// and polls its own flag with acquire order, then the block passes a second barrier. Barrier, release,
// acquire, barrier is a chain of synchronisation at system scope: all that a block did before it, and all
// that earlier kernels of its stream did, happens before all that its partners do after it.
// A flag has one writer, and the two stages alternate, so it is never overwritten before it was seen: a rank
// announces its next input only after every block of every peer has said that it is done with this one.
#pragma once

#include <call.cuh>
#include <tile.cuh>

template <class S>
class Pull {
  static_assert(!S::kSteward);

 public:
  // The host fills the table, not an earlier kernel, so this may run before the dependent-launch wait.
  DEVICE explicit Pull(const Params& params) : params_(params) {
    UNROLL for (u32 rank = 0; rank < S::kWorld; ++rank) {
      inputs_[rank] = reinterpret_cast<const Pack*>(params.registered ? params.registered[rank] : 0);
    }
  }

 protected:
  enum Stage : u32 { kInputReady, kDoneReading };

  // Returns once `input` may read this block's part of every rank's input.
  template <class Source, class Sink>
  DEVICE void share_inputs(Call<S>& call, const Source& source, const Sink& sink, const Tile<S>& first) {
    call.greet(first.row());
    call.check_in(first.row());
    const bool is_registered = inputs_[0];
    if (is_registered) {
      UNROLL for (u32 rank = 0; rank < S::kWorld; ++rank) inputs_[rank] +=
          u64(params_.first_row) * Tile<S>::kRowPacks;
    } else {
      UNROLL for (u32 rank = 0; rank < S::kWorld; ++rank) inputs_[rank] =
          buffer(call, params_.workspaces[rank]);
      Tile<S> tile = first;
      do {
        const Packs<S> packs = source.load(tile, source.prefetch(tile));
        UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
          ptx::store_system(own_buffer(call) + tile.position(v), packs[v], tile.holds(v) && !call.failed());
        }
      } while (tile.advance());
    }
    // Earlier kernels wrote all of a registered input, so one block's release, a costly thing, covers it.
    const u32 announcer = is_registered ? 0 : ptx::block_index();
    if (announcer == ptx::block_index()) signal(call, kInputReady);
    if (!is_registered) sink.warm_rows(first);
    await(call, kInputReady, announcer);
  }

  // The sums over all ranks at `position(i)`, or zeros where `wanted(i)` is false.
  template <u32 kCount, class Position, class Wanted>
  DEVICE Array<Pack, kCount> gather(Position position, Wanted wanted) const {
    Array<Pack, kCount * S::kWorld> parts = {};
    UNROLL for (u32 i = 0; i < kCount * S::kWorld; ++i) {
      if (wanted(i / S::kWorld))
        parts[i] = ptx::load_system(inputs_[i % S::kWorld] + position(i / S::kWorld));
    }
    Array<Pack, kCount> sums;
    UNROLL for (u32 i = 0; i < kCount; ++i) sums[i] =
        sum_in_order<typename S::Dtype, S::kWorld>(&parts[i * S::kWorld]);
    return sums;
  }

  static DEVICE Pack* buffer(const Call<S>& call, char* workspace) {
    return reinterpret_cast<Pack*>(workspace + call.buffer_offset(1));
  }

  DEVICE Pack* own_buffer(const Call<S>& call) const { return buffer(call, params_.own_workspace); }

  static DEVICE void signal(Call<S>& call, Stage stage) {
    call.sync_block();
    if (is_envoy(call) && !call.failed()) {
      ptx::store_release(&call.control(ptx::thread_index()).flags[ptx::block_index()][stage][call.rank()],
                         token(call));
    }
  }

  static DEVICE void await(Call<S>& call, Stage stage, u32 block = ptx::block_index()) {
    const bool has_signalled = is_envoy(call) && !call.failed();
    if (is_envoy(call)) {
      const u32 peer = ptx::thread_index();
      const u64* flag = &call.own_control().flags[block][stage][peer];
      call.wait([&] { return ptx::load_acquire(flag) == token(call); }, [&] { return peer; });
    }
    call.sync_block();
    // After a failure this rank's input may change under a peer who is only late. That peer looks at this
    // flag after it has read, so taking the flag back makes it fail too.
    if (stage == kDoneReading && has_signalled && call.failed()) {
      ptx::store_system(&call.control(ptx::thread_index()).flags[block][stage][call.rank()], 0);
      ptx::fence_system();
    }
  }

  const Params& params_;

 private:
  static DEVICE bool is_envoy(const Call<S>& call) {
    return ptx::thread_index() < S::kWorld && ptx::thread_index() != call.rank();
  }

  // Never zero, as a fresh flag is; and with 52 bits of epoch, never what an idle block's flag still holds.
  static DEVICE u64 token(const Call<S>& call) { return call.epoch() + 1; }

  Array<const Pack*, S::kWorld> inputs_;
};
