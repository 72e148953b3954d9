// What every route of the transpose reads and writes.
//
// The width and the stride of an index array are arguments, and not template parameters. Choosing between them costs
// a branch per tile, where it would multiply the variants to compile.
#pragma once

#include "sparse/entry_tiles.cuh"

struct Nothing {};  // the values of a transpose that moves none

// Indices of 4 or 8 bytes, at any stride. A row or a column fits the low word, so only checks read the high one.
struct IndexReader {
  const char* address;
  i64 step;

  template <class T = u32> DEVICE T at(i64 place) const { return *reinterpret_cast<const T*>(address + place * step); }

  DEVICE IndexReader high_words() const { return {address + sizeof(u32), step}; }

  template <int N> DEVICE void load(const EntryTile& tile, u32 (&to)[N], u32 absent = 0) const {
    const char* from = address + (tile.begin + tile.first) * step;
    UNROLL for (int i = 0; i < N; i++) to[i] = absent;
    tile.for_each_item<N>([&](int i) {
      if (i < tile.mine) to[i] = __ldg(reinterpret_cast<const u32*>(from));
      from += WARP * step;
    });
  }
};

// Row pointers that are not trusted, with the interface of `CsrOf`.
template <class Offset> struct PointerReader {
  IndexReader array;
  bool has_high_words;
  Offset entries;
  int base;

  DEVICE Offset size() const { return entries; }
  DEVICE Offset unchecked_start(i64 row) const {
    return rebase(sizeof(Offset) == 8 && has_high_words ? array.at<Offset>(row) : Offset(array.at(row)), -base);
  }
  DEVICE Offset start(i64 row) const { return min(Unsigned<Offset>(unchecked_start(row)), Unsigned<Offset>(entries)); }
};

struct SparseArrays { SPARSE_ARRAYS_FIELDS; };

struct Transposition {
  TRANSPOSITION_FIELDS;

  DEVICE IndexReader rows_of(const SparseArrays& a) const { return {a.first, row_step}; }
  DEVICE IndexReader columns_of(const SparseArrays& a) const { return {a.second, column_step}; }
  template <class Offset> DEVICE PointerReader<Offset> pointers_of(const SparseArrays& a) const {
    return {rows_of(a), row_bytes == 8, Offset(entries), base};
  }

  // A column out of range counts as the last one. That keeps the result in bounds, and `marks_faults` tells of it.
  DEVICE u32 checked(u32 stored_column) const { return min(stored_column - base, u32(columns - 1)); }
  DEVICE bool is_outside(u32 stored_column) const { return stored_column - base >= u32(columns); }

  DEVICE void write_pointer(const SparseArrays& out, i64 column, u64 start) const {
    write_index(out.first, out_pointer_bytes, column, start + out_base);
  }
};
