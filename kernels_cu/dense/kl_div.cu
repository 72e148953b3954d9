// Pointwise KL divergence and its gradients, stored or summed over any axes.
// From _ops/dense/walk.py: THREADS, AXES, MOST_DEPTH, FLOAT32_BLOCKS and FLOAT64_BLOCKS.
#include "dense/log_exp.cuh"
#include "dense/map_reduce.cuh"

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
    // A plain target of 0 that is not ignored has no loss, so it has no slope either: `ignored` is then NaN.
    return {is_ignored ? 0 : -weighted, (LOG_TARGET ? is_ignored : p == 0) ? this->ignored : of_target};
  }
};

template <class Term>
constexpr int RESIDENT_BLOCKS = is_same<typename Term::Real, double> ? FLOAT64_BLOCKS : FLOAT32_BLOCKS;

template <class Term, class Ops>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<Term>)
    kl_map_kernel(char* input, char* target, char* grad_output, char* first, char* second, double ignored, Walk walk) {
  using Real = typename Term::Real;
  Term term{{Real(ignored), Real(walk.inverse_divisor)}};
  map_terms<Ops>({{input, target, grad_output, first, second}}, walk, term);
}

template <class Term, class Ops, int SUMS, int RESULT>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<Term>)
    kl_sum_kernel(char* input, char* target, char* grad_output, char* out, double ignored, Walk walk, u32* tickets,
                  void* partials) {
  Term term{{typename Term::Real(ignored), 1}};
  sum_terms<Ops, SUMS, RESULT>({{input, target, grad_output, out}}, walk, term, tickets, partials);
}
