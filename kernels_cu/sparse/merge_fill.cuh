// Writes the outputs of a merge: C's row pointers, columns and values.
#pragma once

#include "sparse/merge_path.cuh"
#include "sparse/sum_values.cuh"

// Where the terms of 32 consecutive outputs, a lane each, lie in their tile.
struct alignas(16) Sources {
  u32 from_a, from_b;    // a bit per output: whether the operand has an entry there
  int first_a, first_b;  // the first such entries
};

constexpr int GROUPS = LARGEST_TILE / WARP + 1;  // of 32 outputs, aligned as they are in C
static_assert(GROUPS <= THREADS);

// Turns each thread's bits, which start at output `first`, into a `Sources` for every group.
DEVICE void gather_sources(const Merged& merged, u32 first, Sources* groups) {
  Sources* group = groups + first / WARP;
  u32 shift = first % WARP, room = WARP - shift;
  if (merged.outputs == 0) return;
  atomicOr(&group->from_a, merged.from_a << shift);
  atomicOr(&group->from_b, merged.from_b << shift);
  if (shift == 0) {
    group->first_a = merged.a;
    group->first_b = merged.b;
  }
  if (merged.outputs <= room) return;
  group++;
  atomicOr(&group->from_a, merged.from_a >> room);
  atomicOr(&group->from_b, merged.from_b >> room);
  group->first_a = merged.a + __popc(merged.from_a << shift);
  group->first_b = merged.b + __popc(merged.from_b << shift);
}

// How many outputs and row ends of a tile lie before a thread's share, and in all. Both counts fit half a word.
struct TileCounts {
  u32 outputs_before, rows_before, outputs;

  DEVICE TileCounts(const Merged& merged, WarpTotals<u32, THREADS>& totals) {
    auto prefix = block_prefix_sum(merged.outputs | __popc(merged.row_ends) << 16, totals);
    outputs_before = prefix.before & 0xFFFF;
    rows_before = prefix.before >> 16;
    outputs = prefix.total & 0xFFFF;
  }
};

// Writes, for each row that ends in this thread's share, how many of the tile's outputs lie before its end.
DEVICE void stage_row_ends(const Merged& merged, const TileCounts& counts, int rows, int* staged) {
  if (int(counts.rows_before) + __popc(merged.row_ends) > rows) return;  // on junk
  staged += counts.rows_before;
  // A row's end has as many outputs before it as moves, less the row ends among them.
  u32 outputs = counts.outputs_before;
  for (u32 ends = merged.row_ends; ends; ends &= ends - 1, staged++) {
    outputs--;
    *staged = outputs + __ffs(ends);
  }
}

// Needs a barrier after `stage_row_ends`. `first` is the place of the tile's first output.
template <class Offset, class Pointer>
DEVICE void write_row_ends(const PathTile<Offset>& tile, const int* staged, Unsigned<Pointer> first,
                           Pointer* pointers) {
  Pointer* row_ends = pointers + tile.begin.row + 1;
  _Pragma("unroll 4") for (int row = threadIdx.x; row < tile.rows; row += THREADS) row_ends[row] = first + staged[row];
}

// A lane's output within a tile. On junk an entry could lie outside the tile; it is then left out.
struct MergedOutput {
  bool has_a = false, has_b = false;
  int a = 0, b = 0;

  template <class Offset> DEVICE void find(Sources group, const PathTile<Offset>& tile) {
    a = group.first_a + __popc(group.from_a & lanes_below());
    b = group.first_b + __popc(group.from_b & lanes_below());
    has_a = (group.from_a >> lane_id() & 1) && a < tile.a;
    has_b = (group.from_b >> lane_id() & 1) && b < tile.b;
  }
  DEVICE bool exists() const { return has_a || has_b; }
};

// A tile's groups describe the outputs from `origin` on, and only the first `count` of those have room in C.
template <class Place> struct PlacedTile {
  const Sources* groups;
  Place origin;
  int count;
};

// Gives the outputs of a stripe's tiles their places in C, none of them past `room`.
// With POINTERS, it also writes where the tiles' rows end.
template <class Pointer, bool POINTERS> struct OutputCursor {
  using Place = Unsigned<Pointer>;

  Place next, room;
  Pointer* pointers;

  DEVICE OutputCursor(Place first, Place room, Pointer* pointers)
      : next(min(first, room)), room(room), pointers(pointers) {
    if (POINTERS && blockIdx.x == 0 && threadIdx.x == 0) pointers[0] = 0;
  }

  // All threads must call it, after a barrier that ends the use of its last result. `staged` has a word per row of
  // the tile, which is free once every thread has entered.
  template <class Offset>
  DEVICE PlacedTile<Place> place(const PathTile<Offset>& tile, const Merged& merged, int* staged) {
    __shared__ Sources groups[GROUPS];
    __shared__ WarpTotals<u32, THREADS> totals;
    if (threadIdx.x < GROUPS) groups[threadIdx.x] = {};
    TileCounts counts(merged, totals);
    gather_sources(merged, next % WARP + counts.outputs_before, groups);
    if (POINTERS) stage_row_ends(merged, counts, tile.rows, staged);
    __syncthreads();
    if (POINTERS) write_row_ends(tile, staged, next, pointers);
    Place origin = next / WARP * WARP;
    next = min(next + counts.outputs, room);
    return {groups, origin, int(next - origin)};
  }
};

// The types of an operand's values, and of their product with its factor.
template <class ValueType, class ProductType> struct Scaled {
  using Value = ValueType;
  using Product = Wide<ProductType>;
};

// Writes C's columns and values. An absent term is left out, not multiplied by zero.
// Values never pass through shared memory: consecutive outputs read consecutive entries, which coalesces as it is.
template <class T, class Stored, class A = Scaled<T, T>, class B = A> struct ValueWriter {
  using ValueA = typename A::Value;
  using ValueB = typename B::Value;
  static constexpr int BATCH = sizeof(T) > 8 || sizeof(ValueA) > 8 || sizeof(ValueB) > 8 ? 2 : 4;

  const ValueA* values_a;
  const ValueB* values_b;
  typename A::Product alpha;
  typename B::Product beta;
  Stored* columns;
  T* values;

  template <class Offset, class Place, class ColumnOf>
  DEVICE void operator()(const PathTile<Offset>& tile, PlacedTile<Place> placed, ColumnOf column_of) const {
    const ValueA* tile_a = values_a + tile.begin.a;
    const ValueB* tile_b = values_b + tile.begin.b;
    for (int first = threadIdx.x; first < placed.count; first += BATCH * THREADS) {
      ValueA a[BATCH] = {};
      ValueB b[BATCH] = {};
      Index column[BATCH] = {};
      MergedOutput outputs[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS < placed.count)
          outputs[i].find(placed.groups[u32(first) / WARP + i * (THREADS / WARP)], tile);
        if (outputs[i].has_a) a[i] = tile_a[outputs[i].a];
        if (outputs[i].has_b) b[i] = tile_b[outputs[i].b];
        if (outputs[i].exists()) column[i] = column_of(outputs[i]);
      }
      Stored* own_columns = columns + placed.origin + first;
      T* own_values = values + placed.origin + first;
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (!outputs[i].exists()) continue;
        own_columns[i * THREADS] = column[i];
        own_values[i * THREADS] = combine(outputs[i], scaled(alpha, a[i]), scaled(beta, b[i]));
      }
    }
  }

  template <class Product, class Value> DEVICE static Wide<T> scaled(Product factor, Value value) {
    return convert<Wide<T>>(scale(factor, convert<Product>(value)));
  }

  DEVICE T combine(const MergedOutput& output, Wide<T> a, Wide<T> b) const {
    return convert<T>(output.has_a && output.has_b ? add(a, b) : output.has_a ? a : b);
  }
};

// Merges a range of steps and writes its outputs, with columns in `base`.
template <class Path, class Offset, class Cursor, class Writer>
DEVICE void merge_and_write(const Path& path, StepRange range, int base, Cursor& cursor, const Writer& write,
                            PathStorage<Offset>& shared) {
  for_each_tile(path, range, shared, [&](const PathTile<Offset>& tile) {
    load_tile(path, tile, shared);
    auto placed = cursor.place(tile, merge_tile(path, tile, shared), shared.words + tile.a + tile.b);
    write(tile, placed, [&](const MergedOutput& output) {
      return rebase(shared.words[output.has_a ? output.a : tile.a + output.b], base - path.a.base);
    });
  });
}
