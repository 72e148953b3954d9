// Reads one matrix at the stored entries of another, in one merge of their patterns. Each of B's entries has its own
// place in the result, so nothing is counted first.
#include "sparse/merge_check.cuh"

struct ValueShape { VALUE_SHAPE_FIELDS; };

// Replaces each of B's columns by the place of the same column among A's, or by -1. Has a barrier on either side.
template <class Offset> DEVICE void mark_sources(const PathTile<Offset>& tile, Merged merged, int* sources) {
  __syncthreads();
  for (u32 left = merged.from_b; left && merged.b < tile.b; left &= left - 1, merged.b++) {
    const u32 output = left & -left;
    const int source = merged.from_a & output ? merged.a + __popc(merged.from_a & (output - 1)) : -1;
    atomicExch(sources + merged.b, source);  // on junk, two threads' shares may overlap
  }
  __syncthreads();
}

// `out` gets A's value at each of B's entries, or zero bits. It means nothing if any stripe is refused, which is when
// a pattern is not valid and canonical. The `slices` blocks of a stripe share its values' parts.
// Wide offsets need more registers, and so leave room for fewer blocks.
template <class A, class B, class Part>
__global__ void __launch_bounds__(THREADS, sizeof(OffsetOf<A>) > WORD ? (RESIDENT * 3 + 3) / 4 : RESIDENT)
read_at(A a, B b, i64 rows, i64 stripe_steps, i64 thread_steps, i64 columns, ValueShape shape,
        const Part* __restrict__ values, Part* __restrict__ out, int* is_refused) {
  constexpr int BATCH = 4;
  __shared__ PathStorage<OffsetOf<A>> shared;
  const auto path = merge_path(a, b, rows, thread_steps);
  const u32 stripe = blockIdx.x / shape.slices, slice = blockIdx.x % shape.slices;
  const int team = 1 << shape.team_bits, teams = THREADS >> shape.team_bits;

  auto read_tile = [&](const PathTile<OffsetOf<A>>& tile) {
    int* sources = shared.words + tile.a;
    mark_sources(tile, merge_tile(path, tile, shared), sources);
    ROLLED for (i64 part = slice * team + (threadIdx.x & team - 1); part < shape.parts; part += shape.slices * team) {
      const Part* from = values + tile.begin.a * shape.parts + part;
      Part* to = out + tile.begin.b * shape.parts + part;
      ROLLED for (int first = threadIdx.x >> shape.team_bits; first < tile.b; first += BATCH * teams) {
        Part held[BATCH] = {};
        UNROLL for (int i = 0; i < BATCH; i++) {
          const u32 source = first + i * teams < tile.b ? sources[first + i * teams] : -1;
          if (source < u32(tile.a)) held[i] = from[source * shape.parts];
        }
        UNROLL for (int i = 0; i < BATCH; i++)
          if (first + i * teams < tile.b) to[(first + i * teams) * shape.parts] = held[i];
      }
    }
  };
  const StepRange steps{stripe * stripe_steps, min((stripe + 1) * stripe_steps, path.length())};
  const bool is_canonical = check_stripe(path, columns, steps, shared, read_tile);
  if (threadIdx.x == 0 && slice == 0) is_refused[stripe] = !is_canonical;
}
