// Moves values and indices through a permutation that this library made, and so can trust.
#include "common/base.cuh"

struct alignas(16) u128 { u64 low, high; };

// A value is WORDS words, and strides count words. With SCATTER, `order` says where each value goes; otherwise,
// where each comes from. A null `order` leaves them in place.
template <class Word, int WORDS, bool SCATTER>
__global__ void __launch_bounds__(THREADS)
permute_values(const Word* __restrict__ from, i64 from_stride, const Offset* __restrict__ order, Offset count,
               Word* __restrict__ to, i64 to_stride) {
  const u32 first = blockIdx.x * (BATCH * THREADS) + threadIdx.x;
  u32 here[BATCH], there[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++) here[i] = there[i] = min(first + i * THREADS, u32(count - 1));
  if (order) UNROLL for (int i = 0; i < BATCH; i++) there[i] = order[here[i]];
  ROLLED for (int word = 0; word < WORDS; word++) {
    Word held[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) held[i] = from[(SCATTER ? here : there)[i] * from_stride + word];
    UNROLL for (int i = 0; i < BATCH; i++)
      if (first + i * THREADS < u32(count)) to[(SCATTER ? there : here)[i] * to_stride + word] = held[i];
  }
}

// to[i] = from[order[i]] >> shift & mask, where a null array stands for 0, 1, 2 and so on.
template <class To>
__global__ void __launch_bounds__(THREADS)
gather_bits(const u32* __restrict__ from, const Offset* __restrict__ order, u32 count, int shift, u32 mask,
            To* __restrict__ to) {
  const u32 first = blockIdx.x * (BATCH * THREADS) + threadIdx.x;
  u32 held[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++) held[i] = min(first + i * THREADS, u32(count - 1));
  if (order) UNROLL for (int i = 0; i < BATCH; i++) held[i] = order[held[i]];
  if (from) UNROLL for (int i = 0; i < BATCH; i++) held[i] = from[held[i]];
  UNROLL for (int i = 0; i < BATCH; i++)
    if (first + i * THREADS < u32(count)) to[first + i * THREADS] = held[i] >> shift & mask;
}
