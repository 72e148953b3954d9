// The CUDA built-ins that the kernels use, for the host's compiler.
#pragma once

#include "scheduler.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

#define threadIdx (emulator::launch->thread)
#define blockIdx (emulator::launch->block)
#define blockDim (emulator::launch->threads)
#define gridDim (emulator::launch->blocks)

#define EMULATOR_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace emulator {

template <class To, class From> To bits_as(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

inline unsigned lane() { return threadIdx.x % WARP; }

// A source outside the warp gives a lane its own value back.
template <class T> T shuffle(unsigned mask, T value, unsigned source, const char* file, int line) {
  static_assert(sizeof(T) <= 8);
  const Exchange& all = exchange(mask, bits_as<unsigned long long>(value), false, file, line);
  return source < WARP ? bits_as<T>(all.values[source]) : value;
}

template <class T> T replace(T* at, T value) {
  T old = *at;
  *at = value;
  return old;
}

}  // namespace emulator

inline void __syncthreads(EMULATOR_SITE) { emulator::yield({emulator::Stop::barrier, file, line}); }
inline void __syncwarp(unsigned mask = ~0u, EMULATOR_SITE) { emulator::exchange(mask, 0, false, file, line); }
inline void __threadfence() {}

inline unsigned __ballot_sync(unsigned mask, bool vote, EMULATOR_SITE) {
  return emulator::exchange(mask, 0, vote, file, line).ballot;
}
inline bool __any_sync(unsigned mask, bool vote, EMULATOR_SITE) { return __ballot_sync(mask, vote, file, line) != 0; }
template <class T> T __shfl_sync(unsigned mask, T value, int source, EMULATOR_SITE) {
  return emulator::shuffle(mask, value, source & 31, file, line);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, EMULATOR_SITE) {
  return emulator::shuffle(mask, value, emulator::lane() - delta, file, line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned flip, EMULATOR_SITE) {
  return emulator::shuffle(mask, value, emulator::lane() ^ flip, file, line);
}

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

template <class T> T atomicAdd(T* at, T value) {
  T sum;
  __builtin_add_overflow(*at, value, &sum);  // wraps, as on a GPU
  return emulator::replace(at, sum);
}
template <class T> T atomicOr(T* at, T value) { return emulator::replace(at, T(*at | value)); }
template <class T> T atomicExch(T* at, T value) { return emulator::replace(at, value); }
template <class T> T atomicMin(T* at, T value) { return emulator::replace(at, min(*at, value)); }
template <class T> T atomicMax(T* at, T value) { return emulator::replace(at, max(*at, value)); }
inline unsigned atomicInc(unsigned* at, unsigned last) { return emulator::replace(at, *at >= last ? 0 : *at + 1); }

template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

inline unsigned long long joined_words(unsigned low, unsigned high) { return 0x100000000ull * high + low; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return joined_words(low, high) >> by % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return joined_words(low, high) << by % 32 >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = joined_words(low, high);
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bits_as<unsigned>(value); }

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline float logf(float x) { return __builtin_logf(x); }
inline double log(double x) { return __builtin_log(x); }
inline float expf(float x) { return __builtin_expf(x); }
inline double exp(double x) { return __builtin_exp(x); }
inline double exp2(double x) { return __builtin_exp2(x); }
inline float log1p(float x) { return __builtin_log1pf(x); }
inline double log1p(double x) { return __builtin_log1p(x); }
inline double expm1(double x) { return __builtin_expm1(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline double tanh(double x) { return __builtin_tanh(x); }
inline float __logf(float x) { return __builtin_log2f(x) * 0.693147182f; }

inline float __double2float_rz(double x) {
  float nearest = float(x);
  return fabs(nearest) > fabs(x) ? __builtin_nextafterf(nearest, 0) : nearest;
}

// What kernels_cu/ptx.cuh writes as inline PTX.

inline float half_bits_to_float(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
               : exponent     ? __uint_as_float((exponent + 112) << 23 | fraction << 13)
                              : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

inline unsigned short float_to_half_bits(float value) {
  unsigned bits = __float_as_uint(value), sign = bits >> 31 << 15, size = bits & 0x7FFFFFFF;
  if (value != value) return 0x7FFF;
  if (fabsf(value) >= 65520) return sign | 0x7C00;
  if (fabsf(value) < 0x1p-14f) return sign | unsigned(__builtin_rintf(fabsf(value) * 0x1p24f));
  return sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}

inline float flushing_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float flushing_log2(float x) { return __builtin_log2f(x); }
inline float flushing_reciprocal(float x) { return 1 / x; }

inline int highest_bit(unsigned bits) { return 31 - __clz(bits); }

inline unsigned lanes_agreeing(unsigned key, unsigned bit, EMULATOR_SITE) {
  unsigned set = __ballot_sync(~0u, key & bit, file, line);
  return key & bit ? set : ~set;
}

template <int BYTES> char* dynamic_shared_memory() {
  alignas(16) static char bytes[BYTES];
  return bytes;
}

inline void finish_copies() {
  for (emulator::Copies& mine = emulator::launch->copies[threadIdx.x]; mine.count > 0; mine.count--)
    *mine.started[mine.count - 1].to = mine.started[mine.count - 1].value;
}

inline void start_copy(int* to, const int* from) {
  emulator::Copies& mine = emulator::launch->copies[threadIdx.x];
  if (mine.count == mine.MOST) finish_copies();
  mine.started[mine.count++] = {to, *from};
  *to = 0xFBFBFBFB;
}
