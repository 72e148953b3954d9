// What a run of duplicates may become besides its sum. Each is a kind of term, so a `TermReader` walks its runs.
#pragma once

#include "sparse/term.cuh"

// A value as an unsigned key, of which the largest wins. NaN has the largest of all, and -0 lies below +0.
template <class Value, bool IS_MAXIMUM> struct Extreme {
  using Key = Choose<sizeof(Value) == 8, u64, u32>;
  using Number = Choose<is_same<Value, Boolean>, u8, Wide<Value>>;
  static constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1), FLIP = IS_MAXIMUM ? 0 : ~Key(0);
  union Bits { Number number; Key key; };

  Key key;

  Extreme() = default;
  DEVICE explicit Extreme(Number x) {
    if constexpr (is_floating<Value>) {
      const Key bits = Bits{x}.key;
      key = x != x ? ~Key(0) : (bits & SIGN ? ~bits : bits | SIGN) ^ FLIP;
    } else {
      key = Key(x) ^ (Number(-1) < 0 ? SIGN : 0) ^ FLIP;
    }
  }

  DEVICE Value value() const {
    const Key rank = key ^ FLIP;
    if constexpr (is_floating<Value>) {
      Bits bits;
      bits.key = rank & SIGN ? rank ^ SIGN : ~rank;
      return convert<Value>(bits.number);
    } else {
      return convert<Value>(Number(rank ^ (Number(-1) < 0 ? SIGN : 0)));
    }
  }

  DEVICE Extreme operator+(Extreme other) const { return other.key > key ? other : *this; }
};

template <class Value, bool IS_MAXIMUM>
DEVICE Extreme<Value, IS_MAXIMUM> add(Extreme<Value, IS_MAXIMUM> a, Extreme<Value, IS_MAXIMUM> b) { return a + b; }

template <class Value, class OffsetType, bool IS_MAXIMUM> struct ExtremeKind {
  using Offset = OffsetType;
  using Stored = Value;
  using Joined = Extreme<Value, IS_MAXIMUM>;
  using LongSum = Joined;
  static_assert(sizeof(LongSum) <= PIECE_SUM_BYTES);
  static constexpr bool RUNS = true;

  DEVICE static Value finish(Joined extreme, Offset) { return extreme.value(); }
};

template <class Value, class Offset> using MaximumKind = ExtremeKind<Value, Offset, true>;
template <class Value, class Offset> using MinimumKind = ExtremeKind<Value, Offset, false>;

template <class Value, class Offset> struct MeanKind : TermKind<Value, Value, Value, Offset, true> {
  DEVICE static Value finish(Wide<Value> sum, Offset count) {
    const double divisor = count;
    if constexpr (is_complex<Value>) return convert<Value>(Complex<double>{sum.re / divisor, sum.im / divisor});
    else return convert<Value>(sum / divisor);
  }
};
