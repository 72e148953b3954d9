// How a thread finds and reads its share of up to three strided inputs. _core/walk/schedule.py plans it.
//
// One axis is folded into DEPTH parts of `width` packs. A *visit* takes the pack at one `fold` position from each part,
// so its loads are a constant step apart and all in flight together. Visits are numbered in the order of memory, so
// neighbouring threads read neighbouring packs. A number becomes addresses once per visit, with no division.
#pragma once

#include "common/held.cuh"

enum Slot { X, Y, Z, FIRST_OUT, SECOND_OUT };

struct WalkAxis { WALK_AXIS_FIELDS; };
struct Walk { WALK_FIELDS; };

struct Cursor {
  char* at[SLOTS];
  i64 fold;
};

// Where the walk starts, given each operand's element 0.
DEVICE Cursor start(Cursor cursor, const Walk& walk) {
  UNROLL for (int slot = 0; slot < SLOTS; slot++) cursor.at[slot] += walk.origins[slot];
  return cursor;
}

template <bool SUMMED> DEVICE Cursor advanced(Cursor cursor, u64 index, const Walk& walk) {
  int rank = SUMMED ? walk.summed_rank : walk.kept_rank;
  UNROLL for (int a = 0; a < AXES; a++) {
    const WalkAxis& axis = walk.axes[SUMMED ? AXES - 1 - a : a];
    bool is_outermost = a + 1 >= rank;
    u64 outer = is_outermost ? 0 : __umul64hi(2 * index, axis.reciprocal) >> axis.shift;
    i64 digit = index - outer * axis.size;
    cursor.fold += digit * axis.fold_stride;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) cursor.at[slot] += digit * axis.strides[slot];
    if (is_outermost) break;
    index = outer;
  }
  return cursor;
}

// Makes the visits to the five operands of a kernel, with packs of N values.
template <int N_, int DEPTH, class OpX, class OpY, class OpZ, class FirstOut_ = Unused, class SecondOut_ = Unused>
struct Visitor {
  static constexpr int N = N_;
  using FirstOut = FirstOut_;
  using SecondOut = SecondOut_;

  template <int COUNT> struct Inputs {
    static constexpr int size = COUNT;
    Held<OpX, COUNT> x;
    Held<OpY, COUNT> y;
    Held<OpZ, COUNT> z;

    DEVICE void load(const Cursor& cursor) {
      x.load(cursor.at[X]);
      y.load(cursor.at[Y]);
      z.load(cursor.at[Z]);
    }
    // A fixed operand takes the first part's value. The compiler drops its other loads, and reuses its logarithm.
    DEVICE void share(const Inputs& first) {
      x.share(first.x);
      y.share(first.y);
      z.share(first.z);
    }
  };

  // Calls `taker.take(inputs, cursor)` for each pack of the visit, and for each peeled value that falls to it.
  template <class Taker> static DEVICE void visit(Cursor cursor, const Walk& walk, Taker& taker) {
    i64 last_fold = walk.last_fold;
    if constexpr (N > 1) {
      if (walk.ragged_length) {
        int head = values_before_packs<OpX, OpY, OpZ, FirstOut, SecondOut>(cursor.at);
        int tail = u32(walk.ragged_length - head) % N;
        last_fold -= head + tail >= N;  // between them they took a pack's worth
        ROLLED for (i64 peeled = cursor.fold; peeled < head + tail; peeled += walk.width) {
          i64 place = peeled < head ? peeled : walk.ragged_length - 1 - (peeled - head);
          Cursor single = moved(cursor, place - cursor.fold * N);
          Inputs<1> inputs;
          inputs.load(single);
          taker.take(inputs, single);
        }
        cursor = moved(cursor, head);
      }
    }
    int parts = walk.last_part + (cursor.fold <= last_fold);
    Inputs<N> inputs[DEPTH];
    Cursor source = cursor;
    UNROLL for (int part = 0; part < DEPTH; part++) {
      if (part < parts) inputs[part].load(source);
      source = in_next_part(source, walk);
    }
    UNROLL for (int part = 0; part < DEPTH; part++) {
      if (part >= parts) break;
      inputs[part].share(inputs[0]);
      taker.take(inputs[part], cursor);
      cursor = in_next_part(cursor, walk);
    }
  }

 private:
  static DEVICE Cursor in_next_part(Cursor cursor, const Walk& walk) {
    UNROLL for (int slot = 0; slot < SLOTS; slot++) cursor.at[slot] += walk.part_strides[slot];
    return cursor;
  }

  // The aligned operands all have the same head, so the first one tells.
  template <class Op, class... Later> static DEVICE int values_before_packs(char* const* at) {
    if constexpr (Op::access == Access::aligned)
      return values_before_pack<N>(reinterpret_cast<typename Op::Value*>(*at));
    else return values_before_packs<Later...>(at + 1);
  }

  static DEVICE Cursor moved(Cursor cursor, i64 values) {
    constexpr int strides[] = {OpX::value_stride, OpY::value_stride, OpZ::value_stride, FirstOut::value_stride,
                               SecondOut::value_stride};
    UNROLL for (int slot = 0; slot < SLOTS; slot++) cursor.at[slot] += values * strides[slot];
    return cursor;
  }
};
