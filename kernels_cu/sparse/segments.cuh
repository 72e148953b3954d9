// One pass of the sort by column, and how its work is cut into stripes.
//
// The sort goes from the column's high digit to its low one. Entries that agree on the digits so far form a segment;
// a pass splits every segment by the next digit, stably, and writes where the new segments start. After the last
// pass the segments are the columns, so the column pointers cost nothing more.
//
// Takes SEGMENT_WEIGHT from Python.
#pragma once

#include "sparse/entry_tiles.cuh"

// The part of one segment that lies in this block's stripe.
struct Piece {
  Offset begin, end;
  Offset segment_begin;
  u32 first_stripe, last_stripe;  // those that have the segment's entries

  DEVICE bool is_first() const { return first_stripe == blockIdx.x; }
  DEVICE bool is_whole() const { return first_stripe == last_stripe; }
};

struct Pass {
  const Offset* starts;  // of the segments; null in the first pass, which has one
  u32 stripe_length;
  int segments;
  Offset entries;
  int shift;  // a key's digit is what lies above this many bits
  int key_base;
  u32 last_key;

  DEVICE Offset start(int segment) const { return starts ? __ldg(starts + segment) : segment ? entries : 0; }

  // Stripes cut a line on which each segment's entries are followed by a gap, which stands for its fixed cost.
  DEVICE i64 place(int segment, Offset entry) const { return entry + i64(segment) * SEGMENT_WEIGHT; }
  DEVICE i64 stripe_begin() const { return i64(blockIdx.x) * stripe_length; }
  DEVICE i64 stripe_end() const { return stripe_begin() + stripe_length; }

  DEVICE int segment_at(i64 at) const {
    return GroupSearch<WARP>{}(0, segments - 1, [&](int s) { return place(s + 1, start(s + 1)) <= at; });
  }

  DEVICE Piece piece(int segment) const {
    Offset begin = start(segment), end = start(segment + 1);
    i64 origin = place(segment, 0), first = origin + begin, last = max(origin + end - 1, first);
    auto within = [&](i64 at) { return Offset(clamp(at - origin, i64(begin), i64(end))); };
    auto stripe_of = [&](i64 at) {  // mostly without a division
      return at >= stripe_begin() && at < stripe_end() ? blockIdx.x : u32(at / stripe_length);
    };
    return {within(stripe_begin()), within(stripe_end()), begin, stripe_of(first), stripe_of(last)};
  }

  // Only the caller's own keys, which have 32 bits, can be out of range. Later passes rely on this clamp.
  template <class Key> DEVICE u32 checked(u32 key) const {
    return sizeof(Key) == 4 ? min(key - key_base, last_key) : key;
  }
};

// Counters for a pass's digits, of which each thread looks after a few consecutive ones.
template <int BITS> struct Digits {
  static constexpr int RADIX = 1 << BITS, OWNED = RADIX / THREADS;
  u32 of[OWNED];

  DEVICE static int first() { return threadIdx.x * OWNED; }
  DEVICE u32 sum() const {
    u32 total = 0;
    UNROLL for (int d = 0; d < OWNED; d++) total += of[d];
    return total;
  }
  DEVICE void add_row(const u32* table, u32 row, bool subtract = false) {
    UNROLL for (int d = 0; d < OWNED; d++) of[d] += (subtract ? ~0u : 1u) * __ldg(table + row * RADIX + first() + d);
  }
  DEVICE void store_row(u32* table, u32 row) const {
    UNROLL for (int d = 0; d < OWNED; d++) table[row * RADIX + first() + d] = of[d];
  }
};

// Counts a piece's digits. Lanes use different COPIES of the counters, since neighbours often share a digit.
// The counters need a barrier before the call, and before they are used again.
template <int BITS, int COPIES, class Key>
DEVICE Digits<BITS> count_digits(const Pass& pass, const Piece& piece, const Key* keys, u32* counters) {
  constexpr int BATCH = 16, OWNED = Digits<BITS>::OWNED;
  UNROLL for (int i = 0; i < OWNED * COPIES; i++) counters[i * THREADS + threadIdx.x] = 0;
  __syncthreads();
  u32* copy = counters + threadIdx.x % COPIES;
  keys += i64(piece.begin) + threadIdx.x;
  int left = piece.end - piece.begin - threadIdx.x;
  ROLLED for (; left > 0; left -= BATCH * THREADS, keys += BATCH * THREADS) {
    Key key[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) key[i] = i * THREADS < left ? __ldg(keys + i * THREADS) : Key(0);
    UNROLL for (int i = 0; i < BATCH; i++)
      if (i * THREADS < left) atomicAdd(copy + (pass.checked<Key>(key[i]) >> pass.shift) * COPIES, 1u);
  }
  __syncthreads();
  Digits<BITS> counts{};
  UNROLL for (int d = 0; d < OWNED; d++)
    UNROLL for (int c = 0; c < COPIES; c++)  // each lane starts at another copy, and so in another bank
      counts.of[d] += counters[(counts.first() + d) * COPIES + (c + threadIdx.x) % COPIES];
  return counts;
}
