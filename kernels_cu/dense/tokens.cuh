// Shares a tokens-by-words array among the threads. A token's words are cut into stripes, and an aligned group of
// 1 to THREADS threads walks each stripe a tile at a time.
#pragma once

#include "common/block.cuh"
#include "common/pack.cuh"

struct TokenOffsets { TOKEN_OFFSETS_FIELDS; };
struct TokenAxis { TOKEN_AXIS_FIELDS; };
struct TokenLayout {
  TOKEN_LAYOUT_FIELDS;

  DEVICE TokenOffsets offsets(i64 token) const {
    TokenOffsets sum{};
    UNROLL for (int k = 0; k < TOKEN_AXES; k++) {
      bool outermost = k == TOKEN_AXES - 1 || k == axes - 1;
      i64 outer = outermost ? 0 : u64(token) / u64(axis[k].length), index = token - outer * axis[k].length;
      TokenOffsets strides = axis[k].strides;
      sum = {sum.x + index * strides.x, sum.t + index * strides.t, sum.extra + index * strides.extra};
      if (outermost) break;
      token = outer;
    }
    return sum;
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

// DEPTH runs of N consecutive words. Only the first `count` are new; the rest repeat the first, so all can be loaded.
template <int N, int DEPTH> struct Tile { int start[DEPTH], count; };

template <class X, class T> struct Stripe {
  static constexpr int N = PACK_SIZE<X, T>;
  // Loads of each operand: as many as the registers hold once the words are widened.
  static constexpr int PACKS_IN_FLIGHT = N == 4 ? 4 : 2, WORDS_IN_FLIGHT = N == 2 ? 2 : 4;

  const X* x;
  const T* t;
  i64 x_step, t_step, token, first_word, extra;
  int length;

  // Neighbouring jobs are neighbouring tokens, which may share sectors or a broadcast operand.
  DEVICE Stripe(const TokenLayout& layout, const X* xs, const T* ts, i64 job)
      : x_step(layout.x_step), t_step(layout.t_step) {
    i64 number = job < layout.tokens ? 0 : u64(job) / u64(layout.tokens);
    token = job - number * layout.tokens;
    first_word = number * layout.stripe_words;
    length = min(layout.stripe_words, layout.words - first_word);
    TokenOffsets offsets = layout.offsets(token);
    x = xs + offsets.x + first_word * x_step;
    t = ts + offsets.t + first_word * t_step;
    extra = offsets.extra;
  }

  // Calls `visit(tile)` for this thread's tiles: packs that are aligned in `anchor`, then the words on either side.
  template <class A, class Visit> DEVICE void for_each_tile(const A* anchor, Group group, Visit visit) const {
    bool packed = x_step == 1 && t_step == 1 && length >= 2 * N;
    int head = packed ? values_before_pack<N>(anchor) : 0, packs = packed ? (length - head) / N : 0;
    walk<N, PACKS_IN_FLIGHT>(packs, group, visit, [&](int pack) { return head + pack * N; });
    int body = packs * N;
    walk<1, WORDS_IN_FLIGHT>(length - body, group, visit, [&](int word) { return word < head ? word : word + body; });
  }

  template <int M, int DEPTH, class Visit, class Start>
  DEVICE static void walk(int runs, Group group, Visit visit, Start start_of) {
    ROLLED for (int first = group.member; first < runs; first += DEPTH * group.size) {
      Tile<M, DEPTH> tile;
      tile.count = ((runs - first - 1) >> group.bits) + 1;
      UNROLL for (int run = 0; run < DEPTH; run++)
        tile.start[run] = start_of(run < tile.count ? first + run * group.size : first);
      visit(tile);
    }
  }

  template <bool X_ALIGNED, bool T_ALIGNED, int M, int DEPTH>
  DEVICE void load(const Tile<M, DEPTH>& tile, Pack<X, M> (&xs)[DEPTH], Pack<T, M> (&ts)[DEPTH]) const {
    UNROLL for (int run = 0; run < DEPTH; run++) {
      xs[run] = load_pack<M, X_ALIGNED>(x + tile.start[run] * (M > 1 ? 1 : x_step));
      ts[run] = load_pack<M, T_ALIGNED>(t + tile.start[run] * (M > 1 ? 1 : t_step));
    }
  }
};
