// Runs of consecutive values that a thread moves with one instruction.
#pragma once

#include "common/numbers.cuh"

template <class T, int N> struct Pack { T of[N]; };

// How many values of the widest of these types fill a pack.
template <class T, class... Others> constexpr int PACK_SIZE = PACK_BYTES / sizeof(T);
template <class A, class B, class... Others>
constexpr int PACK_SIZE<A, B, Others...> = PACK_SIZE<Choose<(sizeof(A) > sizeof(B)), A, B>, Others...>;

template <int N, class T> DEVICE bool is_pack_aligned(const T* at) { return u64(at) % (N * sizeof(T)) == 0; }

// How many values lie between `at` and the next address where a pack of N is aligned.
template <int N, class T> DEVICE int values_before_pack(const T* at) { return (0 - u64(at)) / sizeof(T) % N; }

// A complex value need only be aligned as its parts are.
template <class T> DEVICE T load_value(const T* at) { return *at; }
template <class Real> DEVICE Complex<Real> load_value(const Complex<Real>* at) {
  const Real* parts = reinterpret_cast<const Real*>(at);
  return {parts[0], parts[1]};
}

// Going through whole words stops the compiler from splitting a pack of 16-bit values.
template <class T, int N> union PackWords {
  struct alignas(N * sizeof(T)) Words { u32 of[N * sizeof(T) / 4]; } words;
  Pack<T, N> pack;
};

// Unless ALIGNED, the values move one by one. A warp's packs still share their sectors, so the traffic is the same.
template <int N, bool ALIGNED, class T> DEVICE Pack<T, N> load_pack(const T* at) {
  if constexpr (ALIGNED && N > 1) {
    using Words = typename PackWords<T, N>::Words;
    return PackWords<T, N>{*reinterpret_cast<const Words*>(at)}.pack;
  } else {
    Pack<T, N> pack;
    UNROLL for (int i = 0; i < N; i++) pack.of[i] = ALIGNED ? at[i] : load_value(at + i);
    return pack;
  }
}

template <bool ALIGNED, class T, int N> DEVICE void store_pack(T* at, Pack<T, N> pack) {
  if constexpr (ALIGNED && N > 1) {
    PackWords<T, N> both;
    both.pack = pack;
    *reinterpret_cast<decltype(both.words)*>(at) = both.words;
  } else {
    UNROLL for (int i = 0; i < N; i++) at[i] = pack.of[i];
  }
}
