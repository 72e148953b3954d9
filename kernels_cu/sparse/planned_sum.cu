// The values of a sum whose structure is known: one pass, in which a thread adds all the terms of a few outputs.
#include "common/search.cuh"
#include "sparse/csr.cuh"
#include "sparse/presence.cuh"
#include "sparse/term.cuh"

struct SumTerms { SUM_TERMS_FIELDS; };
struct SumShape { SUM_SHAPE_FIELDS; };

// A thread's elements of the result. Unless SPREAD, an output has one feature and one lane.
template <class Offset, int N, bool SPREAD> struct Elements {
  using Count = Unsigned<Offset>;

  Count output[N], outputs;
  u32 feature[N] = {};
  bool is_mine[N];

  DEVICE Elements(const SumShape& shape) : outputs(shape.outputs) {
    const u64 origin = u64(blockIdx.x) * (N * THREADS) >> (SPREAD ? shape.lane_bits : 0);
    const u32 width = SPREAD ? shape.width : 1;
    UNROLL for (int i = 0; i < N; i++) {
      u32 slot = i * THREADS + threadIdx.x, step = slot >> (SPREAD ? shape.lane_bits : 0);
      u32 element = origin % width + step;
      output[i] = Count(origin / width) + element / width;
      feature[i] = element % width;
      is_mine[i] = output[i] < outputs && (!SPREAD || step << shape.lane_bits == slot);
    }
  }

  // A plan made from junk may point anywhere, so an entry that the term lacks is left out.
  template <class Entry> DEVICE void find_in(const SumTerm& term, bool (&has)[N], Entry (&entry)[N]) const {
    if (auto presence = static_cast<const Presence<Offset>*>(term.presence)) {
      UNROLL for (int i = 0; i < N; i++) {
        Presence<Offset> group = presence[min(output[i], outputs - 1) / WARP];
        u32 bit = SPREAD ? output[i] % WARP : lane_id();
        has[i] = group.has(bit);
        entry[i] = group.entry(bit);
      }
    } else {
      UNROLL for (int i = 0; i < N; i++) {
        has[i] = true;
        entry[i] = output[i];
      }
    }
    UNROLL for (int i = 0; i < N; i++)
      has[i] &= Unsigned<Entry>(entry[i]) < Unsigned<Entry>(term.entries) & (!SPREAD | is_mine[i]);
  }
};

// What converting integers to floats has cut off. It is added last, so that no operand is rounded before it is used.
// Where no type has too many digits it is never written, and costs nothing.
struct Remainder {
  Complex<double> sum{};

  template <class To, class From> DEVICE To convert_keeping(From x, Complex<double> weight = {1, 0}) {
    To rounded = convert<To>(x);
    if constexpr (!is_floating<From> && is_floating<To> && sizeof(From) >= sizeof(To) / (1 + is_complex<To>)) {
      From low = x & 0x7FFFFFFF;  // both parts fit a double, and so does each difference
      double lost = (double(x - low) - convert<double>(rounded)) + double(low);
      if (lost != 0) sum = sum + Complex<double>{lost * weight.re, lost * weight.im};
    }
    return rounded;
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
  bool has[N];
  typename Kind::Offset entry[N];
  typename Kind::Joined joined[N];
  mine.find_in(term, has, entry);
  TermReader<Kind>(term, width).load(has, entry, mine.feature, joined);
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
    UNROLL for (int i = 0; i < N; i++) {
      if (!mine.is_mine[i]) continue;
      i64 place = i64(mine.output[i]) * shape.stride + mine.feature[i] * shape.feature_stride;
      out[place] = remainders[i].template restore<Out>(sums[i]);
    }
  }
}

template <class Offset, class Out, int N, bool SPREAD, class... Kinds>
__global__ void __launch_bounds__(THREADS, 2) planned_sum(SumTerms terms, SumShape shape, Out* __restrict__ out) {
  Boolean none[N] = {};
  Remainder remainders[N];
  add_stretches<Kinds...>(terms, 0, shape, Elements<Offset, N, SPREAD>(shape), none, remainders, out);
}

// A warp sums one feature of one piece of the sorted values, if that piece lies within a very long run.
template <class Kind>
__global__ void __launch_bounds__(THREADS) sum_pieces(SumTerm term, i64 pieces, i64 width) {
  TermReader<Kind> reader(term, width);
  i64 task = i64(blockIdx.x) * (THREADS / WARP) + warp_id(), begin = task / width * PIECE;
  if (task >= pieces * width) return;
  i64 run = bisect(0ll, term.entries - 1, [&](i64 r) { return reader.runs[r + 1] <= begin; });
  i64 run_begin = reader.runs[run], run_end = reader.runs[run + 1];
  if (run_end - run_begin <= LONGEST_WARP_RUN || run_end < begin + PIECE) return;
  auto sum = reader.sum_long(begin, begin + PIECE, task % width);
  if (lane_id() == 0) reader.pieces[task] = sum;
}
