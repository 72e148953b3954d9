// Stores or sums a pointwise term over a walk. `Ops` is a `Visitor`.
#pragma once

#include "common/reduce.cuh"
#include "common/walk.cuh"

template <class Out, class Real, int N> DEVICE void store_results(char* at, Pack<Real, N> results) {
  using T = typename Out::Value;
  Pack<T, N> rounded;
  UNROLL for (int i = 0; i < N; i++) rounded.of[i] = narrow<T>(results.of[i]);
  if constexpr (Out::is_used) store_pack<Out::access == Access::aligned>(reinterpret_cast<T*>(at), rounded);
}

// `term(x, y, z)` gives a Pack of two results, in its type `Real`.
template <class Ops, class Term> struct Storer {
  Term term;

  template <class Inputs> DEVICE void take(const Inputs& in, const Cursor& cursor) {
    Pack<typename Term::Real, Inputs::size> first, second;
    UNROLL for (int i = 0; i < Inputs::size; i++) {
      auto both = term(in.x[i], in.y[i], in.z[i]);
      first.of[i] = both.of[0];
      second.of[i] = both.of[1];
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

template <class T, int N> DEVICE Pack<T, N> operator+(Pack<T, N> a, Pack<T, N> b) {
  UNROLL for (int i = 0; i < N; i++) a.of[i] = a.of[i] + b.of[i];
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

// A block takes a *group* of outputs, one for each team. Where groups are too few to fill the card, `splits` blocks
// share each, with a ticket for each group.
//
// A `Summer` holds a thread's share of one output's sum; or, where packs run across outputs, of Ops::N neighbours'.
// It can `take` inputs, `end_visit`, give its `totals`, and `store` the sum of such totals.
template <class Ops, class Summer>
DEVICE void sum_terms(Cursor origin, const Walk& walk, Summer empty, u32* tickets, void* partials) {
  using Totals = decltype(empty.totals());
  __shared__ Totals shared[THREADS];
  __shared__ bool is_last;
  Team<Totals> team{walk.team, walk.spacing, shared};
  u32 split = blockIdx.x % walk.splits, teams = team.per_block();

  ROLLED for (i64 group = blockIdx.x / walk.splits; group * teams < walk.kept_visits; group += gridDim.x) {
    i64 index = group * teams + team.number();
    bool exists = index < walk.kept_visits;
    Cursor output = advanced<false>(origin, exists ? index : 0, walk);
    Summer summer = empty;
    i64 first = exists ? split * team.size + team.member() : walk.summed_visits;
    ROLLED for (i64 visit = first; visit < walk.summed_visits; visit += walk.splits * team.size) {
      Ops::visit(advanced<true>(output, visit, walk), walk, summer);
      summer.end_visit();
    }

    Totals totals = summer.totals();
    Totals* of_team = static_cast<Totals*>(partials) + group * walk.splits * teams + team.number();
    Sharers<Totals> sharers{walk.splits, split, tickets + group, of_team, teams};
    if (!sum_shared(totals, team, sharers, is_last)) return;
    if (exists && team.member() == 0) summer.store(output.at[FIRST_OUT], totals);
  }
}
