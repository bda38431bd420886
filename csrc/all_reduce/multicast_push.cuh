// One-shot push through NVSwitch: one store reaches every rank, so a rank sends N bytes and not (W-1)N.
// Each rank still adds the W parts itself, in rank order, so the sum is exact. lamport.cuh has the argument.
#pragma once

#include <all_reduce/one_shot_push.cuh>

namespace tpfuse {

template <class S>
using MulticastPush = OneShotPush<S, true>;

}  // namespace tpfuse
