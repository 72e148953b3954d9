// What a plan derives from its records of presence, which this library made from checked operands.
#include "common/block.cuh"
#include "common/search.cuh"
#include "sparse/presence.cuh"

// A part of a sum is itself a sum of several terms. From the part's presence in the whole, and each term's in the
// part, a warp works out each term's presence in one group of the whole.
template <class Offset, class PartOffset>
__global__ void __launch_bounds__(THREADS)
compose_presence(const Presence<Offset>* part, const Presence<PartOffset>* in_part, i64 part_groups, i64 terms,
                 i64 groups, Presence<Offset>* in_whole) {
  i64 group = i64(blockIdx.x) * (THREADS / WARP) + warp_id();
  if (group >= groups) return;
  Presence<Offset> outer = part[group];
  u64 entry = min(u64(outer.entry(lane_id())), u64(part_groups * WARP - 1));
  for (i64 term = 0; term < terms; term++) {
    Presence<PartOffset> inner = in_part[term * part_groups + entry / WARP];
    u32 mask = __ballot_sync(ALL_LANES, outer.has(lane_id()) && inner.has(entry % WARP));
    // The offset is taken from the entry before, since this one may lie in the padding, which has none.
    u64 last = max(entry, 1ull) - 1;
    Presence<PartOffset> earlier = in_part[term * part_groups + last / WARP];
    Offset first = entry > 0 ? u64(earlier.entry(last % WARP)) + earlier.has(last % WARP) : 0;
    if (lane_id() == 0) in_whole[term * groups + group] = {first, mask};
  }
}

// For each stored value of a term, the output that it goes to. Any of the three inputs may be null, as in a `SumTerm`.
template <class Offset, class Place>
__global__ void __launch_bounds__(THREADS)
find_outputs(const Presence<Offset>* presence, const Place* order, const Place* runs, i64 stored, i64 entries,
             i64 outputs, Offset* places) {
  i64 sorted = i64(blockIdx.x) * THREADS + threadIdx.x, entry = sorted, output;
  if (sorted >= stored) return;
  if (runs) entry = bisect(max(sorted - (stored - entries), 0ll), min(sorted, entries - 1),
                           [&](i64 run) { return runs[run + 1] <= sorted; });
  if (presence) {
    i64 last = min(entry + (outputs - entries), outputs - 1) / WARP;
    i64 group = bisect(entry / WARP, last, [&](i64 g) { return presence[g + 1].first <= entry; });
    Presence<Offset> found = presence[group];
    output = group * WARP + ThreadSearch{}(0, WARP - 1, [&](int bit) { return found.entry(bit + 1) <= entry; });
  } else {
    output = entry;
  }
  places[order ? i64(order[sorted]) : sorted] = min(output, outputs - 1);
}

// `longest` starts as 0.
template <class Place>
__global__ void __launch_bounds__(THREADS) find_longest_run(const Place* runs, i64 entries, u64* longest) {
  __shared__ WarpTotals<u64, THREADS> totals;
  u64 mine = 0;
  _Pragma("unroll 4") for (i64 run = blockIdx.x * THREADS + threadIdx.x; run < entries; run += gridDim.x * THREADS)
    mine = max(mine, u64(runs[run + 1] - runs[run]));
  __syncwarp();
  mine = block_reduce(mine, totals, Maximum{});
  if (threadIdx.x == 0) atomicMax(longest, mine);
}
