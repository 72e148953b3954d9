// Stores or sums a pointwise term over a walk. `term(x, y, z)` gives a Pack of two results, in its type `Real`.
#pragma once

#include "common/reduce.cuh"
#include "dense/walk.cuh"

template <class Out, class Real, int N> DEVICE void store_results(char* at, Pack<Real, N> results) {
  using T = typename Out::Value;
  Pack<T, N> rounded;
  UNROLL for (int i = 0; i < N; i++) rounded.of[i] = narrow<T>(results.of[i]);
  if constexpr (Out::is_used) store_pack<Out::access == Access::aligned>(reinterpret_cast<T*>(at), rounded);
}

template <class Ops, class Term> struct Storer {
  Term term;

  template <class Inputs> DEVICE void take(const Inputs& in, const Cursor& cursor) {
    Pack<typename Term::Real, Inputs::size> first, second;
    UNROLL for (int i = 0; i < Inputs::size; i++) {
      auto both = term(in.x[i], in.y[i], in.z[i]);
      first.of[i] = both.of[0], second.of[i] = both.of[1];
    }
    store_results<typename Ops::FirstOut>(cursor.at[FIRST_OUT], first);
    store_results<typename Ops::SecondOut>(cursor.at[SECOND_OUT], second);
  }
};

template <class Ops, class Term> DEVICE void map_terms(Cursor origin, const Walk& walk, Term term) {
  Storer<Ops, Term> storer{term};
  i64 all_threads = i64(gridDim.x) * THREADS;
  ROLLED for (i64 visit = i64(blockIdx.x) * THREADS + threadIdx.x; visit < walk.kept_visits; visit += all_threads)
    Ops::visit(advanced<false>(origin, visit, walk), walk, storer);
}

template <int N> DEVICE Pack<double, N> operator+(Pack<double, N> a, Pack<double, N> b) {
  UNROLL for (int i = 0; i < N; i++) a.of[i] += b.of[i];
  return a;
}

// The threads of a block that share an output. Along rows they are neighbours. Down columns they are `spacing` apart,
// so that neighbours take neighbouring outputs. Both `size` and `spacing` are powers of two.
template <class T> struct Team {
  u32 size, spacing;
  T (&shared)[THREADS];

  DEVICE u32 bits() const { return (size - 1) * spacing; }  // of a thread's number, those that vary within its team
  DEVICE u32 member() const { return (threadIdx.x & bits()) >> (__ffs(spacing) - 1); }
  DEVICE u32 number() const { return spacing == 1 ? threadIdx.x >> (__ffs(size) - 1) : threadIdx.x & (spacing - 1); }
  DEVICE u32 per_block() const { return THREADS >> (__ffs(size) - 1); }

  // All threads of the block call it, and member 0 of each team gets the sum. `shared` is free again on return.
  DEVICE T sum(T value) const {
    __syncwarp();  // the lanes come from loops of different lengths
    ROLLED for (u32 flip = spacing; flip < min(size * spacing, u32(WARP)); flip *= 2)
      value = value + shuffle_xor(value, flip);
    if (bits() >= WARP) {
      shared[threadIdx.x] = value;
      __syncthreads();
      u32 gap = max(spacing, u32(WARP));
      if (member() == 0)
        ROLLED for (u32 other = gap; other <= bits(); other += gap) value = value + shared[threadIdx.x + other];
      __syncthreads();
    }
    return value;
  }
};

// A thread's share of one output's sum; or, where packs run across outputs, of SUMS = Ops::N neighbours' sums.
// Some cards run fp64 at 1/64 of the fp32 rate, so up to 8 terms are added in the term's own type first.
template <class Ops, int SUMS, int RESULT, class Term> struct Summer {
  Term term;
  Pack<double, SUMS> sums = {};
  Pack<typename Term::Real, SUMS> few = {};

  DEVICE void flush() {
    UNROLL for (int i = 0; i < SUMS; i++) sums.of[i] += few.of[i], few.of[i] = 0;
  }

  template <class Inputs> DEVICE void take(const Inputs& in, const Cursor&) {
    UNROLL for (int i = 0; i < Inputs::size; i++) few.of[i % SUMS] += term(in.x[i], in.y[i], in.z[i]).of[RESULT];
    if constexpr (Ops::N > SUMS) flush();
  }

  DEVICE void add_visits(Cursor output, i64 first, i64 step, const Walk& walk) {
    ROLLED for (i64 visit = first; visit < walk.summed_visits; visit += step) {
      Ops::visit(advanced<true>(output, visit, walk), walk, *this);
      if constexpr (Ops::N == SUMS) flush();
    }
  }
};

// A block takes a *group* of outputs, one for each team. Where groups are too few to fill the card, `splits` blocks
// share each, and the last of them to arrive finishes it: `scratch` then holds the partial sums, and `tickets` a
// ticket for each group.
template <class Ops, int SUMS, int RESULT, class Term>
DEVICE void sum_terms(Cursor origin, const Walk& walk, Term term, u32* tickets, void* scratch) {
  using Sums = Pack<double, SUMS>;
  __shared__ Sums shared[THREADS];
  __shared__ bool is_last;
  Team<Sums> team{walk.team, walk.spacing, shared};
  u32 split = blockIdx.x % walk.splits, teams = team.per_block();

  ROLLED for (i64 group = blockIdx.x / walk.splits; group * teams < walk.kept_visits; group += gridDim.x) {
    i64 index = group * teams + team.number();
    bool exists = index < walk.kept_visits;
    Cursor output = advanced<false>(origin, exists ? index : 0, walk);
    Summer<Ops, SUMS, RESULT, Term> summer{term};
    if (exists) summer.add_visits(output, split * team.size + team.member(), walk.splits * team.size, walk);
    Sums sums = summer.sums, *partials = static_cast<Sums*>(scratch) + group * walk.splits * teams + team.number();
    if (!sum_shared(sums, team, Sharers<Sums>{walk.splits, split, tickets + group, partials, teams}, is_last)) return;
    if (exists && team.member() == 0)
      UNROLL for (int i = 0; i < SUMS; i++) {
        double quotient = walk.divisor == 1 ? sums.of[i] : sums.of[i] / walk.divisor;
        store_rounded(output.at[FIRST_OUT], i, RealType(walk.sum_type), quotient);
      }
  }
}
