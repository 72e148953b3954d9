// The losses from logits, and their gradients. Each pass reads the logits once; tally.cuh says what a policy is.
#include "logits/beside.cuh"
#include "logits/entropy.cuh"
#include "logits/jensen_shannon.cuh"
#include "logits/labels.cuh"
#include "logits/top_k_mixture.cuh"

// The host allocates by these sizes.
template <class Policy> DEVICE constexpr bool has_numbers(int in_state, int in_saved) {
  constexpr int BYTES = sizeof(typename Policy::Number);
  return sizeof(typename Policy::State) == in_state * BYTES && sizeof(typename Policy::Saved) == in_saved * BYTES;
}
static_assert(has_numbers<Kl<float, true, false>>(KL_STATE_NUMBERS, KL_SAVED_NUMBERS));
static_assert(has_numbers<Normalisers<float>>(MIXTURE_STATE_NUMBERS, MIXTURE_SAVED_NUMBERS));
static_assert(has_numbers<Mixture<float, true, false>>(MIXTURE_STATE_NUMBERS, MIXTURE_SAVED_NUMBERS));
static_assert(has_numbers<TopK<float>>(TOP_K_STATE_NUMBERS, TOP_K_SAVED_NUMBERS));
static_assert(has_numbers<TopKMixture<float>>(MIXTURE_STATE_NUMBERS, TOP_K_SAVED_NUMBERS));
static_assert(has_numbers<Labelled<Kl<float, true, false>>>(KL_STATE_NUMBERS + LABEL_NUMBERS,
                                                            KL_SAVED_NUMBERS + LABEL_NUMBERS));
static_assert(has_numbers<Entropic<Kl<float, true, false>>>(KL_STATE_NUMBERS + ENTROPY_NUMBERS, KL_SAVED_NUMBERS));
static_assert(has_numbers<Beside<TopK<float>, Labelled<Student<float>>, Labelled<Student<double>>>>(
    TOP_K_STATE_NUMBERS + STUDENT_STATE_NUMBERS + LABEL_NUMBERS,
    TOP_K_SAVED_NUMBERS + STUDENT_SAVED_NUMBERS + LABEL_NUMBERS));
static_assert(sizeof(Witness<float>) == WITNESS_NUMBERS * sizeof(float));

template <class Policy> constexpr bool IS_USUAL_POLICY = true;
template <class Inner> constexpr bool IS_USUAL_POLICY<Entropic<Inner>> = false;
template <class Main, class Rider, class Wide> constexpr bool IS_USUAL_POLICY<Beside<Main, Rider, Wide>> = false;

// Only the usual variants are held to the few registers that BLOCKS_PER_MULTIPROCESSOR leaves, since they are few
// enough for a test to see that none spills. Two blocks still keep 32 KB of loads in flight.
template <class Policy, class Reader, bool IS_USUAL = true> DEVICE constexpr int resident_blocks() {
  using X = typename Reader::X;
  bool is_one_type = is_same<X, typename Reader::T> || (!Reader::HAS_TEACHER && sizeof(X) == 2);
  bool is_usual = IS_USUAL && IS_USUAL_POLICY<Policy> && is_one_type && Reader::IS_PLAIN &&
                  (Policy::TERMS == 1 || sizeof(X) == 2);
  if (is_same<typename Policy::Real, double>) return is_usual ? 2 : 1;
  return is_usual ? BLOCKS_PER_MULTIPROCESSOR : 2;
}

// The sums of the weighted terms over the tokens that are kept, and of their weights.
template <int TERMS> struct TermTotals {
  static_assert(TERMS + 1 <= MOST_TOTALS);

  double of[TERMS], count;

  DEVICE TermTotals operator+(TermTotals more) const {
    UNROLL for (int k = 0; k < TERMS; k++) more.of[k] += of[k];
    more.count += count;
    return more;
  }
};

template <class Policy> struct ForwardStorage {
  typename Policy::State::Storage tally;
  TermTotals<Policy::TERMS> totals[THREADS];  // each thread's own, kept out of the registers
  GridSumStorage<TermTotals<Policy::TERMS>, THREADS> grid;
};

struct LossOutputs { LOSS_OUTPUTS_FIELDS; };

// A state whose first number is -inf, which no top is, stands for a masked token.
template <class Policy> DEVICE typename Policy::Number& first_number(void* states, i64 index) {
  return *reinterpret_cast<typename Policy::Number*>(static_cast<typename Policy::State*>(states) + index);
}

// Where a launch's tallies go: out as they are, if `outputs.states` is given, or else on to the results.
template <class Policy> struct TallySink {
  using Real = typename Policy::Real;

  LossCall call;
  const TokenLayout& layout;
  const LossOutputs& outputs;
  ForwardStorage<Policy>& storage;

  DEVICE void start() const { storage.totals[threadIdx.x] = {}; }

  DEVICE void store(i64 place, Real divergence, Real cross_entropy) const {
    if (outputs.divergence) static_cast<Real*>(outputs.divergence)[place] = divergence;
    if (Policy::TERMS > 1) static_cast<Real*>(outputs.cross_entropy)[place] = cross_entropy;
  }

  DEVICE void report(i64 token, LossTerms<Real> terms) const {
    if (outputs.token_divergence) static_cast<Real*>(outputs.token_divergence)[token] = terms.divergence;
    if (outputs.token_cross_entropy) static_cast<Real*>(outputs.token_cross_entropy)[token] = terms.cross_entropy;
    if (outputs.token_entropy) static_cast<Real*>(outputs.token_entropy)[token] = terms.entropy;
  }

  // For results, `job` is a token.
  DEVICE void take(const Policy& policy, i64 job, bool is_kept, typename Policy::State tally) const {
    if (outputs.states) {
      static_cast<typename Policy::State*>(outputs.states)[job] = tally;
      if (!is_kept) first_number<Policy>(outputs.states, job) = -infinity<typename Policy::Number>();
      return;
    }
    typename Policy::Saved saved{};
    LossTerms<Real> terms = is_kept ? policy.finish(tally, job, saved) : LossTerms<Real>{};
    if (call.inputs.saved) call.save<Policy>(job, {saved});
    if (outputs.reports) report(job, terms);
    Real weight = is_kept;
    if (call.options.is_weighted && is_kept) {
      weight = call.token_weight<Real>(layout, job);
      terms = {terms.divergence * weight, terms.cross_entropy * weight};
    }
    if (outputs.reduction == NONE) return store(job, terms.divergence, terms.cross_entropy);
    TermTotals<Policy::TERMS>& totals = storage.totals[threadIdx.x];
    totals.of[0] += terms.divergence;
    if constexpr (Policy::TERMS > 1) totals.of[1] += terms.cross_entropy;
    totals.count += weight;
  }

  // All threads call it, once.
  DEVICE void finish() const {
    if (outputs.states) return;
    TermTotals<Policy::TERMS> totals = storage.totals[threadIdx.x];
    bool reduces = outputs.reduction != NONE;
    if (reduces ? !grid_sum(totals, outputs.ticket, outputs.partials, storage.grid) : blockIdx.x || threadIdx.x) return;
    // The mean of no tokens is 0. That of weights which cancel is not finite.
    bool is_empty = totals.count == 0 && totals.of[0] == 0 && totals.of[Policy::TERMS - 1] == 0;
    double divisor = outputs.reduction == MEAN && !is_empty ? totals.count : 1.0;
    if (reduces) store(0, totals.of[0] / divisor, totals.of[Policy::TERMS - 1] / divisor);
    if (call.inputs.saved) call.saved_weight<Policy>() = 1 / divisor;
  }
};

// Tallies each stripe.
template <class Policy, class Reader>
__global__ void __launch_bounds__(THREADS, (resident_blocks<Policy, Reader>()))
    logits_kernel(LossInputs inputs, LossOptions options, TokenLayout layout, LossOutputs outputs) {
  using Real = typename Policy::Real;
  __shared__ ForwardStorage<Policy> storage;
  LossCall call{inputs, options, layout.tokens};
  Policy policy(call, call.inverse_temperature());
  TallySink<Policy> sink{call, layout, outputs, storage};
  constexpr bool IS_WHOLE = Reader::Walk::TAKES_WHOLE_TOKENS;
  Group group(IS_WHOLE ? 0 : layout.group_bits);
  sink.start();
  group.for_each_job(layout.tokens * layout.stripes, Reader::GATHERS ? layout.spacing : 1, [&](i64 job, bool exists) {
    TokenStripe stripe(layout, exists ? job : 0, IS_WHOLE);
    if (exists && policy.keeps(stripe)) stripe.open(call.counted_entries(), IS_WHOLE);
    Reader reader(call, stripe);
    typename Policy::State tally = tally_stripe(policy, reader, stripe, group, storage.tally);
    if (!exists || group.member) return;
    auto* witnesses = static_cast<Witness<Real>*>(inputs.witness);
    if (witnesses && stripe.first == 0)
      witnesses[job] = stripe.length ? reader.template witness<Real>(stripe) : Witness<Real>{};
    sink.take(policy, job, stripe.is_live, tally);
  });
  sink.finish();
}

// Merges the `parts` tallies of each token, which are its stripes' or its shards', in an order that is fixed.
template <class Policy>
__global__ void __launch_bounds__(THREADS, 1) logits_merge_kernel(LossInputs inputs, LossOptions options,
    TokenLayout layout, void* states, i64 parts, int group_bits, LossOutputs outputs) {
  i64 tokens = layout.tokens;
  using State = typename Policy::State;
  __shared__ ForwardStorage<Policy> storage;
  LossCall call{inputs, options, tokens};
  Policy policy(call, call.inverse_temperature());
  TallySink<Policy> sink{call, layout, outputs, storage};
  Group group(group_bits);
  sink.start();
  group.for_each_job(tokens, 1, [&](i64 token, bool exists) {
    bool is_kept = exists && first_number<Policy>(states, token) != -infinity<typename Policy::Number>();
    State tally;
    for (i64 part = group.member; is_kept && part < parts; part += group.size)
      merge(policy, tally, static_cast<const State*>(states)[part * tokens + token]);
    merge_group(policy, tally, group, storage.tally);
    if (exists && group.member == 0) sink.take(policy, token, is_kept, tally);
  });
  sink.finish();
}

struct StepFactors {
  STEP_FACTORS_FIELDS;

  template <class Real> DEVICE LossTerms<Real> load(Real times = 1) const {
    const Real* both = static_cast<const Real*>(on_device);
    Real first = both ? both[0] : Real(divergence), second = both ? both[1] : Real(cross_entropy);
    return {times * first, has_labels ? times * second : 0};
  }
};

struct GradientArrays { GRADIENT_ARRAYS_FIELDS; };

// One stripe of the gradients that are wanted. They are C-contiguous, and start at a multiple of PACK_BYTES.
template <class Reader, bool WANTS_X, bool WANTS_T, class OfX> struct GradientStripe {
  using X = OfX;
  using T = typename Reader::T;

  X* of_x;
  T* of_t;

  DEVICE GradientStripe after(i64 entries) const {
    return {WANTS_X ? of_x + entries : nullptr, WANTS_T ? of_t + entries : nullptr};
  }

  DEVICE int entries_before_pack() const {
    return WANTS_X ? values_before_pack<Reader::N>(of_x) : values_before_pack<Reader::N>(of_t);
  }

  template <class Real, int N> DEVICE void store(const LogitRun<Real, N>& run) const {
    if constexpr (WANTS_X) store_run(of_x + run.start, run.x);
    if constexpr (WANTS_T) store_run(of_t + run.start, run.t);
  }

  template <class Stored, class Real, int N> DEVICE static void store_run(Stored* at, const Real (&values)[N]) {
    Pack<Stored, N> pack;
    UNROLL for (int i = 0; i < N; i++) pack.of[i] = narrow<Stored>(values[i]);
    store_pack<true>(at, pack);
  }

  // As a visitor of tiles, it clears them.
  template <int N> DEVICE void operator()(RunStarts<N, 1> starts) const {
    store(LogitRun<float, N>{{}, {}, starts.of[0]});
  }

  DEVICE void clear(int length, Group group) const {
    AnyLength<Reader::N, 1, 1>::for_each_tile(length, entries_before_pack(), group, *this);
  }
};

// The whole tile is loaded before any gradient is stored, so the gradients may take the logits' place.
template <class Policy, class Reader, class Out> struct DifferentiateTile {
  using Real = typename Policy::Real;

  const Policy& policy;
  const Reader& reader;
  typename Policy::Slopes slopes;
  Out out;
  double& of_temperature;  // this thread's sum, as in EntrySlopes

  template <class... Starts> DEVICE void operator()(Starts... starts) const {
    take(reader.template load<Real>(starts)...);
  }

  template <class... Parts> DEVICE void take(Parts... parts) const {
    Real tile_sum = 0;
    (differentiate(parts, tile_sum), ...);
    of_temperature += tile_sum;
  }

  template <int N, int DEPTH> DEVICE void differentiate(LogitTile<Real, N, DEPTH>& tile, Real& tile_sum) const {
    UNROLL for (int run = 0; run < DEPTH; run++) {
      // Only fp64 skips a repeated run: elsewhere the branch would hold back the loads for more than it saves.
      if (is_same<Real, double> && run > 0 && run >= tile.count) break;
      LogitRun<Real, N>& own = tile.run[run];
      policy.hide(own);
      UNROLL for (int i = 0; i < N; i++) {
        EntrySlopes<Real> entry = slopes.at(own.x[i], own.t[i], own.start + i);
        own.x[i] = reader.template of_student<Real>().through(entry.x, own.x[i]);
        own.t[i] = reader.template of_teacher<Real>().through(entry.t, own.t[i]);
        if (run < tile.count) tile_sum += entry.temperature;
      }
      out.store(own);
    }
  }
};

template <class Policy>
DEVICE LossTerms<typename Policy::Real> load_upstream(const GradientArrays& arrays, const TokenStripe& stripe) {
  using Real = typename Policy::Real;
  auto load = [](const void* array, i64 offset) { return array ? static_cast<const Real*>(array)[offset] : Real(0); };
  if (arrays.factors.apply) return arrays.factors.load<Real>(arrays.of_divergence ? load(arrays.of_divergence, 0) : 1);
  return {load(arrays.of_divergence, stripe.offsets.gate),
          Policy::TERMS > 1 ? load(arrays.of_cross_entropy, stripe.offsets.label_gate) : Real(0)};
}

template <class Real, class Reader>
DEVICE bool was_overwritten(const Reader& reader, const TokenStripe& stripe, PairTops<Real> tops, bool may_be_rounded) {
  auto* witnesses = static_cast<const Witness<Real>*>(reader.call.inputs.witness);
  if (!witnesses || !stripe.length) return false;
  Witness<Real> now = reader.template witness<Real>(stripe), then = witnesses[stripe.token];
  tops = {tops.x / reader.template of_student<Real>().scale, tops.t / reader.template of_teacher<Real>().scale};
  return !now.agree(now.x, then.x, tops.x, may_be_rounded) || !now.agree(now.t, then.t, tops.t, may_be_rounded);
}

// A top-k teacher's gradient is not a stripe's: it is cleared beforehand, and `arrays.t` says whether it is wanted.
template <class Policy, class Reader, bool WANTS_X, bool WANTS_T, bool WANTS_TEMPERATURE,
          class OfX = typename Reader::X>
__global__ void
__launch_bounds__(THREADS, (resident_blocks<Policy, Reader, Reader::HAS_TEACHER && !WANTS_T && !WANTS_TEMPERATURE>()))
    logits_backward_kernel(LossInputs inputs, LossOptions options, TokenLayout layout, GradientArrays arrays) {
  using Real = typename Policy::Real;
  using Out = GradientStripe<Reader, WANTS_X, WANTS_T, OfX>;
  if (arrays.factors.is_written && *static_cast<const Real*>(arrays.of_divergence) == 1) return;
  __shared__ typename Policy::State::Storage storage;
  __shared__ GridSumStorage<double, THREADS> grid;
  LossCall call{inputs, options, layout.tokens};
  double inverse_temperature = call.inverse_temperature(), of_temperature = 0;
  Policy policy(call, inverse_temperature);
  Real weight = call.saved_weight<Policy>(), divergence_weight = weight * Real(inverse_temperature);
  Out gradients{static_cast<typename Out::X*>(arrays.x), static_cast<typename Out::T*>(arrays.t)};
  constexpr bool IS_WHOLE = Reader::Walk::TAKES_WHOLE_TOKENS;
  Group group(IS_WHOLE ? 0 : layout.group_bits);
  group.for_each_job(layout.tokens * layout.stripes, Reader::GATHERS ? layout.spacing : 1, [&](i64 job, bool exists) {
    TokenStripe stripe(layout, exists ? job : 0, IS_WHOLE);
    typename Policy::Saved saved = call.saved<Policy>(stripe.token);
    LossTerms<Real> upstream = load_upstream<Policy>(arrays, stripe);
    if (options.is_weighted) {
      Real own = call.token_weight<Real>(layout, stripe.token);
      upstream = {upstream.divergence * own, upstream.cross_entropy * own};
    }
    if (exists && !saved.is_masked() && (upstream.divergence != 0 || upstream.cross_entropy != 0))
      stripe.open(call.counted_entries(), IS_WHOLE);
    Reader reader(call, stripe);
    upstream = {upstream.divergence * divergence_weight, upstream.cross_entropy * weight};
    if (was_overwritten(reader, stripe, policy.tops(saved), arrays.may_be_rounded))
      upstream.divergence = not_a_number<Real>();

    if constexpr (Reader::HAS_TEACHER) policy.begin(stripe);
    else policy.mark(stripe, group, storage);
    Out out = gradients.after(stripe.token * layout.entries + stripe.first);
    int lead = WANTS_X || WANTS_T ? out.entries_before_pack() : reader.entries_before_pack();
    DifferentiateTile<Policy, Reader, Out> differentiate{policy, reader, policy.slopes(saved, upstream), out,
                                                         of_temperature};
    Reader::Walk::for_each_tile(stripe.length, lead, group, differentiate);
    if (exists && stripe.length < stripe.width) out.after(stripe.length).clear(stripe.width - stripe.length, group);
    if constexpr (!Reader::HAS_TEACHER)
      of_temperature +=
          policy.differentiate_head(reader, stripe, group, storage, upstream.divergence, out.of_x, arrays.t);
  });
  if constexpr (WANTS_TEMPERATURE) {
    bool has_total = grid_sum(of_temperature, arrays.ticket, arrays.partials, grid);
    if (has_total) *static_cast<Real*>(arrays.temperature) = -of_temperature * inverse_temperature;
  }
}
