// The phases that every norm shares, on one tile. Each is compiled once, for every activation.
#pragma once

#include "core/normalizer.h"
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

// For dx = (dz * weight - mean_dz - d * slope) * factor.
template <class F>
void set_correction(const ChannelTable<F>& table, int64_t channel, const GradCorrection<F>& values,
                    F weight) {
  table[kMeanDz][channel] = values.mean_dz;
  table[kSlope][channel] = values.slope;
  table[kWeight][channel] = weight;
}

constexpr int first_row_for(Activation activation) {
  return activation == Activation::kLeakyRelu ? kLeak : kMean;
}

// Whether it takes longer to find dz again than to store and load it.
constexpr bool is_costly(Activation activation) {
  return activation == Activation::kSilu || activation == Activation::kGelu ||
         activation == Activation::kGeluTanh;
}

template <class T>
struct TileWork {
  const Tiling& tiling;
  const Tile& tile;
  const ChannelTable<Compute<T>>& table;
  const Destination<T>& result;  // y or dx; the caller finishes it
};

template <class T>
void write_output(const TileWork<T>& work, const OutputTensors& tensors);

// Sums dz, dz * (x - mean) and, if `of_slopes`, the terms of the slopes' gradient. It writes dz,
// and dz * factor as the result, where those exist; and dz unrounded to the stash, if that
// `is_costly`.
template <class T>
void sum_gradients(const TileWork<T>& work, const GradTensors& tensors, const SlabSums& sums,
                   bool of_slopes, Compute<T>* stash = nullptr);

template <class T>
void write_corrected_dx(const TileWork<T>& work, const GradTensors& tensors);

template <class T>
void write_corrected_dx(const TileWork<T>& work, const T* x, const Compute<T>* stash);

}  // namespace lrn_bn::cpu
