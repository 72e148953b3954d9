// Shares a tokens-by-entries array among the threads. A token's entries are cut into stripes, and an aligned group of
// 1 to THREADS threads walks each stripe a tile at a time.
#pragma once

#include "common/block.cuh"

struct TokenOffsets { TOKEN_OFFSETS_FIELDS; };
struct TokenAxis { TOKEN_AXIS_FIELDS; };
struct TokenLayout {
  TOKEN_LAYOUT_FIELDS;

  DEVICE TokenOffsets offsets(i64 token) const {
    TokenOffsets sum{};
    UNROLL for (int k = 0; k < TOKEN_AXES; k++) {
      bool outermost = k == TOKEN_AXES - 1 || k == axes - 1;
      i64 outer = outermost ? 0 : u64(token) / u64(axis[k].length), index = token - outer * axis[k].length;
      sum.x += index * axis[k].strides.x;
      sum.t += index * axis[k].strides.t;
      sum.indices += index * axis[k].strides.indices;
      sum.labels += index * axis[k].strides.labels;
      sum.mask += index * axis[k].strides.mask;
      sum.gate += index * axis[k].strides.gate;
      sum.label_gate += index * axis[k].strides.label_gate;
      if (outermost) break;
      token = outer;
    }
    return sum;
  }
};

// One job. Neighbouring jobs are neighbouring tokens, which may share sectors or a broadcast operand.
struct TokenStripe {
  i64 token, first;
  TokenOffsets offsets;  // of the token
  int width;
  bool is_live = false;
  int length = 0;  // of the part that counts, which is all that may be read

  DEVICE TokenStripe(const TokenLayout& layout, i64 job, bool is_whole) {
    i64 number = is_whole || job < layout.tokens ? 0 : u64(job) / u64(layout.tokens);
    token = job - number * layout.tokens;
    first = number * layout.stripe_entries;
    offsets = layout.offsets(token);
    width = is_whole ? layout.entries : min(layout.stripe_entries, layout.entries - first);
  }

  // Of the token's entries, the first `counted` count. So do all of a whole token's.
  DEVICE void open(i64 counted, bool is_whole) {
    is_live = true;
    length = is_whole ? width : clamp<i64>(counted - first, 0, width);
  }
};

struct Group {
  int bits, size, member;

  DEVICE explicit Group(int bits) : bits(bits), size(1 << bits), member(threadIdx.x & (size - 1)) {}

  // Calls `work(job, job < jobs)` for this group's jobs. A block's threads all make the same number of calls.
  // A warp's jobs are `spacing` apart, which is a power of two. Above 1, a group must fit a warp.
  template <class Work> DEVICE void for_each_job(i64 jobs, u32 spacing, Work work) const {
    int groups = THREADS >> bits;
    u32 turn = warp_id() & (spacing - 1);
    u32 own = ((threadIdx.x - turn * WARP) >> bits) + (lane_id() >> bits) * (spacing - 1) + turn;
    for (i64 first = i64(blockIdx.x) * groups; first < jobs; first += i64(gridDim.x) * groups) {
      i64 job = first + own;
      work(job, job < jobs);
    }
  }

  // All threads of the block call it, and each gets its group's result. The storage needs a barrier before reuse.
  template <class T, class Op> DEVICE T reduce(T value, WarpTotals<T, THREADS>& totals, Op op) const {
    value = warp_reduce(value, op, size);
    if (size <= WARP) return value;
    if (lane_id() == 0) totals.of[warp_id()] = value;
    __syncthreads();
    int warps = size / WARP;
    return warp_reduce(totals.of[(warp_id() & -warps) + (lane_id() & (warps - 1))], op, warps);
  }
};

// A tile's place: DEPTH runs of N consecutive entries. Only the first `count` are new; the rest repeat the first, so
// all can be loaded. OPENS says that the thread has had no tile of this stripe before.
template <int N, int DEPTH, bool OPENS = false> struct RunStarts { int of[DEPTH], count; };

// A walk calls `visit(starts...)` for this thread's tiles of `length` entries; a tile may have runs of several lengths.
// Runs of N are aligned from entry `lead` on, which is below N. This walk takes the entries on either side one by one.
template <int RUN, int DEPTH, int SINGLES_IN_FLIGHT, bool BACKWARDS = false> struct AnyLength {
  using Reversed = AnyLength<RUN, DEPTH, SINGLES_IN_FLIGHT, !BACKWARDS>;
  static constexpr int N = RUN;
  static constexpr bool TAKES_WHOLE_TOKENS = false;

  template <class Visit> DEVICE static void for_each_tile(int length, int lead, Group group, Visit visit) {
    int runs = length >= 2 * N ? (length - lead) / N : 0, body = runs * N;
    share<N, DEPTH>(runs, group, visit, [&](int run) { return lead + (BACKWARDS ? runs - 1 - run : run) * N; });
    share<1, SINGLES_IN_FLIGHT>(length - body, group, visit, [&](int i) { return i < lead ? i : i + body; });
  }

  template <int M, int RUNS, class Visit, class Start>
  DEVICE static void share(int runs, Group group, Visit visit, Start start_of) {
    ROLLED for (int first = group.member; first < runs; first += RUNS * group.size) {
      RunStarts<M, RUNS> starts;
      starts.count = ((runs - first - 1) >> group.bits) + 1;
      UNROLL for (int run = 0; run < RUNS; run++)
        starts.of[run] = start_of(run < starts.count ? first + run * group.size : first);
      visit(starts);
    }
  }
};

// For a short vocabulary: a thread takes a whole token, or none of it. Every token is cut into the same runs, whatever
// its `lead`, so the lanes never part and no run is repeated. After TILES whole tiles, a last one takes the rest in
// runs of the rising lengths REST. One shorter than N comes off the token's front if that aligns the others, and
// otherwise off its back. LEAD_BITS are the bits that some token's `lead` has.
template <int RUN, int DEPTH, int TILES, int LEAD_BITS, int... REST> struct FixedLength {
  static constexpr int N = RUN, TILE = DEPTH * RUN;
  static constexpr bool TAKES_WHOLE_TOKENS = true;

  template <class Visit> DEVICE static void for_each_tile(int length, int lead, Group, Visit visit) {
    if (length == 0) return;
    lead &= LEAD_BITS;
    if constexpr (TILES > 0) {
      visit(tile_from<true>(lead));
    }
    ROLLED for (int tile = 1; tile < TILES; tile++) visit(tile_from<false>(lead + tile * TILE));
    if constexpr (sizeof...(REST) > 0) visit_rest<(REST + ...), REST...>(0, lead, visit);
  }

  template <bool OPENS> DEVICE static RunStarts<N, DEPTH, OPENS> tile_from(int start) {
    RunStarts<N, DEPTH, OPENS> starts{{}, DEPTH};
    UNROLL for (int run = 0; run < DEPTH; run++) starts.of[run] = start + run * N;
    return starts;
  }

  // The runs `placed` took `front` entries off the front, and leave LEFT for this one and the later ones.
  template <int LEFT, int M, int... LONGER, class Visit, class... Placed>
  DEVICE static void visit_rest(int front, int lead, Visit visit, Placed... placed) {
    int leading = (lead ^ front) & M, past_tiles = front + TILES * TILE;
    RunStarts<M, 1, TILES == 0> run{{M == N ? past_tiles : leading ? front : past_tiles + LEFT - M}, 1};
    if constexpr (sizeof...(LONGER) == 0) visit(placed..., run);
    else visit_rest<LEFT - M, LONGER...>(M == N ? front + M : front | leading, lead, visit, placed..., run);
  }
};
