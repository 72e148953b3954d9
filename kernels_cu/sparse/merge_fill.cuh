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
  if (merged.outputs() == 0) return;
  atomicOr(&group->from_a, merged.from_a << shift);
  atomicOr(&group->from_b, merged.from_b << shift);
  if (shift == 0) {
    group->first_a = merged.a;
    group->first_b = merged.b;
  }
  if (merged.outputs() <= room) return;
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
    auto prefix = block_prefix_sum(merged.outputs() | __popc(merged.row_ends) << 16, totals);
    outputs_before = prefix.before & 0xFFFF;
    rows_before = prefix.before >> 16;
    outputs = prefix.total & 0xFFFF;
  }
};

// Replaces each row's word by the number of the tile's outputs before its end. No thread may still be merging.
template <class Offset>
DEVICE void stage_row_ends(const PathTile<Offset>& tile, const Merged& merged, const TileCounts& counts,
                           PathStorage<Offset>& shared) {
  if (int(counts.rows_before) + __popc(merged.row_ends) > tile.rows) return;  // on junk
  int* staged = shared.words + tile.a + tile.b + counts.rows_before;
  // A row's end has as many outputs before it as moves, less the row ends among them.
  u32 outputs = counts.outputs_before;
  for (u32 ends = merged.row_ends; ends; ends &= ends - 1) *staged++ = --outputs + __ffs(ends);
}

// Needs a barrier after `stage_row_ends`. `first` is the place of the tile's first output.
template <class Offset, class Pointer>
DEVICE void write_row_ends(const PathTile<Offset>& tile, const PathStorage<Offset>& shared, Unsigned<Pointer> first,
                           Pointer* pointers) {
  const int* staged = shared.words + tile.a + tile.b;
  Pointer* row_ends = pointers + tile.begin.row + 1;
  _Pragma("unroll 4") for (int row = threadIdx.x; row < tile.rows; row += THREADS) row_ends[row] = first + staged[row];
}

// A lane's output within a tile. On junk an entry could lie outside the tile; it is then left out.
struct MergedOutput {
  bool has_a = false, has_b = false;
  int a = 0, b = 0;

  template <class Tile> DEVICE void find(Sources group, const Tile& tile) {
    a = group.first_a + __popc(group.from_a & lanes_below());
    b = group.first_b + __popc(group.from_b & lanes_below());
    has_a = (group.from_a >> lane_id() & 1) && a < tile.a;
    has_b = (group.from_b >> lane_id() & 1) && b < tile.b;
  }
  DEVICE bool exists() const { return has_a || has_b; }
  template <class Tile> DEVICE int word(const Tile& tile) const { return has_a ? a : tile.a + b; }
};

// A merged tile. Its groups describe the outputs from `origin` on, and only the first `count` of those have room in C.
template <class Offset, class Place> struct MergedTile {
  const PathTile<Offset>& tile;
  const int* columns;
  const Sources* groups;
  Place origin;
  int count;
};

// Merges a stripe whose first output goes to `next`, and calls `write` with each `MergedTile`. Nothing goes past `room`.
// With POINTERS, it also writes where the stripe's rows end. Gives the place after its last output.
template <bool POINTERS, class Path, class Offset, class Place, class Pointer, class Write>
DEVICE Place fill_stripe(const Path& path, StepRange stripe, Place next, Place room, Pointer* pointers,
                         PathStorage<Offset>& shared, Write write) {
  __shared__ Sources groups[GROUPS];
  if constexpr (POINTERS)
    if (stripe.begin == 0 && threadIdx.x == 0) pointers[0] = 0;
  next = min(next, room);
  for_each_tile(path, stripe, shared, [&](const PathTile<Offset>& tile) {
    if (threadIdx.x < GROUPS) groups[threadIdx.x] = {};
    load_tile(path, tile, shared);
    Merged merged = merge_tile(path, tile, shared);
    TileCounts counts(merged, shared.totals);
    gather_sources(merged, next % WARP + counts.outputs_before, groups);
    if constexpr (POINTERS) stage_row_ends(tile, merged, counts, shared);
    __syncthreads();
    if constexpr (POINTERS) write_row_ends(tile, shared, next, pointers);
    Place origin = next / WARP * WARP;
    next = min(next + counts.outputs, room);
    write(MergedTile<Offset, Place>{tile, shared.words, groups, origin, int(next - origin)});
  });
  return next;
}

// Writes C's columns and values. An absent term is left out, not multiplied by zero.
// Values never pass through shared memory: consecutive outputs read consecutive entries, which coalesces as it is.
template <class T, class Stored> struct ValueWriter {
  static constexpr int BATCH = sizeof(T) > 8 ? 2 : 4;

  const T *values_a, *values_b;
  Wide<T> alpha, beta;
  Stored* columns;
  T* values;
  int base_change = 0;

  template <class Offset, class Place> DEVICE void operator()(const MergedTile<Offset, Place>& merged) const {
    const T *tile_a = values_a + merged.tile.begin.a, *tile_b = values_b + merged.tile.begin.b;
    for (int first = threadIdx.x; first < merged.count; first += BATCH * THREADS) {
      T a[BATCH] = {}, b[BATCH] = {};
      MergedOutput outputs[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS < merged.count)
          outputs[i].find(merged.groups[u32(first) / WARP + i * (THREADS / WARP)], merged.tile);
        if (outputs[i].has_a) a[i] = tile_a[outputs[i].a];
        if (outputs[i].has_b) b[i] = tile_b[outputs[i].b];
      }
      Stored* own_columns = columns + merged.origin + first;
      T* own_values = values + merged.origin + first;
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (!outputs[i].exists()) continue;
        Wide<T> term_a = scale(alpha, widen(a[i])), term_b = scale(beta, widen(b[i]));
        own_columns[i * THREADS] = rebase(merged.columns[outputs[i].word(merged.tile)], base_change);
        own_values[i * THREADS] = convert<T>(!outputs[i].has_b ? term_a : outputs[i].has_a ? add(term_a, term_b) : term_b);
      }
    }
  }
};
