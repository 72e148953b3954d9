// Reads a stripe of the student's logits x and the teacher's t, a tile at a time.
#pragma once

#include "common/held.cuh"
#include "logits/call.cuh"

struct NoLogits {};  // the type of a top-k teacher, which the tiles leave out

template <class Real, int N> struct LogitRun {
  Real x[N], t[N];
  int start;
};

template <class Real, int N, int DEPTH> struct LogitTile {
  LogitRun<Real, N> run[DEPTH];
  int count;  // as in RunStarts
};

// One logit of each operand, by which the backward pass sees that it reads what the forward pass did.
template <class Real> struct Witness {
  Real x, t;

  // A rounding to float16 may turn any logit past this into an infinity. No smaller one can pass for that.
  DEVICE static Real within_half(Real logit) { return logit < -65504 ? -65504 : logit > 65504 ? 65504 : logit; }

  // A logit that was recomputed errs in proportion to the token's largest, however small it is itself. The slack is
  // dozens of bfloat16's roundings, since a single false alarm ends the training.
  DEVICE static bool agree(Real a, Real b, Real top, bool may_be_rounded) {
    if (a == b || (a != a && b != b)) return true;
    if (!may_be_rounded) return false;
    a = within_half(a), b = within_half(b);
    return fabs(a - b) <= Real(0.5) + max(max(fabs(a), fabs(b)), fabs(top)) / 8;
  }
};

// What a model does to its logits before the softmax: it scales them, and then caps them. A cap of 0 is none.
template <class Real> struct Adjustment {
  Real scale, cap;

  DEVICE Real operator()(Real logit) const { return cap == 0 ? logit * scale : cap * tanh(logit * scale / cap); }

  // The gradient by a logit, from that by the `adjusted` one.
  DEVICE Real through(Real slope, Real adjusted) const {
    Real inverse = 1 / cap;  // its square could leave the type's range
    return scale * (cap == 0 ? slope : slope * ((cap - adjusted) * inverse * ((cap + adjusted) * inverse)));
  }
};

template <class Student, class Teacher, Access X_ACCESS, Access T_ACCESS, class OwnWalk, bool ADJUSTS>
struct LogitReader {
  using X = Student;
  using T = Teacher;
  using Walk = OwnWalk;
  static constexpr bool HAS_TEACHER = !is_same<T, NoLogits>;
  static constexpr bool IS_PLAIN =
      X_ACCESS == Access::aligned && T_ACCESS == X_ACCESS && !Walk::TAKES_WHOLE_TOKENS && !ADJUSTS;
  static constexpr bool GATHERS = X_ACCESS == Access::strided || T_ACCESS == Access::strided;
  static constexpr int N = Walk::N;

  LossCall call;
  const X* x;  // at the stripe's first entry
  const T* t;

  DEVICE LogitReader(LossCall call, const TokenStripe& stripe)
      : call(call), x(static_cast<const X*>(call.inputs.x)), t(static_cast<const T*>(call.inputs.t)) {
    x += stripe.offsets.x + stripe.first * x_step();
    if constexpr (HAS_TEACHER) t += stripe.offsets.t + stripe.first * t_step();
  }

  DEVICE i64 x_step() const { return X_ACCESS == Access::strided ? call.options.x_step : 1; }
  DEVICE i64 t_step() const { return T_ACCESS == Access::strided ? call.options.t_step : 1; }
  DEVICE int entries_before_pack() const { return X_ACCESS == Access::aligned ? values_before_pack<N>(x) : 0; }

  template <class Real, int M, int RUNS, bool OPENS>
  DEVICE LogitTile<Real, M, RUNS> load(RunStarts<M, RUNS, OPENS> starts) const {
    LogitTile<Real, M, RUNS> tile{{}, starts.count};
    UNROLL for (int run = 0; run < RUNS; run++) {
      tile.run[run].start = starts.of[run];
      load_run<X_ACCESS>(x + starts.of[run] * x_step(), x_step(), tile.run[run].x);
      if constexpr (HAS_TEACHER) load_run<T_ACCESS>(t + starts.of[run] * t_step(), t_step(), tile.run[run].t);
    }
    if constexpr (ADJUSTS) {
      UNROLL for (int run = 0; run < RUNS; run++) {
        UNROLL for (int i = 0; i < M; i++) {
          tile.run[run].x[i] = of_student<Real>()(tile.run[run].x[i]);
          if constexpr (HAS_TEACHER) tile.run[run].t[i] = of_teacher<Real>()(tile.run[run].t[i]);
        }
      }
    }
    return tile;
  }

  // Unless the reader ADJUSTS, these are constants that compile to nothing.
  template <class Real> DEVICE Adjustment<Real> of_student() const {
    return {ADJUSTS ? Real(call.options.scale) : 1, ADJUSTS ? Real(call.options.softcap) : 0};
  }
  template <class Real> DEVICE Adjustment<Real> of_teacher() const {
    return {ADJUSTS ? Real(call.options.target_scale) : 1, ADJUSTS ? Real(call.options.target_softcap) : 0};
  }

  // One of the student's entries, as a tile would have it; and its gradient, from that by the adjusted logit.
  template <class Real> DEVICE Real logit(i64 entry) const { return of_student<Real>()(widen(x[entry * x_step()])); }
  template <class Real> DEVICE double by_entry(double slope, int entry) const {
    return ADJUSTS ? slope * of_student<Real>().through(1, logit<Real>(entry)) : slope;
  }

  // The token's first entries. It must have one that counts.
  template <class Real> DEVICE Witness<Real> witness(const TokenStripe& stripe) const {
    Real of_x = widen(x[-stripe.first * x_step()]);
    if constexpr (HAS_TEACHER) return {of_x, widen(t[-stripe.first * t_step()])};
    else return {of_x, Real(call.teacher_logprob(stripe, 0))};
  }

  template <Access ACCESS, class Stored, class Real, int M>
  DEVICE static void load_run(const Stored* at, i64 step, Real (&values)[M]) {
    if constexpr (ACCESS == Access::aligned) {
      Held<Accessor<Stored, ACCESS>, M> pack;
      pack.load(at);
      UNROLL for (int i = 0; i < M; i++) values[i] = pack[i];
    } else {
      UNROLL for (int i = 0; i < M; i++) values[i] = widen(at[i * step]);
    }
  }
};
