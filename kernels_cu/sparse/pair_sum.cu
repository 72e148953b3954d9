// The array API's sum of two matrices, which keeps its workspace from count to fill. The count checks the operands,
// and leaves a number per stripe and the bits of every thread's merge. The fill replays those, so it neither searches
// nor merges nor reads a pointer, and no change to the operands can mislead it. C's indices have the type `Stored`.
#include "sparse/merge_check.cuh"
#include "sparse/merge_fill.cuh"
#include "sparse/presence.cuh"

// A count that keeps the sum of all the counts negative. Its low bits hold the reasons.
constexpr i64 REFUSED = -(1ll << 48);

struct alignas(16) KeptShare {
  u32 from_a, from_b, row_ends, starts;

  DEVICE static KeptShare of(const Merged& merged) {
    return {merged.from_a, merged.from_b, merged.row_ends, merged.a | u32(merged.b) << 16};
  }
  DEVICE Merged merged() const {
    return {int(starts & 0xFFFF), int(starts >> 16), from_a, from_b, row_ends, u32(__popc(from_a | from_b))};
  }
};

template <class Offset> struct alignas(KEPT_HEADER_BYTES) KeptTile {
  KeptShare shares[THREADS];
  PathTile<Offset> tile;
};
static_assert(sizeof(KeptTile<i64>) == THREADS * KEPT_SHARE_BYTES + KEPT_HEADER_BYTES);

template <class A, class B>
__global__ void __launch_bounds__(THREADS, RESIDENT)
pair_count(A a, B b, i64 rows, i64 stripe_steps, i64 thread_steps, i64 columns, i64 stripe_tiles, i64* counts,
           KeptTile<OffsetOf<A>>* kept) {
  __shared__ PathStorage<OffsetOf<A>> shared;
  auto path = merge_path(a, b, rows, thread_steps);
  kept += blockIdx.x * stripe_tiles;
  u32 outputs = 0;
  auto merge_and_keep = [&](const PathTile<OffsetOf<A>>& tile) {
    Merged merged = merge_tile(path, tile, shared);
    outputs += merged.outputs;
    kept->shares[threadIdx.x] = KeptShare::of(merged);
    if (threadIdx.x == 0) kept->tile = tile;
    kept++;
  };
  Verdict verdict = check_stripe<true>(path, columns, own_stripe(path, stripe_steps), shared, merge_and_keep);
  __syncthreads();
  outputs = block_reduce(outputs, shared.totals);
  if (threadIdx.x == 0) counts[blockIdx.x] = verdict ? outputs : REFUSED + verdict.reasons;
}

// What the count has left, and where the operands' columns are. Only one of two equal columns is read.
template <class StoredA, class StoredB, class Offset> struct Replay {
  const StoredA* indices_a;
  const StoredB* indices_b;
  const i64* counts;
  const KeptTile<Offset>* kept;
  i64 tiles, stripe_tiles;

  DEVICE Index column(const PathTile<Offset>& tile, const MergedOutput& output) const {
    const StoredA* in_a = indices_a + tile.begin.a;
    const StoredB* in_b = indices_b + tile.begin.b;
    return output.has_a ? __ldg(in_a + output.a) : __ldg(in_b + output.b);
  }

  // Writes the row pointers of this block's stripe, and calls `write(tile, placed)` for each of its tiles.
  template <class Stored, class Write> DEVICE void write_stripe(i64 entries, Stored* pointers, Write write) const {
    using Place = Unsigned<Stored>;
    __shared__ WarpTotals<Place, THREADS> totals;
    __shared__ int staged[LARGEST_TILE + 1];
    const Place before = sum_earlier_blocks(totals, [&](u32 block) { return counts[block]; });
    OutputCursor<Stored, true> cursor(before, entries, pointers);

    const KeptTile<Offset>* own = kept + blockIdx.x * stripe_tiles;
    for (int left = min(stripe_tiles, tiles - blockIdx.x * stripe_tiles); left > 0; left--, own++) {
      PathTile<Offset> tile = own->tile;
      Merged merged = own->shares[threadIdx.x].merged();
      __syncthreads();
      write(tile, cursor.place(tile, merged, staged));
    }
  }
};

template <class StoredA, class StoredB, class Offset, class Stored, class T, class TermA, class TermB>
__global__ void __launch_bounds__(THREADS, RESIDENT)
pair_fill(const StoredA* indices_a, const StoredB* indices_b, const i64* counts, const KeptTile<Offset>* kept,
          i64 tiles, i64 stripe_tiles, i64 entries, Stored* __restrict__ pointers, Stored* __restrict__ indices,
          const typename TermA::Value* __restrict__ values_a, const typename TermB::Value* __restrict__ values_b,
          T* __restrict__ values_c, Factor alpha, Factor beta) {
  Replay<StoredA, StoredB, Offset> replay{indices_a, indices_b, counts, kept, tiles, stripe_tiles};
  ValueWriter<T, Stored, TermA, TermB> write{values_a, values_b, alpha.as<typename TermA::Product>(),
                                             beta.as<typename TermB::Product>(), indices, values_c};
  replay.write_stripe(entries, pointers, [&](const PathTile<Offset>& tile, PlacedTile<Unsigned<Stored>> placed) {
    write(tile, placed, [&](const MergedOutput& output) { return replay.column(tile, output); });
  });
}

// Tiles share the groups at their edges; the one that has a group's first output says where it starts.
template <class Offset> DEVICE void record_group(Presence<Offset>& record, u32 mask, bool has_first, i64 first) {
  atomicOr(&record.mask, mask);
  if (has_first) record.first = first;
}

// As `pair_fill`, but in place of values it records which outputs A and B have. Both records start as zeros.
template <class StoredA, class StoredB, class Offset, class Stored, class SumOffset>
__global__ void __launch_bounds__(THREADS, RESIDENT)
pair_record(const StoredA* indices_a, const StoredB* indices_b, const i64* counts, const KeptTile<Offset>* kept,
            i64 tiles, i64 stripe_tiles, i64 entries, Stored* __restrict__ pointers, Stored* __restrict__ indices,
            Presence<SumOffset>* in_a, Presence<SumOffset>* in_b) {
  Replay<StoredA, StoredB, Offset> replay{indices_a, indices_b, counts, kept, tiles, stripe_tiles};
  replay.write_stripe(entries, pointers, [&](const PathTile<Offset>& tile, PlacedTile<Unsigned<Stored>> placed) {
    _Pragma("unroll 4") for (int i = threadIdx.x; i < placed.count; i += THREADS) {
      MergedOutput output;
      output.find(placed.groups[i / WARP], tile);
      if (output.exists()) indices[placed.origin + i] = replay.column(tile, output);
    }
    if (int(threadIdx.x) * WARP >= placed.count) return;
    Sources group = placed.groups[threadIdx.x];
    u64 number = placed.origin / WARP + threadIdx.x;
    bool has_first = (group.from_a | group.from_b) & 1;
    record_group(in_a[number], group.from_a, has_first, i64(tile.begin.a) + group.first_a);
    record_group(in_b[number], group.from_b, has_first, i64(tile.begin.b) + group.first_b);
  });
}

// One block checks and fills a small sum, into arrays with room for the entries of A and B together.
// The last pointer is the count, or if it refuses is negative, with the reasons in its low bits.
template <class A, class B, class Stored, class T, class TermA, class TermB>
__global__ void __launch_bounds__(THREADS, 1)
pair_sum_small(A a, B b, i64 rows, i64 thread_steps, i64 columns, Stored* __restrict__ pointers,
               Stored* __restrict__ indices, const typename TermA::Value* __restrict__ values_a,
               const typename TermB::Value* __restrict__ values_b, T* __restrict__ values_c, Factor alpha, Factor beta) {
  __shared__ PathStorage<OffsetOf<A>> shared;
  auto path = merge_path(a, b, rows, thread_steps);
  ValueWriter<T, Stored, TermA, TermB> write{values_a, values_b, alpha.as<typename TermA::Product>(),
                                             beta.as<typename TermB::Product>(), indices, values_c};
  OutputCursor<Stored, true> cursor(0, a.entries + b.entries, pointers);
  StepRange whole{0, path.length()};
  Verdict verdict = check_stripe(path, columns, whole, shared, [](const PathTile<OffsetOf<A>>&) {});
  if (verdict) merge_and_write(path, whole, 0, cursor, write, shared);
  else if (threadIdx.x == 0) pointers[rows] = int(verdict.reasons) - (1 << 2 * REASON_BITS);
}
