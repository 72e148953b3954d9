// How an operand's packs are loaded, and held in registers until they are used.
#pragma once

#include "common/pack.cuh"

enum class Access {
  unused,
  aligned,  // one instruction moves a pack
  shifted,  // a pack's values are consecutive, but not aligned
  strided,  // they are a step apart, and the kernel gathers them itself
  uniform,  // one value serves the whole pack
  fixed,    // one value serves the whole visit
};

template <class T, Access ACCESS> struct Accessor {
  using Value = T;
  static constexpr Access access = ACCESS;
  static constexpr bool is_used = ACCESS != Access::unused;
  static constexpr int value_stride = ACCESS == Access::aligned || ACCESS == Access::shifted ? sizeof(T) : 0;
};
using Unused = Accessor<float, Access::unused>;

// The value, with its origin hidden. From sm_100 on, the compiler would move a conversion up into the branch that
// loads the value: each load would then wait for the last, and hold twice the registers.
template <class T> DEVICE T used_late(T value) {
#if __CUDA_ARCH__ >= 1000
  union { T whole; u32 words[(sizeof(T) + 3) / 4]; } bits{};
  bits.whole = value;
  UNROLL for (u32& word : bits.words) asm("" : "+r"(word));
  value = bits.whole;
#endif
  return value;
}

// One operand's pack. An aligned one stays in whole words until it is used, so that nothing waits for its load early.
template <class Op, int N> struct Held {
  using T = typename Op::Value;
  static constexpr int COUNT = Op::value_stride ? N : 1;
  static constexpr bool IS_WHOLE = Op::access == Access::aligned && (COUNT == 1 || COUNT * sizeof(T) >= 4);
  static constexpr int PER_UNIT = IS_WHOLE && COUNT > 1 && sizeof(T) < 4 ? 4 / sizeof(T) : 1, UNITS = COUNT / PER_UNIT;
  using Unit = Choose<(PER_UNIT > 1), u32, T>;
  Pack<Unit, UNITS> units = {};

  DEVICE void load(const void* at) {
    if constexpr (Op::is_used) units = load_pack<UNITS, IS_WHOLE>(static_cast<const Unit*>(at));
  }
  DEVICE void share(const Held& first) {
    if constexpr (Op::access == Access::fixed) units = first.units;
  }
  DEVICE Wide<T> operator[](int i) const {
    Unit unit = used_late(units.of[i % COUNT / PER_UNIT]);
    if constexpr (PER_UNIT == 1) return widen(unit);
    else if constexpr (is_same<Wide<T>, T>) return T(unit >> i % PER_UNIT * 8 * sizeof(T));
    else return widen(T{u16(unit >> i % 2 * 16)});
  }
};
