// Batch norm's backward pass: dz and its sums, then dx.
#include "core/batch_norm_channel.h"
#include "cuda/activation.cuh"
#include "cuda/sweep.cuh"

namespace lrn_bn::cuda {
namespace {

// The third tensor is y to read a mask from, the side input, or absent and so zero.
template <class T, class F = Compute<T>>
struct GradReader {
  Activator<F> activator;
  bool third_is_y;

  template <class Normalizers>
  LRN_BN_DEVICE void operator()(const Pack<T> (&packs)[3], Normalizers normalizer_of,
                                F (&centered)[kPackSize<T>], F (&dz)[kPackSize<T>]) const {
    const auto& [dy, x, third] = packs;
    F z[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const Normalizer<F> normalizer = normalizer_of(lane);
      centered[lane] = widen(x[lane]) - normalizer.mean;
      const F own = preactivation(centered[lane], normalizer), other = widen(third[lane]);
      z[lane] = (third_is_y ? 0 : own) + other;
      dz[lane] = widen(dy[lane]);
    }
    activator.take_back(dz, z);
  }
};

// Sums dz. Writes it out for a side input, and scaled as dx outside training.
template <class T>
struct SumsPass {
  using F = Compute<T>;
  using Coefficients = Normalizer<F>;
  static constexpr bool kHasSamples = false;
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kPlain;

  Inputs<T, 3> inputs;
  GradReader<T> read;
  T* dz;  // either may be null
  T* dx;
  BatchNormGradArgs args;

  LRN_BN_DEVICE Coefficients coefficients(int64_t channel, const Sums&, bool) const {
    return given_normalizer<F>(args, channel);
  }

  template <class Normalizers>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Normalizers& of_lane,
                           LaneSums<T>& sums) const {
    F centered[kPackSize<T>], values[kPackSize<T>];
    read(packs, [&](int lane) { return of_lane[lane]; }, centered, values);
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      if (spot.has(lane)) {
        sums[lane].first += values[lane];
        sums[lane].second = fma(values[lane], centered[lane], sums[lane].second);
      }
    }
    if (dz != nullptr) store(dz, spot, narrow<T>(values));
    if (dx == nullptr) return;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) values[lane] *= of_lane[lane].gain;
    store(dx, spot, narrow<T>(values));
  }
};

template <class F>
struct FinishGradients {
  BatchNormGradArgs args;

  LRN_BN_DEVICE GradCorrection<F> operator()(int64_t channel, const Sums& sums, bool writes) const {
    return finish_grad_sums<F>(args, channel, {sums.first, sums.second}, writes);
  }
};

// The dx of training, which depends on the sums.
template <class T>
struct TrainingDxPass {
  using F = Compute<T>;
  struct Coefficients {
    Normalizer<F> normalizer;
    GradCorrection<F> correction;
  };
  static constexpr bool kHasSamples = false;
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 3> inputs;
  GradReader<T> read;
  T* dx;
  FinishGradients<F> finish;

  LRN_BN_DEVICE Coefficients coefficients(int64_t channel, const Sums& sums, bool writes) const {
    return {given_normalizer<F>(finish.args, channel), finish(channel, sums, writes)};
  }

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           LaneSums<T>&) const {
    F centered[kPackSize<T>], values[kPackSize<T>];
    read(packs, [&](int lane) { return of_lane[lane].normalizer; }, centered, values);
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const auto& [normalizer, correction] = of_lane[lane];
      values[lane] = fma(-centered[lane], correction.slope, values[lane] - correction.mean_dz) *
                     normalizer.gain;
    }
    store(dx, spot, narrow<T>(values));
  }
};

template <class T>
void backward(const BatchNormGradArgs& args, Context& context) {
  using F = Compute<T>;
  const Extent& extent = args.extent;
  const void* third = args.y != nullptr ? args.y : args.side_input;
  auto inputs = make_inputs<T>(extent.size(), args.dy, reads_x(args) ? args.x : nullptr, third);
  GradReader<T> read = {{args.activation, static_cast<F>(args.negative_slope)}, args.y != nullptr};
  T* const dx = static_cast<T*>(args.dx);
  const bool second_pass = corrects_dx(args.phases) && extent.size() != 0;

  Partials<F> partials = no_partials<F>(extent.channels);
  if (args.phases != GradPhases::kApplyGathered) {
    const SumsPass<T> pass = {inputs, read, static_cast<T*>(args.dz), second_pass ? nullptr : dx,
                              args};
    const Sweep kind = takes_sums(args.phases) ? Sweep::kSumming : Sweep::kForwards;
    partials = sweep(extent, pass, kind, partials, context);
  }
  if (!second_pass) {
    if (takes_sums(args.phases)) finish_channels(partials, FinishGradients<F>{args}, context);
    return;
  }
  if (rereads_dz<T>(args)) {
    inputs = make_inputs<T>(extent.size(), args.dz, args.x, static_cast<const void*>(nullptr));
    read = {{Activation::kNone, 0}, false};
  }
  sweep(extent, TrainingDxPass<T>{inputs, read, dx, {args}}, Sweep::kBackwards, partials, context);
}

}  // namespace
}  // namespace lrn_bn::cuda

void lrn_bn::entries::batch_norm_grad(const BatchNormGradArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cuda::backward<decltype(element)>(args, context); });
}
