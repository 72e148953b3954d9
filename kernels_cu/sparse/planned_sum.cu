// The values of a sum whose structure is known: one pass, in which a thread adds all the terms of a few outputs.
#include "common/search.cuh"
#include "sparse/presence.cuh"
#include "sparse/reductions.cuh"

struct SumTerms { SUM_TERMS_FIELDS; };
struct SumShape { SUM_SHAPE_FIELDS; };

// A thread's N elements of the result, in the common case: every array is a packed vector. A warp has N whole groups.
template <class Offset, int N> struct PackedElements {
  static constexpr int SIZE = N;
  static constexpr bool IS_PACKED = true;
  static_assert(PRESENCE_PADDING % N == 0);

  Unsigned<Offset> first, outputs;
  u32 feature[N] = {};

  DEVICE PackedElements(const SumShape& shape)
      : first((Unsigned<Offset>(blockIdx.x) * (THREADS / WARP) + warp_id()) * (N * WARP) + lane_id()),
        outputs(shape.outputs) {}

  DEVICE bool is_warp_idle() const { return first - lane_id() >= outputs; }
  DEVICE Unsigned<Offset> output(int i) const { return first + i * WARP; }
  DEVICE bool is_mine(int i) const { return output(i) < outputs; }
  DEVICE i64 place(int i, const SumShape&) const { return i64(first) + i * WARP; }

  template <class Entry> DEVICE void find(const void* presence, Entry (&entry)[N]) const {
    struct alignas(N > 1 ? PACK_BYTES : alignof(Presence<Offset>)) Groups { Presence<Offset> of[N]; };
    Groups groups = static_cast<const Groups*>(presence)[first / (N * WARP)];
    UNROLL for (int i = 0; i < N; i++) entry[i] = groups.of[i].entry_or_none(lane_id());
  }
};

// The same for any strides and any number of features. An element may take several lanes, of which one is active.
template <class Offset, int N> struct StridedElements {
  static constexpr int SIZE = N;
  static constexpr bool IS_PACKED = false;

  Unsigned<Offset> own[N], outputs;  // an inactive lane's output lies past the end
  u32 feature[N];

  DEVICE StridedElements(const SumShape& shape) : outputs(shape.outputs) {
    const u64 origin = u64(blockIdx.x) * (N * THREADS) >> shape.lane_bits, first = origin / u32(shape.width);
    UNROLL for (int i = 0; i < N; i++) {
      u32 slot = i * THREADS + threadIdx.x, step = slot >> shape.lane_bits;
      u32 element = u32(origin - first * shape.width) + step, rows_on = element / u32(shape.width);
      own[i] = step << shape.lane_bits == slot ? Unsigned<Offset>(first) + rows_on : outputs;
      feature[i] = element - rows_on * shape.width;
    }
  }

  DEVICE bool is_warp_idle() const { return false; }
  DEVICE Unsigned<Offset> output(int i) const { return own[i]; }
  DEVICE bool is_mine(int i) const { return own[i] < outputs; }
  DEVICE i64 place(int i, const SumShape& shape) const {
    return i64(own[i]) * shape.stride + feature[i] * shape.feature_stride;
  }

  // The bits past the last output are 0, and a record always has room for one.
  template <class Entry> DEVICE void find(const void* presence, Entry (&entry)[N]) const {
    UNROLL for (int i = 0; i < N; i++) {
      Unsigned<Offset> output = min(own[i], outputs);
      entry[i] = static_cast<const Presence<Offset>*>(presence)[output / WARP].entry_or_none(output % WARP);
    }
  }
};

// What converting integers to floats has cut off. It is added last, so that no operand is rounded before it is used.
// Where no type has too many digits it is never written, and costs nothing.
struct Remainder {
  Complex<double> sum{};

  template <class To, class From> DEVICE To convert_keeping(From x, Complex<double> weight = {1, 0}) {
    To rounded = convert<To>(x);
    if constexpr (!is_floating<From> && is_floating<To> && sizeof(From) >= sizeof(To) / (1 + is_complex<To>)) {
      From low = x & 0x7FFFFFFF;
      keep(double(x - low), double(low), convert<double>(rounded), weight);
    }
    return rounded;
  }

  template <class To> DEVICE To convert_keeping(SplitInteger x, Complex<double> weight) {
    const double high = double(x.high + (x.low >> 32)) * 0x1p32, low = u32(x.low);
    To rounded = convert<To>(high + low);
    keep(high, low, convert<double>(rounded), weight);
    return rounded;
  }

  // Both parts of an integer fit a double, and so does each difference.
  DEVICE void keep(double high, double low, double rounded, Complex<double> weight) {
    double lost = (high - rounded) + low;
    if (lost != 0) sum = sum + Complex<double>{lost * weight.re, lost * weight.im};
  }

  // An infinite factor leaves a remainder that means nothing.
  template <class Out, class W> DEVICE Out restore(W rounded) const {
    if constexpr (is_floating<W>)
      if ((sum.re != 0 || sum.im != 0) && fabs(sum.re) + fabs(sum.im) < 0x1p1023)
        return convert<Out>(convert<Complex<double>>(rounded) + sum);
    return convert<Out>(rounded);
  }
};

template <class Kind, class Mine, int N>
DEVICE void add_term(const SumTerm& term, i64 width, const Mine& mine, typename Kind::Partial (&sums)[N],
                     Remainder (&remainders)[N]) {
  using Product = typename Kind::Product;
  using Entry = decltype(mine.output(0));
  Entry entry[N];
  UNROLL for (int i = 0; i < N; i++) entry[i] = mine.output(i);
  if (term.presence) mine.find(term.presence, entry);
  bool has[N];  // a plan made from junk may point anywhere, so an entry that the term lacks is left out
  UNROLL for (int i = 0; i < N; i++) has[i] = entry[i] < Entry(term.entries);

  typename Kind::Joined joined[N];
  TermReader<Kind, Mine::IS_PACKED>(term, width).load(has, entry, mine.feature, joined);
  Product factor = term.factor.as<Product>();
  UNROLL for (int i = 0; i < N; i++) {
    if (!has[i]) continue;  // an absent term is left out, not multiplied by zero
    Product value = remainders[i].template convert_keeping<Product>(joined[i], convert<Complex<double>>(factor));
    sums[i] = add(sums[i], remainders[i].template convert_keeping<typename Kind::Partial>(scale(factor, value)));
  }
}

// Adds the terms from `next` on, a stretch of one kind at a time, and stores the sums.
template <class Kind, class... Later, class Mine, class Earlier, class Out, int N>
DEVICE void add_stretches(const SumTerms& terms, int next, const SumShape& shape, const Mine& mine,
                          const Earlier (&earlier)[N], Remainder (&remainders)[N], Out* out) {
  using Partial = typename Kind::Partial;
  Partial sums[N];
  UNROLL for (int i = 0; i < N; i++)
    sums[i] = next == 0 ? nothing<Partial>() : remainders[i].template convert_keeping<Partial>(earlier[i]);
  ROLLED for (int end = terms.of[next].stretch_end; next < end; next++)
    if (terms.of[next].entries > 0) add_term<Kind>(terms.of[next], shape.width, mine, sums, remainders);

  if constexpr (sizeof...(Later) > 0) {
    add_stretches<Later...>(terms, next, shape, mine, sums, remainders, out);
  } else {
    UNROLL for (int i = 0; i < N; i++)
      if (mine.is_mine(i)) out[mine.place(i, shape)] = remainders[i].template restore<Out>(sums[i]);
  }
}

template <class Elements, class Out, class... Kinds>
__global__ void __launch_bounds__(THREADS, 2) planned_sum(SumTerms terms, SumShape shape, Out* __restrict__ out) {
  Elements mine(shape);
  if (mine.is_warp_idle()) return;
  Boolean none[Elements::SIZE] = {};
  Remainder remainders[Elements::SIZE];
  add_stretches<Kinds...>(terms, 0, shape, mine, none, remainders, out);
}

// The mean, the maximum or the minimum of each of one term's runs.
template <class Elements, class Kind>
__global__ void __launch_bounds__(THREADS, 2)
reduce_runs(SumTerm term, SumShape shape, typename Kind::Stored* __restrict__ out) {
  constexpr int N = Elements::SIZE;
  const Elements mine(shape);
  if (mine.is_warp_idle()) return;
  decltype(mine.output(0)) run[N];
  bool has[N];
  UNROLL for (int i = 0; i < N; i++) {
    run[i] = mine.output(i);
    has[i] = mine.is_mine(i);
  }
  const TermReader<Kind, Elements::IS_PACKED> reader(term, shape.width);
  typename Kind::Joined joined[N];
  reader.load(has, run, mine.feature, joined);
  UNROLL for (int i = 0; i < N; i++)
    if (has[i]) out[mine.place(i, shape)] = Kind::finish(joined[i], reader.runs[run[i] + 1] - reader.runs[run[i]]);
}

// A warp sums one feature of one piece of the sorted values, if that piece lies within a very long run.
template <class Kind>
__global__ void __launch_bounds__(THREADS) sum_pieces(SumTerm term, i64 pieces, i64 width) {
  TermReader<Kind, false> reader(term, width);
  i64 task = i64(blockIdx.x) * (THREADS / WARP) + warp_id(), begin = task / width * PIECE;
  if (task >= pieces * width) return;
  i64 run = bisect(0ll, term.entries - 1, [&](i64 r) { return reader.runs[r + 1] <= begin; });
  i64 run_begin = reader.runs[run], run_end = reader.runs[run + 1];
  if (run_end - run_begin <= LONGEST_WARP_RUN || run_end < begin + PIECE) return;
  auto sum = reader.sum_long(begin, begin + PIECE, task % width);
  if (lane_id() == 0) reader.pieces[task] = sum;
}
