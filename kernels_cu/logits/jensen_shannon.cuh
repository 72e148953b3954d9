// The Jensen-Shannon divergence beta KL(p || m) + alpha KL(q || m), where alpha = 1 - beta and m = beta p + alpha q.
//
// An entry's term needs both softmaxes' normalisers, so it takes two passes: `Normalisers`, and then `Mixture`. The
// term beta p log(p / m) + alpha q log(q / m) is never negative, and is of second order in the gap d = log(q / p). For
// a small gap it comes from its series in d, whose coefficients the host works out from beta.
#pragma once

#include "logits/tally.cuh"

// Zeros stand for a masked token.
template <class Real> struct MixtureSaved {
  PairTops<Real> tops;
  Real inverse_b, log_ratio;  // 1 / B and log(A / B), where A and B are the sums of the weights under those tops
  Real of_q, of_p;            // KL(q || m) and KL(p || m), from the second pass

  DEVICE bool is_masked() const { return inverse_b == 0; }
};

template <class Real> struct WeightSums {
  Real a, b;

  DEVICE WeightSums operator+(WeightSums more) const { return {a + more.a, b + more.b}; }
};

template <class Real> struct Normalisers : TallyPolicy<Real, PairTops<Real>, WeightSums<Real>> {
  using Tops = PairTops<Real>;
  using Sums = WeightSums<Real>;
  using Saved = MixtureSaved<Real>;
  using TallyPolicy<Real, Tops, Sums>::TallyPolicy;

  DEVICE Sums weigh(Real x, Real t, Tops tops) const {
    return {this->temperature.weight(x - tops.x), this->temperature.weight(t - tops.t)};
  }

  template <int N> DEVICE void add(Sums& sums, Tops tops, const LogitRun<Real, N>& run) const {
    UNROLL for (int i = 0; i < N; i++) sums = sums + weigh(run.x[i], run.t[i], tops);
  }

  DEVICE Sums rebased(Sums sums, Tops from, Tops to) const {
    Sums old = weigh(from.x, from.t, to);
    return {sums.a * old.a, sums.b * old.b};
  }

  DEVICE LossTerms<Real> finish(Tally<Tops, Sums> tally, i64, Saved& saved) const {
    saved = {tally.tops, 1 / tally.sums.b, logarithm(tally.sums.a / tally.sums.b)};
    return {};
  }
};

// B times the divergence, and B times KL(q || m).
template <class Real> struct MixtureSums {
  Real terms, of_q;

  DEVICE MixtureSums operator+(MixtureSums more) const { return {terms + more.terms, of_q + more.of_q}; }
};

// B q, B p and their logarithms over m.
template <class Real> struct MixedEntry {
  Real q, p, log_q, log_p, gap;
  bool is_close;
};

// ROUGH takes the hardware's logarithm and shorter series, for half the instructions. An entry's term is then within
// about 1e-5 at worst, provided that beta is from 0.1 to 0.9.
template <class Real, bool FINE, bool ROUGH> struct Mixture : TallyPolicy<Real, PairTops<Real>, MixtureSums<Real>> {
  using Tops = PairTops<Real>;
  using Sums = MixtureSums<Real>;
  using Saved = MixtureSaved<Real>;
  using TallyPolicy<Real, Tops, Sums>::TallyPolicy;

  static constexpr bool KNOWS_TOPS = true, IS_FLOAT = is_same<Real, float>;
  // The series converge for gaps below pi, whatever beta.
  static constexpr Real CLOSE_GAP = IS_FLOAT ? 0.7 : 0.25, EPSILON = IS_FLOAT ? 0x1p-23 : 0x1p-52;
  static constexpr int TERM_COEFFICIENTS = ROUGH ? 7 : IS_FLOAT ? 9 : 15;
  static constexpr int LOG_COEFFICIENTS = ROUGH ? 3 : TERM_COEFFICIENTS;
  static constexpr Real TINY = IS_FLOAT ? 0x1p-125 : 0x1p-1021;  // keeps an entry of no weight from dividing 0 by 0

  Real log_ratio;  // of the stripe in hand

  DEVICE Real beta() const { return IS_FLOAT ? series().float_weights[0] : series().double_weights[0]; }
  DEVICE Real alpha() const { return IS_FLOAT ? series().float_weights[1] : series().double_weights[1]; }
  DEVICE const MixtureSeries& series() const { return this->call.options.series; }

  template <int COUNT, class Floats, class Doubles>
  DEVICE static Real polynomial(const Floats& floats, const Doubles& doubles, Real gap) {
    Real sum = IS_FLOAT ? Real(floats[COUNT - 1]) : Real(doubles[COUNT - 1]);
    UNROLL for (int k = COUNT - 2; k >= 0; k--) sum = fma(sum, gap, IS_FLOAT ? Real(floats[k]) : Real(doubles[k]));
    return sum;
  }

  // The logarithms are those for a gap that is not close.
  DEVICE MixedEntry<Real> weigh(Real x, Real t, Tops tops, Real log_ratio) const {
    Temperature<Real> temperature = this->temperature;
    Real q = power_of_two(fma(x - tops.x, temperature.inverse_in_bits, log_ratio * Real(-BITS_PER_NAT)));
    Real p = temperature.weight(t - tops.t);
    Real gap = fma(temperature.template gap<FINE>(x, t, tops), temperature.inverse, -log_ratio);
    Real m = fma(beta(), p, fma(alpha(), q, TINY)), log_q, log_p;
    if constexpr (ROUGH) {
      Real inverse_m = flushing_reciprocal(m);
      log_q = flushing_log2(fma(q, inverse_m, TINY)) * Real(1 / BITS_PER_NAT);
      log_p = flushing_log2(fma(p, inverse_m, TINY)) * Real(1 / BITS_PER_NAT);
    } else {
      Real spread = (q - p) / m;
      log_q = log1p(max(beta() * spread, EPSILON - 1));
      log_p = log1p(max(-alpha() * spread, EPSILON - 1));
    }
    return {q, p, log_q, log_p, gap, gap * gap < CLOSE_GAP * CLOSE_GAP};
  }

  // For a close gap, log(q / m) = d (beta + d H(d)) and log(p / m) = d (-alpha + d H(d)).
  template <int COUNT> DEVICE Real close_log(Real slope, Real gap) const {
    return gap * fma(gap, polynomial<COUNT>(series().float_log, series().double_log, gap), slope);
  }

  DEVICE Saved normalisers(i64 token) const { return this->call.template saved<Mixture>(token); }
  DEVICE bool keeps(const TokenStripe& stripe) const { return !normalisers(stripe.token).is_masked(); }

  DEVICE Tally<Tops, Sums> begin(const TokenStripe& stripe) {
    Saved saved = stripe.is_live ? normalisers(stripe.token) : Saved{};
    log_ratio = saved.log_ratio;
    return {saved.tops};
  }

  template <int N> DEVICE void add(Sums& sums, Tops tops, const LogitRun<Real, N>& run) const {
    UNROLL for (int i = 0; i < N; i++) {
      MixedEntry<Real> entry = weigh(run.x[i], run.t[i], tops, log_ratio);
      Real gap = entry.gap;
      Real of_q = entry.q * pick(entry.is_close, close_log<LOG_COEFFICIENTS>(beta(), gap), entry.log_q);
      Real close = gap * gap * polynomial<TERM_COEFFICIENTS>(series().float_term, series().double_term, gap);
      sums.terms = fma(entry.p, pick(entry.is_close, close, beta() * entry.log_p), sums.terms);
      if (!entry.is_close) sums.terms = fma(alpha(), of_q, sums.terms);
      sums.of_q += of_q;
    }
  }

  DEVICE Sums rebased(Sums sums, Tops, Tops) const { return sums; }

  // An error e in `log_ratio` adds beta e to KL(q || m), and alpha beta e^2 / 2 to the divergence. Where that could be
  // felt, the true KL(q || m) is far smaller still, so it shows e. In the gradients, e cancels by itself.
  DEVICE LossTerms<Real> finish(Tally<Tops, Sums> tally, i64 token, Saved& saved) const {
    saved = normalisers(token);
    Real value = tally.sums.terms * saved.inverse_b;
    saved.of_q = tally.sums.of_q * saved.inverse_b;
    saved.of_p = fma(-alpha(), saved.of_q, value) / beta();
    if (value < alpha() * beta() * EPSILON) value -= alpha() * (saved.of_q / beta()) * saved.of_q / 2;
    return {value < 0 ? Real(0) : value};
  }

  // The derivatives are alpha q (log(q / m) - KL(q || m)) / T and beta p (log(p / m) - KL(p || m)) / T.
  struct Slopes {
    const Mixture& mixture;
    Saved saved;
    Real per_q, per_p;

    DEVICE EntrySlopes<Real> at(Real x, Real t, int) const {
      constexpr int COUNT = TERM_COEFFICIENTS - 2 * ROUGH;
      MixedEntry<Real> entry = mixture.weigh(x, t, saved.tops, saved.log_ratio);
      Real log_q = pick(entry.is_close, mixture.template close_log<COUNT>(mixture.beta(), entry.gap), entry.log_q);
      Real log_p = pick(entry.is_close, mixture.template close_log<COUNT>(-mixture.alpha(), entry.gap), entry.log_p);
      Real of_x = entry.q * per_q * (log_q - saved.of_q), of_t = entry.p * per_p * (log_p - saved.of_p);
      return EntrySlopes<Real>::of(of_x, of_t, x - saved.tops.x, t - saved.tops.t);
    }
  };

  DEVICE Slopes slopes(Saved saved, LossTerms<Real> upstream) const {
    Real scale = saved.inverse_b * upstream.divergence;
    return {*this, saved, alpha() * scale, beta() * scale};
  }
};
