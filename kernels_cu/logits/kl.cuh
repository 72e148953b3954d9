// The KL divergence between two softmaxes, from sums that one pass can keep.
//
// Measure the logits x (input) and t (target) down from their running maxima, in units of the temperature. An entry
// then has the weights a = exp(x) and b = exp(t), the gap d = x - t, and the excess b (exp(d) - 1 - d), which is never
// negative. With A, B, D and G the sums of a, b, b d and the excess, and L = log(A / B),
//
//     KL = L - D / B = G / B - (exp(L) - 1 - L).
//
// The first form cancels to first order as the softmaxes approach each other. The second does not.
#pragma once

#include "logits/tally.cuh"

// exp(d) - 1 - d for a small gap, to the type's precision, by Taylor's series. Any float32 can be an immediate, so its
// coefficients are the true ones and the last factor is 1. In float64 they are times LAST!, which makes most as short.
template <class Real> DEVICE Real small_excess(Real d) {
  constexpr int LAST = is_same<Real, float> ? 7 : 14;
  double coefficient = is_same<Real, float> ? 1.0 / 5040 : 1;
  Real sum = coefficient;
  UNROLL for (int k = LAST; k > 2; k--) sum = fma(sum, d, Real(coefficient *= k));
  return d * d * sum * Real(0.5 / coefficient);
}

// u - log(1 + u) for u from -0.39 to 0.52, to the type's precision. With s = u / (2 + u), the logarithm is 2 atanh(s)
// and u - 2 s is u s, so nothing cancels.
template <class Real> DEVICE Real log_shortfall(Real u) {
  constexpr int LAST = is_same<Real, float> ? 11 : 25;
  Real s = u * reciprocal(2 + u), square = s * s, sum = Real(-2.0 / LAST);
  UNROLL for (int k = LAST - 2; k > 1; k -= 2) sum = fma(sum, square, Real(-2.0 / k));
  return s * fma(sum, square, u);
}

// A number as 2^exponent (1 + rest), where 1 + rest is within a factor of sqrt(2) of 1. It must be positive and well
// inside float32's range, or else NaN, which `rest` then is too.
template <class Real> struct Octave {
  Real scaled_exponent, rest;  // the exponent is times 2^23, as it lies in a float32

  DEVICE static Octave of(Real number) {
    constexpr u32 ONE = 0x3F800000, ROOT_OF_HALF = 0x3F3504F3, SIGN_AND_EXPONENT = 0xFF800000;
    u32 shift = (__float_as_uint(number) - ROOT_OF_HALF) & SIGN_AND_EXPONENT;
    return {Real(int(shift)), fma(number, Real(__uint_as_float(ONE - shift)), Real(-1))};
  }
};

template <class Real> struct KlEntry { Real a, b, gap; };

// An entry of no weight may have an infinite or undefined gap. Any finite one that is not small gives the right sums.
template <class Real> DEVICE Real gap_or_stand_in(Real gap, Real weight) { return weight == 0 ? Real(1) : gap; }

template <class Real> struct KlSums {
  Real a, b, gaps, excess;

  DEVICE void add(KlEntry<Real> entry) {
    Real gap = gap_or_stand_in(entry.gap, entry.b);
    a += entry.a;
    b += entry.b;
    gaps = fma(entry.b, gap, gaps);
    excess += pick(is_small_gap(gap), entry.b * small_excess(gap), entry.a - fma(entry.b, gap, entry.b));
  }

  // `old` is the old tops, weighed as an entry against the new.
  DEVICE KlSums rebased(KlEntry<Real> old) const {
    KlSums to{a * old.a, b * old.b};
    Real gap = gap_or_stand_in(old.gap, to.b), series = small_excess(gap);
    Real old_gaps = to.b == 0 ? Real(0) : gaps * old.b;
    to.gaps = fma(to.b, gap, old_gaps);
    Real second_order = fma(excess, old.a, fma(to.b, series, old_gaps * (gap + series)));
    to.excess = pick(is_small_gap(gap), second_order, to.a - to.b - to.gaps);
    return to;
  }

  DEVICE KlSums operator+(KlSums more) const {
    return {a + more.a, b + more.b, gaps + more.gaps, excess + more.excess};
  }
};

// KL(softmax(t) || softmax(x)). REVERSED swaps the two as they are weighed, and swaps their gradients back.
template <class Real, bool FINE, bool REVERSED> struct Kl : TallyPolicy<Real, PairTops<Real>, KlSums<Real>> {
  using Tops = PairTops<Real>;
  using Sums = KlSums<Real>;
  using TallyPolicy<Real, Tops, Sums>::TallyPolicy;

  // Stored PyTorch programs expect five numbers. Zeros stand for a masked token.
  struct Saved {
    Tops tops;
    Real inverse_b, log_ratio, mean_gap;  // 1 / B, L and D / B

    DEVICE bool is_masked() const { return inverse_b == 0; }
  };

  template <bool IS_FINE> DEVICE static KlEntry<Real> weigh(Temperature<Real> temperature, Real x, Real t, Tops tops) {
    Real of_x = temperature.weight(x - tops.x), of_t = temperature.weight(t - tops.t);
    Real gap = temperature.template gap<IS_FINE>(x, t, tops) * temperature.inverse;
    return REVERSED ? KlEntry<Real>{of_t, of_x, -gap} : KlEntry<Real>{of_x, of_t, gap};
  }

  template <int N> DEVICE void add(Sums& sums, Tops tops, const LogitRun<Real, N>& run) const {
    UNROLL for (int i = 0; i < N; i++) sums.add(weigh<FINE>(this->temperature, run.x[i], run.t[i], tops));
  }

  DEVICE Sums rebased(Sums sums, Tops from, Tops to) const {
    return sums.rebased(weigh<true>(this->temperature, from.x, from.t, to));
  }

  DEVICE LossTerms<Real> finish(Tally<Tops, Sums> tally, i64, Saved& saved) const {
    Sums sums = tally.sums;
    Real inverse_b = 1 / sums.b, mean_gap = sums.gaps * inverse_b, mean_excess = sums.excess * inverse_b;
    bool close = mean_excess < Real(0.1);  // which makes L a small gap
    // Both forms take L from one series, so the lanes never part. A and B are each at least 1 if there is a softmax.
    auto ratio = Octave<Real>::of(pick(sums.a == 0, not_a_number<Real>(), sums.a * inverse_b));
    Real rest = pick(close, mean_gap + mean_excess, ratio.rest), shortfall = log_shortfall(rest);
    Real log_rest = rest - shortfall, log_ratio = fma(ratio.scaled_exponent, Real(0x1p-23 / BITS_PER_NAT), log_rest);
    Real value = pick(close, mean_excess - shortfall, log_ratio - mean_gap);
    saved = {tally.tops, inverse_b, pick(close, log_rest, log_ratio), mean_gap};
    return {value < 0 ? Real(0) : value};
  }

  // With q and p the softmaxes of a and b, the derivatives are (q - p) / T and p (log p - log q - KL) / T.
  struct Slopes {
    Temperature<Real> temperature;
    Saved saved;
    Real per_a, per_b;

    DEVICE EntrySlopes<Real> at(Real x, Real t, int) const {
      KlEntry<Real> entry = weigh<FINE>(temperature, x, t, saved.tops);
      Real p = entry.b * per_b, gap = entry.gap - saved.log_ratio;
      Real of_a = pick(is_small_gap(gap), p * (gap + small_excess(gap)), fma(entry.a, per_a, -p));
      Real of_b = pick(entry.b == 0, Real(0), p * (saved.mean_gap - entry.gap));
      return EntrySlopes<Real>::of(REVERSED ? of_b : of_a, REVERSED ? of_a : of_b, x - saved.tops.x, t - saved.tops.t);
    }
  };

  // `upstream.divergence` is already divided by the temperature.
  DEVICE Slopes slopes(Saved saved, LossTerms<Real> upstream) const {
    Real per_b = saved.inverse_b * upstream.divergence;
    return {this->temperature, saved, per_b * power_of_two(saved.log_ratio * Real(-BITS_PER_NAT)), per_b};
  }
};
