// CSR to CSC as a stable sort by column, a digit per pass: count, scan, scatter. See segments.cuh.
// A block counts a segment that lies within its stripe by itself; the first two kernels serve those that span stripes.
#include "sparse/segments.cuh"

template <class Offset>
__global__ void __launch_bounds__(THREADS)
csr2csc_count(Transposition t, Pass pass, SparseArrays source, PassArrays arrays) {
  constexpr int COUNTER_BITS = 13, LANE_BITS = 5;
  __shared__ u32 counters[1 << COUNTER_BITS];
  if (arrays.is_idle()) return;
  const Segments<Offset> segments(t, pass, arrays);
  const StripeCounts<Unsigned<Offset>> counts(pass, arrays);
  const Piece<Offset> first = segments.piece(segments.at(segments.stripe_begin()));
  const Piece<Offset> last = segments.piece(segments.at(segments.stripe_end() - 1));
  const int copy_bits = min(COUNTER_BITS - pass.bits, LANE_BITS);
  const bool is_owner = threadIdx.x < owners(pass.bits);
  if (!first.is_first() && first.last_stripe == blockIdx.x) {
    auto closing = count_digits(t, pass, source, first, counters, copy_bits);
    if (is_owner) counts.closing(blockIdx.x) = closing;
    __syncthreads();
  }
  Digits<Unsigned<Offset>> open{};
  if (last.last_stripe > blockIdx.x) open = count_digits(t, pass, source, last, counters, copy_bits);
  if (is_owner) counts.open(blockIdx.x) = open;
}

// Replaces each row of counts with the sum of those before it. A block takes 32 digits, and each warp a run of stripes.
template <class Offset>
__global__ void __launch_bounds__(SCAN_THREADS) csr2csc_scan(PassArrays arrays, int stripes, int digits) {
  using Count = Unsigned<Offset>;
  constexpr int RUNS = SCAN_THREADS / WARP, BATCH = 8;
  __shared__ Count run_sums[RUNS][WARP];
  if (arrays.is_idle()) return;
  const int digit = blockIdx.x * WARP + lane_id(), length = ceil_div(stripes, RUNS), begin = warp_id() * length;
  const int end = digit < digits ? min(begin + length, stripes) : 0;
  Count *counts = static_cast<Count*>(arrays.counts) + digit, sum = 0;
  _Pragma("unroll 8") for (int stripe = begin; stripe < end; stripe++) sum += counts[stripe * digits];
  run_sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  sum = 0;
  for (int run = 0; run < warp_id(); run++) sum += run_sums[run][lane_id()];
  ROLLED for (int batch = begin; batch < end; batch += BATCH) {
    Count count[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) count[i] = batch + i < end ? counts[(batch + i) * digits] : 0;
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (batch + i < end) counts[(batch + i) * digits] = sum;
      sum += count[i];
    }
  }
}

// N is the entries per thread in a full tile.
template <class Value, class Offset, int N> struct Scatter {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;
  static constexpr int TILE = THREADS * N;
  using Place = Unsigned<Offset>;
  using Expansion = RowExpansion<N>;

  struct Storage {
    union {
      u32 histogram[RADIX];
      struct {
        DigitCounters counters;
        typename Expansion::Marks marks;
      } ranking;
      struct {
        Value values[TILE];
        u32 rows[TILE], keys[TILE];
      } sorted;
    };
    Digits<Place> displacements[THREADS];  // from a digit's slot in the sorted tile to its place in the output
    WarpTotals<u32, THREADS> totals;
    WarpTotals<Place, THREADS> segment_totals;
    Expansion expansion;
  };

  const Transposition& t;
  const Pass& pass;
  const SparseArrays &source, &out;
  const PassArrays& arrays;
  Storage& shared;

  DEVICE u32 digit(u32 key) const { return key >> pass.shift; }

  DEVICE void write_starts(int segment, int owner, const Digits<Place>& starts) const {
    write_pointers(t, out, pass.new_segments, segment, pass.bits, owner, starts);
  }

  // Where this stripe's first entry of each digit goes.
  DEVICE Digits<Place> place_piece(int segment, const Piece<Offset>& piece) const {
    Digits<Place> earlier{}, total{};
    __syncthreads();
    if (piece.is_whole()) {
      total = count_digits(t, pass, source, piece, shared.histogram, 0);
    } else if (threadIdx.x < owners(pass.bits)) {
      const StripeCounts<Place> counts(pass, arrays);
      counts.add_open(earlier, piece.first_stripe, blockIdx.x);
      total = earlier;
      counts.add_open(total, blockIdx.x, piece.last_stripe);
      total.add(counts.closing(piece.last_stripe));
    }
    Place next = piece.segment_begin + block_prefix_sum(total.sum(), shared.segment_totals).before;
    UNROLL for (int d = 0; d < OWNED; d++) {
      earlier.of[d] += next;
      next += total.of[d];
    }
    if (piece.is_first()) write_starts(segment, threadIdx.x, earlier);
    return earlier;
  }

  // Ranks each entry among those of its digit in its warp's run.
  DEVICE void rank_in_warp(const EntryTile& tile, u32 (&key)[N], u32 (&slot)[N]) const {
    shared.ranking.counters.clear(pass.bits);
    UNROLL for (int i = 0; i < N; i++) key[i] = t.checked(key[i]);
    tile.for_each_item<N>([&](int i) { slot[i] = shared.ranking.counters.rank(digit(key[i]), pass.bits); });
  }

  DEVICE void add_starts(const EntryTile& tile, const u32 (&key)[N], u32 (&slot)[N]) const {
    tile.for_each_item<N>([&](int i) { slot[i] += shared.ranking.counters.start(digit(key[i])); });
  }

  // Marks where rows start, in a first pass over row pointers. It has one barrier inside.
  DEVICE void mark_rows(const EntryTile& tile, int number, Offset end) const {
    const auto pointers = t.pointers_of<Offset>(source);
    shared.expansion.clear(pointers, t.rows, tile, number, end, shared.ranking.marks);
    __syncthreads();
    shared.expansion.mark(pointers, tile, number, shared.ranking.marks);
  }

  // Moves the displacements on from the previous tile, where each digit's entries stopped at `ends`. A tile that is a
  // whole segment has just counted it, and writes the starts itself.
  DEVICE void place_digits(const EntryTile& tile, int segment, bool is_segment, PackedCounts& ends) const {
    const auto [starts, counts] = shared.ranking.counters.place(pass.bits, shared.totals);
    if (threadIdx.x >= owners(pass.bits)) return;
    Digits<Place> displacements = shared.displacements[threadIdx.x];
    if (is_segment) {
      displacements = starts.plus(Place(tile.begin));
      write_starts(segment, threadIdx.x, displacements);
    }
    UNROLL for (int d = 0; d < OWNED; d++) displacements.of[d] += Place(ends[d]) - starts[d];
    shared.displacements[threadIdx.x] = displacements;
    ends = {starts.bits + counts.bits};
  }

  // Without values to read, the entries are numbered.
  DEVICE void load_values(const EntryTile& tile, Value (&value)[N]) const {
    if constexpr (HAS_VALUES) {
      if (source.values) tile.load(static_cast<const Value*>(source.values), value);
      else UNROLL for (int i = 0; i < N; i++) value[i] = tile.entry<Value>(i);
    }
  }

  template <class T>
  DEVICE void stage(const EntryTile& tile, const u32 (&slot)[N], const T (&item)[N], T* sorted) const {
    tile.for_each_item<N>([&](int i) { sorted[slot[i]] = item[i]; });
  }

  template <class Key, class Row> DEVICE void write_entry(Place to, u32 key, u32 row, Value value) const {
    if constexpr (!is_same<Key, Nothing>) static_cast<Key*>(arrays.new_keys)[to] = key & (1u << pass.shift) - 1;
    if constexpr (HAS_VALUES) static_cast<Value*>(out.values)[to] = value;
    reinterpret_cast<Row*>(out.second)[to] = row;
  }

  // Entries of one digit are neighbours in the sorted tile and in the output, so the stores coalesce.
  struct SortedTile {
    const EntryTile& tile;

    template <class Key, class Row> DEVICE void write(const Scatter& block) const {
      const auto& sorted = block.shared.sorted;
      const Place* displacements = reinterpret_cast<const Place*>(block.shared.displacements);
      tile.for_each_item<N>([&](int i) {
        const int slot = i * THREADS + threadIdx.x;
        const u32 key = sorted.keys[slot], row = sorted.rows[slot];
        const Value value = sorted.values[slot];
        const Place to = displacements[block.digit(key)] + slot;
        if (slot < tile.count) block.template write_entry<Key, Row>(to, key, row, value);
      });
    }
  };

  // The entries of a short segment go from registers straight to their places, which lie within a few lines.
  struct RankedTile {
    const EntryTile& tile;
    const u32 (&key)[N], (&slot)[N], (&row)[N];
    const Value (&value)[N];

    template <class Key, class Row> DEVICE void write(const Scatter& block) const {
      tile.for_each_item<N>([&](int i) {
        if (i < tile.mine) block.template write_entry<Key, Row>(Place(tile.begin) + slot[i], key[i], row[i], value[i]);
      });
    }
  };

  // Only the last pass, which leaves no keys, may write rows of 8 bytes.
  template <class Entries> DEVICE void write(const Entries& entries) const {
    if (pass.new_key_bytes == 2) entries.template write<u16, u32>(*this);
    else if (pass.new_key_bytes == 4) entries.template write<u32, u32>(*this);
    else if (t.out_row_bytes == 4) entries.template write<Nothing, u32>(*this);
    else entries.template write<Nothing, u64>(*this);
  }

  // Finds each entry's slot in the sorted tile, and its row. `number` counts the piece's tiles, which stop at `end`.
  template <class PlaceDigits>
  DEVICE void rank_tile(const EntryTile& tile, int number, Offset end, u32 (&key)[N], u32 (&slot)[N], u32 (&row)[N],
                        PlaceDigits place) const {
    if (t.is_compressed) mark_rows(tile, number, end);
    rank_in_warp(tile, key, slot);
    __syncthreads();
    place();
    if (t.is_compressed) shared.expansion.spread(tile, shared.ranking.marks, row);
    else t.rows_of(source).load(tile, row);
    __syncthreads();
    add_starts(tile, key, slot);
    if (t.is_compressed) shared.expansion.join(row, t.base);
  }

  // The values are loaded once the keys have left their registers, which makes room for a third block.
  DEVICE void stage_tile(const EntryTile& tile, const u32 (&key)[N], const u32 (&slot)[N], const u32 (&row)[N]) const {
    stage(tile, slot, key, shared.sorted.keys);
    Value value[N];
    load_values(tile, value);
    stage(tile, slot, row, shared.sorted.rows);
    if constexpr (HAS_VALUES) stage(tile, slot, value, shared.sorted.values);
  }

  // The whole block calls it. Its storage needs a barrier afterwards.
  DEVICE void scatter_piece(int segment, const Piece<Offset>& piece) const {
    const bool is_segment = piece.is_whole() && piece.end - piece.begin <= TILE;
    PackedCounts ends{0};
    if (!is_segment) shared.displacements[threadIdx.x] = place_piece(segment, piece);
    Offset begin = piece.begin;
    for (int number = 0; begin < piece.end; number++) {
      const EntryTile tile(begin, min(piece.end - begin, Offset(TILE)));
      u32 key[N], slot[N] = {}, row[N] = {};
      load_keys(t, source, tile, key);
      __syncthreads();
      rank_tile(tile, number, piece.end, key, slot, row, [&] { place_digits(tile, segment, is_segment, ends); });
      __syncthreads();
      stage_tile(tile, key, slot, row);
      __syncthreads();
      write(SortedTile{tile});
      begin += tile.count;
    }
  }

  // A warp sorts a short segment by itself, with no barrier and no counters but its own.
  DEVICE void scatter_alone(int segment, const Piece<Offset>& piece) const {
    const EntryTile tile(piece.begin, piece.end - piece.begin, 1);
    u32 key[N], slot[N] = {}, row[N];
    load_keys(t, source, tile, key);
    __syncwarp();
    rank_in_warp(tile, key, slot);
    shared.ranking.counters.place_alone(pass.bits, [&](int owner, PackedCounts starts) {
      write_starts(segment, owner, starts.plus(Place(piece.begin)));
    });
    add_starts(tile, key, slot);
    Value value[N];
    t.rows_of(source).load(tile, row);
    load_values(tile, value);
    write(RankedTile{tile, key, slot, row, value});
  }
};

// The block takes its stripe's segments in groups, one for each warp: first the short ones, then the others in turn.
template <class Value, class Offset, int N>
__global__ void __launch_bounds__(THREADS, RESIDENT)
csr2csc_scatter(Transposition t, Pass pass, SparseArrays source, SparseArrays out, PassArrays arrays) {
  using Block = Scatter<Value, Offset, N>;
  __shared__ typename Block::Storage shared;
  if (arrays.is_idle()) return;
  const Block block{t, pass, source, out, arrays, shared};
  const Segments<Offset> segments(t, pass, arrays);
  if (blockIdx.x == 0 && threadIdx.x == 0) t.write_pointer(out, pass.new_segments, t.entries);

  for (int group = segments.at(segments.stripe_begin()); group < pass.segments; group += WARPS) {
    const bool exists = lane_id() < min(WARPS, pass.segments - group);
    const Piece<Offset> piece = segments.piece(exists ? group + lane_id() : group);
    if (__shfl_sync(ALL_LANES, piece.first_stripe, 0) > blockIdx.x) return;
    const bool is_ours_alone = piece.is_first() && piece.is_whole();
    const bool is_short = !t.is_compressed && is_ours_alone && piece.end - piece.begin <= WARP * N;
    const u32 short_ones = __ballot_sync(ALL_LANES, exists && is_short);
    const u32 others = __ballot_sync(ALL_LANES, exists && !is_short && piece.begin < piece.end);
    if (short_ones >> warp_id() & 1) block.scatter_alone(group + warp_id(), segments.piece(group + warp_id()));
    for (u32 left = others; left; left &= left - 1) {
      const int segment = group + __ffs(left) - 1;
      block.scatter_piece(segment, segments.piece(segment));
    }
    if (others) __syncthreads();
  }
}
