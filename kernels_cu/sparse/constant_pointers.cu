// The pointers of a matrix with no entries.
#include "common/base.cuh"

ON_DEMAND
__global__ void __launch_bounds__(THREADS) constant_pointers(int* pointers, i64 count, int base) {
  for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) pointers[i] = base;
}
