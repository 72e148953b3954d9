// Puts the student's own terms, `Labelled` and `Entropic`, beside a top-k divergence.
//
// That policy hides its head from its tiles and gathers it apart, so they cannot share its tally. They wrap `Student`
// instead, as a rider that sees each tile as it is read, and adds its gradient wherever the divergence writes one.
#pragma once

#include "logits/top_k.cuh"

// A divergence of 0, which keeps the student's top for those that wrap it.
template <class Real> struct Student : TallyPolicy<Real, StudentTop<Real>, Real> {
  using Tops = StudentTop<Real>;
  using TallyPolicy<Real, Tops, Real>::TallyPolicy;

  struct Saved { Tops tops; };
  struct Slopes {
    DEVICE EntrySlopes<Real> at(Real, Real, int) const { return {}; }
  };

  template <class Run> DEVICE void add(Real&, Tops, const Run&) const {}
  DEVICE Real rebased(Real, Tops, Tops) const { return 0; }
  DEVICE Slopes slopes(Saved, LossTerms<Real>) const { return {}; }

  DEVICE LossTerms<Real> finish(Tally<Tops, Real> tally, i64, Saved& saved) const {
    saved = {tally.tops};
    return {};
  }
};

// The same record in another type of number.
template <class To, class ToNumber, class FromNumber, class From> DEVICE To converted(From record) {
  Numbers<From, FromNumber> from{record};
  Numbers<To, ToNumber> to{To{}};
  UNROLL for (int k = 0; k < to.COUNT; k++) to.numbers[k] = from.numbers[k];
  return to.whole;
}

template <class Reader, class Rider> struct RiddenReader : Reader {
  AddTile<Rider, Reader> ride;

  template <class Real, class Starts> DEVICE auto load(Starts starts) const {
    auto tile = Reader::template load<Real>(starts);
    ride.template take<false>(tile);
    return tile;
  }
};

template <class Reader, class Slopes> struct RiddenHead : Reader {
  Slopes rider;
  bool has_divergence;

  template <class Real> DEVICE double by_entry(double slope, int entry) const {
    Real of_rider = rider.at(this->template logit<Real>(entry), 0, entry).x;
    return Reader::template by_entry<Real>((has_divergence ? slope : 0) + of_rider, entry);
  }
};

// A rider with no gradient saves nothing.
template <class Main, class Rider, int TERMS = Rider::TERMS> struct BesideSaved {
  typename Main::Saved main;
  typename Rider::Saved rider;

  DEVICE bool is_masked() const { return main.is_masked(); }
};
template <class Main, class Rider> struct BesideSaved<Main, Rider, 1> { typename Main::Saved main; };

// `WideRider` is `Rider` in fp64, which is how a top-k teacher's states leave the kernel.
template <class Main, class Rider, class WideRider> struct Beside {
  using Real = typename Main::Real;
  using Number = double;
  using Saved = BesideSaved<Main, WideRider>;
  static constexpr int TERMS = Rider::TERMS;

  struct State {
    typename Main::State main;
    typename WideRider::State rider;

    struct Storage {
      typename Main::State::Storage main;
      typename Rider::State::Storage rider;
      typename WideRider::State::Storage wide_rider;
    };
  };

  Main main;
  Rider rider;
  WideRider wide_rider;
  typename Rider::Slopes rider_slopes;  // of the stripe in hand

  DEVICE Beside(LossCall call, double inverse_temperature)
      : main(call, inverse_temperature), rider(call, inverse_temperature), wide_rider(call, inverse_temperature) {}
  DEVICE bool keeps(const TokenStripe& stripe) const { return rider.keeps(stripe); }
  DEVICE PairTops<Real> tops(Saved saved) const { return main.tops(saved.main); }
  template <class Run> DEVICE void hide(Run& run) const { main.hide(run); }

  DEVICE void mark(const TokenStripe& stripe, Group group, typename State::Storage& storage) {
    rider.begin(stripe);
    main.mark(stripe, group, storage.main);
  }

  DEVICE LossTerms<Real> finish(State tally, i64 token, Saved& saved) const {
    typename WideRider::Saved of_rider;
    LossTerms<double> own = wide_rider.finish(tally.rider, token, of_rider);
    if constexpr (TERMS > 1) saved.rider = of_rider;
    return {main.finish(tally.main, token, saved.main).divergence, Real(own.cross_entropy), Real(own.entropy)};
  }

  // Right for the tail; `differentiate_head` then writes over the rest. As in `Labelled`, a NaN times 0 adds nothing.
  struct Slopes {
    typename Main::Slopes main;
    typename Rider::Slopes rider;
    bool has_divergence;

    DEVICE EntrySlopes<Real> at(Real x, Real t, int entry) const {
      EntrySlopes<Real> slopes = main.at(x, t, entry);
      Real of_x = rider.at(x, t, entry).x;
      if (!has_divergence) return {of_x, 0, 0};
      return {slopes.x + of_x, slopes.t, slopes.temperature};
    }
  };

  DEVICE Slopes slopes(Saved saved, LossTerms<Real> upstream) {
    auto of_rider = converted<typename Rider::Saved, Real, double>(saved.rider);
    rider_slopes = rider.slopes(of_rider, {0, upstream.cross_entropy});
    return {main.slopes(saved.main, upstream), rider_slopes, upstream.divergence != 0};
  }

  template <class Reader, class X>
  DEVICE double differentiate_head(const Reader& reader, const TokenStripe& stripe, Group group,
                                   typename State::Storage& storage, double scale, X* of_x, void* of_t) {
    bool has_divergence = scale != 0;
    RiddenHead<Reader, typename Rider::Slopes> ridden{reader, rider_slopes, has_divergence};
    double of_temperature =
        main.differentiate_head(ridden, stripe, group, storage.main, scale, of_x, has_divergence ? of_t : nullptr);
    return has_divergence ? of_temperature : 0;
  }
};

template <class Main, class Rider, class Wide>
DEVICE void merge(const Beside<Main, Rider, Wide>& policy, typename Beside<Main, Rider, Wide>::State& tally,
                  typename Beside<Main, Rider, Wide>::State part) {
  merge(policy.main, tally.main, part.main);
  merge(policy.wide_rider, tally.rider, part.rider);
}

template <class Main, class Rider, class Wide>
DEVICE void merge_group(const Beside<Main, Rider, Wide>& policy, typename Beside<Main, Rider, Wide>::State& tally,
                        Group group, typename Beside<Main, Rider, Wide>::State::Storage& storage) {
  merge_group(policy.main, tally.main, group, storage.main);
  merge_group(policy.wide_rider, tally.rider, group, storage.wide_rider);
}

template <class Main, class Rider, class Wide, class Reader>
DEVICE typename Beside<Main, Rider, Wide>::State tally_stripe(
    Beside<Main, Rider, Wide>& policy, const Reader& reader, const TokenStripe& stripe, Group group,
    typename Beside<Main, Rider, Wide>::State::Storage& storage) {
  typename Rider::State rider = policy.rider.begin(stripe);
  RiddenReader<Reader, Rider> ridden{reader, {policy.rider, reader, rider}};
  typename Main::State main = tally_stripe(policy.main, ridden, stripe, group, storage.main);
  merge_group(policy.rider, rider, group, storage.rider);
  return {main, converted<typename Wide::State, double, typename Rider::Real>(rider)};
}
