// How an operand's packs are loaded, and held in registers until they are used.
#pragma once

#include "common/pack.cuh"

enum class Access {
  unused,
  aligned,  // one instruction moves a pack
  shifted,  // a pack's values are consecutive, but not aligned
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

// One operand's pack. An aligned one stays in whole words until it is used, so that nothing waits for its load early.
template <class Op, int N> struct Held {
  using T = typename Op::Value;
  static constexpr int COUNT = Op::value_stride ? N : 1;
  static constexpr bool IN_WORDS = Op::access == Access::aligned && COUNT > 1 && sizeof(T) == 2;
  using Unit = Choose<IN_WORDS, u32, T>;
  static constexpr int UNITS = IN_WORDS ? COUNT / 2 : COUNT;
  Pack<Unit, UNITS> units = {};

  DEVICE void load(const void* at) {
    if constexpr (Op::is_used)
      units = load_pack<UNITS, Op::access == Access::aligned>(static_cast<const Unit*>(at));
  }
  DEVICE void share(const Held& first) {
    if constexpr (Op::access == Access::fixed) units = first.units;
  }
  DEVICE Wide<T> operator[](int i) const {
    if constexpr (IN_WORDS) return widen(T{u16(units.of[i / 2] >> i % 2 * 16)});
    else return widen(units.of[i % COUNT]);
  }
};
