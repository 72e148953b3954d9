// A divergence from a teacher that is k log-probabilities per token, on the index set S.
//
// The student's entries fall in two. The head, on S, is gathered and tallied against the teacher in fp64, as a KL
// divergence K between the two distributions within S. The tail is every other entry: the tiles hide S by a bitmap, so
// 1 - Q is summed and not subtracted. With P and Q the teacher's and the student's mass on S, the losses at beta 0 are
//
//     drop:    P (K + log P - log Q)                     renormalize:  K - log Q
//     bucket:  P K + KL((P, 1 - P) || (Q, 1 - Q))        both:         K.
//
// At any other beta this pass only saves the normalisers and the masses, from which `TopKMixture` finds the loss.
//
// An index that is listed twice counts once, by the first of its pairs with the largest log-probability.
#pragma once

#include "logits/kl.cuh"

enum class TailRule : int { drop, bucket, renormalize, both };  // in the order of `TAILS` in Python

template <class Real> struct StudentTop {
  Real x;

  DEVICE static StudentTop lowest() { return {LOWEST<Real>}; }
  DEVICE static StudentTop of(Real x, Real) { return {x}; }
  DEVICE StudentTop higher(StudentTop other) const { return {max(x, other.x)}; }
};

template <class Real> struct Tail : TallyPolicy<Real, StudentTop<Real>, Real> {
  using Tops = StudentTop<Real>;
  using TallyPolicy<Real, Tops, Real>::TallyPolicy;

  u32* marks;  // a bit for each entry of the stripe, set on S

  template <int N> DEVICE void hide(LogitRun<Real, N>& run) const {
    const u32* words = marks + u32(run.start) / 32;
    u32 bits = (u64(words[1]) << 32 | words[0]) >> u32(run.start) % 32;
    UNROLL for (int i = 0; i < N; i++) run.x[i] = pick(bits & 1 << i, -infinity<Real>(), run.x[i]);
  }

  template <int N> DEVICE void add(Real& sum, Tops top, const LogitRun<Real, N>& run) const {
    UNROLL for (int i = 0; i < N; i++) sum += this->temperature.weight(run.x[i] - top.x);
  }

  DEVICE Real rebased(Real sum, Tops from, Tops to) const { return sum * this->temperature.weight(from.x - to.x); }
};

// One of a token's k pairs.
struct TeacherPair {
  double logprob;
  u64 place;  // in the stripe; anything past its length, if the entry is not there
  bool is_bad;

  DEVICE TeacherPair(LossCall call, const TokenStripe& stripe, int j) : logprob(call.teacher_logprob(stripe, j)) {
    Vocabulary vocabulary = call.vocabulary();
    i64 index = call.index(stripe, j);
    bool is_padding = index == -1 || logprob == -infinity<double>();
    is_bad = !is_padding && !vocabulary.holds(index);
    place = is_padding || is_bad ? ~0ull >> 1 : index - vocabulary.first - stripe.first;
  }

  DEVICE bool is_in(const TokenStripe& stripe) const { return place < u64(stripe.length); }

  // In the order of the log-probabilities. NaN is the highest, so that no other pair hides it.
  DEVICE u64 rank() const {
    u64 bits = Numbers<double, u64>{logprob}.numbers[0];
    return logprob != logprob ? ~0ull : logprob < 0 ? ~bits : bits | 1ull << 63;
  }
};

// Chooses among the pairs that share a place. Each thread of a group hosts the places that leave its number as their
// remainder, and settles them in rising order: in a round, those up to the next that is repeated.
struct Contest {
  static constexpr int VACANT = 0x7FFFFFFF;

  u64 best;           // the highest rank at `place`
  int place, winner;  // the repeated place, and the first pair of that rank
  int settled;        // earlier rounds took the places up to here

  DEVICE bool admits(int own, int j) const { return own > settled && (own < place || (own == place && j == winner)); }
};

// What one entry adds to a loss whose beta is above 0, where the teacher has w and the student q.
struct MixedPair {
  double term, of_q, of_w;  // the last two are the derivatives by log q and log w

  DEVICE MixedPair operator+(MixedPair more) const { return {term + more.term, of_q + more.of_q, of_w + more.of_w}; }
};

template <class Wide> struct TopK {
  using Real = Wide;
  using Number = double;
  using Head = Kl<double, true, false>;
  static constexpr int TERMS = 1;
  // Per thread. A run reads two words, of which the second may lie past the stripe's end.
  static constexpr int MARK_WORDS = MOST_MARKED_ENTRIES / 32 + 2;

  struct State {
    Head::State head;
    Tail<double>::State tail;

    struct Storage {
      Head::State::Storage head;
      Tail<double>::State::Storage tail;
      typename Tail<Real>::State::Storage tiles;
      u32 marks[THREADS * MARK_WORDS];
      Contest contests[THREADS];
      u32 has_repeats;  // whether any contest of the block is open
    };
  };

  // Each rule sums a term of w and q over S, where w is p or p / P, and may add the term of a bucket R and 1 - Q. For
  // `both`, the student is normalised over S. Each union's second member is what `TopKMixture` is left to work from.
  struct Saved {
    union { double total_weight, log_tail_q; };  // the derivative by a logit is its term's by log q, plus q times this
    double log_scale;                            // log(w / p)
    double top;  // plus `log_total`, the student's log-normaliser; a huge top would absorb the other in a sum
    double log_total_plus_one;  // 0 for a masked token alone
    double tail_top, per_tail_weight;
    union { double teacher_offset, bucket; };  // that by a log-probability is its term's by log w, less w times this

    DEVICE double log_total() const { return log_total_plus_one - 1; }
    DEVICE bool is_masked() const { return log_total_plus_one == 0; }
  };

  LossCall call;
  double inverse_temperature;
  Tail<Real> tiles;

  DEVICE TopK(LossCall call, double inverse_temperature)
      : call(call), inverse_temperature(inverse_temperature), tiles(call, inverse_temperature) {}
  DEVICE double beta() const { return call.options.series.double_weights[0]; }
  DEVICE Head head() const { return {call, 1}; }  // its student's logits are already divided by the temperature
  DEVICE Tail<double> tail() const { return {call, inverse_temperature}; }
  DEVICE bool keeps(const TokenStripe& stripe) const { return call.mask_keeps(stripe); }
  template <class Run> DEVICE void hide(Run& run) const { tiles.hide(run); }

  template <class Take> DEVICE void for_each_pair(const TokenStripe& stripe, Group group, Take take) const {
    ROLLED for (int j = group.member; stripe.is_live && j < call.options.k; j += group.size)
      take(TeacherPair(call, stripe, j), j);
  }

  DEVICE static Contest& contest_of(TeacherPair pair, Group group, typename State::Storage& storage) {
    return storage.contests[threadIdx.x - group.member + (u32(pair.place) & (group.size - 1))];
  }

  // Marks the places that are not settled, and opens each contest on the lowest of them that is listed twice.
  // All threads call it. It has its own barriers, before and after.
  DEVICE void mark(const TokenStripe& stripe, Group group, typename State::Storage& storage, int settled = -1) {
    u32* marks = tiles.marks = storage.marks + (threadIdx.x - group.member) * MARK_WORDS;
    __syncthreads();
    for (int word = group.member; word < stripe.length / 32 + 2; word += group.size) marks[word] = 0;
    storage.contests[threadIdx.x] = {0, Contest::VACANT, Contest::VACANT, settled};
    if (threadIdx.x == 0) storage.has_repeats = 0;
    __syncthreads();
    for_each_pair(stripe, group, [&](TeacherPair pair, int) {
      Contest& contest = contest_of(pair, group, storage);
      if (!pair.is_in(stripe) || int(pair.place) <= contest.settled) return;
      u32 bit = 1u << pair.place % 32;
      if (!(atomicOr(marks + pair.place / 32, bit) & bit)) return;
      atomicMin(&contest.place, int(pair.place));
      atomicOr(&storage.has_repeats, 1u);
    });
    __syncthreads();
  }

  // Finds each open contest's winner. All threads call it, and it ends in a barrier.
  DEVICE void decide(const TokenStripe& stripe, Group group, typename State::Storage& storage) const {
    ROLLED for (int step = 0; step < 2; step++) {
      for_each_pair(stripe, group, [&](TeacherPair pair, int j) {
        Contest& contest = contest_of(pair, group, storage);
        if (!pair.is_in(stripe) || int(pair.place) != contest.place) return;
        if (step == 0) atomicMax(&contest.best, pair.rank());
        else if (pair.rank() == contest.best) atomicMin(&contest.winner, j);
      });
      __syncthreads();
    }
  }

  // Takes one pair for each place of S in the stripe. Without repeats, that is one round with nothing to decide.
  // All threads call it, after `mark`. Repeats spoil the marks. The rounds are one loop, as nested ones would spill.
  template <class Take>
  DEVICE void for_each_place(const TokenStripe& stripe, Group group, typename State::Storage& storage, Take take) {
    ROLLED for (int first = 0;; first += group.size) {
      if (first >= call.options.k) {
        if (!storage.has_repeats) return;
        mark(stripe, group, storage, storage.contests[threadIdx.x].place);
        first = 0;
      }
      if (first == 0 && storage.has_repeats) decide(stripe, group, storage);
      int j = first + group.member;
      if (!stripe.is_live || j >= call.options.k) continue;
      TeacherPair pair(call, stripe, j);
      if (pair.is_in(stripe) && contest_of(pair, group, storage).admits(int(pair.place), j)) take(pair, j);
    }
  }

  template <class Reader> DEVICE double scaled_logit(const Reader& reader, TeacherPair pair) const {
    return reader.template logit<Real>(pair.place) * inverse_temperature;
  }

  // All threads call it. The tops come first, so that a thread with no pair takes no exponential in fp64.
  template <class Reader>
  DEVICE Head::State tally_head(const Reader& reader, const TokenStripe& stripe, Group group,
                                typename State::Storage& storage) {
    Head::State tally;
    for_each_pair(stripe, group, [&](TeacherPair pair, int) {
      if (pair.is_bad) tally.sums.b = not_a_number<double>();
      if (pair.is_in(stripe)) tally.tops = tally.tops.higher({scaled_logit(reader, pair), pair.logprob});
    });
    __syncwarp();
    tally.tops = group.reduce(tally.tops, storage.head.tops, Higher{});
    for_each_place(stripe, group, storage, [&](TeacherPair pair, int) {
      head().add(tally.sums, tally.tops, LogitRun<double, 1>{{scaled_logit(reader, pair)}, {pair.logprob}});
    });
    __syncwarp();
    tally.sums = group.reduce(tally.sums, storage.head.sums, Plus{});
    return tally;
  }

  // w (exp(d) - 1 - d), where d = log(q / w).
  DEVICE static double excess(double w, double log_w, double log_q) {
    double d = log_q - log_w;
    return w == 0 ? exp(log_q) : is_small_gap(d) ? w * small_excess(d) : exp(log_q) - w - w * d;
  }

  // Every term is of second order in log(q / w), so a normaliser's rounding adds nothing to a small loss. For that,
  // the reverse KL's is q log(q / w) less q - w, and its derivative by log q is less q.
  DEVICE MixedPair mixed(double w, double log_w, double q, double log_q) const {
    if (beta() == 1) return {excess(q, log_q, log_w), q == 0 ? 0 : q * (log_q - log_w), -q};
    constexpr double TINY = 0x1p-1021, LEAST = 0x1p-53 - 1;  // keep 0 / 0 and 0 log 0 out
    double alpha = call.options.series.double_weights[1], spread = (q - w) / fma(beta(), w, fma(alpha, q, TINY));
    double of_q = alpha * q * log1p(max(beta() * spread, LEAST));
    double of_w = beta() * w * log1p(max(-alpha * spread, LEAST));
    return {of_q + of_w, of_q, of_w};
  }

  DEVICE LossTerms<Real> finish(State tally, i64 token, Saved& saved) const {
    KlSums<double> sums = tally.head.sums;
    Head::Saved unused;
    double within = sums.a == 0 || sums.b == 0 ? 0 : head().finish(tally.head, token, unused).divergence;
    double log_p = tally.head.tops.t + log(sums.b), p = exp(log_p);
    double tail_top = tally.tail.tops.x * inverse_temperature, top = max(tally.head.tops.x, tail_top);
    double log_head = (tally.head.tops.x - top) + log(sums.a), log_tail = (tail_top - top) + log(tally.tail.sums);
    double odds = log_tail - log_head, rest = log1p(exp(-fabs(odds)));
    double log_q = -max(odds, 0.0) - rest, log_tail_q = min(odds, 0.0) - rest;

    // The products with 0 pass on a NaN, from a student that has no softmax or from a bad index.
    double value = p == 0 ? 0 * rest : p * (within + log_p - log_q), bucket = 0;
    saved = {{p}, 0, top, max(log_head, log_tail) + rest + 1, tally.tail.tops.x, 0, {-1}};
    TailRule rule = TailRule(call.options.tail_rule);
    if (rule >= TailRule::renormalize && sums.b != 0) {
      if (rule == TailRule::both) {
        log_q = 0 * rest + 0 * log(sums.a);
        log_tail_q = -infinity<double>();
        saved.top = tally.head.tops.x;
        saved.log_total_plus_one = log(sums.a) + 1;
      }
      value = within - log_q + 0 * log_p;
      saved.total_weight = 1;
      saved.log_scale = -log_p;
      saved.teacher_offset = value;
    } else if (rule == TailRule::bucket && p < 1 - (tally.tail.sums == 0 ? 0x1p-20 : 0)) {
      // Where the student has no tail, a teacher's that is below float32's rounding is taken to be none either.
      bucket = -expm1(log_p);
      value = (p == 0 ? 0 : p * within) + excess(p, log_p, log_q) + excess(bucket, log(bucket), log_tail_q);
      saved.total_weight = 1;
      saved.teacher_offset = log(bucket) - log_tail_q;
    }
    if (rule != TailRule::drop && value < 0) value = 0;
    if (value != value) saved.total_weight = saved.log_scale = value;
    double of_tail = saved.total_weight * exp(log_tail_q) - bucket;
    if (beta() != 0) {
      saved.log_tail_q = log_tail_q;
      saved.bucket = sums.b == 0 ? 1 : bucket;  // a token that is all padding gives 0
      of_tail = 1;
    }
    saved.per_tail_weight = of_tail / max(tally.tail.sums, 1.0);
    return {Real(value)};
  }

  // The tail's; `differentiate_head` then writes over the zeros that it leaves on S.
  struct Slopes {
    Temperature<Real> temperature;
    Real top, per_weight, origin;

    DEVICE EntrySlopes<Real> at(Real x, Real, int) const {
      return EntrySlopes<Real>::of(temperature.weight(x - top) * per_weight, 0, x - origin, 0);
    }
  };

  DEVICE PairTops<Real> tops(Saved saved) const {
    return {max(Real(saved.top / inverse_temperature), Real(saved.tail_top)), 0};
  }

  DEVICE Slopes slopes(Saved saved, LossTerms<Real> upstream) const {
    Real per_weight = saved.per_tail_weight * upstream.divergence;
    return {tiles.temperature, Real(saved.tail_top), per_weight, tops(saved).x};
  }

  // All threads call it; its barrier puts these writes after the tiles'. Either gradient may be null: `of_x` is the
  // stripe's, and `of_t` the whole array. It returns this thread's sum for the temperature, as in EntrySlopes.
  template <class Reader, class X>
  DEVICE double differentiate_head(const Reader& reader, const TokenStripe& stripe, Group group,
                                   typename State::Storage& storage, double scale, X* of_x, void* of_t) {
    __syncthreads();
    double of_temperature = 0;
    for_each_place(stripe, group, storage, [&](TeacherPair pair, int j) {
      Saved saved = call.saved<TopK>(stripe.token);
      double below_top = scaled_logit(reader, pair) - saved.top, log_q = below_top - saved.log_total();
      double log_w = pair.logprob + saved.log_scale, w = exp(log_w), q = exp(log_q);
      MixedPair own = beta() != 0 ? mixed(w, log_w, q, log_q) : MixedPair{0, -w, w == 0 ? 0 : w * (log_w - log_q)};
      double slope = scale * (saved.total_weight * q + own.of_q);
      if (slope != 0) of_temperature += slope * (below_top / inverse_temperature);
      if (of_x) of_x[pair.place] = narrow<X>(reader.template by_entry<Real>(slope, pair.place));
      double by_logprob = scale / inverse_temperature * (own.of_w - (w == 0 ? 0 : w * saved.teacher_offset));
      if (of_t) store_rounded(of_t, stripe.token * call.options.k + j, RealType(call.options.t_type), by_logprob);
    });
    return of_temperature;
  }
};

// A top-k tally is two, and each is merged by its own policy.
template <class Real>
DEVICE void merge(const TopK<Real>& policy, typename TopK<Real>::State& tally, typename TopK<Real>::State part) {
  merge(policy.head(), tally.head, part.head);
  merge(policy.tail(), tally.tail, part.tail);
}

template <class Real>
DEVICE void merge_group(const TopK<Real>& policy, typename TopK<Real>::State& tally, Group group,
                        typename TopK<Real>::State::Storage& storage) {
  merge_group(policy.head(), tally.head, group, storage.head);
  merge_group(policy.tail(), tally.tail, group, storage.tail);
}

template <class Real, class Reader>
DEVICE typename TopK<Real>::State tally_stripe(TopK<Real>& policy, const Reader& reader, const TokenStripe& stripe,
                                               Group group, typename TopK<Real>::State::Storage& storage) {
  policy.mark(stripe, group, storage);
  bool has_repeats = storage.has_repeats;
  auto head = policy.tally_head(reader, stripe, group, storage);  // first, since its fp64 needs the most registers
  if (has_repeats) policy.mark(stripe, group, storage);
  auto tail = tally_stripe(policy.tiles, reader, stripe, group, storage.tiles);
  return {head, {{tail.tops.x}, tail.sums}};
}
