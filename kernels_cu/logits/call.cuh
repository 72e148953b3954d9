// What a launch is given, and how it reads the operands that are too small to earn a template argument.
#pragma once

#include "common/reduce.cuh"
#include "logits/tokens.cuh"

template <class Real> DEVICE Real infinity() { return __uint_as_float(0x7F800000); }
template <class Real> DEVICE Real not_a_number() { return __uint_as_float(0x7FC00000); }

DEVICE double load_real(const void* array, i64 index, RealType type) {
  if (type == RealType::float32) return static_cast<const float*>(array)[index];
  if (type == RealType::float64) return static_cast<const double*>(array)[index];
  if (type == RealType::float16) return widen(static_cast<const Half*>(array)[index]);
  return widen(static_cast<const BFloat16*>(array)[index]);
}

struct IntegerType {
  INTEGER_TYPE_FIELDS;

  // An unsigned value past the signed range saturates, so that it cannot pass for a padding index or an ignored label.
  DEVICE i64 load(const void* array, i64 index) const {
    if (bytes == 8) {
      u64 bits = static_cast<const u64*>(array)[index];
      return is_signed ? bits : min(bits, ~0ull >> 1);
    }
    u32 bits = bytes == 1   ? static_cast<const u8*>(array)[index]
               : bytes == 2 ? static_cast<const u16*>(array)[index]
                            : static_cast<const u32*>(array)[index];
    int spare = 32 - 8 * bytes;
    return is_signed ? i64(int(bits << spare) >> spare) : i64(bits);
  }
};

struct MixtureSeries { MIXTURE_SERIES_FIELDS; };
struct LossOptions { LOSS_OPTIONS_FIELDS; };
struct LossInputs { LOSS_INPUTS_FIELDS; };

// This shard's entry 0 is number `first` of the `size` that count.
struct Vocabulary {
  i64 first, size;

  DEVICE bool holds(i64 index) const { return u64(index) < u64(size); }
};

// A struct whose members are all of one type, and the same as an array.
template <class Whole, class Number> union Numbers {
  static constexpr int COUNT = sizeof(Whole) / sizeof(Number);

  Whole whole;
  Number numbers[COUNT];
};

template <class Policy> using SavedNumbers = Numbers<typename Policy::Saved, typename Policy::Number>;

struct LossCall {
  const LossInputs& inputs;
  const LossOptions& options;
  i64 tokens;

  // NaN if the host would have refused the temperature, or `vocab_size`, had it been able to see them.
  DEVICE double inverse_temperature() const {
    if (inputs.shard && options.vocab_size > inputs.shard[1]) return not_a_number<double>();
    if (!inputs.temperature) return inputs.inverse_temperature;
    double temperature = load_real(inputs.temperature, 0, RealType(options.temperature_type));
    return temperature >= options.coldest && temperature <= options.hottest ? 1 / temperature : not_a_number<double>();
  }

  DEVICE Vocabulary vocabulary() const {
    if (!inputs.shard) return {options.first_entry, options.vocab_size};
    return {inputs.shard[0], options.vocab_size ? min(options.vocab_size, inputs.shard[1]) : inputs.shard[1]};
  }

  DEVICE i64 counted_entries() const {
    Vocabulary whole = vocabulary();
    return inputs.shard ? min(whole.size - whole.first, options.counted_entries) : options.counted_entries;
  }

  // A weight is read as an integer too, without its sign.
  DEVICE bool mask_keeps(const TokenStripe& stripe) const {
    return !inputs.mask || (options.mask_type.load(inputs.mask, stripe.offsets.mask) & options.mask_bits) != 0;
  }

  // It finds the offset anew, so that a call without weights holds no register for it.
  template <class Real> DEVICE Real token_weight(const TokenLayout& layout, i64 token) const {
    if (!options.is_weighted) return 1;
    return load_real(inputs.mask, layout.offsets(token).mask, RealType(options.weight_type));
  }

  DEVICE i64 label(const TokenStripe& stripe) const {
    return options.label_type.load(inputs.labels, stripe.offsets.labels);
  }

  // One of the token's top-k indices.
  DEVICE i64 index(const TokenStripe& stripe, int j) const {
    return options.index_type.load(inputs.indices, stripe.offsets.indices + j * options.index_step);
  }

  DEVICE double teacher_logprob(const TokenStripe& stripe, int j) const {
    return load_real(inputs.t, stripe.offsets.t + j * options.t_step, RealType(options.t_type));
  }

  // Each number of the tokens' records is saved in a row of its own, so that neighbouring tokens fill whole sectors.
  template <class Policy> DEVICE typename Policy::Number* saved_row(i64 row) const {
    return static_cast<typename Policy::Number*>(inputs.saved) + row * tokens;
  }

  template <class Policy> DEVICE typename Policy::Saved saved(i64 token) const {
    SavedNumbers<Policy> record;
    UNROLL for (int k = 0; k < record.COUNT; k++) record.numbers[k] = saved_row<Policy>(k)[token];
    return record.whole;
  }

  template <class Policy> DEVICE void save(i64 token, SavedNumbers<Policy> record) const {
    UNROLL for (int k = 0; k < record.COUNT; k++) saved_row<Policy>(k)[token] = record.numbers[k];
  }

  // After the rows comes the derivative of the result by a token's weighted term.
  template <class Policy> DEVICE typename Policy::Number& saved_weight() const {
    return *saved_row<Policy>(options.saved_numbers);
  }
};
