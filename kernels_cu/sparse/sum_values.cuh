// The arithmetic of every sparse sum. Nothing is fused, so the bits are NumPy's, and swapping two terms changes none.
#pragma once

#include "common/pack.cuh"

struct Boolean { u8 byte; };

template <class T> constexpr bool is_half = is_same<T, Half> || is_same<T, BFloat16>;
template <class T> constexpr bool is_floating = is_half<T> || is_same<T, float> || is_same<T, double> || is_complex<T>;
template <class T> constexpr bool is_integer = !is_floating<T> && !is_same<T, Boolean>;

// Rounds once, and wraps integers. A complex value that becomes real loses its imaginary part.
template <class To, class From> DEVICE To convert(From x) {
  if constexpr (is_same<From, Boolean>) return convert<To>(u8(x.byte != 0));
  else if constexpr (is_complex<From> && is_complex<To>) return narrow<To>(x);
  else if constexpr (is_complex<From>) return convert<To>(x.re);
  else if constexpr (is_complex<To>) return {convert<decltype(To::re)>(x), 0};
  else if constexpr (is_same<To, Boolean>) return {widen(x) != 0};
  else if constexpr (is_half<To> && !is_floating<From>) return narrow<To>(double(x));
  else return narrow<To>(widen(x));
}

// Adding it changes no value, not even the sign of a zero.
template <class W> DEVICE W nothing() {
  if constexpr (is_complex<W>) return {-0.0, -0.0};
  else if constexpr (is_floating<W>) return -0.0;
  else return {};
}

template <class W> DEVICE W add(W a, W b) {
  if constexpr (is_floating<W>) return a + b;
  else return convert<W>(convert<u64>(a) + convert<u64>(b));
}

template <class W> DEVICE W scale(W by, W x) {
  if constexpr (is_floating<W>) return by * x;
  else return convert<W>(convert<u64>(by) * convert<u64>(x));
}

// A real factor scales each part alone, so an infinite part does not meet a zero.
template <class Real> DEVICE Complex<Real> scale(Complex<Real> by, Complex<Real> x) {
  if (by.im == 0) return {by.re * x.re, by.re * x.im};
  return {by.re * x.re - by.im * x.im, by.re * x.im + by.im * x.re};
}

struct Factor {
  FACTOR_FIELDS;

  template <class W> DEVICE W as() const {
    W value = address ? read<W>() : is_floating<W> ? convert<W>(number()) : convert<W>(integer);
    if constexpr (is_complex<W>) value.im = conjugated ? -value.im : value.im;
    return value;
  }

 private:
  DEVICE Complex<double> number() const {
    union { u64 bits[2]; Complex<double> value; } both{{re_bits, im_bits}};
    return both.value;
  }

  template <class W> DEVICE W read() const {
    if constexpr (is_floating<W>) {
      if (kind == 'f') return read_by_size<W, Half, float, double>();
      if (kind == 'c') return read_by_size<W, Complex<float>, Complex<double>>();
      if (kind == 'V') return read_by_size<W, BFloat16>();
    }
    return kind == 'i' ? read_by_size<W, signed char, short, int, i64>() : read_by_size<W, u8, u16, u32, u64>();
  }

  template <class W, class T, class... Larger> DEVICE W read_by_size() const {
    if constexpr (sizeof...(Larger) > 0)
      if (size > int(sizeof(T))) return read_by_size<W, Larger...>();
    return convert<W>(load_value(static_cast<const T*>(address)));
  }
};
