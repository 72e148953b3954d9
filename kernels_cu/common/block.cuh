// Block collectives. All BLOCK threads must call each one together.
// Each has one barrier inside, and its storage needs another before it is used again.
#pragma once

#include "common/warp.cuh"

template <class T, int BLOCK> struct WarpTotals { T of[BLOCK / WARP]; };

// Every thread gets the result. The order of operations is fixed, so the bits repeat.
template <class T, int BLOCK, class Op = Plus>
DEVICE T block_reduce(T value, WarpTotals<T, BLOCK>& totals, Op op = {}) {
  value = warp_reduce(value, op);
  if (lane_id() == 0) totals.of[warp_id()] = value;
  __syncthreads();
  value = totals.of[0];
  UNROLL for (int warp = 1; warp < BLOCK / WARP; warp++) value = op(value, totals.of[warp]);
  return value;
}

// Every thread gets the sum of `count_of(block)` over the blocks before this one, from `first` on.
template <class T, int BLOCK, class CountOf>
DEVICE T sum_earlier_blocks(WarpTotals<T, BLOCK>& totals, CountOf count_of, u32 first = 0) {
  T sum = 0;
  for (u32 block = first + threadIdx.x; block < blockIdx.x; block += BLOCK) sum += count_of(block);
  __syncwarp();  // the lanes come from loops of different lengths
  return block_reduce(sum, totals);
}

template <class T> struct Prefix { T before, total; };

// Every thread gets the sum over the threads before it, and over the whole block.
template <class T, int BLOCK> DEVICE Prefix<T> block_prefix_sum(T value, WarpTotals<T, BLOCK>& totals) {
  T inclusive = warp_inclusive_sum(value);
  if (lane_id() == WARP - 1) totals.of[warp_id()] = inclusive;
  __syncthreads();
  Prefix<T> prefix{inclusive - value, 0};
  UNROLL for (int warp = 0; warp < BLOCK / WARP; warp++) {
    T of_warp = totals.of[warp];
    if (warp < warp_id()) prefix.before += of_warp;
    prefix.total += of_warp;
  }
  return prefix;
}
