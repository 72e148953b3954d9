// One pass of the sort by column, and how its work is cut into stripes.
//
// The sort goes from the column's high digit to its low one. Entries that agree on the digits so far form a segment;
// a pass splits every segment by the next digit, stably, and writes where the new segments start. After the last
// pass the segments are the columns, so the column pointers cost nothing more. A key is the digits still to be sorted.
#pragma once

#include "sparse/ranking.cuh"

struct Pass { PASS_FIELDS; };

struct PassArrays {
  PASS_ARRAYS_FIELDS;

  DEVICE bool is_idle() const { return refused && !__ldg(refused); }
};

// The part of one segment that lies in this block's stripe.
template <class Offset> struct Portion {
  Offset begin, end;
  Offset segment_begin;
  u32 first_stripe, last_stripe;  // those that have the segment's entries

  DEVICE bool is_first() const { return first_stripe == blockIdx.x; }
  DEVICE bool is_whole() const { return first_stripe == last_stripe; }
};

template <class Offset> struct Segments {
  const Pass& pass;
  const Offset* starts;  // null in the first pass, which has one segment
  Offset entries;

  DEVICE Segments(const Transposition& t, const Pass& pass, const PassArrays& arrays)
      : pass(pass), starts(static_cast<const Offset*>(arrays.starts)), entries(t.entries) {}

  DEVICE Offset start(int segment) const { return starts ? __ldg(starts + segment) : segment ? entries : 0; }

  // Stripes cut a line on which each segment's entries are followed by a gap, which stands for its fixed cost.
  // Without gaps they share out the entries alone, and further blocks take the short segments, one for each warp.
  DEVICE i64 place(int segment, Offset entry) const { return entry + i64(segment) * pass.gap; }
  DEVICE i64 stripe_begin() const { return i64(blockIdx.x) * pass.stripe_length; }
  DEVICE i64 stripe_end() const { return stripe_begin() + pass.stripe_length; }

  DEVICE int at(i64 on_line) const {
    return GroupSearch<WARP>{}(0, pass.segments - 1, [&](int s) { return place(s + 1, start(s + 1)) <= on_line; });
  }

  DEVICE Portion<Offset> portion(int segment) const {
    Offset begin = start(segment), end = start(segment + 1);
    i64 origin = place(segment, 0), first = origin + begin, last = max(origin + end - 1, first);
    auto within = [&](i64 at) { return Offset(clamp(at - origin, i64(begin), i64(end))); };
    auto stripe_of = [&](i64 at) {  // mostly without a division
      return at >= stripe_begin() && at < stripe_end() ? blockIdx.x : u32(at / pass.stripe_length);
    };
    const u32 first_stripe = stripe_of(first);
    if (!pass.splits_segments || end - begin <= SEGMENT_WEIGHT)  // a further portion would cost more than these entries
      return {begin, first_stripe == blockIdx.x ? end : begin, begin, first_stripe, first_stripe};
    return {within(stripe_begin()), within(stripe_end()), begin, first_stripe, stripe_of(last)};
  }
};

// A ragged tile is padded with the last key, which sorts behind all others and is never written.
template <int N>
DEVICE void load_keys(const Transposition& t, const SparseArrays& source, const EntryTile& tile, u32 (&key)[N]) {
  if (t.column_bytes > 2) return t.columns_of(source).load(tile, key, u32(t.columns - 1) + t.base);
  u16 short_key[N];  // widened afterwards, so that no load waits for the one before it
  tile.load(reinterpret_cast<const u16*>(source.second), short_key, u16(t.columns - 1));
  UNROLL for (int i = 0; i < N; i++) key[i] = short_key[i];
}

template <int N>
DEVICE bool has_stray_column(const Transposition& t, const SparseArrays& source, const EntryTile& tile,
                             const u32 (&key)[N]) {
  u32 stray = 0, high[N];
  if (t.column_bytes == 8) {
    t.columns_of(source).high_words().load(tile, high);
    UNROLL for (int i = 0; i < N; i++) stray |= high[i];
  }
  UNROLL for (int i = 0; i < N; i++) stray |= t.is_outside(key[i]);
  return stray;
}

// Counts a portion's digits. Lanes use 2^copy_bits copies of the counters, since neighbours often share a digit.
// The counters need a barrier before the call, and before they are used again.
// It sets `stray`, unless that is null, if a column is out of range.
template <class Offset>
DEVICE Digits<Unsigned<Offset>> count_digits(const Transposition& t, const Pass& pass, const SparseArrays& source,
                                             const Portion<Offset>& portion, u32* counters, int copy_bits,
                                             u32* stray = nullptr) {
  constexpr int BATCH = 16;
  const u32 copies = 1 << copy_bits;
  for (int i = threadIdx.x; i < owners(pass.bits) * OWNED << copy_bits; i += THREADS) counters[i] = 0;
  __syncthreads();
  u32* copy = counters + (threadIdx.x & copies - 1);
  ROLLED for (i64 begin = portion.begin; begin < portion.end; begin += BATCH * THREADS) {
    const EntryTile tile(begin, min(portion.end - begin, i64(BATCH * THREADS)));
    u32 key[BATCH];
    load_keys(t, source, tile, key);
    if (stray && has_stray_column(t, source, tile, key)) *stray = 1;
    tile.for_each_item<BATCH>([&](int i) {
      atomicAdd(copy + (t.checked(key[i]) >> pass.shift << copy_bits), u32(i < tile.mine));
    });
  }
  __syncthreads();
  Digits<Unsigned<Offset>> counts{};
  if (threadIdx.x < owners(pass.bits))
    for (u32 c = 0; c < copies; c++)  // each lane starts at another copy, and so in another bank
      UNROLL for (int d = 0; d < OWNED; d++)
        counts.of[d] += counters[(threadIdx.x * OWNED + d << copy_bits) + (c + threadIdx.x & copies - 1)];
  return counts;
}

// Digit counts, a row per stripe, of the portions that belong to longer segments. Only the digits' owners use them.
template <class Count> struct StripeCounts {
  const Pass& pass;
  Digits<Count>* table;

  DEVICE StripeCounts(const Pass& pass, const PassArrays& arrays)
      : pass(pass), table(static_cast<Digits<Count>*>(arrays.counts) + threadIdx.x) {}

  // Of the portion whose segment goes on in the next stripe. After a scan, the sum over the earlier stripes.
  DEVICE Digits<Count>& open(u32 stripe) const { return table[stripe * owners(pass.bits)]; }
  // Of the portion that ends a segment from an earlier stripe.
  DEVICE Digits<Count>& closing(u32 stripe) const { return open(pass.stripes + stripe); }

  DEVICE void add_open(Digits<Count>& sum, u32 first, u32 end) const {
    if (pass.is_scanned) {
      sum.add(open(end));
      sum.subtract(open(first));
    } else {
      _Pragma("unroll 4") for (u32 stripe = first; stripe < end; stripe++) sum.add(open(stripe));
    }
  }
};
