// Names that every kernel shares.
#pragma once

using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

using Index = int;  // a row or a column

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;

#define DEVICE __device__ __forceinline__
#define ON_DEMAND template <int = 0>  // NVRTC compiles every plain kernel of a file, but only the templates asked for
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Choose = typename Choice<FIRST, A, B>::type;

template <class T> DEVICE T clamp(T value, T low, T high) { return min(max(value, low), high); }
template <class T> DEVICE T ceil_div(T count, T size) { return (count + size - 1) / size; }

struct Plus {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Maximum {
  template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};
