// No exchange: a source before the backend's allreduce, or a sink after it.
#pragma once

#include <tile.cuh>

template <class S>
struct NoExchange {
  DEVICE explicit NoExchange(const Params&) {}

  template <class Source, class Sink>
  DEVICE void run(const Source& source, Sink& sink, Tile<S> tile) const {
    do {
      const auto operands = sink.prefetch(tile);
      sink.consume(tile, read(source, tile), operands, [] {});
    } while (tile.advance());
  }
};
