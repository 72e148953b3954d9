// One term of a planned sum: the way from an entry to its stored values, and the sum of those.
//
// The order of additions depends on the run alone. Up to 33 values are added by a lane, as they are stored. A warp
// shares a longer run, and adds in 64 bits. Past LONGEST_WARP_RUN, `sum_pieces` has added each whole piece beforehand.
#pragma once

#include "common/warp.cuh"
#include "sparse/sum_values.cuh"

struct SumTerm { SUM_TERM_FIELDS; };

// The types of a term's values, of their product with the factor, of the sum up to this term, and of its order and runs.
template <class StoredType, class ProductType, class PartialType, class OffsetType, bool HAS_RUNS> struct TermKind {
  using Offset = OffsetType;
  using Stored = StoredType;
  using Product = Wide<ProductType>;
  using Partial = Wide<PartialType>;
  // Duplicates mean what they do in their own library: integers wrap, and booleans combine by OR.
  using Joined = Choose<is_floating<Stored>, Product, Stored>;
  using LongSum = Choose<is_complex<Joined>, Complex<double>, Choose<is_floating<Joined>, double, u64>>;
  static constexpr bool RUNS = HAS_RUNS;
};

template <class Kind> struct TermReader {
  using Offset = typename Kind::Offset;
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

  DEVICE Offset place_of(Offset sorted) const { return order ? order[sorted] : sorted; }
  DEVICE Stored at(Offset place, u32 feature) const { return values[place * stride + feature * feature_stride]; }

  // This lane's share of the sorted values [begin, end).
  DEVICE LongSum add_strided(LongSum sum, i64 begin, i64 end, u32 feature) const {
    _Pragma("unroll 4") for (i64 i = begin + lane_id(); i < end; i += WARP)
      sum = add(sum, convert<LongSum>(at(place_of(i), feature)));
    return sum;
  }

  // The whole warp must call it, with the same arguments.
  DEVICE LongSum sum_long(i64 begin, i64 end, u32 feature) const {
    LongSum sum = nothing<LongSum>();
    if (pieces && end - begin >= LONGEST_WARP_RUN) {
      i64 first = ceil_div(begin, i64(PIECE)), last = end / PIECE;
      sum = add_strided(sum, begin, first * PIECE, feature);
      _Pragma("unroll 4") for (i64 piece = first + lane_id(); piece < last; piece += WARP)
        sum = add(sum, pieces[piece * width + feature]);
      begin = last * PIECE;
    }
    sum = add_strided(sum, begin, end, feature);
    __syncwarp();
    return warp_reduce(sum);
  }

  // Adds the sorted values [begin, end), which follow a run's first. The whole warp must call it.
  DEVICE Joined add_rest(Joined sum, Offset begin, Offset end, u32 feature) const {
    constexpr int AHEAD = 4;  // loads in flight
    bool is_long = end - begin > WARP;
    ROLLED for (int done = 0, count = is_long ? 0 : end - begin; done < count; done += AHEAD) {
      Offset place[AHEAD];
      Stored value[AHEAD];
      UNROLL for (int i = 0; i < AHEAD; i++) place[i] = place_of(begin + min(done + i, count - 1));
      UNROLL for (int i = 0; i < AHEAD; i++) value[i] = at(place[i], feature);
      UNROLL for (int i = 0; i < AHEAD; i++)
        if (done + i < count) sum = add(sum, convert<Joined>(value[i]));
    }
    __syncwarp();
    ROLLED for (u32 lanes = __ballot_sync(ALL_LANES, is_long); lanes; lanes &= lanes - 1) {
      int owner = __ffs(lanes) - 1;
      LongSum rest = sum_long(__shfl_sync(ALL_LANES, begin, owner), __shfl_sync(ALL_LANES, end, owner),
                              __shfl_sync(ALL_LANES, feature, owner));
      if (lane_id() == owner) sum = convert<Joined>(add(convert<LongSum>(sum), rest));
    }
    return sum;
  }

  // The whole warp must call it. Each stage loads for the whole batch before the next one waits for it.
  template <int N>
  DEVICE void load(const bool (&has)[N], Offset (&entry)[N], const u32 (&feature)[N], Joined (&joined)[N]) const {
    Offset end[N] = {}, place[N];
    Stored first[N] = {};
    if constexpr (Kind::RUNS) {
      UNROLL for (int i = 0; i < N; i++) {
        const Offset* run = runs + (has[i] ? entry[i] : 0);
        entry[i] = run[0];
        end[i] = run[1];
      }
    }
    UNROLL for (int i = 0; i < N; i++) place[i] = entry[i];
    if (order) {
      UNROLL for (int i = 0; i < N; i++) place[i] = has[i] ? order[entry[i]] : 0;
    }
    UNROLL for (int i = 0; i < N; i++)
      if (has[i]) first[i] = at(place[i], feature[i]);
    UNROLL for (int i = 0; i < N; i++) joined[i] = convert<Joined>(first[i]);
    if constexpr (Kind::RUNS) {
      UNROLL for (int i = 0; i < N; i++) joined[i] = add_rest(joined[i], entry[i] + 1, has[i] ? end[i] : 0, feature[i]);
    }
  }
};
