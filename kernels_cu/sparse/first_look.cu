// Finds the order of triplets, and writes their rows' pointers if the rows never fall.
//
// Entries and row ends form one sequence, in which entry i is step i + row[i]. Stripes cut it evenly, so neither a
// giant row nor a gap of millions falls to one block. A block stops at the first tile that has a row out of place.
#include "common/block.cuh"
#include "common/search.cuh"
#include "sparse/csr.cuh"
#include "sparse/findings.cuh"

constexpr int TILE = THREADS * ITEMS;

struct Look { LOOK_FIELDS; };

struct Either {
  DEVICE u32 operator()(u32 a, u32 b) const { return a | b; }
};

template <class Stored> struct Looker {
  const Look& a;
  u32 (&tile_rows)[spaced(TILE)];
  WarpTotals<u32, THREADS>& totals;

  // Any index that is out of range becomes `size`.
  DEVICE static u32 index_at(const void* indices, i64 entry, u32 size) {
    return min(Unsigned<Stored>(__ldg(static_cast<const Stored*>(indices) + entry)), Unsigned<Stored>(size));
  }

  // How many entries come before this stripe, in the lower half of the lanes, and before the next in the upper half.
  DEVICE i64 entries_before(i64 step) const {
    auto is_before = [&](i64 entry) { return entry + index_at(a.rows, entry, a.height) < step; };
    const i64 low = max(step - a.height, 0ll), high = min(step, a.entries);
    return low + GroupSearch<WARP / 2>{}(0, high - low, [&](int entry) { return is_before(low + entry); });
  }

  // Leaves the tile's rows in shared memory, and gives every thread its flags.
  DEVICE u32 check_tile(i64 begin, int count) const {
    auto entry = [&](int i) { return begin + min(i * THREADS + int(threadIdx.x), count - 1); };
    auto previous = [&](int i) { return max(entry(i) - 1, 0ll); };
    // No branch lies between the loads of one array, so they are all in flight at once.
    u32 flags = 0, followers = 0;
    UNROLL for (int i = 0; i < ITEMS; i++) {
      const u32 row = index_at(a.rows, entry(i), a.height), before = index_at(a.rows, previous(i), a.height);
      tile_rows[spaced(i * THREADS) + spaced(threadIdx.x)] = row;
      flags |= row < before | row == a.height ? ROWS_FALL : 0;
      followers |= u32(row == before & entry(i) > 0) << i;
    }
    if (a.report) UNROLL for (int i = 0; i < ITEMS; i++) {
      const u32 column = index_at(a.columns, entry(i), a.width), before = index_at(a.columns, previous(i), a.width);
      const bool follows = followers >> i & 1;
      flags |= column == a.width | (follows & column < before) ? COLUMNS_FALL : 0;
      flags |= follows & column == before ? COLUMNS_REPEAT : 0;
    }
    return block_reduce(flags, totals, Either{});
  }

  DEVICE u32 write_pointers() const {
    const i64 step = min((blockIdx.x + lane_id() / (WARP / 2)) * a.stripe_steps, a.entries + a.height);
    const i64 found = entries_before(step), end = __shfl_sync(ALL_LANES, found, WARP - 1);
    const u32 last_row = __shfl_sync(ALL_LANES, u32(step - found), WARP - 1);
    i64 begin = __shfl_sync(ALL_LANES, found, 0);
    u32 done = __shfl_sync(ALL_LANES, u32(step - found), 0), flags = 0;  // the last row whose pointer is written
    if (begin > end || done > last_row) return ROWS_FALL;
    for (; begin < end; begin += TILE) {
      const int count = min(end - begin, i64(TILE));
      flags |= check_tile(begin, count);
      if (flags & ROWS_FALL) return flags;
      const u32 reached = clamp(tile_rows[spaced(count - 1)], done, last_row);
      for (u32 row = done + 1 + threadIdx.x; row <= reached; row += THREADS) {
        u32 place = 0;  // spaced; the tile is padded with its last row
        UNROLL for (int half = TILE / 2; half > 0; half /= 2)
          place += tile_rows[place + spaced(half - 1)] < row ? spaced(half) : 0;
        write_index(a.pointers, a.pointer_bytes, row, begin + (place - place / (WARP + 1)));
      }
      done = reached;
      __syncthreads();
    }
    for (u32 row = done + 1 + threadIdx.x; row <= last_row; row += THREADS)
      write_index(a.pointers, a.pointer_bytes, row, end);
    return flags;
  }

  // Whether this warp's sample of consecutive entries meets most 32nds of an axis.
  DEVICE bool is_spread(const void* indices, u32 size) const {
    constexpr int FEWEST_PARTS = 24;
    const i64 first = warp_id() * a.entries / (THREADS / WARP) + lane_id();
    u32 parts = 0;
    UNROLL for (int i = 0; i < ITEMS; i++)
      parts |= 1u << index_at(indices, min(first + i * WARP, a.entries - 1), size) / (size / WARP + 1);
    return __popc(warp_reduce(parts, Either{})) >= FEWEST_PARTS;
  }

  // Guesses from evenly spaced entries. A wrong guess costs time, and changes no result.
  DEVICE u32 sample() const {
    constexpr int SAMPLES = 2 * TILE, FEWEST_HITS = 16;  // which chance all but never gives one of TILE counters
    u32 *hits = tile_rows, flags = 0, line[SAMPLES / THREADS];
    auto entry = [&](int number) { return min(number * a.entries / SAMPLES, a.entries - 1); };
    UNROLL for (int i = 0; i < ITEMS; i++) hits[i * THREADS + threadIdx.x] = 0;
    UNROLL for (int i = 0; i < SAMPLES / THREADS; i++)
      line[i] = index_at(a.sampled, entry(i * THREADS + threadIdx.x), ~0u);
    if (!(is_spread(a.rows, a.height) & is_spread(a.columns, a.width))) flags |= IS_LOCAL;
    const int first = threadIdx.x * (SAMPLES / THREADS);
    if (index_at(a.columns, entry(first), ~0u) > index_at(a.columns, entry(first + SAMPLES / THREADS), ~0u))
      flags |= IS_NOT_BY_COLUMNS;
    __syncthreads();
    UNROLL for (int i = 0; i < SAMPLES / THREADS; i++) atomicAdd(hits + line[i] * 0x9E3779B1 / (~0u / TILE + 1), 1u);
    __syncthreads();
    UNROLL for (int i = 0; i < ITEMS; i++) {
      const u32 count = hits[i * THREADS + threadIdx.x];
      if (count >= FEWEST_HITS && count * a.entries > i64(a.long_line) * SAMPLES) flags |= HAS_LONG_LINE;
    }
    return block_reduce(flags, totals, Either{});
  }
};

template <class Stored>
__global__ void __launch_bounds__(THREADS, sizeof(Stored) == 8 ? WIDE_RESIDENT : RESIDENT) look_at_triplets(Look a) {
  __shared__ u32 tile_rows[spaced(TILE)];
  __shared__ WarpTotals<u32, THREADS> totals;
  const Looker<Stored> looker{a, tile_rows, totals};
  Findings found{0, a.sampled && blockIdx.x == gridDim.x - 1 ? looker.sample() : looker.write_pointers()};
  if (threadIdx.x > 0 || !found.gather(a.tickets)) return;
  const int refusal = a.report ? -1 : -int(found.flags);
  write_index(a.pointers, a.pointer_bytes, 0, found.flags & ROWS_FALL ? refusal : 0);
  if (a.report) *a.report = found.flags;
}
