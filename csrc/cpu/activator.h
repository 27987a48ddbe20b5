// What forward and backward must compute alike, so that they agree on the side of a kink.
#pragma once

#include "core/batch_norm_channel.h"
#include "cpu/channel_walk.h"
#include "cpu/simd/destination.h"
#include "cpu/simd/math.h"

namespace lrn_bn::cpu {

template <class F>
void set_normalizer(const ChannelTable<F>& table, int64_t channel, const Normalizer<F>& values) {
  table[kMean][channel] = values.mean;
  table[kGain][channel] = values.gain;
  table[kOffset][channel] = values.offset;
}

// From a centered x to y, and back.
template <class T, Activation kActivation>
struct Activator {
  using F = Compute<T>;
  using V = Vec<F>;
  using Formulas = Activations<VectorMath<F>>;

  const T* side_input;  // may be null
  F negative_slope;

  template <class Place>
  V input(Place place, V centered, const V* coefficients) const {
    const V z = fma(centered, coefficients[kGain], coefficients[kOffset]);
    return LRN_BN_UNLIKELY(side_input != nullptr) ? z + load(side_input, place) : z;
  }

  V value(V z) const { return Formulas::value(kActivation, z, negative_slope); }
  V gradient(V dy, V z) const { return Formulas::gradient(kActivation, dy, z, negative_slope); }
};

}  // namespace lrn_bn::cpu
