// A training step in one visit. A block takes a token through the passes of kernels.cu while it is on the chip, and
// hands each pass the last one's numbers through the same record that a later backward launch would read.
#include "logits/kept.cuh"
#include "logits/kernels.cu"
#include "logits/kl_at_once.cuh"

template <int SIZE> constexpr int BITS_OF = 1 + BITS_OF<SIZE / 2>;
template <> constexpr int BITS_OF<1> = 0;

// A term whose factor is 0 adds nothing, even if it is not finite.
template <class Real> DEVICE Real whole_loss(const StepFactors& factors, double divergence, double cross_entropy) {
  LossTerms<Real> of = factors.load<Real>();
  return (of.divergence == 0 ? 0 : of.divergence * divergence) +
         (of.cross_entropy == 0 ? 0 : of.cross_entropy * cross_entropy);
}

// Ends a forward pass that was launched apart.
template <class Real>
__global__ void whole_loss_kernel(StepFactors factors, void* divergence, void* cross_entropy, void* loss) {
  if (threadIdx.x) return;
  Real of_labels = cross_entropy ? *static_cast<Real*>(cross_entropy) : 0;
  *static_cast<Real*>(loss) = whole_loss<Real>(factors, *static_cast<Real*>(divergence), of_labels);
}

struct StepTotals {
  double divergence, cross_entropy, temperature;

  DEVICE StepTotals operator+(StepTotals more) const {
    return {divergence + more.divergence, cross_entropy + more.cross_entropy, temperature + more.temperature};
  }
};
static_assert(sizeof(StepTotals) == MOST_TOTALS * sizeof(double));

// It lies at the start of the block's shared memory, and the logits that are kept take the rest.
template <class First, class Second, class Policy, bool WANTS_TEMPERATURE> struct alignas(PACK_BYTES) StepStorage {
  union {  // a barrier ends each one's use
    typename First::State::Storage first;
    typename Second::State::Storage second;
    typename Policy::State::Storage last;
    WarpTotals<KlRemainder, THREADS> remainders;
    WarpTotals<double, THREADS> weights;
    GridSumStorage<StepTotals, THREADS> grid;
  };
  // These outlast a token, and are kept out of the registers.
  double divergence, cross_entropy, divisor, inverse_temperature;
  typename Policy::Real per_token;
  double of_temperature[WANTS_TEMPERATURE ? THREADS : 1];
};

// What a mean divides by. The gradient needs it at once, so every block sums it, and all get the same bits.
template <class Policy>
DEVICE double sum_weights(const Policy& policy, LossCall call, const TokenLayout& layout,
                          WarpTotals<double, THREADS>& totals) {
  if (!call.inputs.mask && !call.inputs.labels) return layout.tokens;
  double sum = 0;
  for (i64 token = threadIdx.x; token < layout.tokens; token += THREADS)
    if (policy.keeps(TokenStripe(layout, token, true))) sum += call.token_weight<typename Policy::Real>(layout, token);
  __syncwarp();  // the lanes come from loops of different lengths
  return block_reduce(sum, totals);
}

// `First` and `Second` are the forward passes' policies, which are the same for a loss of one pass. `Policy` gives the
// gradient, of type OfX. The whole loss goes to `outputs.divergence`.
template <class First, class Second, class Policy, class Reader, class OfX, bool KEEPS, bool WANTS_TEMPERATURE>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) step_kernel(
    LossInputs inputs, LossOptions options, TokenLayout layout, LossOutputs outputs, GradientArrays arrays) {
  using Real = typename Policy::Real;
  using Out = GradientStripe<Reader, true, false, OfX>;
  using Storage = StepStorage<First, Second, Policy, WANTS_TEMPERATURE>;
  static_assert(sizeof(Storage) <= SHARED_BYTES);
  constexpr bool HAS_SECOND = !is_same<First, Second>;
  constexpr int ENTRY_BYTES = sizeof(typename Reader::X) + Reader::HAS_TEACHER * sizeof(typename Reader::T);
  constexpr int KEPT = KEEPS ? (SHARED_BYTES - sizeof(Storage)) / ENTRY_BYTES / PACK_BYTES * PACK_BYTES : 0;
  // Each pass starts where the last one ended, with what L2 is likeliest to hold.
  using Onward = typename Reader::Walk;
  using Back = typename Onward::Reversed;
  using LastReader = KeptReader<Reader, Choose<HAS_SECOND && Reader::HAS_TEACHER, Onward, Back>, KEPT, false>;

  char* memory = dynamic_shared_memory<SHARED_BYTES>();
  Storage& storage = *reinterpret_cast<Storage*>(memory);
  char* kept = memory + sizeof(Storage);
  LossCall call{inputs, options, layout.tokens};
  Group block(BITS_OF<THREADS>);
  double divisor = outputs.reduction == MEAN ? sum_weights(First(call, 1), call, layout, storage.weights) : 1;
  if (threadIdx.x == 0) {
    storage.divergence = storage.cross_entropy = 0;
    storage.divisor = divisor;
    storage.per_token = 1 / divisor;
    storage.inverse_temperature = call.inverse_temperature();
  }
  if (WANTS_TEMPERATURE) storage.of_temperature[threadIdx.x] = 0;
  const double& inverse_temperature = storage.inverse_temperature;
  __syncthreads();

  for (i64 token = blockIdx.x; token < layout.tokens; token += gridDim.x) {
    TokenStripe stripe(layout, token, true);
    First first(call, inverse_temperature);
    const Out gradients{static_cast<OfX*>(arrays.x), nullptr};
    // Thread 0 calls these.
    auto record = [&](void* array, double* total, Real term) {
      if (array) static_cast<Real*>(array)[token] = term;
      if (total && stripe.is_live) *total += term * call.token_weight<Real>(layout, token);
    };
    auto record_divergence = [&](Real term) { record(outputs.token_divergence, &storage.divergence, term); };
    auto record_first = [&](LossTerms<Real> terms, typename First::Saved saved, Witness<Real> witness) {
      call.save<First>(token, {saved});
      static_cast<Witness<Real>*>(inputs.witness)[token] = witness;
      record_divergence(HAS_SECOND ? 0 : terms.divergence);
      record(outputs.token_cross_entropy, First::TERMS > 1 ? &storage.cross_entropy : nullptr, terms.cross_entropy);
      record(outputs.token_entropy, nullptr, terms.entropy);
    };
    if (!first.keeps(stripe)) {
      if (threadIdx.x == 0) record_first({}, {}, {});
      gradients.after(token * layout.entries).clear(stripe.width, block);
      continue;
    }

    stripe.open(call.counted_entries(), false);
    Reader reader(call, stripe);
    KeptReader<Reader, Onward, KEPT, true> filling(reader, kept);
    auto tally = tally_stripe(first, filling, stripe, block, storage.first);
    if (threadIdx.x == 0) {
      typename First::Saved saved{};
      LossTerms<Real> terms = first.finish(tally, token, saved);
      record_first(terms, saved, reader.template witness<Real>(stripe));
    }
    __syncthreads();

    if constexpr (HAS_SECOND) {
      Second second(call, inverse_temperature);
      KeptReader<Reader, Back, KEPT, false> again(reader, kept);
      auto rest = tally_stripe(second, again, stripe, block, storage.second);
      if (threadIdx.x == 0) {
        typename Second::Saved saved{};
        record_divergence(second.finish(rest, token, saved).divergence);
        call.save<Second>(token, {saved});
      }
      __syncthreads();
    }

    Policy policy(call, inverse_temperature);
    LastReader last(reader, kept);
    Out out = gradients.after(token * layout.entries);
    double of_temperature = 0;
    LossTerms<Real> upstream = load_upstream<Policy>(arrays, stripe);
    Real weight = call.token_weight<Real>(layout, token), per_token = storage.per_token;
    upstream = {upstream.divergence * weight, upstream.cross_entropy * weight};
    bool has_gradient = upstream.divergence != 0 || upstream.cross_entropy != 0;
    upstream = {upstream.divergence * (per_token * Real(inverse_temperature)), upstream.cross_entropy * per_token};
    using Differentiate = DifferentiateTile<Policy, LastReader, Out>;
    int lead = out.entries_before_pack();
    if constexpr (IS_AT_ONCE<Policy>) {
      policy.begin(stripe);
      ROLLED for (bool may_repeat = true;; may_repeat = false) {
        KlAtOnce::Saved saved = call.saved<KlAtOnce>(token);
        KlRemainder sums{};
        typename Policy::Slopes slopes = policy.slopes(call.saved<Policy>(token), upstream);
        Differentiate differentiate{policy, last, slopes, out, of_temperature};
        DifferentiateAndSum<Differentiate> visit{differentiate, of_run(policy), sums};
        LastReader::Walk::for_each_tile(stripe.length, lead, block, visit);
        __syncwarp();
        bool must_repeat;
        Real value = KlAtOnce::settle(block.reduce(sums, storage.remainders, Plus{}), saved, must_repeat);
        if (threadIdx.x == 0) call.save<KlAtOnce>(token, {saved});
        if (!may_repeat || !must_repeat) {
          if (threadIdx.x == 0) record_divergence(value);
          break;
        }
        __syncthreads();
      }
    } else if (has_gradient) {
      if constexpr (Reader::HAS_TEACHER) policy.begin(stripe);
      else policy.mark(stripe, block, storage.last);
      typename Policy::Slopes slopes = policy.slopes(call.saved<Policy>(token), upstream);
      Differentiate differentiate{policy, last, slopes, out, of_temperature};
      LastReader::Walk::for_each_tile(stripe.length, lead, block, differentiate);
      if constexpr (!Reader::HAS_TEACHER)
        of_temperature +=
            policy.differentiate_head(reader, stripe, block, storage.last, upstream.divergence, out.of_x, nullptr);
    }
    if (WANTS_TEMPERATURE) storage.of_temperature[threadIdx.x] += of_temperature;
    int written = has_gradient ? stripe.length : 0;
    if (written < stripe.width) out.after(written).clear(stripe.width - written, block);
    __syncthreads();
  }

  StepTotals totals{0, 0, WANTS_TEMPERATURE ? storage.of_temperature[threadIdx.x] : 0};
  if (threadIdx.x == 0) totals.divergence = storage.divergence, totals.cross_entropy = storage.cross_entropy;
  if (!grid_sum(totals, outputs.ticket, outputs.partials, storage.grid)) return;
  // The mean of no tokens is 0, as in `TallySink`.
  divisor = storage.divisor == 0 && totals.divergence == 0 && totals.cross_entropy == 0 ? 1 : storage.divisor;
  *static_cast<Real*>(outputs.divergence) =
      whole_loss<Real>(arrays.factors, totals.divergence / divisor, totals.cross_entropy / divisor);
  call.saved_weight<Policy>() = 1 / divisor;
  if (WANTS_TEMPERATURE) *static_cast<Real*>(arrays.temperature) = -totals.temperature * inverse_temperature;
}
