// The value types, and conversions between them that round once.
#pragma once

#include "common/base.cuh"
#include "common/ptx.cuh"

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
template <class Real> struct alignas(2 * sizeof(Real)) Complex { Real re, im; };

template <class T> constexpr bool is_complex = false;
template <class Real> constexpr bool is_complex<Complex<Real>> = true;

// Products and sums of a type's values are formed in the type that `widen` gives.
DEVICE float widen(Half x) { return half_bits_to_float(x.bits); }
DEVICE float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
template <class T> DEVICE T widen(T x) { return x; }
template <class T> using Wide = decltype(widen(T{}));

template <class Real> DEVICE Complex<Real> operator+(Complex<Real> a, Complex<Real> b) {
  return {a.re + b.re, a.im + b.im};
}

DEVICE u16 float_to_bfloat16_bits(float value) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  u32 bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

// Rounds to odd: a second rounding, to a 16-bit type, then gives what a single one would.
DEVICE float sticky_float(double x) {
  float cut = __double2float_rz(x);
  return __uint_as_float(__float_as_uint(cut) | (double(cut) != x));
}
DEVICE float sticky_float(float x) { return x; }

template <class T, class From> DEVICE T narrow(From x) {
  if constexpr (is_same<T, Half>) return {float_to_half_bits(sticky_float(x))};
  else if constexpr (is_same<T, BFloat16>) return {float_to_bfloat16_bits(sticky_float(x))};
  else return T(x);
}
template <class T, class Real> DEVICE T narrow(Complex<Real> x) {
  using Part = decltype(T::re);
  return {Part(x.re), Part(x.im)};
}
