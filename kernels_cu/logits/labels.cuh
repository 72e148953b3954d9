// Adds to a divergence the student's cross-entropy with hard labels, at a temperature of 1, from the same read.
//
// The label's weight stays out of the sum of the others, so a confident student's loss and gradient keep their digits.
#pragma once

#include "logits/tally.cuh"

template <class Divergence> struct LabelledSums {
  typename Divergence::Sums divergence;
  typename Divergence::Real others, logit;  // the label's logit is 0 in a tally that has not met it

  DEVICE LabelledSums operator+(LabelledSums more) const {
    return {divergence + more.divergence, others + more.others, logit + more.logit};
  }
};

template <class Divergence> struct Labelled {
  using Real = typename Divergence::Real;
  using Number = Real;
  using Tops = typename Divergence::Tops;
  using Sums = LabelledSums<Divergence>;
  using State = Tally<Tops, Sums>;
  static constexpr int TERMS = 2;
  static constexpr bool KNOWS_TOPS = false;

  struct Saved {
    typename Divergence::Saved divergence;
    Real inverse_total, missed;  // the second is the probability of all entries but the label

    DEVICE bool is_masked() const { return divergence.is_masked(); }
  };

  Divergence divergence;
  int label;  // its place in the stripe, or -1

  DEVICE Labelled(LossCall call, double inverse_temperature) : divergence(call, inverse_temperature) {}

  DEVICE static Real weight(Real below_top) { return power_of_two(below_top * Real(BITS_PER_NAT)); }

  DEVICE bool keeps(const TokenStripe& stripe) const {
    return divergence.keeps(stripe) && divergence.call.label(stripe) != divergence.call.options.ignore_index;
  }

  DEVICE State begin(const TokenStripe& stripe) {
    Vocabulary vocabulary = divergence.call.vocabulary();
    i64 index = divergence.call.label(stripe);
    u64 place = u64(index) - vocabulary.first - stripe.first;
    label = place < u64(stripe.length) ? int(place) : -1;
    State tally;
    if (!vocabulary.holds(index)) tally.sums.logit = not_a_number<Real>();
    return tally;
  }

  DEVICE Tops tops(Saved saved) const { return saved.divergence.tops; }
  template <class Run> DEVICE void hide(Run&) const {}

  template <int N> DEVICE void add(Sums& sums, Tops tops, const LogitRun<Real, N>& run) const {
    divergence.add(sums.divergence, tops, run);
    Real weights[N];
    UNROLL for (int i = 0; i < N; i++) weights[i] = weight(run.x[i] - tops.x);
    if (u32(label - run.start) < N) {
      UNROLL for (int i = 0; i < N; i++) {
        if (run.start + i != label) continue;
        sums.logit += run.x[i];
        weights[i] = 0;
      }
    }
    UNROLL for (int i = 0; i < N; i++) sums.others += weights[i];
  }

  DEVICE Sums rebased(Sums sums, Tops from, Tops to) const {
    return {divergence.rebased(sums.divergence, from, to), sums.others * weight(from.x - to.x), sums.logit};
  }

  DEVICE LossTerms<Real> finish(State tally, i64 token, Saved& saved) const {
    Real others = tally.sums.others, below_top = tally.sums.logit - tally.tops.x, total = others + weight(below_top);
    saved.inverse_total = 1 / total;
    saved.missed = others / total;
    return {divergence.finish({tally.tops, tally.sums.divergence}, token, saved.divergence).divergence,
            below_top == 0 ? log1p(others) : logarithm(total) - below_top};
  }

  // A term whose upstream gradient is 0 adds nothing, even if it is NaN.
  struct Slopes {
    typename Divergence::Slopes divergence;
    bool has_divergence;
    Real top, per_weight, of_label;
    int label;

    DEVICE EntrySlopes<Real> at(Real x, Real t, int entry) const {
      EntrySlopes<Real> slopes = divergence.at(x, t, entry);
      Real of_x = pick(entry == label, of_label, weight(x - top) * per_weight);
      if (!has_divergence) return {of_x, 0, 0};
      return {slopes.x + of_x, slopes.t, slopes.temperature};
    }
  };

  DEVICE Slopes slopes(Saved saved, LossTerms<Real> upstream) const {
    Real scale = upstream.cross_entropy;
    return {divergence.slopes(saved.divergence, upstream), upstream.divergence != 0, saved.divergence.tops.x,
            scale == 0 ? 0 : scale * saved.inverse_total, scale == 0 ? 0 : -scale * saved.missed, label};
  }
};
