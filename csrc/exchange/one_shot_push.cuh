// Every rank sends its whole input to every other, and adds up what it receives: one hop, (W-1)N bytes a
// rank. The buffer holds one copy of the message for each sender. inbox.cuh has the protocol's argument.
#pragma once

#include <exchange/inbox.cuh>
#include <tile.cuh>

template <class S>
class OneShotPush {
 public:
  DEVICE explicit OneShotPush(const Params& params) : params_(params) {}

  template <class Source, class Sink>
  DEVICE void run(const Source& source, Sink& sink, Tile<S> tile) const {
    constexpr u32 kWorld = S::kWorld, kBatch = kGatherBatch<S>;
    auto inputs = source.prefetch(tile);
    auto operands = sink.prefetch(tile);
    Call<S> call(params_);
    Inbox<S> inbox(call);
    const u32 copy_packs = params_.rows * Tile<S>::kRowPacks;
    const auto slot = [&](u32 sender, u32 v) { return sender * copy_packs + tile.position(v); };
    for (;;) {
      Packs<S> packs = source.load(tile, inputs);
      call.greet(tile.row());
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        packs[v] = inbox.sendable(packs[v]);
        inbox.send_to_all(slot(call.rank(), v), packs[v], tile.holds(v));
      }
      call.check_in(tile.row());

      UNROLL for (u32 first = 0; first < S::kPacks; first += kBatch) {
        Array<Pack, kBatch * kWorld> parts;
        UNROLL for (u32 i = 0; i < kBatch * kWorld; ++i) {
          const u32 v = first + i / kWorld;
          parts[i] = tile.holds(v) && i % kWorld != call.rank() ? all_ones() : packs[v];
        }
        inbox.receive(
            parts, [&](u32 i) { return slot(i % kWorld, first + i / kWorld); },
            [](u32 i) { return i % kWorld; });
        UNROLL for (u32 b = 0; b < kBatch; ++b) {
          inbox.clear_from_all([&](u32 sender) { return slot(sender, first + b); }, tile.holds(first + b));
          packs[first + b] = sum_in_order<typename S::Dtype, kWorld>(&parts[b * kWorld]);
        }
      }
      sink.consume(tile, packs, operands);
      if (!tile.advance()) break;
      inputs = source.prefetch(tile);
      operands = sink.prefetch(tile);
    }
    call.finish();
  }

 private:
  const Params& params_;
};
