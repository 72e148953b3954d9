// What the blocks of one launch have found, gathered in three tickets that start and end at zero. So a kernel that
// reports to the host needs no memset.
#pragma once

#include "common/base.cuh"

struct Findings {
  u32 count, flags;

  // For a block that has not gathered yet, and may spare itself work that no one will use.
  DEVICE static u32 flags_so_far(u32* tickets) { return atomicOr(tickets + 2, 0u); }

  // One thread of every block calls it. It is true in the last to do so, which then has the counts' sum and the flags'
  // OR. It publishes nothing else that the blocks wrote.
  DEVICE bool gather(u32* tickets) {
    if (count) atomicAdd(tickets + 1, count);
    if (flags) atomicOr(tickets + 2, flags);
    if (count | flags) __threadfence();
    if (atomicInc(tickets, gridDim.x - 1) != gridDim.x - 1) return false;
    __threadfence();
    count = atomicExch(tickets + 1, 0u);
    flags = atomicExch(tickets + 2, 0u);
    return true;
  }
};
