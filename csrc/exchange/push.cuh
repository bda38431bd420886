// The order of a push's steps. `Hops` says what goes where: `send` and `relay` put a row on its way,
// `receive` completes its sum, and `clear` empties its slots.
//
// A block with many rows sends the next before it receives this one, so the data has time to land. A thread
// waits only for the same thread of other ranks, for a step that comes earlier in their order, so no cycle
// forms. inbox.cuh has the rest of the argument.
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
    Call<S> call(params_);
    Hops hops(call);
    const auto send = [&](const Tile<S>& row) {
      Packs<S> packs = source.load(row, inputs);
      call.greet(row.row());
      hops.send(row, packs);
      call.check_in(row.row());
      source.check(row, inputs);
      return packs;
    };
    // The sink's loads come after the sends, which would otherwise queue behind them.
    const auto finish = [&](Packs<S> packs, const typename Sink::Operands& operands) {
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
        finish(packs, sink.prefetch(tile));
        if (!has_next) break;
        packs = ahead;
      }
    } else {
      const auto operands = sink.prefetch(tile);
      if constexpr (Source::kHoldsNextKernel) Call<S>::admit_next_kernel(params_);
      // A poll that sets out before the data can have landed only holds up the one that would find it.
      if constexpr (S::kHidden && Hops::kFlightCycles) ptx::idle_for(Hops::kFlightCycles);
      hops.relay(tile, packs);
      finish(packs, operands);
    }
    call.finish();
  }

 private:
  const Params& params_;
};
