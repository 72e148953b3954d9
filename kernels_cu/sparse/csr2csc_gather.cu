// The one-pass route's gather: a block sorts the entries of a bucket, and writes them. See buckets.cuh.
#include "sparse/buckets.cuh"
#include "sparse/ranking.cuh"

static_assert(MOST_VISITS == THREADS);

constexpr int FOUR = 4;
struct alignas(16) FourWords { u32 of[FOUR]; };

// N is the entries per thread in a full bucket.
template <class Value, int N> struct Gather {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;

  struct Storage {
    union {
      struct {
        u32 places[PADDED_TILE<N>];
        DigitCounters counters;
        alignas(FourWords) u32 first_entries[MOST_VISITS], counts[MOST_VISITS];  // of the visits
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

  // The entries of the visits that come before the one at `first_entry`. `lanes` neighbouring lanes share the sum.
  DEVICE u32 entries_before(u32 first_entry, int visits, int lanes) const {
    u32 earlier = 0;
    ROLLED for (int four = (lane_id() & lanes - 1) * FOUR; four < visits; four += lanes * FOUR) {
      const FourWords others = reinterpret_cast<const FourWords&>(shared.ranking.first_entries[four]);
      const FourWords counts = reinterpret_cast<const FourWords&>(shared.ranking.counts[four]);
      UNROLL for (int i = 0; i < FOUR; i++) earlier += others.of[i] < first_entry ? counts.of[i] : 0;
    }
    __syncwarp();
    return warp_reduce(earlier, Plus{}, lanes);
  }

  // Lists the places of the bucket's entries in their stored order, so the order of the survey's atomics leaves no
  // trace. Up to eight lanes share the words of a visit's mask: as many as lets the block take all visits at once.
  DEVICE void list_places(int visits, int count) const {
    const int absent = -count & EntryTile::PAIR * WARP - 1;  // from the last warp's last pair of items
    if (threadIdx.x < absent) shared.ranking.places[padded(count + threadIdx.x)] = 0;
    const int word_bits = 32 - __clz(max(visits - 1, 0) / (THREADS / SLICE_WORDS)), lanes = SLICE_WORDS >> word_bits;
    if (warp_id() * WARP >= visits * lanes) return;
    const u32 first_word = threadIdx.x << word_bits, number = first_word / SLICE_WORDS;
    const int words = number < visits ? 1 << word_bits : 0;
    const u32* mask = survey.masks(bucket)->of + first_word;
    u32 mine = 0;
    ROLLED for (int i = 0; i < words; i++) mine += __popc(__ldg(mask + i));
    const u32 first_entry = shared.ranking.first_entries[number];
    u32 slot = entries_before(first_entry, visits, lanes);
    const u32 in_warp = warp_inclusive_sum(mine);
    slot += in_warp - __shfl_sync(ALL_LANES, in_warp - mine, lane_id() & -lanes);
    ROLLED for (int i = words - 1; i >= 0; i--) {
      const u32 last_entry = first_entry + (first_word % SLICE_WORDS + i) * WARP + WARP - 1;
      ROLLED for (u32 bits = __ldg(mask + i); bits;) {
        const int skipped = __clz(bits);
        bits &= 0x7FFFFFFFu >> skipped;
        shared.ranking.places[padded(--slot)] = last_entry - skipped;
      }
    }
  }

  DEVICE u32 place_of(const EntryTile& tile, int item) const {
    return shared.ranking.places[padded(tile.first) + item * (WARP + 1)];
  }

  // The lanes past the end of a ragged tile read the first entry. Without values to read, the entries are numbered.
  DEVICE void load_entries(const EntryTile& tile, u32 (&column)[N], Value (&value)[N]) const {
    u32 place[N] = {};
    tile.for_each_item<N>([&](int i) {
      place[i] = place_of(tile, i);
      column[i] = t.columns_of(source).at(place[i]);
    });
    if constexpr (HAS_VALUES) {
      const Value* values = static_cast<const Value*>(source.values);
      if (values) tile.for_each_item<N>([&](int i) { value[i] = __ldg(values + place[i]); });
      else UNROLL for (int i = 0; i < N; i++) value[i] = place[i];
    }
  }

  // Replaces each stored column with its rank. A column out of range lies in the last bucket, and gets the last digit.
  // So do the lanes past the end, which thus sort behind all others and are never written.
  DEVICE void rank_in_warp(const EntryTile& tile, u32 (&item)[N]) const {
    const u32 first_column = bucket << survey.bits(), first_stored = first_column + t.base;
    const u32 last_digit = min(u32(t.columns - 1) - first_column, (1u << survey.bits()) - 1);
    auto digit = [&](int i) { return i < tile.mine ? min(item[i] - first_stored, last_digit) : last_digit; };
    constexpr int NARROW = 5;  // the bits of a bucket of long columns, which has many visits and no ballot to spare
    if (survey.bits() <= NARROW) shared.ranking.counters.template rank<NARROW>(tile, NARROW, item, digit);
    else shared.ranking.counters.rank(tile, survey.bits(), item, digit);
  }

  DEVICE void load_rows(const EntryTile& tile, u32 (&row)[N]) const {
    if (!t.is_compressed)
      return tile.for_each_item<N>([&](int i) { row[i] = t.rows_of(source).at(place_of(tile, i)); });
    UNROLL for (int first = 0; first < N; first += FOUR) {  // as many loads in flight as there are registers for
      if (first >= tile.items) break;
      UNROLL for (int i = first; i < first + FOUR; i++) {
        const u32 place = place_of(tile, i < first + EntryTile::PAIR || i < tile.items ? i : first);
        const RowMarks rows = survey.row_marks()[place / WARP];
        row[i] = rows.first + __popc(rows.marks << ~place % WARP);
      }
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
    u32 slot[N] = {}, row[N] = {};  // a slot starts as its entry's column
    Value value[N] = {};
    load_entries(tile, slot, value);
    rank_in_warp(tile, slot);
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
    const Visit visit = threadIdx.x < visits ? survey.visits(bucket)[threadIdx.x] : Visit{~0u};
    shared.ranking.first_entries[threadIdx.x] = visit.first_entry();
    shared.ranking.counts[threadIdx.x] = visit.count();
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
