// Fills L2 with clean lines. Writing would leave dirty ones, which the timed call would have to write back.
#include "common/pack.cuh"

// The memory holds zeros, so nothing is stored. The compiler cannot know that, and keeps the loads.
ON_DEMAND __global__ void read_through(u32* zeros, i64 words) {
  constexpr int N = PACK_SIZE<u32>;
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  if (first + N > words) return;
  const Pack<u32, N> pack = load_pack<N, true>(zeros + first);
  u32 bits = 0;
  UNROLL for (int i = 0; i < N; i++) bits |= pack.of[i];
  if (bits) zeros[first] = 0;
}
