// Every allreduce is a prologue, an exchange and an epilogue. The host writes the spec S that picks and
// shapes the stages, and the entry point that calls this.
#pragma once

#include <all_reduce/prefetch.cuh>
#include <epilogue/epilogue.cuh>
#include <sync/launch.cuh>

namespace tpfuse {

template <class S, class Prologue, class Exchange>
DEVICE void all_reduce(const AllReduceParams& params) {
  // No constructor reads what an earlier kernel may have written.
  const Prologue prologue{params.args, params.comm};
  Exchange exchange(params);
  Epilogue<S> epilogue(params.args);
  const Tile<S> tile(params.args.chunk);
  const u32 row_blocks = S::kControlWarp ? tile.rows() * S::kBlocksPerRow : tile.blocks();
  const bool has_row = S::kControlWarp ? tile.row() < tile.rows() : ptx::block_index() < row_blocks;
  constexpr bool kHasRoles = S::kControlWarp || S::kInHostMemory;
  // As one opaque test, this puts the data threads' code first, where they reach it with no jump.
  if (!kHasRoles || ptx::materialize(u32(has_row & !is_control_warp<S>()))) {
    epilogue.arrive_at_cluster(!S::kControlWarp && ptx::thread_index() == 0);
    prologue.warm(tile);
    if constexpr (!S::kControlWarp) epilogue.warm(tile);
    wait_for_stream_order(params.comm);
    exchange.run(prologue, epilogue, tile);
    if constexpr (constexpr u32 kWarps = S::kThreads / kWarp; !S::kControlWarp) {
      epilogue.zero_padding_rows(ptx::block_index() * kWarps + ptx::thread_index() / kWarp,
                                 row_blocks * kWarps);
    }
  } else if (S::kControlWarp && has_row) {
    epilogue.arrive_at_cluster(ptx::thread_index() == S::kThreads);
    epilogue.warm(tile.by_cache_line());
    run_control_warp<S>(params.comm, row_blocks, [&] {
      epilogue.zero_padding_rows(ptx::block_index(), row_blocks);
      prologue.load_and_check(tile);
    });
  } else {
    prefetch<S>(params, row_blocks);
  }
}

}  // namespace tpfuse
