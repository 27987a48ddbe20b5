#include "cuda/activation.cuh"
#include "cuda/sweep.cuh"
#include "cuda/table_phases.cuh"

namespace lrn_bn::cuda {
namespace {

// A sample may begin anywhere within a pack of the tensor.
template <class T>
LRN_BN_DEVICE void store_anywhere(T* data, const Spot& spot,
                                  const Compute<T> (&values)[kPackSize<T>]) {
  store(data + spot.offset, {0, spot.lanes}, narrow<T>(values));
}

// The part of a row that gives z and its activation.
template <class T>
struct ReadsTable {
  using F = Compute<T>;
  struct Coefficients {
    Normalizer<F> normalizer;
    F leak;
  };
  static constexpr bool kHasSamples = true;

  Tabled<T> tabled;
  Activator<F> activator;

  LRN_BN_DEVICE const TableRow<F>& row(int64_t sample, int64_t channel) const {
    return tabled.table[sample * tabled.sample.channels + channel];
  }

  LRN_BN_DEVICE Coefficients coefficients(int64_t sample, int64_t channel) const {
    return {row(sample, channel).normalizer, row(sample, channel).leak};
  }
};

template <class T>
struct TableOutputPass : ReadsTable<T> {
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 2> inputs;  // x, side input
  T* y;

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[2], const Lanes& of_lane,
                           LaneSums<T>&) const {
    const auto& [x, side_input] = packs;
    Compute<T> values[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const auto& normalizer = of_lane[lane].normalizer;
      values[lane] =
          preactivation(widen(x[lane]) - normalizer.mean, normalizer) + widen(side_input[lane]);
    }
    this->activator.apply(values, [&](int lane) { return of_lane[lane].leak; });
    store_anywhere(y, spot, values);
  }
};

// A pack's values. The third tensor is y to read a mask from, the side input, or absent and so
// zero.
template <class T, class F = Compute<T>>
struct GradValues {
  F centered[kPackSize<T>], z[kPackSize<T>], dz[kPackSize<T>];

  template <class Normalizers, class Leaks>
  LRN_BN_DEVICE GradValues(const Pack<T> (&packs)[3], bool third_is_y,
                           const Activator<F>& activator, Normalizers normalizer_of,
                           Leaks leak_of) {
    const auto& [dy, x, third] = packs;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const Normalizer<F> normalizer = normalizer_of(lane);
      centered[lane] = widen(x[lane]) - normalizer.mean;
      const F own = preactivation(centered[lane], normalizer);
      z[lane] = (third_is_y ? 0 : own) + widen(third[lane]);
      dz[lane] = widen(dy[lane]);
    }
    activator.take_back(dz, z, leak_of);
  }
};

// With 16 bits, a thread's eight sets of coefficients leave room for fewer packs.
template <class T>
constexpr int kGradPacksInFlight = sizeof(T) == 4 ? 4 : 2;

template <class T>
struct TableSumsPass : ReadsTable<T> {
  using F = Compute<T>;
  static constexpr int kInFlight = kGradPacksInFlight<T>;
  static constexpr Summing kSumming = Summing::kWithSlopes;

  Inputs<T, 3> inputs;
  bool third_is_y;
  bool sums_slopes;
  T* dz;  // either may be null
  T* dx;

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           LaneSums<T>& sums, LaneSums<T>& slope_sums) const {
    GradValues<T> values(
        packs, third_is_y, this->activator, [&](int lane) { return of_lane[lane].normalizer; },
        [&](int lane) { return of_lane[lane].leak; });
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const F gradient = spot.has(lane) ? values.dz[lane] : 0;
      sums[lane].first += gradient;
      sums[lane].second =
          fma(gradient, spot.has(lane) ? values.centered[lane] : 0, sums[lane].second);
    }
    if (sums_slopes) {
#pragma unroll
      for (int lane = 0; lane < kPackSize<T>; ++lane) {
        const F term =
            Activator<F>::Formulas::slope_gradient(widen(packs[0][lane]), values.z[lane]);
        slope_sums[lane].first += spot.has(lane) ? term : 0;
      }
    }
    if (dz != nullptr) store_anywhere(dz, spot, values.dz);
    if (dx == nullptr) return;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane)
      values.dz[lane] *= of_lane[lane].normalizer.gain;
    store_anywhere(dx, spot, values.dz);
  }
};

template <class T>
struct TableDxPass : ReadsTable<T> {
  using F = Compute<T>;
  struct Coefficients {
    F mean, offset, leak, weight, factor;
    GradCorrection<F> correction;
  };
  static constexpr int kInFlight = kGradPacksInFlight<T>;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 3> inputs;
  bool third_is_y;
  T* dx;

  LRN_BN_DEVICE Coefficients coefficients(int64_t sample, int64_t channel) const {
    const TableRow<F>& row = this->row(sample, channel);
    return {row.normalizer.mean, row.normalizer.offset, row.leak, row.weight,
            row.factor,          row.correction};
  }

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           LaneSums<T>&) const {
    const auto normalizer_of = [&](int lane) {
      const Coefficients& c = of_lane[lane];
      return Normalizer<F>{c.mean, c.weight * c.factor, c.offset};
    };
    GradValues<T> values(packs, third_is_y, this->activator, normalizer_of,
                         [&](int lane) { return of_lane[lane].leak; });
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const Coefficients& c = of_lane[lane];
      const F weighted = fma(values.dz[lane], c.weight, -c.correction.mean_dz);
      values.dz[lane] = fma(-values.centered[lane], c.correction.slope, weighted) * c.factor;
    }
    store_anywhere(dx, spot, values.dz);
  }
};

template <class T, template <class> class Pass>
Partials<Compute<T>> run(const Pass<T>& pass, Sweep kind, Context& context) {
  const Extent& extent = pass.tabled.sample;
  const auto none = no_partials<Compute<T>>(extent.channels);
  return sweep(extent, pass, kind, none, context, pass.tabled.samples);
}

template <class T>
Inputs<T, 3> inputs_of(const Tabled<T>& tabled, const GradTensors& tensors) {
  return tabled.inputs(tensors.dy, tensors.x, tensors.y ? tensors.y : tensors.side_input);
}

}  // namespace

template <class T>
void write_output(const Tabled<T>& tabled, const OutputTensors& tensors, Context& context) {
  const TableOutputPass<T> pass = {{tabled, {tensors.activation, 0}},
                                   tabled.inputs(tensors.x, tensors.side_input),
                                   static_cast<T*>(tensors.y)};
  run(pass, Sweep::kBackwards, context);
}

template <class T>
Partials<Compute<T>> sum_gradients(const Tabled<T>& tabled, const GradTensors& tensors,
                                   bool of_slopes, Context& context) {
  const TableSumsPass<T> pass = {{tabled, {tensors.activation, 0}},
                                 inputs_of(tabled, tensors),
                                 tensors.y != nullptr,
                                 of_slopes,
                                 static_cast<T*>(tensors.dz),
                                 static_cast<T*>(tensors.dx)};
  return run(pass, Sweep::kSumming, context);
}

template <class T>
void write_corrected_dx(const Tabled<T>& tabled, const GradTensors& tensors, Context& context) {
  const TableDxPass<T> pass = {{tabled, {tensors.activation, 0}},
                               inputs_of(tabled, tensors),
                               tensors.y != nullptr,
                               static_cast<T*>(tensors.dx)};
  run(pass, Sweep::kBackwards, context);
}

template void write_output(const Tabled<float>&, const OutputTensors&, Context&);
template Partials<Compute<float>> sum_gradients(const Tabled<float>&, const GradTensors&, bool,
                                                Context&);
template void write_corrected_dx(const Tabled<float>&, const GradTensors&, Context&);
template void write_output(const Tabled<double>&, const OutputTensors&, Context&);
template Partials<Compute<double>> sum_gradients(const Tabled<double>&, const GradTensors&, bool,
                                                 Context&);
template void write_corrected_dx(const Tabled<double>&, const GradTensors&, Context&);
template void write_output(const Tabled<Float16>&, const OutputTensors&, Context&);
template Partials<Compute<Float16>> sum_gradients(const Tabled<Float16>&, const GradTensors&, bool,
                                                  Context&);
template void write_corrected_dx(const Tabled<Float16>&, const GradTensors&, Context&);
template void write_output(const Tabled<BFloat16>&, const OutputTensors&, Context&);
template Partials<Compute<BFloat16>> sum_gradients(const Tabled<BFloat16>&, const GradTensors&,
                                                   bool, Context&);
template void write_corrected_dx(const Tabled<BFloat16>&, const GradTensors&, Context&);

}  // namespace lrn_bn::cuda
