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

  DEVICE TokenStripe(const TokenLayout& layout, i64 job) {
    i64 number = job < layout.tokens ? 0 : u64(job) / u64(layout.tokens);
    token = job - number * layout.tokens;
    first = number * layout.stripe_entries;
    offsets = layout.offsets(token);
    width = min(layout.stripe_entries, layout.entries - first);
  }

  // Of the token's entries, the first `counted` count.
  DEVICE void open(i64 counted) {
    is_live = true;
    length = clamp<i64>(counted - first, 0, width);
  }
};

struct Group {
  int bits, size, member;

  DEVICE explicit Group(int bits) : bits(bits), size(1 << bits), member(threadIdx.x & (size - 1)) {}

  // Calls `visit(job, job < jobs)` for this group's jobs. A block's threads all make the same number of calls.
  template <class Visit> DEVICE void for_each_job(i64 jobs, Visit visit) const {
    int groups = THREADS >> bits;
    for (i64 first = i64(blockIdx.x) * groups; first < jobs; first += i64(gridDim.x) * groups) {
      i64 job = first + (threadIdx.x >> bits);
      visit(job, job < jobs);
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

// A walk calls `visit(starts)` for this thread's tiles of `length` entries. They are runs of N from entry `head` on,
// which is below N, and the single entries on either side of those.
template <int RUN, int DEPTH, int SINGLES_IN_FLIGHT> struct AnyLength {
  static constexpr int N = RUN;
  static constexpr bool HAS_GROUPS = true;

  template <class Visit> DEVICE static void for_each_tile(int length, int head, Group group, Visit visit) {
    int runs = length >= 2 * N ? (length - head) / N : 0, body = runs * N;
    share<N, DEPTH>(runs, group, visit, [&](int run) { return head + run * N; });
    share<1, SINGLES_IN_FLIGHT>(length - body, group, visit, [&](int i) { return i < head ? i : i + body; });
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

// For a short vocabulary: a thread takes a whole token, or none of it. Every token is cut alike, whatever its `head`,
// so the lanes never part and no run is repeated.
template <int RUN, int DEPTH, int RUNS, int SINGLES> struct FixedLength {
  static constexpr int N = RUN;
  static constexpr bool HAS_GROUPS = false;

  template <class Visit> DEVICE static void for_each_tile(int length, int head, Group, Visit visit) {
    constexpr int FIRST_RUNS = RUNS ? (RUNS - 1) % DEPTH + 1 : 0;
    if (length == 0) return;
    if constexpr (SINGLES > 0) {
      RunStarts<1, SINGLES, true> starts{{}, SINGLES};
      UNROLL for (int i = 0; i < SINGLES; i++) starts.of[i] = i < N - 1 && i < head ? i : i + RUNS * N;
      visit(starts);
    }
    int start = SINGLES ? head : 0;
    if constexpr (FIRST_RUNS > 0) {
      visit(runs_from<FIRST_RUNS, SINGLES == 0>(start));
    }
    ROLLED for (int run = FIRST_RUNS; run < RUNS; run += DEPTH) visit(runs_from<DEPTH, false>(start + run * N));
  }

  template <int COUNT, bool OPENS> DEVICE static RunStarts<N, COUNT, OPENS> runs_from(int start) {
    RunStarts<N, COUNT, OPENS> starts{{}, COUNT};
    UNROLL for (int run = 0; run < COUNT; run++) starts.of[run] = start + run * N;
    return starts;
  }
};
