// A thread's sum of products, in which no operand is rounded, and how a sum becomes a dot product's result.
#pragma once

#include "common/reduce.cuh"

struct DotResult { DOT_RESULT_FIELDS; };

template <class T> DEVICE double real_part(T x) { return x; }
template <class Real> DEVICE double real_part(Complex<Real> x) { return x.re; }

// Sums in fp64. The products of the parts are summed apart, so that conjugation costs nothing per element.
template <class X, class Y> struct FloatProducts {
  double re_re = 0, re_im = 0, im_re = 0, im_im = 0;

  DEVICE void add(Wide<X> x, Wide<Y> y) {
    // Two float16 values have an exact float32 product, which saves one of the slow conversions to fp64.
    if constexpr (is_same<X, Half> && is_same<Y, Half>) re_re += x * y;
    else re_re = fma(real_part(x), real_part(y), re_re);
    if constexpr (is_complex<Y>) re_im = fma(real_part(x), double(y.im), re_im);
    if constexpr (is_complex<X>) im_re = fma(double(x.im), real_part(y), im_re);
    if constexpr (is_complex<X> && is_complex<Y>) im_im = fma(double(x.im), double(y.im), im_im);
  }

  DEVICE auto total(DotResult result) const {
    double x_sign = result.conjugates_x ? -1 : 1, y_sign = result.conjugates_y ? -1 : 1;
    if constexpr (is_complex<X> || is_complex<Y>)
      return Complex<double>{re_re - x_sign * y_sign * im_im, y_sign * re_im + x_sign * im_re};
    else return re_re;
  }
};

// fp64 would round a 64-bit integer past 2^53, so there its last 11 bits are multiplied and summed apart.
template <class T> constexpr bool is_long = is_same<T, i64> || is_same<T, u64>;
template <class T> DEVICE T low_bits(T x) { return (x > 0 ? u64(x) : 0 - u64(x)) >> 53 ? x % 2048 : 0; }

template <class T> struct SplitSum { T high, low; };
template <class T> DEVICE SplitSum<T> operator+(SplitSum<T> a, SplitSum<T> b) {
  return {a.high + b.high, a.low + b.low};
}

template <class X, class Y> struct SplitProducts {
  FloatProducts<X, Y> high, low;

  // Low bits of 0 are left out, since the other operand may be infinite.
  DEVICE void add(Wide<X> x, Wide<Y> y) {
    if constexpr (is_long<X>)
      if (X bits = low_bits(x)) {
        x -= bits;
        add_by_parts(low, bits, y);
      }
    add_by_parts(high, x, y);
  }
  DEVICE void add_by_parts(FloatProducts<X, Y>& sum, Wide<X> x, Wide<Y> y) {
    if constexpr (is_long<Y>)
      if (Y bits = low_bits(y)) {
        y -= bits;
        low.add(x, bits);
      }
    sum.add(x, y);
  }
  DEVICE auto total(DotResult result) const {
    return SplitSum<decltype(high.total(result))>{high.total(result), low.total(result)};
  }
};

// Exact, and wraps at 64 bits. A negative operand is converted modulo 2^64, which gives the same bits.
struct IntegerProducts {
  u64 sum = 0;

  // Hides that a value was a byte. The compiler would otherwise form dp2a and dp4a, which only a GPU can test.
  template <class T> static DEVICE u64 extended(T value) {
    auto promoted = +value;
    if constexpr (sizeof(T) == 1) asm("" : "+r"(promoted));
    return promoted;
  }
  template <class X, class Y> DEVICE void add(X x, Y y) { sum += extended(x) * extended(y); }
  DEVICE u64 total(DotResult) const { return sum; }
};

// Adds the products of two held packs of N values. With several sums, each takes one place of the pack.
template <int N, class Products, int SUMS, class Xs, class Ys>
DEVICE void add_products(Products (&sums)[SUMS], const Xs& xs, const Ys& ys) {
  UNROLL for (int i = 0; i < N; i++) sums[i % SUMS].add(xs[i], ys[i]);
}

// For 16-bit operands on a card whose fp64 unit, which also does the conversions, is slower than its memory. It gives
// the bits of FloatProducts, with one fp64 instruction per element in place of three.
struct SparingProducts : FloatProducts<float, float> {
  // A product of 16-bit values fits float32's significand, but with bfloat16 it may leave the range.
  static DEVICE bool is_exact(float x, float y) {
    float size = fabsf(x * y);
    return (size <= 0x1.fffffep127f) & ((size >= 0x1p-126f) | (x == 0) | (y == 0));
  }

  // Integer instructions move a finite float's fields into a double's. The exponent keeps its bias, which is 896 less.
  DEVICE void add_exact(float product) {
    constexpr u64 SIGN_AND_FIELDS = 0x8FFF'FFFF'FFFF'FFFF;
    union { u64 bits; double value; } scaled{u64(i64(int(__float_as_uint(product)))) << 29 & SIGN_AND_FIELDS};
    re_re = fma(scaled.value, 0x1p896, re_re);
  }
};

template <int N, int SUMS, class Xs, class Ys>
DEVICE void add_products(SparingProducts (&sums)[SUMS], const Xs& xs, const Ys& ys) {
  bool are_exact = true;
  UNROLL for (int i = 0; i < N; i++) are_exact &= SparingProducts::is_exact(xs[i], ys[i]);
  if (__builtin_expect(are_exact, true)) {
    UNROLL for (int i = 0; i < N; i++) sums[i % SUMS].add_exact(xs[i] * ys[i]);
  } else {
    UNROLL for (int i = 0; i < N; i++) sums[i % SUMS].add(xs[i], ys[i]);
  }
}

DEVICE void store_dot(void* out, int index, Complex<double> sum, DotResult result) {
  if (result.negates) sum = {0 - sum.re, 0 - sum.im};
  store_rounded(out, result.is_complex ? 2 * index : index, RealType(result.part_type), sum.re);
  if (result.is_complex) store_rounded(out, 2 * index + 1, RealType(result.part_type), sum.im);
}
DEVICE void store_dot(void* out, int index, double sum, DotResult result) {
  store_dot(out, index, Complex<double>{sum, 0}, result);
}
template <class T> DEVICE void store_dot(void* out, int index, SplitSum<T> sum, DotResult result) {
  store_dot(out, index, sum.high + sum.low, result);
}
DEVICE void store_dot(void* out, int index, u64 sum, DotResult result) {
  if (result.negates) sum = 0 - sum;
  if (result.integer_bytes == 8) static_cast<u64*>(out)[index] = sum;
  else if (result.integer_bytes == 4) static_cast<u32*>(out)[index] = sum;
  else if (result.integer_bytes == 2) static_cast<u16*>(out)[index] = sum;
  else static_cast<u8*>(out)[index] = result.is_boolean ? sum != 0 : sum;
}
