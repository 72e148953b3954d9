// The array API's sum of two matrices, which keeps its workspace from count to fill. The count checks the operands and
// leaves a number per stripe. The fill adds up the earlier ones, and writes all of C, with indices of type `Stored`.
#include "sparse/merge_check.cuh"
#include "sparse/merge_fill.cuh"
#include "sparse/presence.cuh"

constexpr i64 REFUSED = -(1ll << 48);  // a count that keeps the sum of all the counts negative

template <class A, class B>
__global__ void __launch_bounds__(THREADS, RESIDENT)
pair_count(A a, B b, i64 rows, i64 stripe_steps, i64 thread_steps, i64 columns, i64* counts) {
  __shared__ PathStorage<OffsetOf<A>> shared;
  auto path = merge_path(a, b, rows, thread_steps);
  u32 outputs = 0;
  auto count = [&](const PathTile<OffsetOf<A>>& tile) { outputs += merge_tile(path, tile, shared).outputs(); };
  bool is_canonical = check_stripe(path, columns, own_stripe(path, stripe_steps), shared, count);
  __syncthreads();
  outputs = block_reduce(outputs, shared.totals);
  if (threadIdx.x == 0) counts[blockIdx.x] = is_canonical ? outputs : REFUSED;
}

template <class Place> DEVICE Place outputs_before_stripe(const i64* counts) {
  __shared__ WarpTotals<Place, THREADS> totals;
  Place outputs = 0;
  for (u32 earlier = threadIdx.x; earlier < blockIdx.x; earlier += THREADS) outputs += counts[earlier];
  return block_reduce(outputs, totals);
}

template <class A, class B, class Stored, class T>
__global__ void __launch_bounds__(THREADS, RESIDENT)
pair_fill(A a, B b, i64 rows, i64 stripe_steps, i64 thread_steps, const i64* counts, i64 entries,
          Stored* __restrict__ pointers, Stored* __restrict__ indices, const T* __restrict__ values_a,
          const T* __restrict__ values_b, T* __restrict__ values_c, Factor alpha, Factor beta) {
  using Place = Unsigned<Stored>;
  __shared__ PathStorage<OffsetOf<A>> shared;
  auto path = merge_path(a, b, rows, thread_steps);
  ValueWriter<T, Stored> write{values_a, values_b, alpha.as<Wide<T>>(), beta.as<Wide<T>>(), indices, values_c};
  Place first = outputs_before_stripe<Place>(counts);
  fill_stripe<true>(path, own_stripe(path, stripe_steps), first, Place(entries), pointers, shared, write);
}

// One block checks and fills a small sum, into arrays with room for the entries of A and B together.
template <class A, class B, class Stored, class T>
__global__ void __launch_bounds__(THREADS)
pair_sum_small(A a, B b, i64 rows, i64 thread_steps, i64 columns, i64* counts, Stored* __restrict__ pointers,
               Stored* __restrict__ indices, const T* __restrict__ values_a, const T* __restrict__ values_b,
               T* __restrict__ values_c, Factor alpha, Factor beta) {
  using Place = Unsigned<Stored>;
  __shared__ PathStorage<OffsetOf<A>> shared;
  auto path = merge_path(a, b, rows, thread_steps);
  ValueWriter<T, Stored> write{values_a, values_b, alpha.as<Wide<T>>(), beta.as<Wide<T>>(), indices, values_c};
  StepRange whole{0, path.length()};
  i64 outputs = REFUSED;
  if (check_stripe(path, columns, whole, shared, [](const PathTile<OffsetOf<A>>&) {}))
    outputs = fill_stripe<true>(path, whole, Place(0), Place(a.entries + b.entries), pointers, shared, write);
  if (threadIdx.x == 0) counts[0] = outputs;
}

// Tiles share the groups at their edges; the one that has a group's first output says where it starts.
template <class Offset> DEVICE void record_group(Presence<Offset>& kept, u32 mask, bool has_first, i64 first) {
  atomicOr(&kept.mask, mask);
  if (has_first) kept.first = first;
}

// As `pair_fill`, but in place of values it records which outputs A and B have. Both records start as zeros.
template <class A, class B, class Stored, class Offset>
__global__ void __launch_bounds__(THREADS, RESIDENT)
pair_record(A a, B b, i64 rows, i64 stripe_steps, i64 thread_steps, const i64* counts, i64 entries,
            Stored* __restrict__ pointers, Stored* __restrict__ indices, Presence<Offset>* in_a,
            Presence<Offset>* in_b) {
  using Place = Unsigned<Stored>;
  __shared__ PathStorage<OffsetOf<A>> shared;
  auto path = merge_path(a, b, rows, thread_steps);
  auto record = [&](const MergedTile<OffsetOf<A>, Place>& merged) {
    for (int i = threadIdx.x; i < merged.count; i += THREADS) {
      MergedOutput output;
      output.find(merged.groups[i / WARP], merged.tile);
      if (output.exists()) indices[merged.origin + i] = merged.columns[output.word(merged.tile)];
    }
    if (int(threadIdx.x) * WARP >= merged.count) return;
    Sources group = merged.groups[threadIdx.x];
    Place kept = merged.origin / WARP + threadIdx.x;
    bool has_first = (group.from_a | group.from_b) & 1;
    record_group(in_a[kept], group.from_a, has_first, i64(merged.tile.begin.a) + group.first_a);
    record_group(in_b[kept], group.from_b, has_first, i64(merged.tile.begin.b) + group.first_b);
  };
  Place first = outputs_before_stripe<Place>(counts);
  fill_stripe<true>(path, own_stripe(path, stripe_steps), first, Place(entries), pointers, shared, record);
}
