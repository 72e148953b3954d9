// The divergence between two softmaxes, from sums that one pass can keep.
//
// Measure the logits x (input) and t (target) down from their running maxima, in units of the temperature. A word then
// has the weights a = exp(x) and b = exp(t), the gap d = x - t, and the excess b (exp(d) - 1 - d), which is never
// negative. With A, B, D and G the sums of a, b, b d and the excess, and L = log(A / B),
//
//     KL = L - D / B = G / B - (exp(L) - 1 - L).
//
// The first form cancels to first order as the softmaxes approach each other. The second does not.
#pragma once

#include "dense/log_exp.cuh"
#include "common/ptx.cuh"

// The hardware's is within 2 ulp. It gives 0 below 2^-126, a weight that no sum here could feel.
DEVICE float power_of_two(float x) { return flushing_exp2(x); }
DEVICE double power_of_two(double x) { return exp2(x); }

constexpr double BITS_PER_NAT = 1.4426950408889634;
template <class Real> constexpr Real LOWEST = is_same<Real, float> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

// Both sides are computed. Lanes seldom agree, so a branch a word would only add to that.
template <class Real> DEVICE Real pick(bool first, Real a, Real b) { return first ? a : b; }

template <class Real> DEVICE bool is_small_gap(Real d) { return d * d < Real(0.25); }

// exp(d) - 1 - d for a small gap, to the type's precision, by Taylor's series.
template <class Real> DEVICE Real small_excess(Real d) {
  constexpr int LAST = is_same<Real, float> ? 7 : 14;
  double coefficient = LAST;  // times LAST!, so that most are short enough to be immediates and need no registers
  Real sum = d + LAST;
  UNROLL for (int k = LAST - 1; k > 2; k--) sum = fma(sum, d, Real(coefficient *= k));
  return d * d * sum * Real(0.5 / coefficient);
}

template <class Real> struct Tops { Real x, t; };

struct Higher {
  template <class Real> DEVICE Tops<Real> operator()(Tops<Real> p, Tops<Real> q) const {
    return {max(p.x, q.x), max(p.t, q.t)};
  }
};

template <class Real> struct Word { Real a, b, gap; };

template <class Real> struct Temperature {
  Real inverse, inverse_in_bits;

  DEVICE explicit Temperature(double inverse) : inverse(inverse), inverse_in_bits(inverse * BITS_PER_NAT) {}

  // Subtracting the tops is exact for 16-bit logits, unless they are tiny. Wider ones are FINE: they can differ by
  // less than that subtraction rounds off, so where the tops are close too, the gap is taken first.
  template <bool FINE> DEVICE Word<Real> weigh(Real x, Real t, Tops<Real> tops) const {
    Real below_x = x - tops.x, below_t = t - tops.t, top_gap = tops.x - tops.t;
    Real gap = pick(FINE && is_small_gap(top_gap * inverse), (x - t) - top_gap, below_x - below_t);
    return {power_of_two(below_x * inverse_in_bits), power_of_two(below_t * inverse_in_bits), gap * inverse};
  }
};

// A word of no weight may have an infinite or undefined gap. Any finite one that is not small gives the right sums.
template <class Real> DEVICE Real gap_or_stand_in(Real gap, Real weight) { return weight == 0 ? Real(1) : gap; }

template <class Real> struct Sums {
  Real a, b, gaps, excess;

  DEVICE void add(Word<Real> word) {
    Real gap = gap_or_stand_in(word.gap, word.b);
    a += word.a;
    b += word.b;
    gaps = fma(word.b, gap, gaps);
    excess += pick(is_small_gap(gap), word.b * small_excess(gap), word.a - fma(word.b, gap, word.b));
  }

  // The same words' sums from higher tops. `old` is the old tops, weighed as a word against the new.
  DEVICE Sums rebased(Word<Real> old) const {
    Sums to{a * old.a, b * old.b};
    Real gap = gap_or_stand_in(old.gap, to.b), series = small_excess(gap);
    Real old_gaps = to.b == 0 ? Real(0) : gaps * old.b;
    to.gaps = fma(to.b, gap, old_gaps);
    Real second_order = fma(excess, old.a, fma(to.b, series, old_gaps * (gap + series)));
    to.excess = pick(is_small_gap(gap), second_order, to.a - to.b - to.gaps);
    return to;
  }

  DEVICE Sums operator+(Sums more) const { return {a + more.a, b + more.b, gaps + more.gaps, excess + more.excess}; }
};

// All that the backward pass needs of a token. Zeros stand for a masked one.
template <class Real> struct Saved {
  Tops<Real> tops;
  Real inverse_b, log_ratio, mean_gap;  // 1 / B, L and D / B
};

// Some of a token's words.
template <class Real> struct Tally {
  Tops<Real> tops{LOWEST<Real>, LOWEST<Real>};  // finite, so that -inf lies below them
  Sums<Real> sums{};

  DEVICE static Tally masked() { return {{0, 0}, {0, -1}}; }  // merging keeps the weight negative
  DEVICE bool is_masked() const { return sums.b < 0; }

  DEVICE void raise(Tops<Real> others, Temperature<Real> temperature) {
    Tops<Real> higher = Higher{}(tops, others);
    sums = sums.rebased(temperature.template weigh<true>(tops.x, tops.t, higher));
    tops = higher;
  }

  DEVICE Real divergence(Saved<Real>& saved) const {
    Real inverse_b = 1 / sums.b, mean_gap = sums.gaps * inverse_b, mean_excess = sums.excess * inverse_b;
    bool close = mean_excess < Real(0.1);  // which makes L a small gap
    Real log_ratio = close ? log1p(mean_gap + mean_excess) : logarithm(sums.a * inverse_b);
    Real value = close ? mean_excess - small_excess(log_ratio) : log_ratio - mean_gap;
    saved = {tops, inverse_b, log_ratio, mean_gap};
    return value < 0 ? Real(0) : value;
  }
};

// With q and p the softmaxes of x and t, the derivatives are (q - p) / T and p (log p - log q - KL) / T.
template <class Real> struct Slopes {
  Real per_a, per_b, log_ratio, mean_gap;

  // `scale` is the gradient of the token's divergence over the temperature.
  DEVICE Slopes(Saved<Real> saved, Real scale)
      : per_b(saved.inverse_b * scale), log_ratio(saved.log_ratio), mean_gap(saved.mean_gap) {
    per_a = per_b * power_of_two(log_ratio * Real(-BITS_PER_NAT));
  }

  DEVICE Real of_input(Word<Real> word) const {
    Real p = word.b * per_b, gap = word.gap - log_ratio;
    return pick(is_small_gap(gap), p * (gap + small_excess(gap)), fma(word.a, per_a, -p));
  }

  DEVICE Real of_target(Word<Real> word) const {
    return pick(word.b == 0, Real(0), word.b * per_b * (mean_gap - word.gap));
  }
};
