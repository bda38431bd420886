// The order of a push's steps. `Hops` says what goes where: `send` and `relay` put a row on its way,
// `receive` completes its sum, and `clear` empties its slots.
//
// A block with many rows sends the next before it receives this one, so the data has time to land. A thread
// waits only for the same thread of other ranks, for a step that comes earlier in their order, and reaches
// the sink's barriers having sent all that such steps need, so no cycle forms. inbox.cuh has the rest of the
// argument.
#pragma once

#include <exchange/inbox.cuh>
#include <tile.cuh>

template <class S, class Hops>
class Push {
 public:
  DEVICE explicit Push(const Params& params) : params_(params) {}

  template <class Source, class Sink>
  DEVICE void run(const Source& source, Sink& sink, Tile<S> tile) const {
    auto inputs = source.prefetch(tile);
    // Unless the source is one load, the sink's loads come after the sends, which would queue behind them.
    constexpr bool kSinkLoadsFirst = !S::kLoops && S::kPacks == 1 && !Source::kGathers;
    typename Sink::Operands operands;
    if constexpr (kSinkLoadsFirst) operands = sink.prefetch(tile);
    Call<S> call(params_);
    Hops hops(call);
    const auto send = [&](const Tile<S>& row) {
      Packs<S> packs = source.load(row, inputs);
      call.greet(row.row());
      hops.send(row, packs);
      call.check_in(row.row());
      if constexpr (!S::kSteward) source.check(row, inputs);
      return packs;
    };
    const auto finish = [&](Packs<S> packs) {
      hops.receive(tile, packs);
      sink.consume(tile, packs, operands, [&] {
        call.check_out();
        hops.clear(tile);
      });
    };

    Packs<S> packs = send(tile);
    if constexpr (S::kLoops) {
      for (Tile<S> next = tile;; tile.advance()) {
        const bool has_next = next.advance();
        if (has_next) inputs = source.prefetch(next);
        hops.relay(tile, packs);
        Packs<S> ahead;
        if (has_next) ahead = send(next);
        operands = sink.prefetch(tile);
        finish(packs);
        if (!has_next) break;
        packs = ahead;
      }
    } else {
      if constexpr (!kSinkLoadsFirst) operands = sink.prefetch(tile);
      if constexpr (S::kHidden) hops.let_land();
      hops.relay(tile, packs);
      finish(packs);
    }
    call.finish();
  }

 private:
  const Params& params_;
};
