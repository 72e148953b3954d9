// Keeps a token's first runs in shared memory from one pass to the next. The others are read again, mostly from L2.
#pragma once

#include "logits/reader.cuh"

// The pass that FILLS the memory reads it all from the operands. Both must be aligned, unless ENTRIES is 0.
template <class Reader, class OwnWalk, int ENTRIES, bool FILLS> struct KeptReader : Reader {
  using X = typename Reader::X;
  using T = typename Reader::T;
  using Walk = OwnWalk;

  X* kept_x;  // shifted, so that an entry has the same index here as in its operand
  T* kept_t;
  int end;

  DEVICE KeptReader(const Reader& reader, char* memory) : Reader(reader) {
    int lead = reader.entries_before_pack();
    kept_x = reinterpret_cast<X*>(memory) - lead;
    kept_t = reinterpret_cast<T*>(memory + ENTRIES * sizeof(X)) - lead;
    end = ENTRIES + lead;
  }

  template <class Real, int M, int RUNS> DEVICE LogitTile<Real, M, RUNS> load(RunStarts<M, RUNS> starts) const {
    if constexpr (ENTRIES == 0 || M == 1) {
      return Reader::template load<Real>(starts);
    } else if constexpr (FILLS) {
      LogitTile<Real, M, RUNS> tile = Reader::template load<Real>(starts);
      keep(starts);
      return tile;
    } else {
      LogitTile<Real, M, RUNS> tile{{}, starts.count};
      UNROLL for (int run = 0; run < RUNS; run++) {
        Reader nearest = *this;
        if (starts.of[run] < end) nearest.x = kept_x, nearest.t = kept_t;
        tile.run[run] = nearest.template load<Real>(RunStarts<M, 1>{{starts.of[run]}, 1}).run[0];
      }
      return tile;
    }
  }

  // These loads are the tile's own, and the compiler makes them once.
  template <int M, int RUNS> DEVICE void keep(RunStarts<M, RUNS> starts) const {
    Held<Accessor<X, Access::aligned>, M> of_x[RUNS];
    Held<Accessor<Choose<Reader::HAS_TEACHER, T, X>, Access::aligned>, M> of_t[RUNS];
    UNROLL for (int run = 0; run < RUNS; run++) {
      of_x[run].load(this->x + starts.of[run]);
      if constexpr (Reader::HAS_TEACHER) of_t[run].load(this->t + starts.of[run]);
    }
    UNROLL for (int run = 0; run < RUNS; run++) {
      if (starts.of[run] >= end) continue;
      put(kept_x + starts.of[run], of_x[run].units);
      if constexpr (Reader::HAS_TEACHER) put(kept_t + starts.of[run], of_t[run].units);
    }
  }

  template <class Unit, int UNITS> DEVICE static void put(void* at, Pack<Unit, UNITS> units) {
    store_pack<true>(static_cast<Unit*>(at), units);
  }
};
