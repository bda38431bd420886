// Every rank sends its whole input to every other, and adds up what it receives: one hop, (W-1)N bytes a
// rank. The buffer holds, for each span of the message, one span for each sender. inbox.cuh has the
// protocol's argument.
#pragma once

#include <exchange/inbox.cuh>
#include <tile.cuh>

template <class S, bool kMulticast = false>
class OneShotPush {
 public:
  DEVICE explicit OneShotPush(const Params& params) : params_(params) {}

  template <class Source, class Sink>
  DEVICE void run(const Source& source, Sink& sink, Tile<S> tile) const {
    constexpr u32 kWorld = S::kWorld;
    auto inputs = source.prefetch(tile);
    auto operands = sink.prefetch(tile);
    Call<S> call(params_);
    Inbox<S, kMulticast> inbox(call);
    for (;;) {
      Packs<S> packs = source.load(tile, inputs);
      call.greet(tile.row());
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        packs[v] = inbox.sendable(packs[v]);
        inbox.send_to_all(tile.span(v) * kWorld + call.rank(), packs[v], tile.holds(v));
      }
      call.check_in(tile.row());
      // A poll that sets out before the data can have landed only holds up the one that would find it.
      if constexpr (S::kPacks == 1 && S::kHidden) ptx::idle_for(kFlightCycles);

      Pack* const slots = inbox.slot(tile.span(0) * kWorld);
      const auto is_foreign = [&](u32 i) { return tile.holds(i / kWorld) && inbox.is_awaited(i % kWorld); };
      if constexpr (kWorld <= kHeldRanks) {
        // Several packs' loads are in flight together.
        constexpr u32 kBatch = kGatherBatch<S>;
        UNROLL for (u32 first = 0; first < S::kPacks; first += kBatch) {
          Array<Pack, kBatch * kWorld> parts;
          UNROLL for (u32 i = 0; i < kBatch * kWorld; ++i) {
            parts[i] = is_foreign(first * kWorld + i) ? all_ones() : packs[first + i / kWorld];
          }
          inbox.receive(parts, slots + first * kWorld * kWarp, [](u32 i) { return i % kWorld; });
          UNROLL for (u32 b = 0; b < kBatch; ++b) {
            packs[first + b] = sum_in_order<typename S::Dtype, kWorld>(&parts[b * kWorld]);
          }
        }
      } else {
        UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
          if (tile.holds(v)) packs[v] = inbox.receive_sum(slots + v * kWorld * kWarp, packs[v]);
        }
      }
      sink.consume(tile, packs, operands, [&] {
        call.check_out();
        inbox.template clear<S::kPacks * kWorld>(slots, is_foreign);
      });
      if (!tile.advance()) break;
      inputs = source.prefetch(tile);
      operands = sink.prefetch(tile);
    }
    call.finish();
  }

 private:
  static constexpr u32 kFlightCycles = 250;  // across one chip; any link takes longer

  const Params& params_;
};
