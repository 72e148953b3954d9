// CSR to CSC as a stable sort by column, a digit per pass: count, scan, scatter. See segments.cuh.
// A block counts a segment that lies within its stripe by itself; the first two kernels serve those that span stripes.
#include "sparse/segments.cuh"

// `strays`, unless it is null, gets a flag for each stripe: whether a column that it counted is out of range.
template <class Offset>
__global__ void __launch_bounds__(THREADS)
csr2csc_count(Transposition t, Pass pass, SparseArrays source, PassArrays arrays, u32* strays) {
  constexpr int COUNTER_BITS = 13, LANE_BITS = 5;
  __shared__ u32 counters[1 << COUNTER_BITS];
  u32* stray = strays ? strays + blockIdx.x : nullptr;
  if (stray && threadIdx.x == 0) *stray = 0;
  if (arrays.is_idle()) return;
  const Segments<Offset> segments(t, pass, arrays);
  const StripeCounts<Unsigned<Offset>> counts(pass, arrays);
  const Portion<Offset> first = segments.portion(segments.at(segments.stripe_begin()));
  const Portion<Offset> last = segments.portion(segments.at(segments.stripe_end() - 1));
  auto count = [&](const Portion<Offset>& portion) {  // more counters than entries would cost more than they save
    const int counter_bits = min(30 - __clz(u32(portion.end - portion.begin)), COUNTER_BITS);
    return count_digits(t, pass, source, portion, counters, clamp(counter_bits - pass.bits, 0, LANE_BITS), stray);
  };
  const bool is_owner = threadIdx.x < owners(pass.bits);
  if (!first.is_first() && first.last_stripe == blockIdx.x) {
    auto closing = count(first);
    if (is_owner) counts.closing(blockIdx.x) = closing;
    __syncthreads();
  }
  Digits<Unsigned<Offset>> open{};
  if (last.last_stripe > blockIdx.x) open = count(last);
  if (is_owner) counts.open(blockIdx.x) = open;
}

// Replaces each row of counts with the sum of those before it. A block takes 32 digits, and its warps share the rows.
template <class Offset>
__global__ void __launch_bounds__(SCAN_THREADS) csr2csc_scan(PassArrays arrays, int stripes, int digits) {
  using Count = Unsigned<Offset>;
  constexpr int SCAN_WARPS = SCAN_THREADS / WARP, BATCH = 8;
  __shared__ Count warp_sums[SCAN_WARPS][WARP];
  if (arrays.is_idle()) return;
  const int digit = blockIdx.x * WARP + lane_id(), length = ceil_div(stripes, SCAN_WARPS), begin = warp_id() * length;
  const int end = digit < digits ? min(begin + length, stripes) : 0;
  Count *counts = static_cast<Count*>(arrays.counts) + digit, sum = 0;
  _Pragma("unroll 8") for (int stripe = begin; stripe < end; stripe++) sum += counts[stripe * digits];
  warp_sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < warp_id(); warp++) sum += warp_sums[warp][lane_id()];
  ROLLED for (int batch = begin; batch < end; batch += BATCH) {
    Count count[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) count[i] = batch + i < end ? counts[(batch + i) * digits] : 0;
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (batch + i < end) counts[(batch + i) * digits] = sum;
      sum += count[i];
    }
  }
}

struct alignas(8) KeyAndRow { u32 key, row; };  // side by side, they meet fewer bank conflicts

// N is the entries per thread in a full tile.
template <class Value, class Offset, int N> struct Scatter {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;
  static constexpr int TILE = THREADS * N, SHORT = WARP * N;
  static_assert(SHORT <= SEGMENT_WEIGHT, "a short segment is never split");
  using Place = Unsigned<Offset>;
  using Expansion = RowExpansion<N>;

  struct CurrentPortion { Offset begin, end; int segment; };

  struct Storage {
    union {
      u32 histogram[RADIX];
      struct {
        DigitCounters counters;
        typename Expansion::Marks marks;
      } ranking;
      struct {
        Value values[PADDED_TILE<N>];
        KeyAndRow indices[PADDED_TILE<N>];
      } sorted;
    };
    Digits<Place> displacements[THREADS];  // from a digit's slot in the sorted tile to its place in the output
    // What only outlasts a tile is kept here, since three resident blocks leave no register for it.
    PackedCounts bounds[THREADS];
    CurrentPortion current[WARPS];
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
  DEVICE Digits<Place> place_portion(int segment, const Portion<Offset>& portion) const {
    Digits<Place> earlier{}, total{};
    __syncthreads();
    if (portion.is_whole()) {
      total = count_digits(t, pass, source, portion, shared.histogram, 0);
    } else if (threadIdx.x < owners(pass.bits)) {
      const StripeCounts<Place> counts(pass, arrays);
      counts.add_open(earlier, portion.first_stripe, blockIdx.x);
      total = earlier;
      counts.add_open(total, blockIdx.x, portion.last_stripe);
      total.add(counts.closing(portion.last_stripe));
    }
    Place next = portion.segment_begin + block_prefix_sum(total.sum(), shared.segment_totals).before;
    UNROLL for (int d = 0; d < OWNED; d++) {
      earlier.of[d] += next;
      next += total.of[d];
    }
    if (portion.is_first()) write_starts(segment, threadIdx.x, earlier);
    return earlier;
  }

  // Ranks each entry among those of its digit in its warp's share. Keys of 2 bytes come from an earlier pass.
  DEVICE void rank_in_warp(const EntryTile& tile, u32 (&key)[N], u32 (&slot)[N]) const {
    shared.ranking.counters.clear(pass.bits);
    if (t.column_bytes > 2) UNROLL for (int i = 0; i < N; i++) key[i] = t.checked(key[i]);
    shared.ranking.counters.rank(tile, pass.bits, slot, [&](int i) { return digit(key[i]); });
  }

  DEVICE void find_slots(const EntryTile& tile, u32 (&slot)[N]) const {
    tile.for_each_item<N>([&](int i) { slot[i] = shared.ranking.counters.slot(slot[i]); });
  }

  // Marks where rows start, in a first pass over row pointers. It has one barrier inside.
  DEVICE void mark_rows(const EntryTile& tile) const {
    const CurrentPortion current = shared.current[warp_id()];
    const int number = u32(tile.begin - current.begin) / TILE;
    const auto pointers = t.pointers_of<Offset>(source);
    shared.expansion.clear(pointers, t.rows, tile, number, current.end, shared.ranking.marks);
    __syncthreads();
    shared.expansion.mark(pointers, tile, number, shared.ranking.marks);
  }

  // Moves the displacements on from the previous tile, in which each digit stopped at `bounds`. A tile that is a whole
  // segment has no previous or next one, and leaves in `bounds` where each digit starts.
  DEVICE void place_digits(const EntryTile& tile, bool is_segment) const {
    const auto [starts, counts] = shared.ranking.counters.place(pass.bits, shared.totals);
    if (threadIdx.x >= owners(pass.bits)) return;
    const PackedCounts bounds = shared.bounds[threadIdx.x];
    Digits<Place> displacements = shared.displacements[threadIdx.x];
    UNROLL for (int d = 0; d < OWNED; d++)
      displacements.of[d] = is_segment ? Place(tile.begin) : displacements.of[d] + bounds[d] - starts[d];
    shared.displacements[threadIdx.x] = displacements;
    shared.bounds[threadIdx.x] = {is_segment ? starts.bits : starts.bits + counts.bits};
  }

  // Without values to read, the entries are numbered.
  DEVICE void load_values(const EntryTile& tile, Value (&value)[N]) const {
    if constexpr (HAS_VALUES) {
      if (sizeof(Value) < sizeof(Index) || source.values) tile.load(static_cast<const Value*>(source.values), value);
      else UNROLL for (int i = 0; i < N; i++) value[i] = tile.entry<Value>(i);
    }
  }

  template <class Key, class Row> DEVICE void write_indices(i64 to, u32 key, u32 row) const {
    if constexpr (!is_same<Key, Nothing>) static_cast<Key*>(arrays.new_keys)[to] = key & (1u << pass.shift) - 1;
    reinterpret_cast<Row*>(out.second)[to] = row;
  }

  // Entries of one digit are neighbours in the sorted tile and in the output, so the stores coalesce.
  struct SortedTile {
    const EntryTile& tile;

    template <class Key, class Row> DEVICE void write(const Scatter& block) const {
      const auto& sorted = block.shared.sorted;
      const Place* displacements = reinterpret_cast<const Place*>(block.shared.displacements);
      const int left = tile.count - threadIdx.x;
      UNROLL for (int i = 0; i < N; i++) {
        if (!tile.is_full && i * THREADS >= left) break;
        const int at = padded(i * THREADS) + padded(threadIdx.x);
        const KeyAndRow entry = sorted.indices[at];
        const Value value = sorted.values[at];
        // The sum of the first two may be negative. Adding the last in 64 bits lets it fold into the addresses.
        const i64 to = i64(Offset(displacements[block.digit(entry.key)] + threadIdx.x)) + i * THREADS;
        block.template write_indices<Key, Row>(to, entry.key, entry.row);
        if constexpr (HAS_VALUES) static_cast<Value*>(block.out.values)[to] = value;
      }
    }
  };

  // The entries of a short segment go from registers straight to their places, which lie within a few lines.
  struct RankedTile {
    const EntryTile& tile;
    const u32 (&key)[N], (&slot)[N], (&row)[N];

    template <class Key, class Row> DEVICE void write(const Scatter& block) const {
      tile.for_each_item<N>([&](int i) {
        if (i < tile.mine) block.template write_indices<Key, Row>(Place(tile.begin) + slot[i], key[i], row[i]);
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

  // Finds each entry's slot in the sorted tile, and its row.
  DEVICE void rank_tile(const EntryTile& tile, u32 (&key)[N], u32 (&slot)[N], u32 (&row)[N], bool is_segment) const {
    if (t.is_compressed) mark_rows(tile);
    rank_in_warp(tile, key, slot);
    __syncthreads();
    if (t.is_compressed) shared.expansion.spread(tile, shared.ranking.marks, row);
    else t.rows_of(source).load(tile, row);
    place_digits(tile, is_segment);
    __syncthreads();
    find_slots(tile, slot);
    if (t.is_compressed) shared.expansion.join(row, t.base);
  }

  // The values are loaded once the keys and rows have left their registers, which makes room for a third block.
  DEVICE void stage_tile(const EntryTile& tile, const u32 (&key)[N], u32 (&slot)[N], const u32 (&row)[N]) const {
    tile.for_each_item<N>([&](int i) {
      slot[i] = padded(slot[i]);
      shared.sorted.indices[slot[i]] = {key[i], row[i]};
    });
    Value value[N];
    load_values(tile, value);
    if constexpr (HAS_VALUES) tile.for_each_item<N>([&](int i) { shared.sorted.values[slot[i]] = value[i]; });
  }

  DEVICE void scatter_tile(const EntryTile& tile, bool is_segment) const {
    u32 key[N], slot[N] = {}, row[N] = {};
    load_keys(t, source, tile, key);
    __syncthreads();
    rank_tile(tile, key, slot, row, is_segment);
    __syncthreads();
    stage_tile(tile, key, slot, row);
    __syncthreads();
    write(SortedTile{tile});
  }

  // The whole block calls it. Gives the next segment.
  DEVICE int scatter_portion(int segment, const Portion<Offset>& portion) const {
    const bool is_segment = portion.is_whole() && portion.end - portion.begin <= TILE;
    __syncwarp();
    CurrentPortion& current = shared.current[warp_id()];
    if (lane_id() == 0) current = {portion.begin, portion.end, segment};
    __syncwarp();
    if (!is_segment) shared.bounds[threadIdx.x] = {0};
    if (!is_segment) shared.displacements[threadIdx.x] = place_portion(segment, portion);
    for (Place begin = portion.begin; begin < current.end; begin += TILE) {
      if (current.end - begin >= TILE) scatter_tile(EntryTile::full<N>(begin), is_segment);
      else scatter_tile(EntryTile(begin, current.end - begin).trimmed(), is_segment);
    }
    segment = current.segment;
    if (is_segment && threadIdx.x < owners(pass.bits))
      write_starts(segment, threadIdx.x, shared.bounds[threadIdx.x].plus(Place(current.begin)));
    return segment + 1;
  }

  // A warp sorts a short segment by itself, with no barrier and no counters but its own.
  DEVICE void scatter_alone(int segment, Offset begin, int count) const {
    const EntryTile tile(begin, count, 1);
    u32 key[N], slot[N] = {}, row[N];
    load_keys(t, source, tile, key);
    __syncwarp();
    rank_in_warp(tile, key, slot);
    shared.ranking.counters.place_alone(pass.bits, [&](int owner, PackedCounts starts) {
      write_starts(segment, owner, starts.plus(Place(begin)));
    });
    find_slots(tile, slot);
    t.rows_of(source).load(tile, row);
    write(RankedTile{tile, key, slot, row});
    if constexpr (HAS_VALUES) {
      Value value[N], *values = static_cast<Value*>(out.values) + tile.begin;
      load_values(tile, value);
      UNROLL for (int i = 0; i < N; i++)
        if (i < tile.mine) values[slot[i]] = value[i];
    }
  }

  DEVICE bool is_long(const Portion<Offset>& portion) const {
    return portion.end - portion.begin > (t.is_compressed || !portion.is_whole() ? 0 : SHORT);
  }

  // The warps share the short segments that start in the stripe, from `first` on. Past the stripes, each has one.
  DEVICE void scatter_short_segments(const Segments<Offset>& segments, int first) const {
    const int end = pass.gap ? pass.segments : min(first + WARPS, pass.segments);
    for (int segment = first + warp_id(); segment < end; segment += WARPS) {
      const Offset begin = segments.start(segment), count = segments.start(segment + 1) - begin;
      if (pass.gap && segments.place(segment, begin) < segments.stripe_begin()) continue;
      if (pass.gap && segments.place(segment, begin) >= segments.stripe_end()) break;
      if (count <= SHORT) scatter_alone(segment, begin, count);
    }
  }

  // The first segment from `first` on that has a long portion here, or else the number of segments.
  DEVICE int next_long_portion(const Segments<Offset>& segments, int first) const {
    while (first < pass.segments) {
      const Portion<Offset> portion = segments.portion(min(first + lane_id(), pass.segments - 1));
      const u32 found = __ballot_sync(ALL_LANES, is_long(portion));
      if (found) return first + __ffs(found) - 1;
      first += WARP;
      if (first >= pass.segments || __any_sync(ALL_LANES, portion.first_stripe > blockIdx.x)) break;
      // Any number of segments may end within the next SHORT entries, and none of them is long.
      if (!pass.gap)
        first = max(first, segments.at(min(i64(segments.start(first)) + SHORT, segments.stripe_end() - 1)));
    }
    return pass.segments;
  }
};

template <class Value, class Offset, int N>
__global__ void __launch_bounds__(THREADS, RESIDENT)
csr2csc_scatter(Transposition t, Pass pass, SparseArrays source, SparseArrays out, PassArrays arrays) {
  using Block = Scatter<Value, Offset, N>;
  __shared__ typename Block::Storage shared;
  if (arrays.is_idle()) return;
  const Block block{t, pass, source, out, arrays, shared};
  const Segments<Offset> segments(t, pass, arrays);
  if (blockIdx.x == 0 && threadIdx.x == 0) t.write_pointer(out, pass.new_segments, t.entries);
  const bool has_stripe = blockIdx.x < pass.stripes;
  const int first = has_stripe ? segments.at(segments.stripe_begin()) : (blockIdx.x - pass.stripes) * WARPS;
  if (!t.is_compressed && (pass.gap || !has_stripe)) block.scatter_short_segments(segments, first);
  if (!has_stripe) return;
  __syncthreads();
  for (int segment = first; segment < pass.segments;) {
    const Portion<Offset> portion = segments.portion(segment);
    if (block.is_long(portion)) segment = block.scatter_portion(segment, portion);
    else segment = block.next_long_portion(segments, segment);
  }
}
