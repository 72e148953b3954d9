// Pointwise KL divergence and its gradients, stored or summed over any axes.
#include "common/log_exp.cuh"
#include "common/map_reduce.cuh"

// In both terms, a target whose probability equals `ignored` gives 0. That is 0 itself, or NaN, which nothing equals:
// the formula then makes 0 times infinity of it, which is the specified NaN.
template <class Real_, bool LOG_TARGET, bool ROUGH_LOG> struct Target {
  using Real = Real_;
  Real ignored, scale;

  static DEVICE Real probability(Real target) { return LOG_TARGET ? exponential(target) : target; }
  static DEVICE Real log_ratio(Real input, Real target) {
    return (LOG_TARGET ? target : logarithm<ROUGH_LOG>(target)) - input;
  }
};

template <class Real, bool LOG_TARGET, bool ROUGH_LOG> struct Loss : Target<Real, LOG_TARGET, ROUGH_LOG> {
  DEVICE Pack<Real, 2> operator()(Real input, Real target, Real) const {
    Real p = this->probability(target), loss = p * this->log_ratio(input, target) * this->scale;
    return {p == this->ignored ? 0 : loss};
  }
};

// With respect to the input, then the target. The first does not depend on the input, which is then not even read.
template <class Real, bool LOG_TARGET, bool ROUGH_LOG> struct Gradients : Target<Real, LOG_TARGET, ROUGH_LOG> {
  DEVICE Pack<Real, 2> operator()(Real input, Real target, Real grad_output) const {
    Real p = this->probability(target), weight = grad_output * this->scale, weighted = p * weight;
    Real of_target = (this->log_ratio(input, target) + 1) * (LOG_TARGET ? weighted : weight);
    bool is_ignored = p == this->ignored;
    if (grad_output == 0) return {};  // the caller dropped this term, which may be NaN
    // A plain target of 0 that is not ignored has no loss, so it has no slope either: `ignored` is then NaN.
    return {is_ignored ? 0 : -weighted, (LOG_TARGET ? is_ignored : p == 0) ? this->ignored : of_target};
  }
};

// Sums one of a term's two results. Some cards run fp64 at 1/64 of the fp32 rate, so up to 8 terms are added in the
// term's own type first.
template <class Term, int RESULT, int N, int SUMS> struct TermSummer {
  Term term;
  double divisor;
  RealType out_type;
  Pack<double, SUMS> sums = {};
  Pack<typename Term::Real, SUMS> few = nothing();

  // The compiler drops an addition to -0, but not one to +0.
  static DEVICE Pack<typename Term::Real, SUMS> nothing() {
    Pack<typename Term::Real, SUMS> zeros;
    UNROLL for (int i = 0; i < SUMS; i++) zeros.of[i] = -0.0f;
    return zeros;
  }
  DEVICE void flush() {
    UNROLL for (int i = 0; i < SUMS; i++) sums.of[i] += few.of[i];
    few = nothing();
  }
  template <class Inputs> DEVICE void take(const Inputs& in, const Cursor&) {
    UNROLL for (int i = 0; i < Inputs::size; i++) few.of[i % SUMS] += term(in.x[i], in.y[i], in.z[i]).of[RESULT];
    if constexpr (N > SUMS) flush();
  }
  DEVICE void end_visit() {
    if constexpr (N == SUMS) flush();
  }
  DEVICE Pack<double, SUMS> totals() const { return sums; }
  DEVICE void store(char* out, Pack<double, SUMS> totals) const {
    UNROLL for (int i = 0; i < SUMS; i++)
      store_rounded(out, i, out_type, divisor == 1 ? totals.of[i] : totals.of[i] / divisor);
  }
};

template <class Term>
constexpr int RESIDENT_BLOCKS = is_same<typename Term::Real, double> ? FLOAT64_BLOCKS : FLOAT32_BLOCKS;

template <class Term, class Ops>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<Term>)
    kl_map_kernel(char* x, char* t, char* grad, char* first, char* second, Walk walk, double ignored, double scale) {
  using Real = typename Term::Real;
  map_terms<Ops>(start({{x, t, grad, first, second}}, walk), walk, Term{{Real(ignored), Real(scale)}});
}

template <class Term, class Ops, int SUMS, int RESULT>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<Term>)
    kl_sum_kernel(char* x, char* t, char* grad, char* out, Walk walk, u32* tickets, void* partials, double ignored,
                  double divisor, i64 out_type) {
  TermSummer<Term, RESULT, Ops::N, SUMS> summer{{{typename Term::Real(ignored), 1}}, divisor, RealType(out_type)};
  sum_terms<Ops>(start({{x, t, grad, out}}, walk), walk, summer, tickets, partials);
}
