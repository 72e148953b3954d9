// The tiled transpose: sort the tiles, count the pieces of crowded buckets, and finish each piece. See pieces.cuh.
#include "common/pack.cuh"
#include "sparse/pieces.cuh"
#include "sparse/transposition_faults.cuh"

// N is the entries per thread in a full tile or piece.
template <class Value, int N> struct SortStorage {
  union {
    struct {
      DigitCounters counters;
      typename RowExpansion<N>::Marks marks;
    } ranking;
    TileRecord<Value> sorted[PADDED_TILE<N>];
  };
  RowExpansion<N> expansion;
  WarpTotals<u32, THREADS> totals;

  // The counters have been placed. There is a barrier before and after each step.
  DEVICE void stage(const EntryTile& tile, u32 (&ranked)[N], const TileRecord<Value> (&record)[N]) {
    __syncthreads();
    tile.for_each_item<N>([&](int i) { ranked[i] = padded(ranking.counters.slot(ranked[i])); });
    __syncthreads();
    tile.for_each_item<N>([&](int i) { sorted[ranked[i]] = record[i]; });
    __syncthreads();
  }
};

template <class Value, int N> struct TileSort {
  const Transposition& t;
  const SparseArrays& source;
  const Tiling& tiling;
  SortStorage<Value, N>& shared;

  // A row out of range becomes the first such, which fits the key. Pointers take three barriers.
  DEVICE void find_rows(const EntryTile& tile, u32 (&row)[N]) const {
    if (!t.is_compressed) {
      t.rows_of(source).load(tile, row);
      UNROLL for (int i = 0; i < N; i++) row[i] = min(row[i] - t.base, u32(t.rows)) + t.base;
      return;
    }
    const auto pointers = t.pointers_of<int>(source);
    shared.expansion.clear(pointers, t.rows, tile, 0, tile.begin + tile.count, shared.ranking.marks);
    __syncthreads();
    shared.expansion.mark(pointers, tile, 0, shared.ranking.marks);
    __syncthreads();
    shared.expansion.spread(tile, shared.ranking.marks, row);
    __syncthreads();
    shared.expansion.join(row, t.base);
  }

  // Without values to read, the entries are numbered.
  DEVICE void load_values(const EntryTile& tile, TileRecord<Value> (&record)[N]) const {
    if constexpr (!is_same<Value, Nothing>) {
      Value value[N];
      if (source.values) tile.load(static_cast<const Value*>(source.values), value);
      else UNROLL for (int i = 0; i < N; i++) value[i] = tile.entry(i);
      UNROLL for (int i = 0; i < N; i++) record[i].set(value[i]);
    }
  }

  DEVICE void write_starts(PackedCounts starts, int count) const {
    UNROLL for (int d = 0; d < OWNED; d++) {
      const u32 bucket = threadIdx.x * OWNED + d;
      if (bucket < tiling.buckets) tiling.starts_of(bucket)[blockIdx.x] = starts[d];
    }
    if (threadIdx.x == 0) tiling.starts_of(tiling.buckets)[blockIdx.x] = count;
  }

  // A ragged tile is padded with the last column, which sorts behind all others and is never written.
  DEVICE void sort(const EntryTile& tile) const {
    u32 column[N], row[N] = {}, ranked[N] = {};
    TileRecord<Value> record[N];
    DigitCounters& counters = shared.ranking.counters;
    t.columns_of(source).load(tile, column, u32(t.columns - 1) + t.base);
    counters.clear(tiling.bucket_bits);
    find_rows(tile, row);
    UNROLL for (int i = 0; i < N; i++) {
      column[i] = t.checked(column[i]);
      record[i].key = row[i] << tiling.bits | tiling.digit(column[i]);
    }
    counters.rank(tile, tiling.bucket_bits, ranked, [&](int i) { return column[i] >> tiling.bits; });
    load_values(tile, record);
    __syncthreads();
    write_starts(counters.place(tiling.bucket_bits, shared.totals).starts, tile.count);
    shared.stage(tile, ranked, record);
    TileRecord<Value>* records = static_cast<TileRecord<Value>*>(tiling.records) + tile.begin;
    _Pragma("unroll 4") for (int slot = threadIdx.x; slot < tile.count; slot += THREADS)
      records[slot] = shared.sorted[padded(slot)];
  }
};

// It also clears what the next launch adds to. Blocks past the last tile pad the runs' starts.
template <class Value, int N>
__global__ void __launch_bounds__(THREADS, TILED_RESIDENT)
csr2csc_sort_tiles(Transposition t, SparseArrays source, Tiling tiling) {
  __shared__ SortStorage<Value, N> shared;
  const TileSort<Value, N> block{t, source, tiling, shared};
  if (blockIdx.x == 0 && threadIdx.x == 0) *tiling.is_invalid = 0;
  if (blockIdx.x < tiling.helpers / GROUP && threadIdx.x < owners(tiling.bits)) tiling.counts_of_group(blockIdx.x) = {};
  const int begin = blockIdx.x * tiling.tile_length, count = min(int(t.entries) - begin, tiling.tile_length);
  if (count > 0) block.sort(EntryTile(begin, count).trimmed());
  else block.write_starts({0}, 0);
}

// The bucket that has a place of the result, in two rounds of 32 probes. The whole block calls it.
DEVICE u32 bucket_at(const Tiling& tiling, u32 place, WarpTotals<u32, THREADS> (&totals)[2]) {
  constexpr int LANES = THREADS / WARP, WORDS = PACK_SIZE<u32>;
  static_assert(RUN_PACK == 2 * WORDS && RADIX <= WARP * WARP);
  u32 found = 0;
  UNROLL for (int round = 0; round < 2; round++) {
    const u32 wide = ceil_div(tiling.buckets, u32(WARP)), step = round ? 1 : wide, probe = threadIdx.x / LANES;
    const u32 bucket = found + probe * step;
    const bool is_probed = bucket < tiling.buckets && (!round || probe < wide);
    u32 start = 0;
    _Pragma("unroll 4")
    for (u32 tile = threadIdx.x % LANES * RUN_PACK; is_probed && tile < tiling.pitch; tile += LANES * RUN_PACK) {
      const auto pairs = load_pack<WORDS, true>(reinterpret_cast<const u32*>(tiling.starts_of(bucket) + tile));
      const u32 sums = pairs.of[0] + pairs.of[1] + pairs.of[2] + pairs.of[3];  // four tiles' starts fit 16 bits
      start += u16(sums) + (sums >> 16);
    }
    __syncwarp();
    start = warp_reduce(start, Plus{}, LANES);
    found += (block_reduce(u32(is_probed && start <= place), totals[round]) / LANES - 1) * step;
  }
  return found;
}

template <int N> DEVICE void add_counts(const Tiling& tiling, const Piece<N>& piece, const Digits<u32>& counts) {
  u64 packed = 0;
  UNROLL for (int d = 0; d < OWNED; d++) packed |= u64(counts.of[d]) << 16 * d;
  const u32 helper = piece.first_helper + piece.number, group = helper / GROUP;
  (piece.is_last() ? tiling.last_counts(piece.first_helper) : tiling.full_counts(helper)) = packed;
  if (group * GROUP < piece.first_helper || (group + 1) * GROUP > piece.first_helper + piece.full_pieces) return;
  UNROLL for (int d = 0; d < OWNED; d++)
    if (counts.of[d]) atomicAdd(&tiling.counts_of_group(group).of[d], counts.of[d]);
}

// Finds each helper's bucket, and counts the digits of crowded buckets' pieces. Mostly there are none, so it checks the
// operand too, for which it may have further blocks.
template <int N>
__global__ void __launch_bounds__(THREADS, 4)
csr2csc_count_pieces(Transposition t, SparseArrays source, Tiling tiling) {
  __shared__ typename RowExpansion<N>::Marks marks;
  __shared__ RowExpansion<N> expansion;
  __shared__ Digits<u32> counts[THREADS];
  __shared__ WarpTotals<u64, THREADS> totals;
  __shared__ WarpTotals<u32, THREADS> probes[2];
  const u32 helper = blockIdx.x - tiling.buckets;
  const bool is_helper = helper < tiling.helpers;
  if (!is_helper && t.marks_faults) {
    const u32 checker = blockIdx.x < tiling.buckets ? blockIdx.x : blockIdx.x - tiling.helpers;
    const FaultSearch search{t, source, checker * THREADS + threadIdx.x, (gridDim.x - tiling.helpers) * THREADS};
    if (search.in_columns() | search.in_rows()) *tiling.is_invalid = 1;
    __syncwarp();
  }
  if (blockIdx.x >= tiling.buckets + tiling.helpers) return;
  const u32 bucket = is_helper ? bucket_at(tiling, helper * Piece<N>::CAPACITY, probes) : blockIdx.x;
  const Piece<N> piece(tiling, bucket, totals, marks);
  const bool is_needed = is_helper ? !piece.is_last() : piece.full_pieces > 0;
  if (is_helper && threadIdx.x == 0) tiling.helped[helper] = is_needed ? bucket : NO_BUCKET;
  if (!is_needed) return;
  const EntryTile tile = EntryTile(0, piece.count).trimmed();
  u32 item[N] = {};  // its place, and then its key
  counts[threadIdx.x] = {};
  piece.find_records(tile, expansion, marks, item);
  UNROLL for (int i = 0; i < N; i++)
    if (i < tile.mine) item[i] = static_cast<const u32*>(tiling.records)[item[i] * tiling.record_words];
  UNROLL for (int i = 0; i < N; i++)
    if (i < tile.mine) atomicAdd(reinterpret_cast<u32*>(counts) + tiling.digit(item[i]), 1u);
  __syncthreads();
  if (threadIdx.x < owners(tiling.bits)) add_counts(tiling, piece, counts[threadIdx.x]);
}

template <class Value, int N> struct PieceSort {
  struct Storage : SortStorage<Value, N> {
    Digits<u32> displacements[THREADS];  // from a digit's slot in the sorted piece to its place in the result
    WarpTotals<u64, THREADS> run_totals;
    WarpTotals<u32, THREADS> bucket_totals;
  };

  const Transposition& t;
  const SparseArrays& out;
  const Tiling& tiling;
  Storage& shared;
  u32 bucket;

  // Adds the counts of those helpers, by whole groups where it can.
  DEVICE void add_helpers(Digits<u32>& sum, u32 first, u32 end) const {
    const u32 low = min(ceil_div(first, u32(GROUP)) * GROUP, end), high = max(end / GROUP * GROUP, low);
    _Pragma("unroll 4") for (u32 i = first; i < end - (high - low); i++)
      sum.add(PackedCounts{tiling.full_counts(i < low ? i : i + (high - low))}.plus(0u));
    _Pragma("unroll 4") for (u32 group = low / GROUP; group < high / GROUP; group++)
      sum.add(tiling.counts_of_group(group));
  }

  // Leaves in the displacements where this piece's first entry of each digit goes. It has one barrier inside.
  DEVICE void place_in_crowded(const Piece<N>& piece) const {
    Digits<u32> earlier{}, total{}, starts;
    if (threadIdx.x < owners(tiling.bits)) {
      total = PackedCounts{tiling.last_counts(piece.first_helper)}.plus(0u);
      add_helpers(earlier, piece.first_helper, piece.first_helper + piece.number);
      add_helpers(total, piece.first_helper + piece.number, piece.first_helper + piece.full_pieces);
      total.add(earlier);
    }
    __syncwarp();
    u32 next = piece.bucket_start + block_prefix_sum(total.sum(), shared.bucket_totals).before;
    UNROLL for (int d = 0; d < OWNED; d++) {
      starts.of[d] = next;
      next += total.of[d];
    }
    if (piece.is_last()) write_pointers(t, out, t.columns, bucket, tiling.bits, threadIdx.x, starts);
    starts.add(earlier);
    shared.displacements[threadIdx.x] = starts;
  }

  template <class Row> DEVICE void write(const Piece<N>& piece) const {
    const u32* displacements = reinterpret_cast<const u32*>(shared.displacements);
    _Pragma("unroll 4") for (int slot = threadIdx.x; slot < piece.count; slot += THREADS) {
      const TileRecord<Value> record = shared.sorted[padded(slot)];
      const u32 to = slot + (piece.full_pieces ? displacements[tiling.digit(record.key)] : piece.bucket_start);
      reinterpret_cast<Row*>(out.second)[to] = record.key >> tiling.bits;
      if constexpr (!is_same<Value, Nothing>) static_cast<Value*>(out.values)[to] = record.value();
    }
  }

  // The padding has the last digit, so it sorts behind all else and is never written.
  DEVICE void sort() const {
    DigitCounters& counters = shared.ranking.counters;
    const Piece<N> piece(tiling, bucket, shared.run_totals, shared.ranking.marks);
    const bool is_crowded = piece.full_pieces > 0;
    if (is_crowded) place_in_crowded(piece);
    const EntryTile tile = EntryTile(0, piece.count).trimmed();
    u32 item[N] = {};  // its place, and then its rank
    TileRecord<Value> record[N];
    counters.clear(tiling.bits);
    piece.find_records(tile, shared.expansion, shared.ranking.marks, item);
    UNROLL for (int i = 0; i < N; i++) record[i] = {~0u};
    tile.for_each_item<N>([&](int i) {
      if (i < tile.mine) record[i] = static_cast<const TileRecord<Value>*>(tiling.records)[item[i]];
    });
    counters.rank(tile, tiling.bits, item, [&](int i) { return tiling.digit(record[i].key); });
    __syncthreads();
    const PackedCounts starts = counters.place(tiling.bits, shared.totals).starts;
    if (is_crowded) shared.displacements[threadIdx.x].subtract(starts.plus(0u));
    else write_pointers(t, out, t.columns, bucket, tiling.bits, threadIdx.x, starts.plus(piece.bucket_start));
    shared.stage(tile, item, record);
    if (t.out_row_bytes == 4) write<u32>(piece);
    else write<u64>(piece);
  }
};

template <class Value, int N>
__global__ void __launch_bounds__(THREADS, TILED_RESIDENT)
csr2csc_sort_pieces(Transposition t, SparseArrays out, Tiling tiling) {
  __shared__ typename PieceSort<Value, N>::Storage shared;
  const u32 bucket = blockIdx.x < tiling.buckets ? blockIdx.x : tiling.helped[blockIdx.x - tiling.buckets];
  if (bucket == NO_BUCKET) return;
  const bool is_first = blockIdx.x == 0 && threadIdx.x == 0;  // which writes the first pointer
  const bool marks = is_first && *tiling.is_invalid;
  PieceSort<Value, N>{t, out, tiling, shared, bucket}.sort();
  if (is_first) t.write_pointer(out, t.columns, t.entries);
  if (marks) mark_invalid(t, out.first);
}
