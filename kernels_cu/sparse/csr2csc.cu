// CSR to CSC as a stable sort by column, a digit a pass: count, scan, scatter. See segments.cuh.
// A block counts a segment that lies within its stripe by itself; the first two kernels serve those that span stripes.
#include "sparse/segments.cuh"

// Digit counts, a row a stripe, of the pieces that belong to longer segments.
struct StripeCounts {
  u32* open;     // the piece whose segment goes on in the next stripe
  u32* closing;  // the piece that ends a segment from an earlier stripe
  int scanned;   // whether `open` holds the sums over earlier stripes

  template <int BITS> DEVICE void add_open(Digits<BITS>& sum, u32 first, u32 end) const {
    if (scanned) sum.add_row(open, end), sum.add_row(open, first, true);
    else _Pragma("unroll 4") for (u32 stripe = first; stripe < end; stripe++) sum.add_row(open, stripe);
  }
};

template <class Key, int BITS>
__global__ void __launch_bounds__(THREADS) csr2csc_count(Pass pass, const Key* keys, StripeCounts counts) {
  constexpr int COUNTERS = 8192, COPIES = COUNTERS >> BITS;
  __shared__ u32 counters[COUNTERS];
  Piece first = pass.piece(pass.segment_at(pass.stripe_begin()));
  if (!first.is_first() && first.last_stripe == blockIdx.x) {
    count_digits<BITS, COPIES>(pass, first, keys, counters).store_row(counts.closing, blockIdx.x);
    __syncthreads();
  }
  Piece last = pass.piece(pass.segment_at(pass.stripe_end() - 1));
  Digits<BITS> open{};
  if (last.last_stripe > blockIdx.x) open = count_digits<BITS, COPIES>(pass, last, keys, counters);
  open.store_row(counts.open, blockIdx.x);
}

// Replaces each row with the sum of those before it. A block takes 32 digits, and each warp a run of the stripes.
template <int BITS> __global__ void __launch_bounds__(SCAN_THREADS) csr2csc_scan(u32* counts, int stripes) {
  constexpr int RUNS = SCAN_THREADS / WARP, BATCH = 8;
  __shared__ u32 run_sums[RUNS][WARP];
  int length = ceil_div(stripes, RUNS), begin = warp_id() * length, end = min(begin + length, stripes);
  counts += blockIdx.x * WARP + lane_id();
  u32 sum = 0;
  _Pragma("unroll 8") for (int stripe = begin; stripe < end; stripe++) sum += counts[stripe << BITS];
  run_sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  sum = 0;
  for (int run = 0; run < warp_id(); run++) sum += run_sums[run][lane_id()];
  ROLLED for (int batch = begin; batch < end; batch += BATCH) {
    u32 count[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) count[i] = batch + i < end ? counts[batch + i << BITS] : 0;
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (batch + i < end) counts[batch + i << BITS] = sum;
      sum += count[i];
    }
  }
}

// The arrays of a list of entries. `Nothing` stands for one that a pass does without.
struct Nothing {};
template <class Key, class Value> struct Entries {
  Key* keys;      // the column's digits that are still to be sorted
  Index* rows;    // in a pass that expands rows, the row pointers
  Value* values;  // an input may leave this null, to number the entries instead
};

// Where a pass writes the starts of the new segments.
struct Starts {
  Offset* of;
  int count, bits, base;

  template <int BITS> DEVICE void write(int segment, const Digits<BITS>& starts) const {
    u32 first = u32(segment) << bits, valid = min(1u << bits, count - first);
    struct alignas(sizeof(Digits<BITS>)) Owned { Offset of[Digits<BITS>::OWNED]; } owned;
    UNROLL for (int d = 0; d < starts.OWNED; d++) owned.of[d] = rebase(int(starts.of[d]), base);
    Offset* to = of + first + starts.first();
    if (valid == starts.RADIX && u64(of) % sizeof(Owned) == 0) *reinterpret_cast<Owned*>(to) = owned;
    else UNROLL for (int d = 0; d < starts.OWNED; d++)
      if (starts.first() + d < valid) to[d] = owned.of[d];
  }
};

template <bool EXPAND, class Key, class NextKey, class Value, int BITS> struct Scatter {
  static constexpr bool HAS_VALUES = !is_same<Value, Nothing>;
  static constexpr int N = sizeof(Value) > 4 ? WIDE_ITEMS : ITEMS, TILE = THREADS * N;
  static constexpr int RADIX = Digits<BITS>::RADIX, OWNED = Digits<BITS>::OWNED;
  // A thread's 16-bit counters, side by side in one integer, so that one addition serves them all.
  using Packed = Choose<OWNED == 1, u16, Choose<OWNED == 2, u32, u64>>;
  using Expansion = RowExpansion<N>;

  struct Storage {
    union {
      u32 histogram[RADIX];
      struct {
        Packed counters[WARPS][THREADS];
        typename Expansion::Marks marks;
      } ranking;
      struct {
        Value values[TILE];
        Index rows[TILE];
        Key keys[TILE];
      } sorted;
    };
    u32 displacement[RADIX];  // from a digit's place in the sorted tile to its place in the output
    WarpTotals<u32, THREADS> totals;
    Expansion expansion;
  };

  const Pass& pass;
  const Entries<Key, Value>& in;
  const Entries<NextKey, Value>& out;
  const Starts& starts;
  Index rows;
  Storage& shared;

  // Where this stripe's first entry of each digit goes.
  DEVICE Digits<BITS> place_piece(int segment, const Piece& piece, const StripeCounts& counts) const {
    Digits<BITS> earlier{}, total{};
    __syncthreads();
    if (piece.is_whole()) {
      total = count_digits<BITS, 1>(pass, piece, in.keys, shared.histogram);
    } else {
      counts.add_open(earlier, piece.first_stripe, blockIdx.x);
      total = earlier;
      counts.add_open(total, blockIdx.x, piece.last_stripe);
      total.add_row(counts.closing, piece.last_stripe);
    }
    u32 next = piece.segment_begin + block_prefix_sum(total.sum(), shared.totals).before;
    UNROLL for (int d = 0; d < OWNED; d++) earlier.of[d] += next, next += total.of[d];
    if (piece.is_first()) starts.write(segment, earlier);
    return earlier;
  }

  DEVICE u16* warp_counters() const { return reinterpret_cast<u16*>(shared.ranking.counters[warp_id()]); }

  // Ranks each entry among those of its digit in its warp's run.
  DEVICE void rank_in_warp(const EntryTile& tile, const Key (&key)[N], u32 (&rank)[N]) const {
    tile.for_each_item<N>([&](int i) {
      u32 digit = key[i] >> pass.shift, peers = lanes_with_same(digit, BITS);
      __syncwarp();
      rank[i] = warp_counters()[digit] + __popc(peers & lanes_below());
      __syncwarp();
      if (peers >> lane_id() == 1) warp_counters()[digit] = rank[i] + 1;
    });
  }

  // Turns each warp's count of a digit into where its entries start in the sorted tile, and moves the cursors on.
  // A tile that is a whole segment has just counted that segment, so it sets the cursors itself.
  DEVICE void place_digits(const EntryTile& tile, int segment, bool is_segment, Digits<BITS>& cursor) const {
    Packed sum = 0, start = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) sum += shared.ranking.counters[warp][threadIdx.x];
    Digits<BITS> count;
    UNROLL for (int d = 0; d < OWNED; d++) count.of[d] = u16(sum >> 16 * d);
    u32 next = block_prefix_sum(count.sum(), shared.totals).before;
    UNROLL for (int d = 0; d < OWNED; d++) {
      if (is_segment) cursor.of[d] = tile.begin + next;
      shared.displacement[cursor.first() + d] = cursor.of[d] - next;
      start |= Packed(next) << 16 * d;
      next += count.of[d];
    }
    if (is_segment) starts.write(segment, cursor);
    UNROLL for (int d = 0; d < OWNED; d++) cursor.of[d] += count.of[d];
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      Packed& counter = shared.ranking.counters[warp][threadIdx.x];
      Packed of_warp = counter;
      counter = start;
      start += of_warp;
    }
  }

  DEVICE void load_values(const EntryTile& tile, Value (&value)[N]) const {
    if (is_same<Value, u32> && !in.values) UNROLL for (int i = 0; i < N; i++) value[i] = tile.entry(i);
    else tile.load(in.values, value);
  }

  // Entries of one digit are neighbours in the sorted tile and in the output, so the stores coalesce.
  DEVICE void write_sorted(const EntryTile& tile) const {
    u32 lower_digits = (1u << pass.shift) - 1;
    tile.for_each_item<N>([&](int i) {
      int slot = i * THREADS + threadIdx.x;
      u32 key = shared.sorted.keys[slot], to = shared.displacement[key >> pass.shift] + slot;
      Index row = rebase(shared.sorted.rows[slot], EXPAND ? pass.key_base : 0);
      Value value = shared.sorted.values[slot];
      if (slot >= tile.count) return;
      if constexpr (!is_same<NextKey, Nothing>) out.keys[to] = key & lower_digits;
      if constexpr (HAS_VALUES) out.values[to] = value;
      out.rows[to] = row;
    });
  }

  DEVICE void scatter_piece(int segment, const Piece& piece, const StripeCounts& counts) const {
    const Csr source{in.rows, nullptr, pass.entries, pass.key_base};
    bool is_segment = piece.is_whole() && piece.end - piece.begin <= TILE;
    Digits<BITS> cursor{};
    if (!is_segment) cursor = place_piece(segment, piece, counts);

    for (Offset begin = piece.begin, number = 0; begin < piece.end; number++) {
      EntryTile tile(begin, min(piece.end - begin, TILE));
      Key key[N];
      u32 slot[N] = {};
      Index row[N] = {};
      Value value[N];
      // A ragged tile is padded with the last key, which sorts behind all others and is never written.
      tile.load(in.keys, key, Key(pass.last_key + pass.key_base));
      __syncthreads();
      UNROLL for (int i = 0; i < THREADS; i += WARP) shared.ranking.counters[warp_id()][i + lane_id()] = 0;
      if constexpr (EXPAND) {
        shared.expansion.clear(source, rows, tile, number, piece.end, shared.ranking.marks);
        __syncthreads();
        shared.expansion.mark(source, tile, number, shared.ranking.marks);
      }
      UNROLL for (int i = 0; i < N; i++) key[i] = pass.checked<Key>(key[i]);
      rank_in_warp(tile, key, slot);
      if constexpr (HAS_VALUES) load_values(tile, value);
      if constexpr (!EXPAND) tile.load(in.rows, row);
      __syncthreads();
      place_digits(tile, segment, is_segment, cursor);
      if constexpr (EXPAND) shared.expansion.spread(tile, shared.ranking.marks, row);
      __syncthreads();
      tile.for_each_item<N>([&](int i) { slot[i] += warp_counters()[key[i] >> pass.shift]; });
      if constexpr (EXPAND) shared.expansion.join(row);
      __syncthreads();
      tile.for_each_item<N>([&](int i) {
        shared.sorted.keys[slot[i]] = key[i];
        shared.sorted.rows[slot[i]] = row[i];
        if constexpr (HAS_VALUES) shared.sorted.values[slot[i]] = value[i];
      });
      __syncthreads();
      write_sorted(tile);
      begin += tile.count;
    }
  }
};

template <bool EXPAND, class Key, class NextKey, class Value, int BITS>
__global__ void __launch_bounds__(THREADS, RESIDENT)
csr2csc_scatter(Pass pass, Entries<Key, Value> in, Entries<NextKey, Value> out, Starts starts, StripeCounts counts,
                Index rows) {
  using Block = Scatter<EXPAND, Key, NextKey, Value, BITS>;
  __shared__ typename Block::Storage shared;
  const Block block{pass, in, out, starts, rows, shared};
  if (blockIdx.x == 0 && threadIdx.x == 0) starts.of[starts.count] = rebase(pass.entries, starts.base);

  const int segments = EXPAND ? 1 : pass.segments;
  for (int segment = EXPAND ? 0 : pass.segment_at(pass.stripe_begin()); segment < segments; segment++) {
    Piece piece = pass.piece(segment);
    if (piece.first_stripe > blockIdx.x) break;
    if (piece.begin < piece.end) {
      block.scatter_piece(segment, piece, counts);
    } else if (piece.is_first()) {
      Digits<BITS> empty;
      UNROLL for (int d = 0; d < empty.OWNED; d++) empty.of[d] = piece.segment_begin;
      starts.write(segment, empty);
    }
  }
}
