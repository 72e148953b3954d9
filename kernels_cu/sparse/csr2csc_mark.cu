// Follows a transpose, and marks its result if the operand is invalid. See transposition_faults.cuh.
#include "sparse/transposition_faults.cuh"

// Where the route has looked at the columns, `strays` has a flag for each of its stripes, and they are not read again.
ON_DEMAND
__global__ void __launch_bounds__(THREADS)
csr2csc_mark(Transposition t, SparseArrays source, const u32* strays, int stripes, void* pointers) {
  const FaultSearch search{t, source, blockIdx.x * THREADS + threadIdx.x, gridDim.x * THREADS};
  const bool in_columns = stripes ? search.any(stripes, [&](i64 i) { return strays[i] != 0; }) : search.in_columns();
  if (in_columns | search.in_rows()) mark_invalid(t, pointers);
}
