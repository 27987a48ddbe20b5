// The full-size passes of group norm, and of batch norm with a PReLU. They have more coefficients
// than batch norm's own, which an earlier launch has left in a table.
#pragma once

#include "core/normalizer.h"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace lrn_bn::cuda {

// dx = (dz * weight - mean_dz - d * slope) * factor
template <class F>
struct TableRow {
  Normalizer<F> normalizer;
  F leak;  // a leaky ReLU's slope
  GradCorrection<F> correction;
  F weight;
  F factor;
};

// Samples of one extent, with a row of the table for each of their channels.
template <class T>
struct Tabled {
  int64_t samples;
  Extent sample;
  TableRow<Compute<T>>* table;

  Tabled(int64_t samples, const Extent& sample, Context& context)
      : samples(samples),
        sample(sample),
        table(scratch<TableRow<Compute<T>>>(context, samples * sample.channels)) {}

  template <class... Pointers>
  Inputs<T, sizeof...(Pointers)> inputs(Pointers... data) const {
    auto inputs = make_inputs<T>(samples * sample.size(), data...);
    if (samples > 1 && sample.size() % kPackSize<T> != 0) inputs.last_whole_pack = -1;
    return inputs;
  }
};

template <class T>
void write_output(const Tabled<T>& tabled, const OutputTensors& tensors, Context& context);

// Sums dz and dz * (x - mean), and then the terms of the slopes' gradient if `of_slopes`. It writes
// dz, and dz * factor as dx, where those exist.
template <class T>
Partials<Compute<T>> sum_gradients(const Tabled<T>& tabled, const GradTensors& tensors,
                                   bool of_slopes, Context& context);

template <class T>
void write_corrected_dx(const Tabled<T>& tabled, const GradTensors& tensors, Context& context);

}  // namespace lrn_bn::cuda
