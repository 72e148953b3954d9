// The values of a sparse sum whose structure is known: one pass, a warp for every 32 outputs.
#include "sparse/sum_values.cuh"

template <class W, class T> DEVICE W promote(T x) {
  if constexpr (is_same<W, float> || is_same<W, double>) return W(widen(x));
  else return {decltype(W::re)(widen(x)), 0};
}
template <class W, class Real> DEVICE W promote(Complex<Real> x) { return narrow<W>(x); }

// An operand's values as stored, and the way to them from its entries in canonical order.
template <class T> struct Term {
  TERM_FIELDS;

  DEVICE T stored(Offset place) const { return values[place * stride]; }
  DEVICE Offset place_of(Offset sorted) const { return order ? order[sorted] : sorted; }

  // The whole warp must call it. Each stage loads for the whole batch before the next one waits for it.
  template <bool RUNS, class W>
  DEVICE void load(const bool (&has)[BATCH], Offset (&entry)[BATCH], W (&sum)[BATCH]) const {
    Offset end[BATCH] = {}, place[BATCH];
    T first[BATCH] = {};
    if (RUNS && runs) UNROLL for (int i = 0; i < BATCH; i++) {
      const Offset* run = runs + (has[i] ? entry[i] : 0);
      entry[i] = run[0], end[i] = run[1];
    }
    UNROLL for (int i = 0; i < BATCH; i++) place[i] = entry[i];
    if (order && entries) UNROLL for (int i = 0; i < BATCH; i++) place[i] = order[has[i] ? entry[i] : 0];
    UNROLL for (int i = 0; i < BATCH; i++)
      if (has[i]) first[i] = stored(place[i]);
    UNROLL for (int i = 0; i < BATCH; i++) sum[i] = promote<W>(first[i]);
    if (RUNS && runs) UNROLL for (int i = 0; i < BATCH; i++)
      sum[i] = add_duplicates(sum[i], entry[i] + 1, has[i] ? end[i] : 0);
  }

  // A lane adds a short run alone, in stored order. The warp shares each longer one, and sums it in fp64.
  template <class W> DEVICE W add_duplicates(W sum, Offset begin, Offset end) const {
    using Exact = Choose<is_same<W, float> || is_same<W, double>, double, Complex<double>>;
    bool is_long = end - begin > WARP;
    ROLLED for (Offset i = begin; !is_long && i < end; i++) sum = sum + promote<W>(stored(place_of(i)));
    __syncwarp();
    ROLLED for (u32 lanes = __ballot_sync(ALL_LANES, is_long); lanes; lanes &= lanes - 1) {
      int owner = __ffs(lanes) - 1;
      u32 first = __shfl_sync(ALL_LANES, begin, owner), stop = __shfl_sync(ALL_LANES, end, owner);
      Exact part = promote<Exact>(stored(place_of(first + lane_id())));
      _Pragma("unroll 4") for (u32 i = first + WARP + lane_id(); i < stop; i += WARP)
        part = part + promote<Exact>(stored(place_of(i)));
      __syncwarp();
      part = warp_reduce(part);
      if (lane_id() == owner) sum = narrow<W>(promote<Exact>(sum) + part);
    }
    return sum;
  }
};

// RUNS says whether either operand has duplicates. The code for them would double the registers of every other sum.
template <class A, class B, class C, bool RUNS>
__global__ void __launch_bounds__(THREADS, 2)
planned_sum(const Sources* __restrict__ plan, Offset outputs, Term<A> a, Term<B> b, C* __restrict__ out,
            i64 out_stride, Scalar alpha_at, Scalar beta_at) {
  using W = Wide<C>;
  const u32 first = blockIdx.x * (BATCH * THREADS) + threadIdx.x;
  bool has_a[BATCH], has_b[BATCH];
  Offset entry_a[BATCH], entry_b[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++) {
    // A plan made from junk may point anywhere.
    Sources group = plan[min(first + i * THREADS, u32(outputs - 1)) / WARP];
    entry_a[i] = group.a(), has_a[i] = group.has_a() & u32(entry_a[i]) < u32(a.entries);
    entry_b[i] = group.b(), has_b[i] = group.has_b() & u32(entry_b[i]) < u32(b.entries);
  }
  W from_a[BATCH], from_b[BATCH], alpha = alpha_at.as<W>(), beta = beta_at.as<W>();
  a.template load<RUNS>(has_a, entry_a, from_a);
  b.template load<RUNS>(has_b, entry_b, from_b);
  UNROLL for (int i = 0; i < BATCH; i++)
    if (first + i * THREADS < u32(outputs))
      out[(first + i * THREADS) * out_stride] = combine<C>(alpha, has_a[i], from_a[i], beta, has_b[i], from_b[i]);
}
