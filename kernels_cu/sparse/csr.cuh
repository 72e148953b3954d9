// A compressed sparse pattern whose contents are not trusted.
//
// Kernels take `Offset`, the type of an entry's place, as a template parameter: int, or i64 past 2^31 - 1 entries.
// It is independent of the types that the arrays store. Counts within a tile always have 32 bits.
#pragma once

#include "common/base.cuh"

template <class Integer> using Unsigned = Choose<sizeof(Integer) == 8, u64, u32>;

// Wraps, where a signed subtraction could overflow on junk.
template <class Integer> DEVICE Integer rebase(Integer value, int by) {
  return Integer(Unsigned<Integer>(value) + Unsigned<Integer>(by));
}

// Into a packed array of indices of 4 or 8 bytes.
DEVICE void write_index(void* array, int bytes, i64 place, u64 index) {
  if (bytes == 4) static_cast<u32*>(array)[place] = index;
  else static_cast<u64*>(array)[place] = index;
}

template <class Pointer, class Stored, class Offset> struct CsrOf {
  CSR_FIELDS;

  DEVICE Offset size() const { return Offset(entries); }
  // A pointer as stored, less the base. It may be anything.
  DEVICE Offset unchecked_start(i64 row) const { return rebase(Offset(pointers[row]), -base); }
  // Always in [0, entries], whatever the array holds.
  DEVICE Offset start(i64 row) const { return min(Unsigned<Offset>(unchecked_start(row)), Unsigned<Offset>(entries)); }
  DEVICE Index column(Offset entry) const { return rebase(Index(indices[entry]), -base); }
};

using Csr = CsrOf<int, int, int>;
