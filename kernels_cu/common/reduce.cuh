// Sums that span blocks, in one launch and with repeatable bits. No block waits for another: each leaves its partial
// sum in the workspace and takes a ticket, and the last to arrive adds the partial sums in index order.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"

// A result's type, where it is stored too seldom to earn a template argument.
enum class RealType { float16 = FLOAT16_CODE, bfloat16 = BFLOAT16_CODE, float32 = FLOAT32_CODE, float64 = FLOAT64_CODE };

DEVICE void store_rounded(void* array, i64 index, RealType type, double value) {
  if (type == RealType::float32) static_cast<float*>(array)[index] = narrow<float>(value);
  else if (type == RealType::float64) static_cast<double*>(array)[index] = value;
  else if (type == RealType::float16) static_cast<Half*>(array)[index] = narrow<Half>(value);
  else static_cast<BFloat16*>(array)[index] = narrow<BFloat16>(value);
}

// Reads what another block of this launch wrote, past this multiprocessor's own cache.
template <class T> DEVICE T load_partial(const T* at) {
  using Unit = Choose<alignof(T) % 8 == 0, u64, u32>;
  constexpr int UNITS = sizeof(T) / sizeof(Unit);
  union { T whole; Unit units[UNITS]; } value;
  UNROLL for (int i = 0; i < UNITS; i++) value.units[i] = __ldcg(reinterpret_cast<const Unit*>(at) + i);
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

// The blocks that share a sum. This one is number `own`, and their partial sums lie `stride` apart.
template <class T> struct Sharers {
  u32 count, own;
  u32* ticket;
  T* partials;
  u32 stride = 1;
};

// Adds `value` over a team of threads in each of the sharers. A team has a `size`, a `member()` number for each
// thread, and a `sum` that reaches member 0. All threads call it. It is true in one of the blocks, where member 0 of
// each team then has the total. A block with no other sharer touches neither the ticket nor the partial sums.
template <class T, class Team> DEVICE bool sum_shared(T& value, Team team, Sharers<T> sharers, bool& verdict) {
  value = team.sum(value);
  if (sharers.count == 1) return true;
  if (team.member() == 0) sharers.partials[sharers.own * sharers.stride] = value;
  if (!arrives_last(sharers.ticket, sharers.count, verdict)) return false;
  value = {};
  for (u32 block = team.member(); block < sharers.count; block += team.size)
    value = value + load_partial(sharers.partials + block * sharers.stride);
  value = team.sum(value);
  return true;
}

template <class T, int BLOCK> struct WholeBlock {
  static constexpr u32 size = BLOCK;
  WarpTotals<T, BLOCK>& totals;

  DEVICE u32 member() const { return threadIdx.x; }
  DEVICE T sum(T value) const {
    __syncwarp();  // the lanes come from loops of different lengths
    return block_reduce(value, totals);
  }
};

template <class T, int BLOCK> struct GridSumStorage {
  WarpTotals<T, BLOCK> totals;
  bool is_last;
};

// Adds `value` over every thread of the grid. All threads call it, once. It is true for one thread, whose `value` is
// then the sum. `partials` has room for a T per block.
template <class T, int BLOCK>
DEVICE bool grid_sum(T& value, u32* ticket, void* partials, GridSumStorage<T, BLOCK>& storage) {
  Sharers<T> grid{gridDim.x, blockIdx.x, ticket, static_cast<T*>(partials)};
  return sum_shared(value, WholeBlock<T, BLOCK>{storage.totals}, grid, storage.is_last) && threadIdx.x == 0;
}
