// Moves values and indices through a permutation that this library made, and so can trust.
#include "sparse/csr.cuh"

struct alignas(16) u128 { u64 low, high; };

struct Rearrangement { REARRANGEMENT_FIELDS; };

// The places that a thread's entries come from and go to. A null `order` leaves them where they are.
template <class Offset> struct Route {
  Unsigned<Offset> from[BATCH], to[BATCH];
  bool exists[BATCH];

  // The block has `BATCH * step` consecutive entries, and this thread every `step`th from its `first`.
  DEVICE Route(const Offset* __restrict__ order, bool scatters, Unsigned<Offset> count, u32 first, u32 step) {
    UNROLL for (int i = 0; i < BATCH; i++) {
      const Unsigned<Offset> entry = (Unsigned<Offset>(blockIdx.x) * BATCH + i) * step + first;
      exists[i] = entry < count;
      from[i] = to[i] = min(entry, count - 1);
    }
    if (!order) return;
    if (scatters) UNROLL for (int i = 0; i < BATCH; i++) to[i] = order[from[i]];
    else UNROLL for (int i = 0; i < BATCH; i++) from[i] = order[to[i]];
  }
};

// Neighbouring threads take an entry's neighbouring features.
template <class Part, class Offset>
__global__ void __launch_bounds__(THREADS)
permute_values(Rearrangement r, const Part* __restrict__ source, const Offset* order, Part* __restrict__ out) {
  const Route<Offset> route(order, r.scatters, r.entries, threadIdx.x >> r.team_bits, THREADS >> r.team_bits);
  const int team = 1 << r.team_bits;
  ROLLED for (i64 feature = threadIdx.x & team - 1; feature < r.features; feature += team) {
    ROLLED for (int part = 0; part < r.parts; part++) {
      const Part* from = source + feature * r.source_feature_stride + part;
      Part held[BATCH], *to = out + feature * r.out_feature_stride + part;
      UNROLL for (int i = 0; i < BATCH; i++) held[i] = from[i64(route.from[i]) * r.source_stride];
      UNROLL for (int i = 0; i < BATCH; i++)
        if (route.exists[i]) to[i64(route.to[i]) * r.out_stride] = held[i];
    }
  }
}

// Converts `index >> shift & mask` on the way. A null source stands for 0, 1, 2 and so on.
template <class From, class To, class Offset>
__global__ void __launch_bounds__(THREADS)
permute_indices(const From* __restrict__ source, i64 stride, const Offset* order, int scatters, i64 count, int shift,
                i64 mask, To* __restrict__ out) {
  const Route<Offset> route(order, scatters, count, threadIdx.x, THREADS);
  i64 held[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++)
    held[i] = source ? i64(source[i64(route.from[i]) * stride]) : i64(route.from[i]);
  UNROLL for (int i = 0; i < BATCH; i++)
    if (route.exists[i]) out[route.to[i]] = held[i] >> shift & mask;
}
