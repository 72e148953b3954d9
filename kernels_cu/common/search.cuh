// Searches for the first index in [low, high) at which `holds` is false, or `high`.
// If `holds` is not true-then-false, they still end in logarithmic time, with an index in [low, high].
#pragma once

#include "common/warp.cuh"

template <class Integer, class Predicate> DEVICE Integer bisect(Integer low, Integer high, Predicate holds) {
  using Sum = Choose<sizeof(Integer) == 8, u64, u32>;
  while (low < high) {
    Integer middle = (Sum(low) + Sum(high)) / 2;
    if (holds(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

struct ThreadSearch {
  template <class Predicate> DEVICE int operator()(int low, int high, Predicate holds) const {
    return bisect(low, high, holds);
  }
};

// LANES neighbouring lanes share a search and probe together, which shortens the chain of loads from global memory.
// The whole warp must call it, with the same arguments within each group.
template <int LANES> struct GroupSearch {
  template <class Predicate> DEVICE int operator()(u32 low, u32 high, Predicate holds) const {
    int member = lane_id() % LANES;
    u32 group = ALL_LANES >> (WARP - LANES) << (lane_id() - member);
    high = max(low, high);
    do {
      u32 step = (high - low) / (LANES + 1) + 1, probe = low + step * (member + 1) - 1;
      u32 passed = __popc(__ballot_sync(ALL_LANES, probe < high && holds(int(probe))) & group);
      high = min(high, low + step * (passed + 1) - 1);
      low = min(high, low + step * passed);
    } while (__any_sync(ALL_LANES, low < high));
    return low;
  }
};
