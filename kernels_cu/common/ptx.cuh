// The instructions that CUDA C++ reaches only through inline PTX or toolkit headers, which the kernels do without.
// The emulator's builtins.h defines the same names.
#pragma once

#ifdef __CUDA_ARCH__

__device__ __forceinline__ float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ unsigned short float_to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// One instruction, where exp2f takes four to keep subnormal results.
__device__ __forceinline__ float flushing_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// One instruction each, for normal numbers. The logarithm is within 2^-22: absolute on [0.5, 2], and relative elsewhere.
__device__ __forceinline__ float flushing_log2(float x) {
  float exponent;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(exponent) : "f"(x));
  return exponent;
}

__device__ __forceinline__ float flushing_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// One instruction, where the compiler makes three of 31 - __clz(bits).
__device__ __forceinline__ int highest_bit(unsigned bits) {
  int place;
  asm("bfind.u32 %0, %1;" : "=r"(place) : "r"(bits));
  return place;
}

// The lanes whose keys agree with this lane's in one bit. Written in C++, it takes twice the instructions.
__device__ __forceinline__ unsigned lanes_agreeing(unsigned key, unsigned bit) {
  unsigned lanes;
  asm volatile(
      "{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
      "  vote.sync.ballot.b32 %0, set, -1; @!set not.b32 %0, %0; }"
      : "=&r"(lanes) : "r"(key), "r"(bit));
  return lanes;
}

// The BYTES that the kernel's declaration names as `shared`. Unlike static shared memory, they may pass 48 KiB.
template <int BYTES> __device__ __forceinline__ char* dynamic_shared_memory() {
  extern __shared__ __align__(16) char dynamic_bytes[];
  return dynamic_bytes;
}

// Copies a word from global to shared memory without holding a register for it.
// The thread may read the word after `finish_copies`; other threads, after a barrier as well.
__device__ __forceinline__ void start_copy(int* to, const int* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
               "l"(__cvta_generic_to_global(from)) : "memory");
#else
  *to = __ldg(from);
#endif
}

__device__ __forceinline__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#endif
