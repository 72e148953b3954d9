// Natural logarithms and exponentials in the type of their argument. All keep subnormals.
#pragma once

#include "common/base.cuh"

// Within 1 ulp. The ROUGH one is the hardware's: within 3 ulp, or 2^-21.4 absolute on [0.5, 2], for a fifth of the
// instructions. That is close enough for a 16-bit result only.
template <bool ROUGH = false> DEVICE float logarithm(float x) { return ROUGH ? __logf(x) : logf(x); }
template <bool ROUGH = false> DEVICE double logarithm(double x) { return log(x); }

// Within 2 ulp, and exactly 1 at 0.
DEVICE float exponential(float x) { return expf(x); }
DEVICE double exponential(double x) { return exp(x); }
