// The dot product of two vectors.
#include "dense/held.cuh"
#include "dense/products.cuh"

// Adds `count` packs of N, whose starts are a stride apart. The blocks take tiles of DEPTH packs per thread in turn.
template <int N, int DEPTH, Access X_ACCESS, Access Y_ACCESS, class Products, class X, class Y>
DEVICE void add_packs(Products (&sum)[1], const X* x, i64 x_stride, const Y* y, i64 y_stride, i64 count) {
  constexpr int TILE = THREADS * DEPTH;
  ROLLED for (i64 first = i64(blockIdx.x) * TILE + threadIdx.x; first < count; first += i64(gridDim.x) * TILE) {
    Held<Accessor<X, X_ACCESS>, N> xs[DEPTH];
    Held<Accessor<Y, Y_ACCESS>, N> ys[DEPTH];
    UNROLL for (int load = 0; load < DEPTH; load++) {
      i64 pack = first + load * THREADS;
      if (pack >= count) continue;  // it stays 0; a condition on the sum as well would make each load wait for the last
      xs[load].load(x + pack * x_stride);
      ys[load].load(y + pack * y_stride);
    }
    UNROLL for (int load = 0; load < DEPTH; load++) add_products<N>(sum, xs[load], ys[load]);
  }
}

// Peels values off the front until x is aligned, and off the back until whole packs are left.
template <int N, class Products, class X, class Y>
DEVICE void add_contiguous(Products (&sum)[1], const X* x, const Y* y, i64 n) {
  constexpr Access aligned = Access::aligned, shifted = Access::shifted;
  constexpr int SHIFTED_LOADS = N <= 4 ? LOADS : (LOADS + 1) / 2;  // each shifted value takes a register
  int head = values_before_pack<N>(x);
  i64 packs = (n - head) / N;  // rounds toward 0 if n is less than the head
  if (is_pack_aligned<N>(y + head)) add_packs<N, LOADS, aligned, aligned>(sum, x + head, N, y + head, N, packs);
  else add_packs<N, SHIFTED_LOADS, aligned, shifted>(sum, x + head, N, y + head, N, packs);
  i64 peeled = threadIdx.x + (int(threadIdx.x) < head ? 0 : packs * N);
  if (blockIdx.x == 0 && peeled < n) sum[0].add(widen(load_value(x + peeled)), widen(load_value(y + peeled)));
}

template <class X, class Y, class Products>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    dot_kernel(i64 n, const X* x, i64 x_stride, const Y* y, i64 y_stride, DotResult result, void* out, u32* ticket,
               void* partials) {
  constexpr int N = PACK_SIZE<X, Y, Half>;  // at most 8, also of single bytes
  constexpr int STRIDED_LOADS = N <= 2 ? LOADS : 2 * LOADS;
  Products sum[1];
  i64 lowest = x_stride == -1 ? 1 - n : 0;
  if (x_stride == y_stride && (x_stride == 1 || x_stride == -1) && is_pack_aligned<1>(x))
    add_contiguous<N>(sum, x + lowest, y + lowest, n);
  else add_packs<1, STRIDED_LOADS, Access::shifted, Access::shifted>(sum, x, x_stride, y, y_stride, n);

  auto total = sum[0].total(result);
  __shared__ GridSumStorage<decltype(total), THREADS> storage;
  if (grid_sum(total, ticket, partials, storage)) store_dot(out, 0, total, result);
}
