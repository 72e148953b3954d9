// Dot products of real and complex vectors, multiplied and summed in fp64.
#include "common/pack.cuh"
#include "common/reduce.cuh"

struct DotResult { DOT_RESULT_FIELDS; };
struct Vectors { VECTORS_FIELDS; };

template <class T> constexpr bool is_complex = false;
template <class Real> constexpr bool is_complex<Complex<Real>> = true;

template <class T> DEVICE double real_part(T x) { return widen(x); }
template <class Real> DEVICE double real_part(Complex<Real> x) { return x.re; }

// The products of the parts are summed apart, so that conjugation costs nothing per element.
template <class X, class Y> struct Products {
  double re_re = 0, re_im = 0, im_re = 0, im_im = 0;

  DEVICE void add(X x, Y y) {
    // Two float16 values have an exact float32 product, which saves one of the slow conversions to fp64.
    if constexpr (is_same<X, Half> && is_same<Y, Half>) re_re += widen(x) * widen(y);
    else re_re = fma(real_part(x), real_part(y), re_re);
    if constexpr (is_complex<Y>) re_im = fma(real_part(x), double(y.im), re_im);
    if constexpr (is_complex<X>) im_re = fma(double(x.im), real_part(y), im_re);
    if constexpr (is_complex<X> && is_complex<Y>) im_im = fma(double(x.im), double(y.im), im_im);
  }

  DEVICE auto total(DotResult result) const {
    double x_sign = result.conjugates_x ? -1 : 1, y_sign = result.conjugates_y ? -1 : 1;
    if constexpr (is_complex<X> || is_complex<Y>)
      return Complex<double>{re_re - x_sign * y_sign * im_im, y_sign * re_im + x_sign * im_re};
    else return re_re;
  }
};

// Adds `count` packs of N, whose starts are a stride apart. The blocks take tiles of DEPTH packs per thread in turn.
template <int N, int DEPTH, bool X_ALIGNED, bool Y_ALIGNED, class X, class Y>
DEVICE void add_packs(Products<X, Y>& sums, const X* x, i64 x_stride, const Y* y, i64 y_stride, i64 count) {
  constexpr int TILE = THREADS * DEPTH;
  for (i64 first = i64(blockIdx.x) * TILE + threadIdx.x; first < count; first += i64(gridDim.x) * TILE) {
    Pack<X, N> xs[DEPTH] = {};
    Pack<Y, N> ys[DEPTH] = {};
    UNROLL for (int load = 0; load < DEPTH; load++) {
      i64 pack = first + load * THREADS;
      if (pack < count) {
        xs[load] = load_pack<N, X_ALIGNED>(x + pack * x_stride);
        ys[load] = load_pack<N, Y_ALIGNED>(y + pack * y_stride);
      }
    }
    UNROLL for (int load = 0; load < DEPTH; load++)
      UNROLL for (int i = 0; i < N; i++) sums.add(xs[load].of[i], ys[load].of[i]);
  }
}

// Peels values off the front until x is aligned, and off the back until whole packs are left.
template <int N, class X, class Y> DEVICE void add_contiguous(Products<X, Y>& sums, const X* x, const Y* y, i64 n) {
  int head = values_before_pack<N>(x);
  i64 packs = (n - head) / N;  // rounds toward 0 if n is less than the head
  if (is_pack_aligned<N>(y + head)) add_packs<N, LOADS, true, true>(sums, x + head, N, y + head, N, packs);
  else add_packs<N, LOADS, true, false>(sums, x + head, N, y + head, N, packs);
  i64 peeled = threadIdx.x + (int(threadIdx.x) < head ? 0 : packs * N);
  if (blockIdx.x == 0 && peeled < n) sums.add(load_value(x + peeled), load_value(y + peeled));
}

DEVICE Complex<double> as_complex(double x) { return {x, 0}; }
DEVICE Complex<double> as_complex(Complex<double> x) { return x; }

template <class X, class Y>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    dot_kernel(const X* x, const Y* y, void* out, Vectors vectors, u32* ticket, void* partials) {
  constexpr int N = PACK_SIZE<X, Y>;
  auto [n, x_stride, y_stride, result] = vectors;
  Products<X, Y> sums;
  i64 lowest = x_stride == -1 ? 1 - n : 0;
  if (x_stride == y_stride && (x_stride == 1 || x_stride == -1) && is_pack_aligned<1>(x))
    add_contiguous<N>(sums, x + lowest, y + lowest, n);
  else add_packs<1, N <= 2 ? LOADS : 2 * LOADS, false, false>(sums, x, x_stride, y, y_stride, n);

  auto sum = sums.total(result);
  __shared__ GridSumStorage<decltype(sum), THREADS> storage;
  if (!grid_sum(sum, ticket, partials, storage)) return;
  Complex<double> value = as_complex(sum);
  if (result.negates) value = {0 - value.re, 0 - value.im};
  store_rounded(out, 0, RealType(result.part_type), value.re);
  if (result.is_complex) store_rounded(out, 1, RealType(result.part_type), value.im);
}
