// A compressed sparse pattern whose contents are not trusted.
#pragma once

#include "common/base.cuh"

// Wraps, where a signed subtraction could overflow on junk.
DEVICE int rebase(int value, int by) { return int(u32(value) + u32(by)); }

struct Csr {
  CSR_FIELDS;

  // Always in [0, entries], whatever the array holds.
  DEVICE Offset start(i64 row) const { return min(u32(rebase(pointers[row], -base)), u32(entries)); }
  DEVICE Index column(Offset entry) const { return rebase(indices[entry], -base); }
};
