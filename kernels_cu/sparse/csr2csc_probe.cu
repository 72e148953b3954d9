// The one-pass route's first launch: whether the pattern is local enough for it, and how wide its buckets are.
// The choice changes the time alone, so a wrong guess and junk are both harmless. See buckets.cuh.
#include "sparse/buckets.cuh"

// One of `samples` points below `range`. Each has an even share of the range, and no regular place within it.
DEVICE u32 sample_point(u32 sample, u32 samples, u32 range) {
  constexpr u32 GOLDEN_RATIO = 0x9E3779B9;
  return (sample << 16 | (sample + 1) * GOLDEN_RATIO >> 16) * u64(range) / (samples << 16);
}

// Whether a bucket's share of the rows nearly fills it. Most patterns are as dense in a column as in the row of the
// same place.
DEVICE bool is_dense(const Transposition& t, const SparseArrays& source, const Buckets& buckets) {
  if (!buckets.rows_each) return false;
  const auto pointers = t.pointers_of<u32>(source);
  const u32 row = sample_point(threadIdx.x, THREADS, t.rows - buckets.rows_each + 1);
  const u32 entries = pointers.unchecked_start(row + buckets.rows_each) - pointers.unchecked_start(row);
  return entries > buckets.capacity - buckets.capacity / 16;  // the sample will have missed the densest
}

// A warp's slice. Each lane has consecutive entries.
DEVICE void load_sample(const Transposition& t, const SparseArrays& source, LaneWords& column) {
  const u32 entries = t.entries, slice = sample_point(warp_id(), WARPS, ceil_div(entries, u32(SLICE)));
  UNROLL for (int i = 0; i < LANE_ENTRIES; i++)
    column[i] = t.checked(t.columns_of(source).at(min(slice * SLICE + lane_id() * LANE_ENTRIES + i, entries - 1)));
}

// It refuses if the average slice meets more than `average_quads`, or one has more parcels than there is room for.
ON_DEMAND
__global__ void __launch_bounds__(THREADS)
csr2csc_probe(Transposition t, SparseArrays source, Buckets buckets, u32 average_quads) {
  __shared__ WarpTotals<u32, THREADS> dense_totals, zone_maxima, quad_totals;
  Survey survey{buckets, buckets.rows_each > 0};
  if (const u32 bucket = blockIdx.x * THREADS + threadIdx.x; bucket < survey.total()) survey.counts()[bucket] = 0;
  if (blockIdx.x > 0) return;
  if (threadIdx.x < PADDING) survey.records()[survey.first_padding(t) + threadIdx.x] = PADDING_RECORD;
  LaneWords column;
  load_sample(t, source, column);
  survey.is_halved = block_reduce(u32(is_dense(t, source, buckets)), dense_totals) > 0;
  const u32 zones = block_reduce(SliceGroups(column, survey.zone_bits(), 0).count, zone_maxima, Maximum{});
  const u32 quads = block_reduce(SliceGroups(column, survey.zone_bits() + QUAD_BITS, 0).count, quad_totals);
  const bool has_room = zones <= min(buckets.slice_parcels << survey.is_halved, MOST_QUADS);
  if (threadIdx.x == 0) survey.state() = {!has_room || quads > average_quads * THREADS, u32(survey.is_halved)};
}
