// The one-pass route's gather: a block sorts the entries of a bucket, and writes them. See buckets.cuh.
#include "sparse/buckets.cuh"
#include "sparse/ranking.cuh"

static_assert(MOST_VISITS == THREADS);

constexpr int FOUR = 4;
struct alignas(16) FourVisits { Visit of[FOUR]; };

// N is the entries per thread in a full bucket.
template <class Value, int N> struct Gather {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;

  struct Storage {
    union {
      struct {
        u32 places[PADDED_TILE<N>];
        DigitCounters counters;
        alignas(FourVisits) Visit visits[MOST_VISITS];
      } ranking;
      struct {
        Value values[PADDED_TILE<N>];
        u32 rows[PADDED_TILE<N>];
      } sorted;
    };
    WarpTotals<u32, THREADS> totals;
  };

  const Transposition& t;
  const SparseArrays &source, &out;
  const Survey& survey;
  Storage& shared;
  u32 bucket;

  // Lists the places of the bucket's entries in their stored order, so the order of the survey's atomics leaves no
  // trace. Eight lanes share a visit, a word of its mask each.
  DEVICE void list_places(int visits, int count) const {
    const int absent = -count & EntryTile::PAIR * WARP - 1;  // from the last warp's last pair of items
    if (threadIdx.x < absent) shared.ranking.places[padded(count + threadIdx.x)] = 0;
    const u32* masks = survey.masks(bucket)->of;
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
    const u32 last_digit = (1 << survey.bits()) - 1;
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

  DEVICE void sort_and_write(int count, u32 start) const {
    const int bits = survey.bits();
    const EntryTile tile = EntryTile(0, count).trimmed();
    DigitCounters& counters = shared.ranking.counters;
    u32 slot[N] = {}, row[N] = {};  // a slot starts as its entry's digit
    Value value[N] = {};
    load_entries(tile, slot, value);
    counters.rank(tile, bits, slot, [&](int i) { return slot[i]; });
    load_rows(tile, row);
    __syncthreads();
    const PackedCounts starts = counters.place(bits, shared.totals).starts;
    write_pointers(t, out, t.columns, bucket, bits, threadIdx.x, starts.plus(start));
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

  // The storage needs a barrier before it is used again.
  DEVICE void transpose_bucket() const {
    const u32 start = survey.starts()[bucket];
    const auto [visits, count] = Survey::unpacked(survey.counts()[bucket]);
    shared.ranking.visits[threadIdx.x] = threadIdx.x < visits ? survey.visits(bucket)[threadIdx.x] : Visit{~0u};
    shared.ranking.counters.clear(survey.bits());
    __syncthreads();
    list_places(visits, count);
    __syncthreads();
    sort_and_write(count, start);
  }
};

// The grid has a block for each whole bucket, since idle blocks take time too.
template <class Value, int N>
__global__ void __launch_bounds__(THREADS, 3)
csr2csc_gather(Transposition t, SparseArrays source, SparseArrays out, Buckets buckets, char* workspace) {
  using Block = Gather<Value, N>;
  __shared__ typename Block::Storage shared;
  const Survey survey = Survey::after_probe(buckets, workspace);
  if (survey.state().refused) return;
  if (blockIdx.x == 0 && threadIdx.x == 0) t.write_pointer(out, t.columns, t.entries);
  ROLLED for (u32 bucket = blockIdx.x; bucket < survey.total(); bucket += gridDim.x) {
    Block{t, source, out, survey, shared, bucket}.transpose_bucket();
    __syncthreads();
  }
}
