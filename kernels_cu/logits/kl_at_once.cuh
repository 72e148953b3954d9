// KL(softmax(t) || softmax(x)) of 16-bit logits, for a step that has too few instructions to spare for `Kl`.
//
// The first pass finds only the normalisers. With g = log(q / p), the second gives both an entry's gradient
// p (exp(g) - 1) and its term p (exp(g) - 1 - g). The gradients would sum to 0 if L were exact, so their sum is its
// error, which moves the loss only to second order.
#pragma once

#include "logits/jensen_shannon.cuh"
#include "logits/kl.cuh"
#include "logits/labels.cuh"

using ShortKl = Kl<float, false, false>;  // whose backward pass reads what these save

struct KlNormalisers : Normalisers<float> {
  using Saved = ShortKl::Saved;
  using Normalisers::Normalisers;

  DEVICE LossTerms<float> finish(State tally, i64 token, Saved& saved) const {
    Normalisers::Saved found;
    Normalisers::finish(tally, token, found);
    saved = {found.tops, found.inverse_b, found.log_ratio};
    return {};
  }
};

// B times the sums of the terms and of the gradients.
struct KlRemainder {
  float terms, slopes;

  DEVICE KlRemainder operator+(KlRemainder more) const { return {terms + more.terms, slopes + more.slopes}; }
};

struct KlAtOnce : ShortKl {
  using ShortKl::ShortKl;

  mutable KlRemainder of_run;  // to which each entry's gradient adds

  struct Slopes {
    const KlAtOnce& policy;
    Saved saved;
    float per_b;

    DEVICE EntrySlopes<float> at(float x, float t, int) const {
      Temperature<float> temperature = policy.temperature;
      float shift = saved.log_ratio * float(-BITS_PER_NAT);
      float a = power_of_two(fma(x - saved.tops.x, temperature.inverse_in_bits, shift));
      float b = temperature.weight(t - saved.tops.t);
      float gap = fma(temperature.gap<false>(x, t, saved.tops), temperature.inverse, -saved.log_ratio);
      gap = gap_or_stand_in(gap, b);
      bool is_close = is_small_gap(gap);
      float close = b * small_excess(gap), slope = pick(is_close, fma(b, gap, close), a - b);
      policy.of_run = policy.of_run + KlRemainder{pick(is_close, close, fma(-b, gap, slope)), slope};
      return {slope * per_b};
    }
  };

  DEVICE Slopes slopes(Saved saved, LossTerms<float> upstream) const {
    return {*this, saved, saved.inverse_b * upstream.divergence};
  }

  // Completes `saved`, and gives the divergence. If the softmaxes are so close that a 16-bit gradient could show the
  // error in L, it `must_repeat`. So it must if L itself is tiny: the likeliest entry's gradient is then about -L p,
  // which for a confident token is as small as the divergence, and not as its root.
  DEVICE static float settle(KlRemainder sums, Saved& saved, bool& must_repeat) {
    float error = sums.slopes * saved.inverse_b, value = sums.terms * saved.inverse_b - error * error / 2;
    value = value < 0 ? 0 : value;
    saved.log_ratio += error;
    saved.mean_gap = saved.log_ratio - value;
    must_repeat = error * (error / value) > 0x1p-24f ||  // the square alone could vanish
                  fabs(error) > 0x1p-11f * fabs(saved.log_ratio);
    return value;
  }
};

template <class Policy> constexpr bool IS_AT_ONCE = is_same<Policy, KlAtOnce> || is_same<Policy, Labelled<KlAtOnce>>;

DEVICE KlRemainder& of_run(KlAtOnce& policy) { return policy.of_run; }
DEVICE KlRemainder& of_run(Labelled<KlAtOnce>& policy) { return policy.divergence.of_run; }

// Visits tiles as `Differentiate` does, and sums the runs that are new.
template <class Differentiate> struct DifferentiateAndSum {
  const Differentiate& differentiate;
  KlRemainder &of_run, &sums;

  template <int N, int DEPTH> DEVICE void operator()(RunStarts<N, DEPTH> starts) const {
    LogitTile<float, N, DEPTH> tile = differentiate.reader.template load<float>(starts);
    UNROLL for (int run = 0; run < DEPTH; run++) {
      of_run = minus_zeros<KlRemainder, float>();
      differentiate.take(LogitTile<float, N, 1>{{tile.run[run]}, 1});
      if (run == 0 || run < tile.count) sums = sums + of_run;
    }
  }
};
