// Adds to a policy the entropy of the student at the temperature, from the same read. It saves nothing and has no
// gradient. With w = 2^z for each entry's z bits below the top, it is log(sum of w) - log(2) (sum of w z) / (sum of w).
// Neither term is negative, so nothing cancels.
#pragma once

#include "logits/tally.cuh"

template <class Inner> struct EntropySums {
  typename Inner::Sums inner;
  typename Inner::Real total, moment;

  DEVICE EntropySums operator+(EntropySums more) const {
    return {inner + more.inner, total + more.total, moment + more.moment};
  }
};

template <class Inner> struct Entropic : Inner {
  using Real = typename Inner::Real;
  using Tops = typename Inner::Tops;
  using Sums = EntropySums<Inner>;
  using State = Tally<Tops, Sums>;

  Real bits_per_logit;

  DEVICE Entropic(LossCall call, double inverse_temperature)
      : Inner(call, inverse_temperature), bits_per_logit(inverse_temperature * BITS_PER_NAT) {}

  // An entry of no weight may be -inf, which must not meet its weight of 0.
  DEVICE static Real finite(Real bits) { return max(bits, Real(-2048)); }

  DEVICE State begin(const TokenStripe& stripe) {
    typename Inner::State tally = Inner::begin(stripe);
    return {tally.tops, {tally.sums}};
  }

  template <int N> DEVICE void add(Sums& sums, Tops tops, const LogitRun<Real, N>& run) const {
    Inner::add(sums.inner, tops, run);
    UNROLL for (int i = 0; i < N; i++) {
      Real bits = (run.x[i] - tops.x) * bits_per_logit, weight = power_of_two(bits);
      sums.total += weight;
      sums.moment = fma(weight, finite(bits), sums.moment);
    }
  }

  DEVICE Sums rebased(Sums sums, Tops from, Tops to) const {
    Real bits = (from.x - to.x) * bits_per_logit, weight = power_of_two(bits);
    return {Inner::rebased(sums.inner, from, to), sums.total * weight,
            fma(sums.total, finite(bits), sums.moment) * weight};
  }

  DEVICE LossTerms<Real> finish(State tally, i64 token, typename Inner::Saved& saved) const {
    LossTerms<Real> terms = Inner::finish({tally.tops, tally.sums.inner}, token, saved);
    terms.entropy = logarithm(tally.sums.total) - tally.sums.moment / tally.sums.total * Real(1 / BITS_PER_NAT);
    return terms;
  }
};
