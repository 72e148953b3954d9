// The one-pass route's gather: a block sorts the entries of a bucket, and writes them. See buckets.cuh.
#include "common/pack.cuh"
#include "sparse/buckets.cuh"
#include "sparse/ranking.cuh"

static_assert(MOST_PARCELS == THREADS);

constexpr int PACK = PACK_SIZE<u32>;

// Where a parcel's entries come from.
struct alignas(8) Origin {
  u32 displacement;    // from an entry's slot in the tile to its record, modulo 2^32
  u32 slice_and_zone;  // the slice's first place, whose low byte is free for the zone
};

// The parcels of 32 entries. An entry's parcel, counted from 1, is `before` plus the marks up to its own.
struct alignas(8) ParcelMarks { u32 before, marks; };

// N is the entries per thread in a full bucket.
template <class Value, int N> struct Gather {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;
  static constexpr int MARKS = (N * THREADS + PADDING) / WARP + 1;

  struct Storage {
    union {
      struct {
        DigitCounters counters;
        alignas(PACK_BYTES) u32 first_records[MOST_PARCELS], weights[MOST_PARCELS];  // in the order of their arrival
        Origin origins[MOST_PARCELS + 2];  // in order, from 1 on, with the padding's last
        ParcelMarks marks[MARKS];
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

  DEVICE u32 weight_before(u32 first_record, int parcels) const {
    u32 earlier = 0;
    ROLLED for (int batch = 0; batch < parcels; batch += 2 * PACK) {
      UNROLL for (int first = batch; first < batch + 2 * PACK; first += PACK) {
        const auto others = load_pack<PACK, true>(shared.ranking.first_records + first);
        const auto weights = load_pack<PACK, true>(shared.ranking.weights + first);
        UNROLL for (int i = 0; i < PACK; i++) earlier += others.of[i] < first_record ? weights.of[i] : 0;
      }
    }
    return earlier;
  }

  // The parcel is the `number`th, and fills the tile from `slot` on.
  DEVICE void mark_parcel(u32 number, u32 slot, u32 count, Origin origin) const {
    shared.ranking.origins[number] = origin;
    atomicOr(&shared.ranking.marks[slot / WARP].marks, 1u << slot % WARP);
    ROLLED for (u32 word = slot / WARP + 1; word <= (slot + count) / WARP; word++)
      shared.ranking.marks[word].before = number;
  }

  // Lays the parcels out in their stored order, so the order of the survey's atomics leaves no trace.
  DEVICE void order_parcels(Parcel parcel, int parcels, int count) const {
    if (threadIdx.x == THREADS - 1)
      mark_parcel(parcels + 1, count, PADDING, {survey.first_padding(t) - count, QUAD - 1});
    if (threadIdx.x >= parcels) return;
    const u32 before = weight_before(parcel.first_record, parcels), slot = u16(before);
    const Origin origin{parcel.first_record - slot, parcel.first_record / SLICE * SLICE + parcel.zone};
    mark_parcel((before >> 16) + 1, slot, parcel.count, origin);
  }

  // Without values to read, the entries are numbered. The padding has the last digit, so it sorts behind all else and
  // is never written.
  DEVICE void load_entries(const EntryTile& tile, u32 (&digit)[N], u32 (&place)[N], Value (&value)[N]) const {
    const ParcelMarks* marks = shared.ranking.marks + tile.first / WARP;
    tile.for_each_item<N>([&](int i) {
      const ParcelMarks own = marks[i];
      const Origin origin = shared.ranking.origins[own.before + __popc(own.marks << WARP - 1 - lane_id())];
      digit[i] = __ldg(survey.records() + (origin.displacement + tile.entry(i)));
      place[i] = origin.slice_and_zone;
    });
    UNROLL for (int i = 0; i < N; i++) {  // unused items too: a second check for the end would make the kernel spill
      const u32 record = digit[i];
      digit[i] = __byte_perm(record, place[i], 0x2241) & (1u << survey.bits()) - 1;  // zone, column's low byte
      place[i] = __byte_perm(record, place[i], 0x7650);  // the record's place replaces the zone
    }
    if constexpr (HAS_VALUES) {
      const Value* values = static_cast<const Value*>(source.values);
      if (values) tile.for_each_item<N>([&](int i) { value[i] = __ldg(values + place[i]); });
      else UNROLL for (int i = 0; i < N; i++) value[i] = place[i];
    }
  }

  // Replaces each digit with its rank.
  DEVICE void rank_in_warp(const EntryTile& tile, u32 (&item)[N]) const {
    auto digit = [&](int i) { return item[i]; };
    constexpr int NARROW = 5;  // the bits of a bucket of long columns, which has many parcels and no ballot to spare
    if (survey.bits() <= NARROW) shared.ranking.counters.template rank<NARROW>(tile, NARROW, item, digit);
    else shared.ranking.counters.rank(tile, survey.bits(), item, digit);
  }

  // Replaces each place with its row.
  DEVICE void load_rows(const EntryTile& tile, u32 (&item)[N]) const {
    if (!t.is_compressed) return tile.for_each_item<N>([&](int i) { item[i] = t.rows_of(source).at(item[i]); });
    const bool has_lists = survey.state().has_lists;
    UNROLL for (int first = 0; first < N; first += PACK) {  // as many loads in flight as there are registers for
      if (first >= tile.items) break;
      u32 row[PACK];
      UNROLL for (int i = 0; i < PACK; i++) row[i] = survey.row_marks()[item[first + i] / WARP].row_of(item[first + i]);
      if (has_lists) UNROLL for (int i = 0; i < PACK; i++)
        if (row[i] & RowMarks::IS_LISTED) row[i] = survey.row_list(item[first + i])[row[i] % SPAN];
      UNROLL for (int i = 0; i < PACK; i++) item[first + i] = row[i];
    }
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
    u32 slot[N] = {}, row[N] = {};  // these start as each entry's digit and place
    Value value[N] = {};
    load_entries(tile, slot, row, value);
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
    const auto [parcels, count] = Survey::unpacked(survey.counts()[bucket]);
    const Parcel parcel = threadIdx.x < parcels ? survey.parcels(bucket)[threadIdx.x] : Parcel{~0u};
    shared.ranking.first_records[threadIdx.x] = parcel.first_record;
    shared.ranking.weights[threadIdx.x] = 1 << 16 | parcel.count;  // one sum then gives a parcel's number and its slot
    if (threadIdx.x < MARKS) shared.ranking.marks[threadIdx.x] = {};
    shared.ranking.counters.clear(survey.bits());
    __syncthreads();
    order_parcels(parcel, parcels, count);
    __syncthreads();
    sort_and_write(count, start);
  }
};

// The grid has a block for each whole bucket, since idle blocks take time too.
template <class Value, int N>
__global__ void __launch_bounds__(THREADS, 3)
csr2csc_gather(Transposition t, SparseArrays source, SparseArrays out, Buckets buckets) {
  using Block = Gather<Value, N>;
  __shared__ typename Block::Storage shared;
  const Survey survey = Survey::after_probe(buckets);
  if (survey.state().refused) return;
  if (blockIdx.x == 0 && threadIdx.x == 0) t.write_pointer(out, t.columns, t.entries);
  ROLLED for (u32 bucket = blockIdx.x; bucket < survey.total(); bucket += gridDim.x) {
    Block{t, source, out, survey, shared, bucket}.transpose_bucket();
    __syncthreads();
  }
}
