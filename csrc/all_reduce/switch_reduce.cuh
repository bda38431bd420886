// Two-shot pull in which NVSwitch adds (NVLS): a span's owner reads the sum of all ranks' staged spans in one
// load, and stores it over them in one store. A rank sends and receives about N(1 + 1/W) bytes. NVSwitch
// adds in an order of its own, so the sum is not exact; it has one owner, so all ranks get the same bits.
//
// Inputs are always staged, since only the workspace has a multicast address. The barriers order the passes
// as in two_shot_pull.cuh. The passes go by turns through the unicast and the multicast address, so the chain
// from one to the next must also hold an alias fence: every thread has one after each barrier.
#pragma once

#include <all_reduce/two_shot_pull.cuh>

namespace tpfuse {

template <class S>
using SwitchReduce = TwoShotPull<S, true>;

}  // namespace tpfuse
