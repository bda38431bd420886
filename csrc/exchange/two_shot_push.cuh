// Each span has an owner, who receives it from all, adds it up and sends the sum to all: two hops,
// 2N(W-1)/W bytes a rank. Owning spans rather than rows shares out even a single token.
//
// The buffer has two halves. W spans in a row have W different owners, so in the first half an owner uses
// their W places for its W senders. The second half takes each sum at the span's own place.
// A thread sends before it waits, and waits only for the same thread of other ranks at the same or an
// earlier step, so no cycle forms. inbox.cuh has the rest of the argument.
#pragma once

#include <exchange/inbox.cuh>
#include <tile.cuh>

template <class S>
class TwoShotPush {
 public:
  DEVICE explicit TwoShotPush(const Params& params) : params_(params) {}

  template <class Source, class Sink>
  DEVICE void run(const Source& source, Sink& sink, Tile<S> tile) const {
    constexpr u32 kWorld = S::kWorld;
    auto inputs = source.prefetch(tile);
    auto operands = sink.prefetch(tile);
    Call<S> call(params_);
    Inbox<S> inbox(call);
    const u32 second_half = ceil_div(params_.rows * Tile<S>::kRowSpans, kWorld) * kWorld;
    const auto owner = [&](u32 v) { return tile.span(v) % kWorld; };
    const auto is_foreign = [&](u32 v) { return tile.holds(v) && owner(v) != call.rank(); };
    const auto is_peer = [&](u32 sender) { return sender != call.rank(); };
    for (;;) {
      Packs<S> packs = source.load(tile, inputs);
      call.greet(tile.row());
      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        packs[v] = inbox.sendable(packs[v]);
        inbox.send(owner(v), tile.span(v) - owner(v) + call.rank(), packs[v], is_foreign(v));
        if (is_foreign(v)) packs[v] = all_ones();
      }
      call.check_in(tile.row());

      UNROLL for (u32 v = 0; v < S::kPacks; ++v) {
        if (!tile.holds(v) || is_foreign(v)) continue;
        Pack* const slots = inbox.slot(tile.span(v) - call.rank());
        packs[v] = inbox.sendable(inbox.receive_sum(slots, packs[v]));
        inbox.send_to_all(second_half + tile.span(v), packs[v]);
        inbox.template clear<kWorld>(slots, is_peer);
      }

      Pack* const sums = inbox.slot(second_half + tile.span(0));
      inbox.receive(packs, sums, owner);
      sink.consume(tile, packs, operands, [&] {
        call.check_out();
        inbox.template clear<S::kPacks>(sums, is_foreign);
      });
      if (!tile.advance()) break;
      inputs = source.prefetch(tile);
      operands = sink.prefetch(tile);
    }
    call.finish();
  }

 private:
  const Params& params_;
};
