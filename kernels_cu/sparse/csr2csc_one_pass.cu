// A stable transpose that moves each entry once, for patterns whose neighbouring entries have nearby columns.
//
// The columns are cut into buckets, each of which fits a tile, and the entries into slices. The survey leaves a visit
// with each bucket that a slice meets: the slice's number, and a mask of its entries there. A block then gathers a
// bucket's entries in their stored order, sorts them and writes them side by side. If the survey finds the pattern too
// scattered it refuses, and only then do the radix passes behind it run. Places have 32 bits, unsigned.
#include "common/reduce.cuh"
#include "sparse/ranking.cuh"

constexpr int SLICE_WORDS = SLICE / WARP, SPAN_SLICES = SPAN / SLICE;
constexpr int MOST_BUCKETS = WARP;  // that a slice may always meet
constexpr int MOST_DISTINCT = 26;  // of a warp's lanes; beyond this is "nearly every"
constexpr u32 NO_BUCKET = ~0u;
static_assert(SPAN == WARP * WARP && MOST_VISITS == THREADS && SLICE == 256);

struct alignas(16) SliceMask { u32 of[SLICE_WORDS]; };

// A slice's number above its count of entries in the bucket, so that visits compare as their slices do.
struct Visit {
  u32 bits;

  DEVICE static Visit of(u32 first_entry, u32 count) { return {first_entry + count - 1}; }
  DEVICE u32 first_entry() const { return bits / SLICE * SLICE; }
  DEVICE u32 count() const { return bits % SLICE + 1; }
};

constexpr int FOUR = 4;
struct alignas(16) FourVisits { Visit of[FOUR]; };

// The rows of 32 entries. An entry's row is `first` plus the marks up to its own. In a span with empty rows, `first`
// has IS_LISTED set, and the sum is a place in the span's list of rows.
struct alignas(8) RowMarks {
  static constexpr u32 IS_LISTED = 1u << 31;
  u32 first, marks;
};

// It starts as zeros. The counts of a bucket follow it.
struct SurveyState { u32 refused, crowded_spans, ticket, has_lists; };

struct alignas(8) BucketCounts { u32 visits, entries; };

struct Buckets { BUCKETS_FIELDS; };

// The workspace, by the offsets in `Buckets`.
struct Survey {
  const Buckets& buckets;
  char* workspace;

  template <class T> DEVICE T* at(i64 offset) const { return reinterpret_cast<T*>(workspace + offset); }
  DEVICE SurveyState& state() const { return *at<SurveyState>(0); }
  DEVICE u64* counts() const { return at<u64>(sizeof(SurveyState)); }
  DEVICE u32* starts() const { return at<u32>(buckets.starts); }
  DEVICE Visit* visits(u32 bucket) const { return at<Visit>(buckets.visits) + bucket * MOST_VISITS; }
  DEVICE SliceMask* masks(u32 bucket) const { return at<SliceMask>(buckets.masks) + bucket * MOST_VISITS; }
  DEVICE RowMarks* row_marks() const { return at<RowMarks>(buckets.row_marks); }
  DEVICE u32* row_list(u32 entry) const { return at<u32>(buckets.row_lists) + entry / SPAN * SPAN; }

  DEVICE static BucketCounts unpacked(u64 counts) { return {u32(counts), u32(counts >> 32)}; }
  // Many warps set a flag at once, and would queue for the atomic.
  DEVICE static void set(u32& flag) {
    if (!__ldcg(&flag)) atomicOr(&flag, 1u);
  }
  DEVICE void refuse() const { set(state().refused); }
};

DEVICE u32 warp_minimum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(ALL_LANES, value);
#else
  return ~warp_reduce(~value, Maximum{});
#endif
}

// A visit that a warp has yet to leave. It collects one for each lane, in shared memory.
struct PendingVisit {
  SliceMask mask;
  struct alignas(8) { u32 bucket, first_entry; } place;
};
using PendingVisits = PendingVisit[WARP];

struct VisitCounts { int pending, left; };

// A warp's part in the survey: a span of entries.
struct SpanSurvey {
  const Transposition& t;
  const SparseArrays& source;
  const Survey& survey;
  u32 begin;
  int length;

  // `first` counts from the span's beginning.
  DEVICE void load_slice(int first, u32 (&column)[SLICE_WORDS]) const {
    const IndexReader columns = t.columns_of(source);
    const IndexReader mine{columns.address + i64(begin + first + lane_id()) * columns.step, WARP * columns.step};
    if (first + SLICE <= length) UNROLL for (int i = 0; i < SLICE_WORDS; i++) column[i] = mine.at(i);
    else UNROLL for (int i = 0; i < SLICE_WORDS; i++)
      column[i] = first + i * WARP + lane_id() < length ? mine.at(i) : 0;
  }

  DEVICE void find_buckets(int first, const u32 (&column)[SLICE_WORDS], u32 (&bucket)[SLICE_WORDS]) const {
    UNROLL for (int i = 0; i < SLICE_WORDS; i++) bucket[i] = t.checked(column[i]) >> survey.buckets.bits;
    if (first + SLICE > length) UNROLL for (int i = 0; i < SLICE_WORDS; i++)
      if (first + i * WARP + lane_id() >= length) bucket[i] = NO_BUCKET;
  }

  // The first `count` lanes each leave a visit. One atomic adds to the bucket's entries and claims a place for it.
  DEVICE void leave_visits(const PendingVisits& pending, int count) const {
    __syncwarp();
    if (lane_id() < count) {
      const SliceMask mask = pending[lane_id()].mask;
      const auto [bucket, first_entry] = pending[lane_id()].place;
      u32 entries = 0;
      UNROLL for (int i = 0; i < SLICE_WORDS; i++) entries += __popc(mask.of[i]);
      const BucketCounts before = Survey::unpacked(atomicAdd(survey.counts() + bucket, u64(entries) << 32 | 1));
      if (before.visits < MOST_VISITS && before.entries + entries <= survey.buckets.capacity) {
        survey.visits(bucket)[before.visits] = Visit::of(first_entry, entries);
        survey.masks(bucket)[before.visits] = mask;
      } else {
        survey.refuse();
      }
    }
    __syncwarp();
  }

  // Whether nearly every lane's bucket differs from its neighbour's.
  DEVICE static bool is_interleaved(u32 bucket) {
    return __popc(__ballot_sync(ALL_LANES, bucket != shuffle_xor(bucket, 1))) > MOST_DISTINCT;
  }

  // Whether nearly every lane has a bucket of its own, which gives a scattered pattern away at once.
  DEVICE static bool is_scattered(u32 bucket) {
    const bool is_first = !(lanes_with_same(bucket, DIGIT_BITS) & lanes_below());
    return __popc(__ballot_sync(ALL_LANES, is_first)) > MOST_DISTINCT;
  }

  // Gives whether the slice meets few enough buckets.
  DEVICE bool visit_buckets(u32 first, u32 (&bucket)[SLICE_WORDS], PendingVisits& pending, VisitCounts& visits) const {
    const int limit = visits.left + visits.pending + MOST_BUCKETS;
    u32 least = NO_BUCKET;
    UNROLL for (int i = 0; i < SLICE_WORDS; i++) least = min(least, bucket[i]);
    u32 next = warp_minimum(least);
    ROLLED do {
      SliceMask mask;
      least = NO_BUCKET;
      UNROLL for (int i = 0; i < SLICE_WORDS; i++) {
        mask.of[i] = __ballot_sync(ALL_LANES, bucket[i] == next);
        if (bucket[i] == next) bucket[i] = NO_BUCKET;
        least = min(least, bucket[i]);
      }
      if (lane_id() == 0) {
        pending[visits.pending].mask = mask;
        pending[visits.pending].place = {next, first};
      }
      next = warp_minimum(least);
      if (++visits.pending == WARP) {
        visits = {0, visits.left + WARP};
        if (visits.left >= limit && next != NO_BUCKET) return false;
        leave_visits(pending, WARP);
      }
    } while (next != NO_BUCKET);
    return true;
  }

  // The visits per slice that the span may make, judged by its first slice's. Distant buckets are gathered at times
  // too far apart for L2, so each reads the slice from memory again. Interleaved ones take a sector per entry.
  DEVICE int most_visits(const PendingVisits& pending, int count, bool interleaves) const {
    __syncwarp();
    const bool is_far = pending[count - 1].place.bucket - pending[0].place.bucket > survey.buckets.cached;
    return is_far || interleaves ? survey.buckets.far_visits : survey.buckets.crowded_visits;
  }

  // Gives whether the survey goes on. Past `most_crowded` spans with many visits, the radix passes are quicker.
  DEVICE bool visit_slices(PendingVisits& pending) const {
    u32 column[SLICE_WORDS], bucket[SLICE_WORDS];
    VisitCounts visits{};
    int crowded_visits = 0;
    load_slice(0, column);
    ROLLED for (int first = 0; first < length; first += SLICE) {
      find_buckets(first, column, bucket);
      const bool interleaves = first == 0 && is_interleaved(bucket[0]);
      if (interleaves && is_scattered(bucket[0])) return false;
      if (first + SLICE < length) load_slice(first + SLICE, column);
      if (!visit_buckets(begin + first, bucket, pending, visits)) return false;
      if (first > 0) continue;
      if (visits.left || visits.pending > 2 * survey.buckets.crowded_visits) return false;
      crowded_visits = most_visits(pending, visits.pending, interleaves);
    }
    leave_visits(pending, visits.pending);
    if (visits.left + visits.pending > crowded_visits * SPAN_SLICES && lane_id() == 0)
      if (atomicAdd(&survey.state().crowded_spans, 1u) == survey.buckets.most_crowded) survey.refuse();
    __syncwarp();
    return true;
  }

  // Calls `visit(row, place in the span, number)` for each row in (first, last] that has entries, numbering them from
  // 1, and gives their count. A long run of empty rows is skipped by a search.
  template <class VisitRow> DEVICE u32 for_each_row(u32 first, u32 last, VisitRow visit) const {
    const auto pointers = t.pointers_of<u32>(source);
    u32 count = 0;
    ROLLED for (u32 batch = first + 1; batch <= last;) {
      const u32 row = min(batch + lane_id(), last), start = pointers.unchecked_start(row);
      const bool has_entries = start != pointers.unchecked_start(row + 1);
      const bool starts_here = batch + lane_id() <= last && has_entries && start - begin < SPAN;
      const u32 starting = __ballot_sync(ALL_LANES, starts_here);
      if (starts_here) visit(row, start - begin, count + 1 + __popc(starting & lanes_below()));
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
      if (lane_id() == 0) Survey::set(survey.state().has_lists);
      for_each_row(first, last, [&](u32 row, u32, u32 number) {
        if (number < SPAN) list[number] = row + t.base;
      });
    }
    __syncwarp();
    const u32 mine = marks[lane_id()], before = warp_inclusive_sum(__popc(mine)) - __popc(mine);
    survey.row_marks()[begin / WARP + lane_id()] = {(is_listed ? RowMarks::IS_LISTED : first + t.base) + before, mine};
  }
};

// The block that arrives last sums the buckets' counts into their first outputs.
DEVICE void place_buckets(const Survey& survey, WarpTotals<u32, THREADS>& totals) {
  constexpr int BATCH = 8;
  const u32 buckets = survey.buckets.total;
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
__global__ void __launch_bounds__(THREADS, 4)
csr2csc_survey(Transposition t, SparseArrays source, Buckets buckets, char* workspace) {
  __shared__ PendingVisits pending[WARPS];
  __shared__ u32 marks[WARPS][WARP];
  __shared__ WarpTotals<u32, THREADS> totals;
  __shared__ bool was_refused, is_last;
  const Survey survey{buckets, workspace};
  if (threadIdx.x == 0) was_refused = __ldcg(&survey.state().refused);
  __syncthreads();
  if (was_refused) return;
  const i64 begin = (i64(blockIdx.x) * WARPS + warp_id()) * SPAN;
  if (begin < t.entries) {
    const SpanSurvey span{t, source, survey, u32(begin), int(min(t.entries - begin, i64(SPAN)))};
    const bool goes_on = span.visit_slices(pending[warp_id()]);
    if (goes_on && t.is_compressed) span.mark_rows(marks[warp_id()]);
    if (!goes_on && lane_id() == 0) survey.refuse();
  }
  if (arrives_last(&survey.state().ticket, gridDim.x, is_last) && !__ldcg(&survey.state().refused))
    place_buckets(survey, totals);
}

// N is the entries per thread in a full bucket.
template <class Value, int N> struct Gather {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;
  static constexpr int PADDED_TILE = THREADS * N + THREADS * N / WARP;

  // A gap after every 32 slots keeps regular strides out of each other's banks.
  DEVICE static int padded(int slot) { return slot + (slot >> 5); }

  struct Storage {
    union {
      struct {
        u32 places[PADDED_TILE];
        DigitCounters counters;
        alignas(FourVisits) Visit visits[MOST_VISITS];
      } ranking;
      struct {
        Value values[PADDED_TILE];
        u32 rows[PADDED_TILE];
      } sorted;
    };
    WarpTotals<u32, THREADS> totals;
  };

  const Transposition& t;
  const SparseArrays &source, &out;
  const Survey& survey;
  Storage& shared;

  // Lists the places of the bucket's entries in their stored order, so the order of the survey's atomics leaves no
  // trace. Eight lanes share a visit, a word of its mask each.
  DEVICE void list_places(int visits, int count) const {
    for (int slot = count + threadIdx.x; slot < EntryTile(0, count).items * THREADS; slot += THREADS)
      shared.ranking.places[padded(slot)] = 0;
    const u32* masks = survey.masks(blockIdx.x)->of;
    const int word = lane_id() % SLICE_WORDS;
    ROLLED for (int first = warp_id() * WARP; first < visits * SLICE_WORDS; first += THREADS) {
      const int number = (first + lane_id()) / SLICE_WORDS;
      u32 bits = number < visits ? __ldg(masks + first + lane_id()) : 0;
      const Visit visit = shared.ranking.visits[number];
      u32 earlier = 0;
      ROLLED for (int group = word; group * FOUR < visits; group += SLICE_WORDS) {
        const FourVisits others = reinterpret_cast<const FourVisits*>(shared.ranking.visits)[group];
        UNROLL for (const Visit other : others.of) earlier += other.bits < visit.bits ? other.count() : 0;
      }
      __syncwarp();
      const u32 in_warp = warp_inclusive_sum(__popc(bits));
      const u32 before_visit = __shfl_sync(ALL_LANES, in_warp - __popc(bits), lane_id() - word);
      u32 slot = warp_reduce(earlier, Plus{}, SLICE_WORDS) + in_warp - before_visit;
      const u32 last_entry = visit.first_entry() + word * WARP + WARP - 1;
      ROLLED while (bits) {
        const int skipped = __clz(bits);
        bits &= 0x7FFFFFFFu >> skipped;
        shared.ranking.places[padded(--slot)] = last_entry - skipped;
      }
      __syncwarp();
    }
  }

  DEVICE u32 place_of(const EntryTile& tile, int item) const {
    return shared.ranking.places[padded(tile.first) + item * (WARP + 1)];
  }

  // The lanes past the end of a ragged tile read the first entry, and get the last digit. That sorts behind all
  // others, and is never written. Without values to read, the entries are numbered.
  DEVICE void load_entries(const EntryTile& tile, u32 (&digit)[N], Value (&value)[N]) const {
    const u32 last_digit = (1 << survey.buckets.bits) - 1;
    u32 place[N] = {};
    tile.for_each_item<N>([&](int i) {
      place[i] = place_of(tile, i);
      digit[i] = t.columns_of(source).at(place[i]);
    });
    if constexpr (HAS_VALUES) {
      const Value* values = static_cast<const Value*>(source.values);
      if (values) tile.for_each_item<N>([&](int i) { value[i] = __ldg(values + place[i]); });
      else UNROLL for (int i = 0; i < N; i++) value[i] = place[i];
    }
    UNROLL for (int i = 0; i < N; i++) digit[i] = i < tile.mine ? t.checked(digit[i]) & last_digit : last_digit;
  }

  DEVICE void load_rows(const EntryTile& tile, u32 (&row)[N]) const {
    if (!t.is_compressed)
      return tile.for_each_item<N>([&](int i) { row[i] = t.rows_of(source).at(place_of(tile, i)); });
    UNROLL for (int i = 0; i < N; i++) {
      const u32 place = i < tile.items ? place_of(tile, i) : 0;
      const RowMarks rows = survey.row_marks()[place / WARP];
      row[i] = rows.first + __popc(rows.marks << ~place % WARP);
    }
    if (survey.state().has_lists) tile.for_each_item<N>([&](int i) {
      if (row[i] & RowMarks::IS_LISTED) row[i] = survey.row_list(place_of(tile, i))[row[i] % SPAN];
    });
  }

  // Each warp writes whole lines of the output.
  template <class Row> DEVICE void write_sorted(u32 start, int count) const {
    const int first = threadIdx.x - start % WARP;
    Row* rows = reinterpret_cast<Row*>(out.second) + i64(start) + first;
    Value* values = HAS_VALUES ? static_cast<Value*>(out.values) + i64(start) + first : nullptr;
    UNROLL for (int i = 0; i <= N; i++) {
      if (u32(first + i * THREADS) >= u32(count)) continue;
      const int slot = padded(first) + padded(i * THREADS);
      rows[i * THREADS] = shared.sorted.rows[slot];
      if constexpr (HAS_VALUES) values[i * THREADS] = shared.sorted.values[slot];
    }
  }

  DEVICE void transpose_bucket(int count, u32 start) const {
    const int bits = survey.buckets.bits;
    const EntryTile tile(0, count);
    DigitCounters& counters = shared.ranking.counters;
    u32 slot[N] = {}, row[N] = {};  // a slot starts as its entry's digit
    Value value[N] = {};
    load_entries(tile, slot, value);
    tile.for_each_item<N>([&](int i) { slot[i] = counters.rank(slot[i], bits); });
    load_rows(tile, row);
    __syncthreads();
    const PackedCounts starts = counters.place(bits, shared.totals).starts;
    write_pointers(t, out, t.columns, blockIdx.x, bits, threadIdx.x, starts.plus(start));
    __syncthreads();
    tile.for_each_item<N>([&](int i) { slot[i] = padded(counters.slot(slot[i])); });
    __syncthreads();
    tile.for_each_item<N>([&](int i) {
      shared.sorted.rows[slot[i]] = row[i];
      if constexpr (HAS_VALUES) shared.sorted.values[slot[i]] = value[i];
    });
    __syncthreads();
    if (t.out_row_bytes == 4) write_sorted<u32>(start, count);
    else write_sorted<u64>(start, count);
  }
};

template <class Value, int N>
__global__ void __launch_bounds__(THREADS, 3)
csr2csc_gather(Transposition t, SparseArrays source, SparseArrays out, Buckets buckets, char* workspace) {
  using Block = Gather<Value, N>;
  __shared__ typename Block::Storage shared;
  const Survey survey{buckets, workspace};
  if (survey.state().refused) return;
  const u32 start = survey.starts()[blockIdx.x];
  const auto [visits, count] = Survey::unpacked(survey.counts()[blockIdx.x]);
  if (blockIdx.x == 0 && threadIdx.x == 0) t.write_pointer(out, t.columns, t.entries);
  shared.ranking.visits[threadIdx.x] = threadIdx.x < visits ? survey.visits(blockIdx.x)[threadIdx.x] : Visit{~0u};
  shared.ranking.counters.clear(buckets.bits);
  const Block block{t, source, out, survey, shared};
  __syncthreads();
  block.list_places(visits, count);
  __syncthreads();
  block.transpose_bucket(count, start);
}
