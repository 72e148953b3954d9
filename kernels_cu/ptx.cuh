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

#endif
