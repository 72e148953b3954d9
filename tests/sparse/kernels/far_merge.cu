// Checks and merges the end of a path alone, so that all the entries before it need not exist.
#include "sparse/merge_check.cuh"
#include "sparse/merge_fill.cuh"

using FarCsr = CsrOf<i64, int, i64>;

ON_DEMAND
__global__ void merge_from(FarCsr a, FarCsr b, i64 rows, i64 first_step, i64 first_output, i64* pointers, i64* indices,
                           const float* values_a, const float* values_b, float* values_c, int* is_canonical) {
  __shared__ PathStorage<i64> shared;
  auto path = merge_path(a, b, rows, STEPS);
  StepRange range{first_step, path.length()};
  bool verdict = check_stripe(path, 1u << 31, range, shared, [](const PathTile<i64>&) {});
  if (threadIdx.x == 0) *is_canonical = verdict;
  OutputCursor<i64, true> cursor(first_output, ~0ull, pointers);
  merge_and_write(path, range, 0, cursor, ValueWriter<float, i64>{values_a, values_b, 1, 1, indices, values_c}, shared);
}
