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

// For each entry of a term, the output that it goes to, at the place that `order` gives the entry if there is one.
// A warp takes 32 groups, and visits those in which the term has entries.
template <class Offset, class Place>
__global__ void __launch_bounds__(THREADS)
list_outputs(const Presence<Offset>* presence, const Place* __restrict__ order, i64 groups, i64 entries,
             Offset* __restrict__ places) {
  const i64 own_group = i64(blockIdx.x) * THREADS + threadIdx.x, first_output = (own_group - lane_id()) * WARP;
  const Presence<Offset> own = own_group < groups ? presence[own_group] : Presence<Offset>{};
  for (u32 left = __ballot_sync(ALL_LANES, own.mask != 0); left; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const Presence<Offset> group{__shfl_sync(ALL_LANES, own.first, lane), __shfl_sync(ALL_LANES, own.mask, lane)};
    const Offset entry = group.entry(lane_id());
    if (group.has(lane_id()) && u64(entry) < u64(entries))
      places[order ? order[entry] : entry] = first_output + lane * WARP + lane_id();
  }
}

// For each stored value of a term, the output that it goes to. `order` and `runs` may be null, as in a `SumTerm`, and
// so may `of_entries` where the entries are the outputs.
template <class Offset, class Place>
__global__ void __launch_bounds__(THREADS)
find_outputs(const Offset* of_entries, const Place* order, const Place* runs, i64 stored, i64 entries, Offset* places) {
  i64 sorted = i64(blockIdx.x) * THREADS + threadIdx.x, entry = sorted;
  if (sorted >= stored) return;
  if (runs) entry = bisect(max(sorted - (stored - entries), 0ll), min(sorted, entries - 1),
                           [&](i64 run) { return runs[run + 1] <= sorted; });
  places[order ? i64(order[sorted]) : sorted] = of_entries ? of_entries[entry] : entry;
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
