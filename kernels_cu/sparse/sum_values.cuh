// What the planned and the unplanned sparse sum share: where an output's terms come from, and how they combine.
#pragma once

#include "common/numbers.cuh"
#include "common/warp.cuh"

// The terms of 32 consecutive outputs, a lane each.
struct alignas(16) Sources {
  u32 from_a, from_b;       // a bit an output: whether the operand has an entry there
  Offset first_a, first_b;  // the first such entries

  DEVICE bool has_a() const { return from_a >> lane_id() & 1; }
  DEVICE bool has_b() const { return from_b >> lane_id() & 1; }
  DEVICE Offset a() const { return u32(first_a) + __popc(from_a & lanes_below()); }
  DEVICE Offset b() const { return u32(first_b) + __popc(from_b & lanes_below()); }
};

// alpha or beta: a number, or the device address of one.
struct Scalar {
  SCALAR_FIELDS;

  template <class W> DEVICE W as() const {
    if (address) return *static_cast<const W*>(address);
    if constexpr (is_same<W, float> || is_same<W, double>) return W(re);
    else return narrow<W>(Complex<double>{re, im});
  }
};

template <class Real> DEVICE Real scale(Real by, Real x) { return by * x; }

// A real factor scales each part alone, so an infinite part does not meet a zero.
template <class Real> DEVICE Complex<Real> scale(Complex<Real> by, Complex<Real> x) {
  if (by.im == 0) return {by.re * x.re, by.re * x.im};
  return {by.re * x.re - by.im * x.im, by.re * x.im + by.im * x.re};
}

// An absent term is left out, not multiplied by zero. Nothing is fused, so swapping A and B changes no bit.
template <class T, class W> DEVICE T combine(W alpha, bool has_a, W a, W beta, bool has_b, W b) {
  a = scale(alpha, a), b = scale(beta, b);
  return narrow<T>(has_a && has_b ? a + b : has_a ? a : b);
}
