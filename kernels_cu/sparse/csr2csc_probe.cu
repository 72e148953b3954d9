// The one-pass route's first launch: whether the route would beat the radix passes, and how wide its buckets are.
// The choice changes the time alone, so a wrong guess and junk are both harmless. See buckets.cuh.
#include "sparse/buckets.cuh"

// Modelled times, in hundredths of what reading and writing each entry once takes.
struct Time {
  float fixed, each;

  DEVICE float of(float count) const { return fixed + each * count; }
};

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

// A warp's slice. Each lane has consecutive entries, which share a sector.
struct SampledSlice {
  LaneWords column;

  DEVICE SampledSlice(const Transposition& t, const SparseArrays& source) {
    const u32 entries = t.entries, slice = sample_point(warp_id(), WARPS, ceil_div(entries, u32(SLICE)));
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++)
      column[i] = t.checked(t.columns_of(source).at(min(slice * SLICE + lane_id() * LANE_ENTRIES + i, entries - 1)));
  }

  // How often the average sector is fetched, if buckets share a fetch only when they are at most `reach` apart.
  DEVICE float fetches(int bucket_bits, u32 reach) const {
    int count = 0;
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) {
      bool is_first = true;
      UNROLL for (int j = 0; j < i; j++)
        is_first &= (column[i] >> bucket_bits) - (column[j] >> bucket_bits) + reach > 2 * reach;
      count += is_first;
    }
    return warp_reduce(count) * (1.f / WARP);
  }

  // Exact up to MOST_QUADS. Each zone poses as a quad.
  DEVICE int zones(int zone_bits) const {
    LaneWords spread;
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) spread[i] = column[i] >> zone_bits << QUAD_BITS;
    return SliceQuads(spread, 0, 0).count;
  }

  // The survey's and the gather's, if all slices were like this one. The gather is bound by one of three things, and
  // compares every pair of a bucket's visits. Wide values lengthen the unit of time, and of these only the time in
  // memory grows with it.
  DEVICE float time(const Survey& survey, bool has_wide_values) const {
    constexpr Time SURVEY{42, 4}, GATHER_ISSUE{110, 0.14f}, GATHER_L2{15, 17}, GATHER_MEMORY{75, 25};
    constexpr float HOPELESS = 1e9f;
    const int visits = zones(survey.zone_bits());
    if (visits > min(survey.buckets.slice_visits << survey.is_halved, MOST_QUADS)) return HOPELESS;
    const int quads = SliceQuads(column, survey.zone_bits(), 0).count;
    const float from_l2 = fetches(survey.bits(), 0);
    const float from_memory = fetches(survey.bits(), survey.buckets.cached << survey.is_halved);
    const float on_chip = max(GATHER_ISSUE.of(visits * visits), GATHER_L2.of(from_l2));
    const float scale = has_wide_values ? 0.75f : 1;
    return scale * SURVEY.of(quads) + max(scale * on_chip, GATHER_MEMORY.of(from_memory));
  }
};

ON_DEMAND
__global__ void __launch_bounds__(THREADS)
csr2csc_probe(Transposition t, SparseArrays source, Buckets buckets) {
  __shared__ WarpTotals<int, THREADS> dense_totals;
  __shared__ WarpTotals<float, THREADS> time_totals;
  Survey survey{buckets, buckets.rows_each > 0};
  if (const u32 bucket = blockIdx.x * THREADS + threadIdx.x; bucket < survey.total()) survey.counts()[bucket] = 0;
  if (blockIdx.x > 0) return;
  if (threadIdx.x < PADDING) survey.records()[survey.first_padding(t) + threadIdx.x] = PADDING_RECORD;
  const SampledSlice slice(t, source);
  survey.is_halved = block_reduce(int(is_dense(t, source, buckets)), dense_totals) > 0;
  const float time = block_reduce(slice.time(survey, t.value_bytes > 4), time_totals) / THREADS;
  if (threadIdx.x == 0) survey.state() = {time > buckets.sort_time, u32(survey.is_halved)};
}
