// Tiny kernels around the primitives, and some with faults for the emulator to find.
#include "common/block.cuh"
#include "common/numbers.cuh"
#include "common/search.cuh"

template <int BLOCK> __global__ void prefix_and_maximum(const int* in, int* out) {
  __shared__ WarpTotals<int, BLOCK> sums, maxima;
  Prefix<int> prefix = block_prefix_sum(in[threadIdx.x], sums);
  out[threadIdx.x] = prefix.before;
  out[BLOCK + threadIdx.x] = prefix.total;
  out[2 * BLOCK + threadIdx.x] = block_reduce(in[threadIdx.x], maxima, Maximum{});
}

template <int LANES> __global__ void search_for(const int* answers, int high, int* out) {
  int group = (blockIdx.x * WARP + threadIdx.x) / LANES;
  out[group] = GroupSearch<LANES>{}(0, high, [&](int i) { return i < answers[group]; });
}

template <class T> __global__ void round_and_widen(const double* in, T* rounded, float* widened) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  rounded[i] = narrow<T>(in[i]);
  widened[i] = widen(rounded[i]);
}

struct ProbePart { PROBE_PART_FIELDS; };
struct ProbeWhole { PROBE_WHOLE_FIELDS; };

#ifdef PROBE_OFFSET
ON_DEMAND __global__ void unpack(ProbeWhole whole) {
  if (threadIdx.x > 0) return;
  double* out = whole.out;
  *out++ = whole.first + PROBE_OFFSET;
  for (ProbePart part : whole.parts) *out++ = part.wide, *out++ = part.narrow;
  *out = whole.real;
}
#endif

enum Fault { DIVERGENT_BARRIER, DIVERGENT_SHUFFLE, PARTIAL_MASK, UNWRITTEN_SHARED_MEMORY };

template <int FAULT> __global__ void faulty(int* out) {
  __shared__ volatile int unwritten;
  if (FAULT == DIVERGENT_BARRIER && warp_id() == 0) __syncthreads();
  if (FAULT == DIVERGENT_SHUFFLE && lane_id() < 7) *out = __shfl_sync(ALL_LANES, 1, 0);
  if (FAULT == PARTIAL_MASK) *out = __ballot_sync(0xFFFF, true);
  if (FAULT == UNWRITTEN_SHARED_MEMORY) *out = unwritten;
}
