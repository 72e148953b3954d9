// Warp collectives. All 32 lanes must call each one together.
#pragma once

#include "common/base.cuh"

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }
DEVICE u32 lanes_below() { return (1u << lane_id()) - 1; }

// Exchanges a value of any size, a word at a time, between the lanes whose numbers differ by `flip`.
template <class T> DEVICE T shuffle_xor(T value, int flip) {
  constexpr int WORDS = sizeof(T) / 4;
  static_assert(sizeof(T) % 4 == 0);
  union { T whole; u32 words[WORDS]; } parts{value};
  UNROLL for (int i = 0; i < WORDS; i++) parts.words[i] = __shfl_xor_sync(ALL_LANES, parts.words[i], flip);
  return parts.whole;
}

// Combines each aligned group of `lanes` lanes, a power of two. With a commutative `op`, all of them get the same bits.
template <class T, class Op = Plus> DEVICE T warp_reduce(T value, Op op = {}, int lanes = WARP) {
  UNROLL for (int flip = WARP / 2; flip > 0; flip /= 2)
    if (flip < lanes) value = op(value, shuffle_xor(value, flip));
  return value;
}

template <class T> DEVICE T warp_inclusive_sum(T value) {
  UNROLL for (int delta = 1; delta < WARP; delta *= 2) {
    T earlier = __shfl_up_sync(ALL_LANES, value, delta);
    if (lane_id() >= delta) value += earlier;
  }
  return value;
}

// Leaves a gap after every 32 places of shared memory, so that lanes a power of two apart do not meet in one bank.
DEVICE constexpr u32 spaced(u32 place) { return place + place / WARP; }
