// One term of a planned sum: the way from an entry to its stored values, and the sum of those.
//
// The order of additions depends on the run alone. Up to 33 values are added by a lane, as they are stored. A warp
// shares a longer run, and adds in 64 bits. Past LONGEST_WARP_RUN, `sum_pieces` has added each whole piece beforehand.
#pragma once

#include "common/warp.cuh"
#include "sparse/csr.cuh"
#include "sparse/sum_values.cuh"

struct SumTerm { SUM_TERM_FIELDS; };

// An integer as 2^32 high + low. Up to 2^31 of them add with no wrapping.
struct SplitInteger {
  i64 high, low;

  SplitInteger() = default;
  DEVICE SplitInteger(i64 high, i64 low) : high(high), low(low) {}
  DEVICE explicit SplitInteger(u64 x) : high(x >> 32), low(u32(x)) {}
  template <class T> DEVICE explicit SplitInteger(T x) : high(i64(x) >> 32), low(u32(x)) {}
};

DEVICE SplitInteger operator+(SplitInteger a, SplitInteger b) { return {a.high + b.high, a.low + b.low}; }
DEVICE SplitInteger add(SplitInteger a, SplitInteger b) { return a + b; }

// The types of a term's values, their product with the factor, the sum up to this term, and its order and runs.
template <class StoredType, class ProductType, class PartialType, class OffsetType, bool HAS_RUNS> struct TermKind {
  using Offset = OffsetType;
  using Stored = StoredType;
  using Product = Wide<ProductType>;
  using Partial = Wide<PartialType>;
  // Duplicates of booleans combine by OR. Those of integers wrap in the product's type, and never if that is a float.
  static constexpr bool IS_SPLIT = HAS_RUNS && is_integer<Stored> && is_floating<Product>;
  using Joined = Choose<is_floating<Stored> || (is_integer<Stored> && is_integer<Product>), Product,
                        Choose<IS_SPLIT, SplitInteger, Stored>>;
  using LongFloat = Choose<is_complex<Joined>, Complex<double>, double>;
  using LongSum = Choose<is_floating<Joined>, LongFloat, Choose<IS_SPLIT, SplitInteger, u64>>;
  static_assert(sizeof(LongSum) <= PIECE_SUM_BYTES);
  static constexpr bool RUNS = HAS_RUNS;
};

template <class Kind, bool IS_PACKED> struct TermReader {
  using Offset = typename Kind::Offset;
  using Place = Unsigned<Offset>;  // with room for a step past the end
  using Stored = typename Kind::Stored;
  using Joined = typename Kind::Joined;
  using LongSum = typename Kind::LongSum;

  const Stored* values;
  const Offset *order, *runs;
  LongSum* pieces;
  i64 stride, feature_stride, width;

  DEVICE TermReader(const SumTerm& term, i64 width)
      : values(static_cast<const Stored*>(term.values)), order(static_cast<const Offset*>(term.order)),
        runs(static_cast<const Offset*>(term.runs)), pieces(static_cast<LongSum*>(term.pieces)), stride(term.stride),
        feature_stride(term.feature_stride), width(width) {}

  DEVICE Stored at(Offset place, u32 feature) const {
    return IS_PACKED ? values[place] : values[place * stride + feature * feature_stride];
  }

  // The values at N sorted places. All the places are loaded before the first value waits for one.
  template <int N, class Sorted>
  DEVICE void gather(const bool (&has)[N], const Sorted (&sorted)[N], const u32 (&feature)[N],
                     Stored (&value)[N]) const {
    Offset place[N];
    UNROLL for (int i = 0; i < N; i++) place[i] = sorted[i];
    if (order) {
      UNROLL for (int i = 0; i < N; i++) place[i] = has[i] ? order[sorted[i]] : 0;
    }
    UNROLL for (int i = 0; i < N; i++) value[i] = has[i] ? at(place[i], feature[i]) : Stored{};
  }

  // Adds every STEPth sorted value of [begin, end) in turn, with AHEAD loads in flight.
  template <int STEP, int AHEAD, class Sum> DEVICE Sum add_every(Sum sum, Place begin, Place end, u32 feature) const {
    ROLLED for (; begin < end; begin += AHEAD * STEP) {
      bool has[AHEAD];
      Place sorted[AHEAD];
      u32 features[AHEAD];
      Stored value[AHEAD];
      UNROLL for (int i = 0; i < AHEAD; i++) {
        sorted[i] = begin + i * STEP;
        has[i] = sorted[i] < end;
        features[i] = feature;
      }
      gather(has, sorted, features, value);
      UNROLL for (int i = 0; i < AHEAD; i++)
        if (has[i]) sum = add(sum, convert<Sum>(value[i]));
    }
    return sum;
  }

  // The whole warp must call it, with the same arguments.
  DEVICE LongSum sum_long(Place begin, Place end, u32 feature) const {
    constexpr int AHEAD = sizeof(Stored) > 8 ? 4 : 8;
    LongSum sum = nothing<LongSum>();
    if (pieces && end - begin >= LONGEST_WARP_RUN) {
      Place first = ceil_div(begin, Place(PIECE)), last = end / PIECE;
      sum = add_every<WARP, AHEAD>(sum, begin + lane_id(), first * PIECE, feature);
      _Pragma("unroll 8") for (Place piece = first + lane_id(); piece < last; piece += WARP)
        sum = add(sum, pieces[piece * width + feature]);
      begin = last * PIECE;
    }
    sum = add_every<WARP, AHEAD>(sum, begin + lane_id(), end, feature);
    __syncwarp();
    return warp_reduce(sum);
  }

  // Adds the sorted values [begin, end), which follow a run's first. The whole warp must call it.
  DEVICE Joined add_rest(Joined sum, Place begin, Place end, u32 feature) const {
    bool is_long = end > begin + WARP;
    sum = add_every<1, 4>(sum, begin, is_long ? begin : end, feature);
    __syncwarp();
    ROLLED for (u32 lanes = __ballot_sync(ALL_LANES, is_long); lanes; lanes &= lanes - 1) {
      int owner = __ffs(lanes) - 1;
      LongSum rest = sum_long(__shfl_sync(ALL_LANES, begin, owner), __shfl_sync(ALL_LANES, end, owner),
                              __shfl_sync(ALL_LANES, feature, owner));
      if (lane_id() == owner) sum = convert<Joined>(add(convert<LongSum>(sum), rest));
    }
    return sum;
  }

  // The sum of each entry's duplicates. The whole warp must call it.
  template <int N, class Entry>
  DEVICE void load(const bool (&has)[N], const Entry (&entry)[N], const u32 (&feature)[N], Joined (&joined)[N]) const {
    Stored first[N];
    if constexpr (Kind::RUNS) {
      Place begin[N], end[N];
      UNROLL for (int i = 0; i < N; i++) {
        const Offset* run = runs + (has[i] ? entry[i] : 0);
        begin[i] = run[0];
        end[i] = run[1];
      }
      gather(has, begin, feature, first);
      UNROLL for (int i = 0; i < N; i++)
        joined[i] = add_rest(convert<Joined>(first[i]), begin[i] + 1, has[i] ? end[i] : 0, feature[i]);
    } else {
      gather(has, entry, feature, first);
      UNROLL for (int i = 0; i < N; i++) joined[i] = convert<Joined>(first[i]);
    }
  }
};
