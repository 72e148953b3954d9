// The dot product of two vectors.
#include "common/held.cuh"
#include "common/products.cuh"

// For sm_100 the compiler spills with more than LOADS strided loads in flight.
#if __CUDA_ARCH__ / 100 == 10
constexpr bool IS_SHORT_OF_REGISTERS = true;
#else
constexpr bool IS_SHORT_OF_REGISTERS = false;
#endif

// Adds `count` packs of N, whose starts are a stride apart. The blocks take tiles in turn. A thread loads its share of
// one in ROUNDS rounds of DEPTH packs.
template <int N, int DEPTH, int ROUNDS, Access X_ACCESS, Access Y_ACCESS, class Products, class X, class Y>
DEVICE void add_packs(Products (&sum)[1], const X* x, i64 x_stride, const Y* y, i64 y_stride, i64 count) {
  constexpr int ROUND = THREADS * DEPTH, TILE = ROUNDS * ROUND;
  i64 first = i64(blockIdx.x) * TILE + threadIdx.x;
  ROLLED while (first < count) {
    Held<Accessor<X, X_ACCESS>, N> xs[DEPTH];
    Held<Accessor<Y, Y_ACCESS>, N> ys[DEPTH];
    UNROLL for (int load = 0; load < DEPTH; load++) {
      i64 pack = first + load * THREADS;
      if (pack >= count) continue;  // it stays 0; a condition on the sum as well would make each load wait for the last
      xs[load].load(x + pack * x_stride);
      ys[load].load(y + pack * y_stride);
    }
    UNROLL for (int load = 0; load < DEPTH; load++) add_products<N>(sum, xs[load], ys[load]);
    bool ends_tile = u64(first) / ROUND % ROUNDS == ROUNDS - 1;
    first += ROUND + (ends_tile ? i64(gridDim.x - 1) * TILE : 0);
  }
}

// Peels values off the front until x is aligned, and off the back until whole packs are left.
template <int N, class Products, class X, class Y>
DEVICE void add_contiguous(Products (&sum)[1], const X* x, const Y* y, i64 n) {
  constexpr Access aligned = Access::aligned, shifted = Access::shifted;
  // Each shifted value takes a register. The tile stays, so that y's alignment does not change the order of the sum.
  constexpr int ROUNDS = N <= 4 ? 1 : 2, SHIFTED_LOADS = (LOADS + ROUNDS - 1) / ROUNDS;
  int head = values_before_pack<N>(x);
  i64 packs = (n - head) / N;  // rounds toward 0 if n is less than the head
  if (is_pack_aligned<N>(y + head)) add_packs<N, LOADS, 1, aligned, aligned>(sum, x + head, N, y + head, N, packs);
  else add_packs<N, SHIFTED_LOADS, ROUNDS, aligned, shifted>(sum, x + head, N, y + head, N, packs);
  i64 peeled = threadIdx.x + (int(threadIdx.x) < head ? 0 : packs * N);
  if (blockIdx.x == 0 && peeled < n) sum[0].add(widen(load_value(x + peeled)), widen(load_value(y + peeled)));
}

template <class X, class Y, class Products>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    dot_kernel(i64 n, const X* x, i64 x_stride, const Y* y, i64 y_stride, DotResult result, void* out, u32* ticket,
               void* partials) {
  constexpr int N = PACK_SIZE<X, Y, Half>;  // at most 8, also of single bytes
  constexpr int STRIDED_LOADS = N <= 2 || IS_SHORT_OF_REGISTERS ? LOADS : 2 * LOADS;
  Products sum[1];
  i64 lowest = x_stride == -1 ? 1 - n : 0;
  if (x_stride == y_stride && (x_stride == 1 || x_stride == -1) && is_pack_aligned<1>(x))
    add_contiguous<N>(sum, x + lowest, y + lowest, n);
  else add_packs<1, STRIDED_LOADS, 1, Access::shifted, Access::shifted>(sum, x, x_stride, y, y_stride, n);

  auto total = sum[0].total(result);
  __shared__ GridSumStorage<decltype(total), THREADS> storage;
  if (grid_sum(total, ticket, partials, storage)) store_dot(out, 0, total, result);
}
