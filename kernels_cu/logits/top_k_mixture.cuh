// The second pass of a top-k loss whose beta is above 0. It reads the head alone: the tail is one entry by now.
#pragma once

#include "logits/top_k.cuh"

template <class Wide> struct TopKMixture : TallyPolicy<double, StudentTop<double>, MixedPair> {
  using Real = Wide;
  using Saved = typename TopK<Real>::Saved;

  // The sums are of probabilities, so the top stays at its lowest. It only tells a live token from a masked one.
  struct State : Tally<Tops, Sums> {
    struct Storage : Tally<Tops, Sums>::Storage {
      typename TopK<Real>::State::Storage places;
    };
  };

  TopK<Real> first;

  DEVICE TopKMixture(LossCall call, double inverse_temperature)
      : TallyPolicy(call, inverse_temperature), first(call, inverse_temperature) {}

  DEVICE Saved masses(i64 token) const { return call.saved<TopKMixture>(token); }
  DEVICE bool keeps(const TokenStripe& stripe) const { return !masses(stripe.token).is_masked(); }
  DEVICE Sums rebased(Sums sums, Tops, Tops) const { return sums; }

  DEVICE LossTerms<Real> finish(State tally, i64 token, Saved& saved) const {
    saved = masses(token);
    TailRule rule = TailRule(call.options.tail_rule);
    double bucket = saved.bucket, tail_q = exp(saved.log_tail_q), head_q = -expm1(saved.log_tail_q);
    bool is_reversed = first.beta() == 1, is_normalised = rule == TailRule::renormalize || rule == TailRule::both;
    MixedPair head = tally.sums, tail{};
    if (rule == TailRule::bucket || rule == TailRule::renormalize)
      tail = first.mixed(bucket, log(bucket), tail_q, saved.log_tail_q);
    // The reverse KL's slopes leave out a constant 1, so an entry that has no term has the slope -1.
    else if (is_reversed) tail.of_q = -tail_q;

    double value = head.term + tail.term;
    // Its terms leave out q - w too, which sums to 0 only if both vectors sum to 1.
    if (is_reversed && !is_normalised && bucket == 0) value = head.of_q + (rule == TailRule::drop ? 0 : tail.of_q);
    if (rule != TailRule::drop && value < 0) value = 0;
    value += 0 * saved.log_scale;  // passes on the first pass's NaN

    saved.total_weight = -head.of_q - tail.of_q;
    saved.per_tail_weight *= head_q * tail.of_q - tail_q * head.of_q;
    saved.teacher_offset = is_normalised ? head.of_w : bucket == 0 ? 0 : tail.of_w / bucket;
    if (value != value) saved.total_weight = saved.per_tail_weight = saved.log_scale = value;
    return {Real(value)};
  }
};

template <class Real, class Reader>
DEVICE typename TopKMixture<Real>::State tally_stripe(TopKMixture<Real>& policy, const Reader& reader,
                                                      const TokenStripe& stripe, Group group,
                                                      typename TopKMixture<Real>::State::Storage& storage) {
  typename TopKMixture<Real>::State tally;
  TopK<Real>& first = policy.first;
  first.mark(stripe, group, storage.places);
  first.for_each_place(stripe, group, storage.places, [&](TeacherPair pair, int) {
    auto saved = policy.masses(stripe.token);
    double log_q = first.scaled_logit(reader, pair) - saved.top - saved.log_total();
    double log_w = pair.logprob + saved.log_scale;
    tally.sums = tally.sums + first.mixed(exp(log_w), log_w, exp(log_q), log_q);
  });
  merge_group(policy, tally, group, storage);
  return tally;
}
