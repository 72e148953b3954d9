// The routes clamp a bad index to stay in bounds, which would turn an invalid operand into a valid, wrong result.
// So such a result gets a first pointer of -1, and whatever checks it next refuses it.
#pragma once

#include "sparse/transposition.cuh"

DEVICE void mark_invalid(const Transposition& t, void* pointers) {
  write_index(pointers, t.out_pointer_bytes, 0, ~0ull);
}

// One thread's part in a search that `threads` share.
struct FaultSearch {
  const Transposition& t;
  const SparseArrays& source;
  i64 thread, threads;

  template <class Predicate> DEVICE bool any(i64 count, Predicate is_wrong) const {
    bool found = false;
    _Pragma("unroll 4") for (i64 i = thread; i < count; i += threads) found |= is_wrong(i);
    return found;
  }

  template <class Stored> DEVICE bool outside(IndexReader array, int size) const {
    return any(t.entries, [&](i64 i) { return Unsigned<Stored>(array.at<Stored>(i)) - t.base >= u32(size); });
  }

  template <class Stored> DEVICE bool in_rows_of() const {
    const IndexReader array = t.rows_of(source);
    if (!t.is_compressed) return outside<Stored>(array, t.rows);
    if (thread == 0 && (array.at<Stored>(0) != t.base || array.at<Stored>(t.rows) != t.entries + t.base)) return true;
    return any(t.rows, [&](i64 row) { return array.at<Stored>(row) > array.at<Stored>(row + 1); });
  }

  DEVICE bool in_rows() const { return t.row_bytes == 8 ? in_rows_of<i64>() : in_rows_of<int>(); }

  DEVICE bool in_columns() const {
    const IndexReader array = t.columns_of(source);
    return t.column_bytes == 8 ? outside<i64>(array, t.columns) : outside<int>(array, t.columns);
  }
};
