// Dot products along any axes of two arrays that broadcast.
#include "common/map_reduce.cuh"
#include "common/products.cuh"

template <class Products, int SUMS> struct ProductSummer {
  DotResult result;
  Products sums[SUMS] = {};

  template <class Inputs> DEVICE void take(const Inputs& in, const Cursor&) {
    add_products<Inputs::size>(sums, in.x, in.y);
  }
  DEVICE void end_visit() {}
  DEVICE auto totals() const {
    Pack<decltype(sums[0].total(result)), SUMS> all;
    UNROLL for (int i = 0; i < SUMS; i++) all.of[i] = sums[i].total(result);
    return all;
  }
  template <class Totals> DEVICE void store(char* out, Totals totals) const {
    UNROLL for (int i = 0; i < SUMS; i++) store_dot(out, i, totals.of[i], result);
  }
};

template <class Products, class Ops, int SUMS, bool IS_FLOAT64>
__global__ void __launch_bounds__(THREADS, IS_FLOAT64 ? FLOAT64_BLOCKS : FLOAT32_BLOCKS)
    vecdot_kernel(char* x, char* y, DotResult result, char* out, Walk walk, u32* tickets, void* partials) {
  ProductSummer<Products, SUMS> summer{result};
  sum_terms<Ops>(start({{x, y, nullptr, out}}, walk), walk, summer, tickets, partials);
}
