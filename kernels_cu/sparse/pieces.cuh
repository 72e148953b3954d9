// The tiled transpose, which needs no count and no scan of the whole matrix.
//
// The columns are cut into buckets of a power of two. Each tile of the entries is sorted by bucket where it lies, so a
// bucket is one run in each tile, and its place in the result is the sum of those runs' starts. A block then gathers a
// bucket's runs and sorts them by their digit, the column within the bucket.
//
// A bucket that one block cannot hold is crowded. It is cut into full pieces and a last one, whose digits are counted
// first. The bucket's own block takes the last piece. A full piece covers exactly one multiple of a block's capacity
// among the result's places, and goes to the helper block of that number.
#pragma once

#include "sparse/ranking.cuh"

static_assert(MOST_TILES == 2 * THREADS, "a thread reads the starts of two runs in one word");

constexpr u32 NO_BUCKET = ~0u;

// An entry between the two sorts. The key is its row above its digit.
template <class Value> struct alignas(sizeof(Value) == 8 ? 4 : 8) TileRecord {
  u32 key, words[(sizeof(Value) + 3) / 4];

  DEVICE void set(Value value) {
    words[0] = u32(value);
    if constexpr (sizeof(Value) == 8) words[1] = value >> 32;
  }
  DEVICE Value value() const {
    if constexpr (sizeof(Value) == 8) return u64(words[1]) << 32 | words[0];
    else return Value(words[0]);
  }
};
template <> struct TileRecord<Nothing> { u32 key; };

struct Tiling {
  TILING_FIELDS;

  DEVICE u32 digit(u32 key) const { return key & (1u << bits) - 1; }
  // Where a bucket's run starts in each tile. The row is padded with zeros, and one more row has the tiles' ends.
  DEVICE u16* starts_of(u32 bucket) const { return run_starts + bucket * pitch; }

  // The digit counts of a helper's piece, of the last piece of the bucket whose first helper that is, and of GROUP
  // helpers that all serve one bucket. Only the digits' owners use them.
  DEVICE u64& full_counts(u32 helper) const { return piece_counts[helper * owners(bits) + threadIdx.x]; }
  DEVICE u64& last_counts(u32 helper) const { return full_counts(helpers + helper); }
  DEVICE Digits<u32>& counts_of_group(u32 group) const {
    return reinterpret_cast<Digits<u32>*>(group_counts)[group * owners(bits) + threadIdx.x];
  }
};

// This block's piece of a bucket. The grid has a block for each bucket, and then the helpers.
template <int N> struct Piece {
  static constexpr u32 CAPACITY = THREADS * N;
  using Expansion = RowExpansion<N>;

  u32 bucket_start, first_helper, full_pieces, number;  // the last piece's number is `full_pieces`
  int count;
  int run_slot[2], run_length[2];  // of this thread's two runs. Slots count from the piece's first entry
  u32 run_place[2];                // among the records

  // The whole block calls it. It has one barrier inside, after which the marks are clear.
  DEVICE Piece(const Tiling& tiling, u32 bucket, WarpTotals<u64, THREADS>& totals, typename Expansion::Marks& marks) {
    auto pair = [&](u32 of) {
      return 2 * threadIdx.x < tiling.pitch ? __ldg(reinterpret_cast<const u32*>(tiling.starts_of(of)) + threadIdx.x) : 0;
    };
    const u32 starts = pair(bucket), lengths = pair(bucket + 1) - starts;
    UNROLL for (int i = 0; i < N; i++) marks[i * THREADS + threadIdx.x] = 0;
    UNROLL for (int r = 0; r < 2; r++) {
      run_length[r] = u16(lengths >> 16 * r);
      run_place[r] = (2 * threadIdx.x + r) * tiling.tile_length + u16(starts >> 16 * r);
    }
    const u64 both = u64(u16(starts) + (starts >> 16)) << 32 | u32(run_length[0] + run_length[1]);
    const auto [before, total] = block_prefix_sum(both, totals);
    const u32 length = u32(total);
    bucket_start = total >> 32;
    first_helper = ceil_div(bucket_start, CAPACITY);
    full_pieces = (max(length, 1u) - 1) / CAPACITY;
    number = blockIdx.x < tiling.buckets ? full_pieces : blockIdx.x - tiling.buckets - first_helper;
    count = min(length - number * CAPACITY, CAPACITY);
    run_slot[0] = u32(before) - number * CAPACITY;
    run_slot[1] = run_slot[0] + run_length[0];
  }

  DEVICE bool is_last() const { return number == full_pieces; }

  // Gives each entry's place among the records. The distance from a slot to its record never falls, so it spreads as a
  // row does. It has two barriers inside.
  DEVICE void find_records(const EntryTile& tile, Expansion& expansion, Index* marks, u32 (&place)[N]) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const int slot = max(run_slot[r], 0);
      if (slot < min(run_slot[r] + run_length[r], count)) marks[slot] = run_place[r] - run_slot[r];
    }
    __syncthreads();
    expansion.spread(tile, marks, place);
    __syncthreads();
    expansion.join(place);
    UNROLL for (int i = 0; i < N; i++) place[i] += tile.entry(i);
  }
};
