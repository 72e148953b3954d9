// The one-pass route's survey: the parcels of each bucket, where its output starts, and the rows. See buckets.cuh.
#include "common/reduce.cuh"
#include "sparse/slice_sort.cuh"

// Many warps set a flag at once, and would queue for the atomic.
DEVICE void set_flag(u32& flag) {
  if (!__ldcg(&flag)) atomicOr(&flag, 1u);
}

// A warp's part in the survey: a span of entries.
struct SpanSurvey {
  const Transposition& t;
  const SparseArrays& source;
  const Survey& survey;
  u32 begin;
  int length;

  DEVICE const u32* packed() const { return reinterpret_cast<const u32*>(source.second); }

  // Whether each lane can load its own entries. Otherwise the warp loads them together, and deals them out.
  DEVICE bool has_packs() const { return t.column_step == 4 && is_pack_aligned<4>(packed()) && length == SPAN; }

  // `first` counts from the span's beginning. An index too large for a word becomes -1, which is no column either.
  DEVICE void load_slice(int first, LaneWords& column) const {
    if (has_packs()) return load_lane_words(packed() + (begin + first + SliceSort::first_entry()), column);
    const IndexReader columns = t.columns_of(source);
    const IndexReader mine{columns.address + i64(begin + first + lane_id()) * columns.step, WARP * columns.step};
    auto exists = [&](int i) { return first + i * WARP + lane_id() < length; };
    if (t.column_bytes == 8) {
      u64 wide[LANE_ENTRIES];
      UNROLL for (int i = 0; i < LANE_ENTRIES; i++) wide[i] = exists(i) ? mine.at<u64>(i) : t.base;
      UNROLL for (int i = 0; i < LANE_ENTRIES; i++) column[i] = wide[i] >> 32 ? ~0u : u32(wide[i]);
    } else {
      UNROLL for (int i = 0; i < LANE_ENTRIES; i++) column[i] = exists(i) ? mine.at(i) : t.base;
    }
  }

  // One atomic adds to the bucket's entries and claims a place for the parcel.
  DEVICE void leave_parcel(u32 zone, u32 first_record, u32 count) const {
    const int zones_bits = survey.bits() - survey.zone_bits();
    const u32 bucket = zone >> zones_bits;
    if (bucket >= survey.total()) return;  // the absent entries of the last slice
    const BucketCounts before = Survey::unpacked(atomicAdd(survey.counts() + bucket, u64(count) << 32 | 1));
    if (before.parcels < MOST_PARCELS && before.entries + count <= survey.buckets.capacity)
      survey.parcels(bucket)[before.parcels] = {first_record, u16(count), u16(zone - (bucket << zones_bits))};
    else set_flag(survey.state().refused);
  }

  // Gives whether the survey goes on. It stops at a scattered slice that the probe missed, and at a column out of
  // range, which the radix passes then find.
  DEVICE bool sort_slices(const SliceSort& slices) const {
    LaneWords loaded, column;
    load_slice(0, loaded);
    ROLLED for (int first = 0; first < length; first += SLICE) {
      if (!has_packs()) slices.deal(loaded);
      u32 largest = 0;
      UNROLL for (int i = 0; i < LANE_ENTRIES; i++) {
        column[i] = loaded[i] - t.base;
        largest = max(largest, column[i]);
      }
      if (first + SLICE < length) load_slice(first + SLICE, loaded);
      if (__any_sync(ALL_LANES, largest >= u32(t.columns))) return false;
      if (first + SLICE > length) UNROLL for (int i = 0; i < LANE_ENTRIES; i++)
        if (first + SliceSort::first_entry() + i >= length) column[i] = ~0u;
      auto leave = [&](u32 zone, u32 slot, u32 count) { leave_parcel(zone, begin + first + slot, count); };
      if (!slices.sort(column, survey.records() + begin + first, leave)) return false;
    }
    return true;
  }

  // Calls `action(row, place in the span, number)` for each row in (first, last] that has entries, numbering them from
  // 1, and gives their count. A long series of empty rows is skipped by a search.
  template <class Action> DEVICE u32 for_each_row(u32 first, u32 last, Action action) const {
    const auto pointers = t.pointers_of<u32>(source);
    u32 count = 0;
    ROLLED for (u32 batch = first + 1; batch <= last;) {
      const u32 row = min(batch + lane_id(), last), start = pointers.unchecked_start(row);
      const bool has_entries = start != pointers.unchecked_start(row + 1);
      const bool starts_here = batch + lane_id() <= last && has_entries && start - begin < SPAN;
      const u32 starting = __ballot_sync(ALL_LANES, starts_here);
      if (starts_here) action(row, start - begin, count + 1 + __popc(starting & lanes_below()));
      count += __popc(starting);
      batch += WARP;
      if (starting || batch > last) continue;
      const u32 reached = __shfl_sync(ALL_LANES, start, WARP - 1);
      batch = GroupSearch<WARP>{}(batch, last, [&](Index r) { return pointers.unchecked_start(r + 1) <= reached; });
    }
    return count;
  }

  // Whatever the pointers hold, the marks give rows in range, and the spans between them read each row about once.
  DEVICE void mark_rows(u32 (&marks)[WARP]) const {
    const auto pointers = t.pointers_of<u32>(source);
    const u32 sought = lane_id() < WARP / 2 ? begin : begin + length - 1;
    auto ends_earlier = [&](Index row) { return pointers.unchecked_start(row + 1) <= sought; };
    const u32 found = GroupSearch<WARP / 2>{}(0, t.rows - 1, ends_earlier);
    const u32 first = __shfl_sync(ALL_LANES, found, 0), last = __shfl_sync(ALL_LANES, found, WARP - 1);
    marks[lane_id()] = 0;
    __syncwarp();
    const u32 marked = for_each_row(first, last, [&](u32, u32 place, u32) {
      if (place) atomicOr(&marks[place / WARP], 1u << place % WARP);
    });
    const bool is_listed = first + marked < last;
    if (is_listed) {
      u32* list = survey.row_list(begin);
      if (lane_id() == 0) list[0] = first + t.base;
      if (lane_id() == 0) set_flag(survey.state().has_lists);
      for_each_row(first, last, [&](u32 row, u32, u32 number) {
        if (number < SPAN) list[number] = row + t.base;
      });
    }
    __syncwarp();
    const u32 mine = marks[lane_id()], origin = is_listed ? RowMarks::IS_LISTED : first + t.base;
    survey.row_marks()[begin / WARP + lane_id()] = {origin + warp_inclusive_sum(__popc(mine)), mine >> 1};
  }
};

// The block that arrives last sums the buckets' counts into their first outputs.
DEVICE void place_buckets(const Survey& survey, WarpTotals<u32, THREADS>& totals) {
  constexpr int BATCH = 8;
  const u32 buckets = survey.total();
  u32 before = 0;
  ROLLED for (u32 batch = 0; batch < buckets; batch += BATCH * THREADS) {
    const u32 first = batch + threadIdx.x * BATCH;
    u32 count[BATCH], sum = 0;
    UNROLL for (int i = 0; i < BATCH; i++) {
      count[i] = first + i < buckets ? Survey::unpacked(__ldcg(survey.counts() + first + i)).entries : 0;
      sum += count[i];
    }
    const auto prefix = block_prefix_sum(sum, totals);
    u32 next = before + prefix.before;
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (first + i < buckets) survey.starts()[first + i] = next;
      next += count[i];
    }
    before += prefix.total;
    __syncthreads();
  }
}

ON_DEMAND
__global__ void __launch_bounds__(THREADS, 3)
csr2csc_survey(Transposition t, SparseArrays source, Buckets buckets) {
  __shared__ SliceSort::Storage slices;
  __shared__ u32 marks[WARPS][WARP];
  __shared__ WarpTotals<u32, THREADS> totals;
  __shared__ bool was_refused, is_last;
  const Survey survey = Survey::after_probe(buckets);
  if (threadIdx.x == 0) was_refused = __ldcg(&survey.state().refused);
  __syncthreads();
  if (was_refused) return;
  const i64 begin = (i64(blockIdx.x) * WARPS + warp_id()) * SPAN;
  if (begin < t.entries) {
    const SpanSurvey span{t, source, survey, u32(begin), int(min(t.entries - begin, i64(SPAN)))};
    const bool goes_on = span.sort_slices({slices, survey.zone_bits()});
    if (goes_on && t.is_compressed) span.mark_rows(marks[warp_id()]);
    if (!goes_on && lane_id() == 0) set_flag(survey.state().refused);
  }
  if (arrives_last(&survey.state().ticket, gridDim.x, is_last) && !__ldcg(&survey.state().refused))
    place_buckets(survey, totals);
}
