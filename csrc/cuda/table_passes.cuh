// The passes that read their coefficients from a table.
#pragma once

#include "cuda/grad_values.cuh"
#include "cuda/pass.cuh"
#include "cuda/table_phases.cuh"

namespace lrn_bn::cuda {

// A sample may begin anywhere within a pack of the tensor.
template <class T, int N>
LRN_BN_DEVICE void store_anywhere(T* data, const Spot& spot, const Compute<T> (&values)[N]) {
  store(data + spot.offset, {0, spot.lanes}, narrow<T>(values));
}

// The part of a row that gives z and its activation.
template <class F>
struct OutputCoefficients {
  Normalizer<F> normalizer;
  F leak;

  static LRN_BN_DEVICE OutputCoefficients of(const TableRow<F>& row) {
    return {row.normalizer, row.leak};
  }
};

template <class F>
struct SumsCoefficients {
  Normalizer<F> normalizer;
  F leak, factor;

  static LRN_BN_DEVICE SumsCoefficients of(const TableRow<F>& row) {
    return {row.normalizer, row.leak, row.factor};
  }
};

template <class F>
struct TableDxCoefficients {
  Normalizer<F> normalizer;
  F leak, weight, factor;
  GradCorrection<F> correction;

  static LRN_BN_DEVICE TableDxCoefficients of(const TableRow<F>& row) {
    return {row.normalizer, row.leak, row.weight, row.factor, row.correction};
  }
};

template <class T, template <class> class Part>
struct ReadsTable {
  using F = Compute<T>;
  using Coefficients = Part<F>;
  static constexpr bool kHasSamples = true;
  static constexpr bool kReadsSums = false;

  struct Source {
    const TableRow<F>* rows;

    LRN_BN_DEVICE Coefficients fetch(int64_t channel, bool) const {
      return Coefficients::of(rows[channel]);
    }
    LRN_BN_DEVICE Coefficients finish(const Coefficients& row, int64_t, const Sums&, bool) const {
      return row;
    }
  };

  Tabled<T> tabled;
  Activator<F> activator;

  LRN_BN_DEVICE Source source(int64_t sample) const {
    return {tabled.table + sample * tabled.sample.channels};
  }
};

template <class T>
struct TableOutputPass : ReadsTable<T, OutputCoefficients> {
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 2> inputs;  // x, side input
  T* y;

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[2], const Lanes& of_lane,
                           ThreadSums<T>&) const {
    const auto& [x, side_input] = packs;
    Compute<T> values[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const auto& normalizer = of_lane[lane].normalizer;
      values[lane] = preactivation(lane_of_x(x, lane) - normalizer.mean, normalizer);
    }
    if (inputs.data[1] != nullptr) add_side_input(values, side_input);
    this->activator.apply(values, [&](int lane) { return of_lane[lane].leak; });
    store_anywhere(y, spot, values);
  }
};

// With 16 bits, a thread's eight sets of coefficients leave room for fewer packs.
template <class T>
constexpr int kGradPacksInFlight = sizeof(T) == 4 ? 4 : 2;

template <class T>
struct TableSumsPass : ReadsTable<T, SumsCoefficients> {
  using F = Compute<T>;
  static constexpr int kInFlight = kGradPacksInFlight<T>;
  static constexpr Summing kSumming = Summing::kWithSlopes;

  Inputs<T, 3> inputs;
  Third third;
  bool sums_slopes;
  T* dz;  // either may be null
  ElementOfX<T>* dx;

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           ThreadSums<T>& sums) const {
    GradValues<T> values(packs, third, [&](int lane) { return of_lane[lane].normalizer; });
    if (sums_slopes) {
      F terms[kPackSize<T>];
#pragma unroll
      for (int lane = 0; lane < kPackSize<T>; ++lane) {
        terms[lane] = Activator<F>::Formulas::slope_gradient(values.dz[lane], values.z[lane]);
      }
      zero_outside<T>(spot, terms);
#pragma unroll
      for (int lane = 0; lane < kPackSize<T>; ++lane) sums.of_slopes[lane].first += terms[lane];
    }
    this->activator.take_back(values.dz, values.z, [&](int lane) { return of_lane[lane].leak; });
    values.add_to(sums.of_lane, spot);
    if (dz != nullptr) store_anywhere(dz, spot, values.dz);
    if (dx == nullptr) return;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) values.dz[lane] *= of_lane[lane].factor;
    store_anywhere(dx, spot, values.dz);
  }
};

template <class T>
struct TableDxPass : ReadsTable<T, TableDxCoefficients> {
  using F = Compute<T>;
  static constexpr int kInFlight = kGradPacksInFlight<T>;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 3> inputs;
  Third third;
  ElementOfX<T>* dx;

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           ThreadSums<T>&) const {
    GradValues<T> values(packs, third, [&](int lane) { return of_lane[lane].normalizer; });
    this->activator.take_back(values.dz, values.z, [&](int lane) { return of_lane[lane].leak; });
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const auto& c = of_lane[lane];
      const F weighted = fma(values.dz[lane], c.weight, -c.correction.mean_dz);
      values.dz[lane] = fma(-values.centered[lane], c.correction.slope, weighted) * c.factor;
    }
    store_anywhere(dx, spot, values.dz);
  }
};

template <class T>
TableOutputPass<T> output_pass(const Tabled<T>& tabled, const OutputTensors& tensors) {
  return {{tabled, {tensors.activation, 0}},
          tabled.inputs(tensors.x, tensors.side_input),
          static_cast<T*>(tensors.y)};
}

template <class T>
Inputs<T, 3> inputs_of(const Tabled<T>& tabled, const GradTensors& tensors) {
  return tabled.inputs(tensors.dy, tensors.x, tensors.y ? tensors.y : tensors.side_input);
}

template <class T>
TableSumsPass<T> sums_pass(const Tabled<T>& tabled, const GradTensors& tensors, bool of_slopes) {
  return {{tabled, {tensors.activation, 0}},
          inputs_of(tabled, tensors),
          third_of(tensors),
          of_slopes,
          static_cast<T*>(tensors.dz),
          static_cast<ElementOfX<T>*>(tensors.dx)};
}

template <class T>
TableDxPass<T> dx_pass(const Tabled<T>& tabled, const GradTensors& tensors) {
  return {{tabled, {tensors.activation, 0}},
          inputs_of(tabled, tensors),
          third_of(tensors),
          static_cast<ElementOfX<T>*>(tensors.dx)};
}

}  // namespace lrn_bn::cuda
