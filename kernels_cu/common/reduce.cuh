// Sums that span blocks, in one launch and with repeatable bits. No block waits for another: each leaves its partial
// sum in scratch memory and takes a ticket, and the last to arrive adds the partial sums in index order.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"

// A result's type, where it is stored too seldom to earn a template argument. The order is that of _ops/dense/reduce.py.
enum class RealType : int { float16, bfloat16, float32, float64 };

DEVICE void store_rounded(void* array, i64 index, RealType type, double value) {
  if (type == RealType::float32) static_cast<float*>(array)[index] = narrow<float>(value);
  else if (type == RealType::float64) static_cast<double*>(array)[index] = value;
  else if (type == RealType::float16) static_cast<Half*>(array)[index] = narrow<Half>(value);
  else static_cast<BFloat16*>(array)[index] = narrow<BFloat16>(value);
}

// Reads what another block of this launch wrote, past this multiprocessor's own cache. T is made of doubles.
template <class T> DEVICE T load_partial(const T* at) {
  union { T whole; double parts[sizeof(T) / 8]; } value;
  UNROLL for (int i = 0; i < int(sizeof(T) / 8); i++) value.parts[i] = __ldcg(reinterpret_cast<const double*>(at) + i);
  return value.whole;
}

// Whether this block is the last of `blocks` to arrive; it then sees all that the others wrote before they did.
// All threads call it, once. The ticket must start at 0, and ends at 0. `verdict` is shared memory.
DEVICE bool arrives_last(u32* ticket, u32 blocks, bool& verdict) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();  // with the barrier, it publishes the writes of the whole block
    verdict = atomicInc(ticket, blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return verdict;
}

template <class T, int BLOCK> struct GridSumStorage {
  WarpTotals<T, BLOCK> totals;
  bool is_last;
};

constexpr int TICKET_BYTES = 16;  // so that the partial sums after it are aligned

// Adds `value` over every thread of the grid. All threads call it, once. It is true for one thread, whose `value` is
// then the sum. `scratch` holds a ticket and then a T for each block; a grid of one block does not touch it.
template <class T, int BLOCK> DEVICE bool grid_sum(T& value, void* scratch, GridSumStorage<T, BLOCK>& storage) {
  __syncwarp();  // the lanes come from loops of different lengths
  value = block_reduce(value, storage.totals);
  if (gridDim.x > 1) {
    T* partials = reinterpret_cast<T*>(static_cast<char*>(scratch) + TICKET_BYTES);
    if (threadIdx.x == 0) partials[blockIdx.x] = value;
    if (!arrives_last(static_cast<u32*>(scratch), gridDim.x, storage.is_last)) return false;
    value = {};
    for (u32 block = threadIdx.x; block < gridDim.x; block += BLOCK) value = value + load_partial(partials + block);
    __syncwarp();
    value = block_reduce(value, storage.totals);
  }
  return threadIdx.x == 0;
}
