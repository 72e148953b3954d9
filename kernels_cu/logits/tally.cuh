// A loss is a policy over one traversal of the tokens. Its state, a `Tally`, is the running maxima of some of a token's
// logits and sums that are measured down from those. Tallies merge, so one can leave the kernel: for the other stripes
// of its token, or for the other shards of its vocabulary. A policy has
//
//     Real, Number                    the types of its arithmetic, and of what it saves
//     Tops, Sums, State, Saved        the maxima, the sums, their tally, and a token's record for the backward pass
//     keeps(stripe)                   whether the token counts
//     begin(stripe)                   the tally of no entries
//     add(sums, tops, run)            adds a run of entries
//     rebased(sums, from, to)         the same entries' sums under higher tops, which is how tallies merge
//     finish(tally, token, saved)     the token's TERMS results
//     tops(saved)                     the token's largest logits
//     slopes(saved, upstream)         an object whose `at(x, t, entry)` gives the gradients of one entry
#pragma once

#include "common/log_exp.cuh"
#include "logits/reader.cuh"

// The hardware's is within 2 ulp. It gives 0 below 2^-126, a weight that no sum here could feel.
DEVICE float power_of_two(float x) { return flushing_exp2(x); }
DEVICE double power_of_two(double x) { return exp2(x); }

// The hardware's is within 1 ulp, for a normal number.
DEVICE float reciprocal(float x) { return flushing_reciprocal(x); }
DEVICE double reciprocal(double x) { return 1 / x; }

constexpr double BITS_PER_NAT = 1.4426950408889634;
template <class Real> constexpr Real LOWEST = is_same<Real, float> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

// Both sides are computed. Lanes seldom agree, so a branch per entry would only add to that.
template <class Real> DEVICE Real pick(bool first, Real a, Real b) { return first ? a : b; }

template <class Real> DEVICE bool is_small_gap(Real d) { return d * d < Real(0.25); }

// Tops are finite, so that -inf lies below them.
template <class Real> struct PairTops {
  Real x, t;

  DEVICE static PairTops lowest() { return {LOWEST<Real>, LOWEST<Real>}; }
  DEVICE static PairTops of(Real x, Real t) { return {x, t}; }
  DEVICE PairTops higher(PairTops other) const { return {max(x, other.x), max(t, other.t)}; }
};

struct Higher {
  template <class Tops> DEVICE Tops operator()(Tops a, Tops b) const { return a.higher(b); }
};

template <class Real> struct Temperature {
  Real inverse, inverse_in_bits;

  DEVICE explicit Temperature(double inverse) : inverse(inverse), inverse_in_bits(inverse * BITS_PER_NAT) {}

  DEVICE Real weight(Real below_top) const { return power_of_two(below_top * inverse_in_bits); }

  // (x - tops.x) - (t - tops.t). Subtracting the tops is exact for 16-bit logits, unless they are tiny. Wider ones are
  // FINE: they can differ by less than that subtraction rounds off, so where the tops are close too, x - t comes first.
  template <bool FINE> DEVICE Real gap(Real x, Real t, PairTops<Real> tops) const {
    Real top_gap = tops.x - tops.t;
    return pick(FINE && is_small_gap(top_gap * inverse), (x - t) - top_gap, (x - tops.x) - (t - tops.t));
  }
};

// A token's results, or the gradients that come back for them. The entropy has none.
template <class Real> struct LossTerms { Real divergence, cross_entropy, entropy; };

// One entry's gradients, and its share of -T times the temperature's. The logits enter the divergence as x / T and
// t / T, so that share is each logit times its gradient. A token's gradients sum to 0, so any origin will do.
template <class Real> struct EntrySlopes {
  Real x, t, temperature;

  DEVICE static EntrySlopes of(Real x, Real t, Real x_from_origin, Real t_from_origin) {
    return {x, t, pick(x == 0, Real(0), x * x_from_origin) + pick(t == 0, Real(0), t * t_from_origin)};
  }
};

template <class Tops, class Sums> struct Tally {
  Tops tops = Tops::lowest();
  Sums sums{};

  struct Storage {
    WarpTotals<Tops, THREADS> tops;
    WarpTotals<Sums, THREADS> sums;
  };
};

// What most policies share.
template <class Wide, class OwnTops, class OwnSums> struct TallyPolicy {
  using Real = Wide;
  using Number = Wide;
  using Tops = OwnTops;
  using Sums = OwnSums;
  using State = Tally<Tops, Sums>;
  static constexpr int TERMS = 1;
  static constexpr bool KNOWS_TOPS = false;  // whether `begin` gives the final tops

  LossCall call;
  Temperature<Real> temperature;

  DEVICE TallyPolicy(LossCall call, double inverse_temperature) : call(call), temperature(inverse_temperature) {}
  DEVICE bool keeps(const TokenStripe& stripe) const { return call.mask_keeps(stripe); }
  DEVICE State begin(const TokenStripe&) { return {}; }
  template <class Saved> DEVICE Tops tops(Saved saved) const { return saved.tops; }
  template <class Run> DEVICE void hide(Run&) const {}  // may set entries that the sums must leave out to -inf
};

template <class Policy>
DEVICE void raise(const Policy& policy, typename Policy::State& tally, typename Policy::Tops others) {
  typename Policy::Tops higher = tally.tops.higher(others);
  tally.sums = policy.rebased(tally.sums, tally.tops, higher);
  tally.tops = higher;
}

template <class Policy>
DEVICE void merge(const Policy& policy, typename Policy::State& tally, typename Policy::State part) {
  raise(policy, tally, part.tops);
  raise(policy, part, tally.tops);
  tally.sums = tally.sums + part.sums;
}

// All threads call it, and each gets its group's tally. Each reduction's barrier frees the other's storage.
template <class Policy>
DEVICE void merge_group(const Policy& policy, typename Policy::State& tally, Group group,
                        typename Policy::State::Storage& storage) {
  if (group.size == 1) return;
  __syncwarp();  // the lanes come from loops of different lengths
  raise(policy, tally, group.reduce(tally.tops, storage.tops, Higher{}));
  tally.sums = group.reduce(tally.sums, storage.sums, Plus{});
}

// Adding to -0 changes no number, so the compiler leaves the first additions out. Adding to 0 would change -0.
template <class Sums, class Real> DEVICE Sums minus_zeros() {
  Numbers<Sums, Real> sums;
  UNROLL for (int k = 0; k < sums.COUNT; k++) sums.numbers[k] = -Real(0);  // a range-for compiles to slower code
  return sums.whole;
}

template <class Policy, class Reader> struct AddTile {
  using Real = typename Policy::Real;
  using Tops = typename Policy::Tops;
  using Sums = typename Policy::Sums;

  const Policy& policy;
  const Reader& reader;
  typename Policy::State& tally;

  template <int... N, int... DEPTH, bool... OPENS> DEVICE void operator()(RunStarts<N, DEPTH, OPENS>... starts) const {
    take<(OPENS && ...)>(reader.template load<Real>(starts)...);
  }

  template <bool OPENS, class... Parts> DEVICE void take(Parts... parts) const {
    (hide(parts), ...);
    if constexpr (!Policy::KNOWS_TOPS) {
      Tops tops = tally.tops;
      (raise_tops(tops, parts), ...);
      if (!OPENS) tally.sums = policy.rebased(tally.sums, tally.tops, tops);
      tally.tops = tops;
    }
    Sums sums = minus_zeros<Sums, Real>();  // apart from the tally, which then rounds once per tile
    (add(sums, parts), ...);
    tally.sums = OPENS ? sums : tally.sums + sums;
  }

  template <int N, int DEPTH> DEVICE void hide(LogitTile<Real, N, DEPTH>& tile) const {
    UNROLL for (int run = 0; run < DEPTH; run++) policy.hide(tile.run[run]);
  }

  template <int N, int DEPTH> DEVICE static void raise_tops(Tops& tops, const LogitTile<Real, N, DEPTH>& tile) {
    UNROLL for (int run = 0; run < DEPTH; run++)
      UNROLL for (int i = 0; i < N; i++) tops = tops.higher(tops.of(tile.run[run].x[i], tile.run[run].t[i]));
  }

  template <int N, int DEPTH> DEVICE void add(Sums& sums, const LogitTile<Real, N, DEPTH>& tile) const {
    UNROLL for (int run = 0; run < DEPTH; run++) {
      if (run > 0 && run >= tile.count) break;
      policy.add(sums, tally.tops, tile.run[run]);
    }
  }
};

// All threads call it, and each gets the tally of its group's stripe.
template <class Policy, class Reader>
DEVICE typename Policy::State tally_stripe(Policy& policy, const Reader& reader, const TokenStripe& stripe, Group group,
                                           typename Policy::State::Storage& storage) {
  typename Policy::State tally = policy.begin(stripe);
  AddTile<Policy, Reader> add{policy, reader, tally};
  Reader::Walk::for_each_tile(stripe.length, reader.entries_before_pack(), group, add);
  merge_group(policy, tally, group, storage);
  return tally;
}
