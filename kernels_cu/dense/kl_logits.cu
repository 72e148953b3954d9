// KL(softmax(t / T) || softmax(x / T)) of each token, and its gradients. Each pass reads the logits once.
#include "common/reduce.cuh"
#include "dense/softmax_pair.cuh"
#include "dense/tokens.cuh"

template <class X, class T> using RealFor = decltype(Wide<X>{} + Wide<T>{});
template <class X, class T> constexpr bool FINE = sizeof(X) > 2 || sizeof(T) > 2;
template <class Real> constexpr int RESIDENT_BLOCKS = is_same<Real, float> ? BLOCKS_PER_MULTIPROCESSOR : 2;

// The sum over the tokens that are not masked, and their number.
struct Total {
  double sum, count;
  DEVICE Total operator+(Total other) const { return {sum + other.sum, count + other.count}; }
};

template <class Real> struct ForwardStorage {
  WarpTotals<Tops<Real>, THREADS> tops;
  WarpTotals<Sums<Real>, THREADS> sums;
  GridSumStorage<Total, THREADS> total;
};

struct LossOutputs {
  LOSS_OUTPUTS_FIELDS;

  template <class Real> DEVICE void add_token(i64 token, const Tally<Real>& tally, Total& total) const {
    Saved<Real> kept{};
    Real value = tally.is_masked() ? Real(0) : tally.divergence(kept);
    if (saved) static_cast<Saved<Real>*>(saved)[token] = kept;
    if (reduction == NONE) static_cast<Real*>(result)[token] = value;
    else if (!tally.is_masked()) total = total + Total{value, 1};
  }

  // All threads call it, once.
  template <class Real> DEVICE void finish(i64 tokens, Total total, ForwardStorage<Real>& storage) const {
    if (reduction == NONE ? blockIdx.x || threadIdx.x : !grid_sum(total, ticket, partials, storage.total)) return;
    double divisor = reduction == MEAN ? max(total.count, 1.0) : 1.0;
    if (reduction != NONE) *static_cast<Real*>(result) = total.sum / divisor;
    if (saved) *reinterpret_cast<Real*>(static_cast<Saved<Real>*>(saved) + tokens) = 1 / divisor;
  }
};

// All threads call it. Each reduction's barrier frees the other's storage for the next call.
template <class Real>
DEVICE void merge_group(Tally<Real>& tally, Group group, Temperature<Real> temperature, ForwardStorage<Real>& storage) {
  if (group.size == 1) return;
  __syncwarp();  // the lanes come from loops of different lengths
  tally.raise(group.reduce(tally.tops, storage.tops, Higher{}), temperature);
  tally.sums = group.reduce(tally.sums, storage.sums, Plus{});
}

template <class X, class T, bool ALIGNED, class Real> struct AddTile {
  const Stripe<X, T>& stripe;
  Temperature<Real> temperature;
  Tally<Real>& tally;

  template <int N, int DEPTH> DEVICE void operator()(const Tile<N, DEPTH>& tile) const {
    Pack<X, N> xs[DEPTH];
    Pack<T, N> ts[DEPTH];
    stripe.template load<true, ALIGNED>(tile, xs, ts);
    Tops<Real> tops = tally.tops;
    UNROLL for (int run = 0; run < DEPTH; run++)
      UNROLL for (int i = 0; i < N; i++) tops = Higher{}(tops, Tops<Real>{widen(xs[run].of[i]), widen(ts[run].of[i])});
    tally.raise(tops, temperature);
    Sums<Real> sums{};  // apart from the tally, which then rounds once a tile
    UNROLL for (int run = 0; run < DEPTH; run++) {
      if (run > 0 && run >= tile.count) break;
      UNROLL for (int i = 0; i < N; i++)
        sums.add(temperature.template weigh<FINE<X, T>>(widen(xs[run].of[i]), widen(ts[run].of[i]), tops));
    }
    tally.sums = tally.sums + sums;
  }
};

// With one stripe a token it gives the result. With more, it leaves their tallies for `kl_logits_merge_kernel`.
// ALIGNED says that a pack of t is aligned wherever the pack of x is.
template <class X, class T, bool ALIGNED, class Real = RealFor<X, T>>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<Real>)
    kl_logits_kernel(const X* x, const T* t, const u8* mask, TokenLayout layout, double inverse_temperature,
                     Tally<Real>* tallies, LossOutputs outputs) {
  __shared__ ForwardStorage<Real> storage;
  Temperature<Real> temperature(inverse_temperature);
  Group group(layout.group_bits);
  Total total{};
  group.for_each_job(layout.tokens * layout.stripes, [&](i64 job, bool exists) {
    Stripe<X, T> stripe(layout, x, t, exists ? job : 0);
    Tally<Real> tally;
    if (!exists || (mask && !mask[stripe.extra])) tally = Tally<Real>::masked();
    else stripe.for_each_tile(stripe.x, group, AddTile<X, T, ALIGNED, Real>{stripe, temperature, tally});
    merge_group(tally, group, temperature, storage);
    if (!exists || group.member) return;
    if (layout.stripes > 1) tallies[job] = tally;
    else outputs.add_token(job, tally, total);
  });
  if (layout.stripes == 1) outputs.finish(layout.tokens, total, storage);
}

template <class Real>
__global__ void __launch_bounds__(THREADS, 1)
    kl_logits_merge_kernel(const Tally<Real>* tallies, i64 tokens, i64 stripes, i64 group_bits,
                           double inverse_temperature, LossOutputs outputs) {
  __shared__ ForwardStorage<Real> storage;
  Temperature<Real> temperature(inverse_temperature);
  Group group(group_bits);
  Total total{};
  group.for_each_job(tokens, [&](i64 token, bool exists) {
    Tally<Real> tally;
    for (i64 stripe = group.member; exists && stripe < stripes; stripe += group.size) {
      Tally<Real> part = tallies[stripe * tokens + token];
      tally.raise(part.tops, temperature);
      part.raise(tally.tops, temperature);
      tally.sums = tally.sums + part.sums;
    }
    merge_group(tally, group, temperature, storage);
    if (exists && group.member == 0) outputs.add_token(token, tally, total);
  });
  outputs.finish(tokens, total, storage);
}

// One stripe of the gradients that are wanted.
template <class X, class T, bool WANTS_X, bool WANTS_T> struct Gradients {
  X* of_x;
  T* of_t;

  DEVICE auto anchor() const {
    if constexpr (WANTS_X) return of_x;
    else return of_t;
  }

  template <int N> DEVICE void store(int start, Pack<X, N> dx, Pack<T, N> dt) const {
    if constexpr (WANTS_X) store_pack<true>(of_x + start, dx);
    if constexpr (WANTS_T) store_pack<true>(of_t + start, dt);
  }
};

template <class Out> struct ClearTile {
  Out out;

  template <int N, int DEPTH> DEVICE void operator()(const Tile<N, DEPTH>& tile) const {
    UNROLL for (int run = 0; run < DEPTH; run++)
      if (run < tile.count) out.template store<N>(tile.start[run], {}, {});
  }
};

template <class X, class T, bool ALIGNED, class Real, class Out> struct DifferentiateTile {
  const Stripe<X, T>& stripe;
  Temperature<Real> temperature;
  Tops<Real> tops;
  Slopes<Real> slopes;
  Out out;

  template <int N, int DEPTH> DEVICE void operator()(const Tile<N, DEPTH>& tile) const {
    Pack<X, N> xs[DEPTH];
    Pack<T, N> ts[DEPTH];
    stripe.template load<ALIGNED, ALIGNED>(tile, xs, ts);
    UNROLL for (int run = 0; run < DEPTH; run++) {
      // Only fp64 skips a repeated run: elsewhere the branch would hold back the loads for more than it saves.
      if (is_same<Real, double> && run > 0 && run >= tile.count) break;
      Pack<X, N> dx;
      Pack<T, N> dt;
      UNROLL for (int i = 0; i < N; i++) {
        Word<Real> word = temperature.template weigh<FINE<X, T>>(widen(xs[run].of[i]), widen(ts[run].of[i]), tops);
        dx.of[i] = narrow<X>(slopes.of_input(word));
        dt.of[i] = narrow<T>(slopes.of_target(word));
      }
      out.store(tile.start[run], dx, dt);
    }
  }
};

// The gradients are C-contiguous and start at a multiple of PACK_BYTES. ALIGNED says that packs of x and t are aligned
// wherever theirs are.
template <class X, class T, bool WANTS_X, bool WANTS_T, bool ALIGNED, class Real = RealFor<X, T>>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<Real>)
    kl_logits_backward_kernel(const X* x, const T* t, const Real* upstream, TokenLayout layout,
                              double inverse_temperature, const Saved<Real>* saved, X* x_gradient, T* t_gradient) {
  using Out = Gradients<X, T, WANTS_X, WANTS_T>;
  Temperature<Real> temperature(inverse_temperature);
  Real scale = *reinterpret_cast<const Real*>(saved + layout.tokens) * temperature.inverse;
  Group group(layout.group_bits);
  group.for_each_job(layout.tokens * layout.stripes, [&](i64 job, bool exists) {
    if (!exists) return;
    Stripe<X, T> stripe(layout, x, t, job);
    i64 first = stripe.token * layout.words + stripe.first_word;
    Out out{WANTS_X ? x_gradient + first : nullptr, WANTS_T ? t_gradient + first : nullptr};
    Saved<Real> token = saved[stripe.token];
    Slopes<Real> slopes(token, upstream[stripe.extra] * scale);
    DifferentiateTile<X, T, ALIGNED, Real, Out> differentiate{stripe, temperature, token.tops, slopes, out};
    if (token.inverse_b == 0) stripe.for_each_tile(out.anchor(), group, ClearTile<Out>{out});
    else stripe.for_each_tile(out.anchor(), group, differentiate);
  });
}
