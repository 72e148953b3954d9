// The stable sort of one tile by a digit of up to DIGIT_BITS bits, which the radix passes and the one-pass route share.
#pragma once

#include "sparse/transposition.cuh"

constexpr int RADIX = 1 << DIGIT_BITS, OWNED = RADIX / THREADS;
static_assert(OWNED == 4, "a thread's 16-bit counters fill one 64-bit integer");

// A gap after every 32 slots of a sorted tile keeps regular strides out of each other's banks.
DEVICE int padded(int slot) { return slot + (slot >> 5); }
template <int N> constexpr int PADDED_TILE = N * (THREADS + THREADS / WARP);

// A number for each of the consecutive digits that a thread looks after.
template <class T> struct alignas(16) Digits {
  T of[OWNED];

  DEVICE T sum() const { return of[0] + of[1] + of[2] + of[3]; }
  DEVICE void add(const Digits& other) {
    UNROLL for (int d = 0; d < OWNED; d++) of[d] += other.of[d];
  }
  DEVICE void subtract(const Digits& other) {
    UNROLL for (int d = 0; d < OWNED; d++) of[d] -= other.of[d];
  }
};

// How many threads look after the digits of that many bits.
DEVICE int owners(int bits) { return ceil_div(1 << bits, OWNED); }

// A thread's counters side by side, so that one addition serves them all. No count exceeds a tile.
struct PackedCounts {
  static constexpr u64 EACH = 0x0001000100010001;
  u64 bits;

  DEVICE u32 operator[](int d) const { return u16(bits >> 16 * d); }
  DEVICE u32 sum() const { return bits * EACH >> 48; }
  // Where each digit starts, if the first starts at `first`.
  DEVICE PackedCounts starts(u32 first) const { return {((bits << 16) + first) * EACH}; }
  template <class T> DEVICE Digits<T> plus(T origin) const {
    Digits<T> digits;
    UNROLL for (int d = 0; d < OWNED; d++) digits.of[d] = origin + (*this)[d];
    return digits;
  }
};

// Each warp's count of each digit, in shared memory. A warp calls `clear` and `rank`. Between two barriers the
// block calls `place`. Then `slot` gives each entry's place in the sorted tile.
struct DigitCounters {
  u64 of[WARPS][THREADS];

  DEVICE u16* of_warp() { return reinterpret_cast<u16*>(of[warp_id()]); }
  DEVICE u32 slot(u32 ranked) { return of_warp()[ranked >> 16] + u16(ranked); }

  DEVICE void clear(int bits) {
    UNROLL for (int i = 0; i < THREADS; i += WARP)
      if (i < owners(bits)) of[warp_id()][i + lane_id()] = 0;
  }

  // Gives each item its digit, above the number of entries with it that come earlier in the warp's share: one register
  // holds both. A pair of items shares the checks of the digit's size, which start past FEWEST_BITS.
  template <int FEWEST_BITS = 7, int N, class Digit>
  DEVICE void rank(const EntryTile& tile, int bits, u32 (&ranked)[N], Digit digit_of) {
    constexpr int PAIR = EntryTile::PAIR;
    UNROLL for (int first = 0; first < N; first += PAIR) {
      if (first >= tile.items) break;
      u32 digit[PAIR], peers[PAIR];
      UNROLL for (int i = 0; i < PAIR; i++) digit[i] = digit_of(first + i);
      UNROLL for (int i = 0; i < PAIR; i++) peers[i] = lanes_with_same(digit[i], FEWEST_BITS);
      UNROLL for (int bit = FEWEST_BITS; bit < DIGIT_BITS; bit++) {
        if (bit >= bits) break;
        UNROLL for (int i = 0; i < PAIR; i++) peers[i] &= lanes_agreeing(digit[i], 1u << bit);
      }
      UNROLL for (int i = 0; i < PAIR; i++) ranked[first + i] = (digit[i] << 16) + count(digit[i], peers[i]);
    }
  }

  // Counts the lanes that share a digit, and gives how many entries with it come before this lane's.
  DEVICE u32 count(u32 digit, u32 peers) {
    __syncwarp();
    const u32 earlier = of_warp()[digit] + __popc(peers & lanes_below());
    __syncwarp();
    if (peers >> lane_id() == 1) of_warp()[digit] = earlier + 1;
    return earlier;
  }

  struct Placed { PackedCounts starts, counts; };

  // Gives each owner its digits' starts in the sorted tile, and their counts. It has one barrier inside.
  DEVICE Placed place(int bits, WarpTotals<u32, THREADS>& totals) {
    const bool has_owners = warp_id() * WARP < owners(bits);
    PackedCounts counts{0};
    u32 end = 0;
    if (has_owners) {
      UNROLL for (int warp = 0; warp < WARPS; warp++) counts.bits += of[warp][threadIdx.x];
      end = warp_inclusive_sum(counts.sum());
      if (lane_id() == WARP - 1) totals.of[warp_id()] = end;
    }
    __syncthreads();
    if (!has_owners) return {};
    ROLLED for (int warp = 0; warp < warp_id(); warp++) end += totals.of[warp];
    const PackedCounts starts = counts.starts(end - counts.sum());
    u64 next = starts.bits;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      const u64 of_this_warp = of[warp][threadIdx.x];
      of[warp][threadIdx.x] = next;
      next += of_this_warp;
    }
    return {starts, counts};
  }

  // As `place`, for a warp that has a tile to itself. It calls `action(owner, starts)` in place of each owner.
  template <class Action> DEVICE void place_alone(int bits, Action action) {
    __syncwarp();
    u32 before = 0;
    ROLLED for (int first = 0; first < owners(bits); first += WARP) {
      u64& mine = of[warp_id()][first + lane_id()];
      const PackedCounts counts{mine};
      const u32 end = before + warp_inclusive_sum(counts.sum());
      const PackedCounts starts = counts.starts(end - counts.sum());
      mine = starts.bits;
      action(first + lane_id(), starts);
      before = __shfl_sync(ALL_LANES, end, WARP - 1);
    }
    __syncwarp();
  }
};

// Writes one owner's share of the 2^bits pointers of a group of columns, of `columns` in all.
template <class T>
DEVICE void write_pointers(const Transposition& t, const SparseArrays& out, u32 columns, u32 group, int bits, u32 owner,
                           const Digits<T>& starts) {
  const u32 first = (group << bits) + owner * OWNED, end = min(group + 1 << bits, columns);
  if (first >= end) return;
  if (t.out_pointer_bytes == 4 && first + OWNED <= end && (u64(out.first) + 4 * first) % sizeof(Digits<u32>) == 0) {
    Digits<u32> pointers;
    UNROLL for (int d = 0; d < OWNED; d++) pointers.of[d] = starts.of[d] + t.out_base;
    *reinterpret_cast<Digits<u32>*>(reinterpret_cast<u32*>(out.first) + first) = pointers;
  } else {
    UNROLL for (int d = 0; d < OWNED; d++)
      if (first + d < end) t.write_pointer(out, first + d, starts.of[d]);
  }
}
