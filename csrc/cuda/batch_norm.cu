// Batch norm's forward pass: sums, then y.
#include <utility>

#include "core/batch_norm_channel.h"
#include "cuda/activation.cuh"
#include "cuda/shifted_sums.cuh"

namespace lrn_bn::cuda {
namespace {

template <class T>
struct FinishMoments {
  BatchMoments<T> moments;
  MomentsArgs args;

  LRN_BN_DEVICE void operator()(int64_t channel, const Sums& sums, bool) const {
    write_moments(args.row, args.extent.channels, channel, moments.of(channel, sums));
  }
};

template <class T>
struct FinishStatistics {
  BatchMoments<T> moments;
  BatchNormArgs args;

  LRN_BN_DEVICE Normalizer<Compute<T>> operator()(int64_t channel, const Sums& sums,
                                                  bool writes) const {
    return finish_statistics<Compute<T>>(args, channel, moments.of(channel, sums), writes);
  }
};

template <class T>
struct NormalizePass {
  using F = Compute<T>;
  using Coefficients = Normalizer<F>;
  static constexpr bool kHasSamples = false;
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 2> inputs;  // x, side input
  Activator<F> activator;
  T* y;
  FinishStatistics<T> coefficients;

  template <class Normalizers>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[2], const Normalizers& of_lane,
                           LaneSums<T>&) const {
    const auto& [x, side_input] = packs;
    F values[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const F z = preactivation(widen(x[lane]) - of_lane[lane].mean, of_lane[lane]);
      values[lane] = z + widen(side_input[lane]);
    }
    activator.apply(values);
    store(y, spot, narrow<T>(values));
  }
};

// Sums x over `extent`, which may be empty.
template <class T>
std::pair<Partials<Compute<T>>, BatchMoments<T>> sum_batch(const void* x, const Extent& extent,
                                                           Context& context) {
  const Shift<T> shift(x, extent);
  const ShiftedSumsPass<T> pass = {make_inputs<T>(extent.size(), x), shift};
  return {sweep(extent, pass, Sweep::kSumming, no_partials<Compute<T>>(extent.channels), context),
          {shift, static_cast<double>(extent.values_per_channel())}};
}

template <class T>
void forward(const BatchNormArgs& args, Context& context) {
  const Extent& extent = args.extent;
  const bool reduces = args.statistics == Statistics::kOfBatch;
  const auto [partials, moments] =
      sum_batch<T>(args.x, reduces ? extent : Extent{0, extent.channels, 1}, context);
  const FinishStatistics<T> finish = {moments, args};
  if (args.y == nullptr || extent.size() == 0) return finish_channels(partials, finish, context);
  const NormalizePass<T> pass = {make_inputs<T>(extent.size(), args.x, args.side_input),
                                 {args.activation, static_cast<Compute<T>>(args.negative_slope)},
                                 static_cast<T*>(args.y),
                                 finish};
  sweep(extent, pass, Sweep::kBackwards, partials, context);
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

void moments(const MomentsArgs& args, Context& context) {
  with_float_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    const auto sums = cuda::sum_batch<T>(args.x, args.extent, context);
    cuda::finish_channels(sums.first, cuda::FinishMoments<T>{sums.second, args}, context);
  });
}

void batch_norm(const BatchNormArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cuda::forward<decltype(element)>(args, context); });
}

}  // namespace lrn_bn::entries
