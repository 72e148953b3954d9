// Sorts a tile whose keys all lie near their places, in time that grows with the farthest that any must move.
//
// A thread has N consecutive keys, which it sorts in registers. Then neighbours merge halves, across the threads'
// boundaries and within them by turns, until nothing moves. Each turn carries a key up to N / 2 places.
#pragma once

#include "common/warp.cuh"

// A minimum and a maximum of 64 bits would each compare anew.
DEVICE void put_in_order(u64& low, u64& high) {
  const u64 both = low ^ high;
  low = min(low, high);
  high = both ^ low;
}

// Batcher's odd-even merge of each two neighbouring sorted lists of LENGTH keys.
template <int LENGTH, int STEP = LENGTH, int N> DEVICE void merge_lists(u64 (&key)[N]) {
  UNROLL for (int i = 0; i < N - STEP; i++)
    if ((i & STEP) == STEP % LENGTH && i % (2 * LENGTH) + STEP < 2 * LENGTH) put_in_order(key[i], key[i + STEP]);
  if constexpr (STEP > 1) merge_lists<LENGTH, STEP / 2>(key);
}

template <int LENGTH, int N> DEVICE void sort_lists(u64 (&key)[N]) {
  if constexpr (LENGTH > 1) {
    sort_lists<LENGTH / 2>(key);
    merge_lists<LENGTH / 2>(key);
  }
}

// In shared memory. Keys must be below 2^64 - 1.
template <int N, int BLOCK> struct NearSort {
  static constexpr int HALF = N / 2, PAIRS = HALF / 2;
  struct alignas(16) Pair { u64 first, second; };

  // A half between each two threads, and one past each end. The thread that read one last is the next to write it.
  Pair between[PAIRS][BLOCK + 1];
  u32 last_busy_turn;

  // The whole block calls it. It gives the first key of the next thread. The storage needs a barrier afterwards.
  DEVICE u64 sort(u64 (&key)[N]) {
    if (threadIdx.x == BLOCK - 1) {
      UNROLL for (int i = 0; i < PAIRS; i++) between[i][BLOCK] = {~0ull, ~0ull};
      last_busy_turn = 0;
    }
    sort_lists<N>(key);
    ROLLED for (u32 turn = 1;; turn++) {
      pass_on<0>(key);
      const u64 next = key[HALF];
      if (merge_halves(key) && lane_id() == 0) atomicMax(&last_busy_turn, turn);
      pass_on<1>(key);
      if (last_busy_turn < turn) return next;
      merge_halves(key);
    }
  }

 private:
  // Gives its lower half to the thread before, or its UPPER half to the next, and takes one on the other side.
  template <int UPPER> DEVICE void pass_on(u64 (&key)[N]) {
    u64 *given = key + UPPER * HALF, *kept = key + (1 - UPPER) * HALF;
    UNROLL for (int i = 0; i < PAIRS; i++) between[i][threadIdx.x + UPPER] = {given[2 * i], given[2 * i + 1]};
    __syncthreads();
    UNROLL for (int i = 0; i < HALF; i++) given[i] = kept[i];
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const Pair taken = between[i][threadIdx.x + 1 - UPPER];
      kept[2 * i] = taken.first;
      kept[2 * i + 1] = taken.second;
    }
  }

  // Whether any lane had keys out of order.
  DEVICE bool merge_halves(u64 (&key)[N]) {
    if (!__any_sync(ALL_LANES, key[HALF] < key[HALF - 1])) return false;
    merge_lists<HALF>(key);
    return true;
  }
};
