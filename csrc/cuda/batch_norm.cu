// Batch norm's forward pass: sums, then y.
#include "cuda/activation.cuh"
#include "cuda/fetched.cuh"
#include "cuda/shifted_sums.cuh"

namespace lrn_bn::cuda {
namespace {

template <class T>
struct WriteMoments {
  BatchMoments<T> moments;
  MomentsArgs args;

  LRN_BN_DEVICE void operator()(int64_t channel, const Sums& sums) const {
    write_moments(args.row, args.extent.channels, channel,
                  moments.of(moments.fetch(channel), sums));
  }
};

template <class T>
struct FinishStatistics {
  struct Fetched {
    typename BatchMoments<T>::Fetched shift;
    FetchedChannel given;
    FetchedValue running_mean, running_variance;
  };

  BatchMoments<T> moments;
  BatchNormArgs args;

  LRN_BN_DEVICE Fetched fetch(int64_t channel, bool writes) const {
    Fetched fetched = {moments.fetch(channel), {}, {}, {}};
    fetched.given.fetch(args, channel);
    if (writes) {
      fetched.running_mean.fetch(args.running.mean, channel);
      fetched.running_variance.fetch(args.running.variance, channel);
    }
    return fetched;
  }

  LRN_BN_DEVICE Normalizer<Compute<T>> finish(const Fetched& fetched, int64_t channel,
                                              const Sums& sums, bool writes) const {
    const MeanAndVariance running = {fetched.running_mean.get_or(args.running.mean, 0),
                                     fetched.running_variance.get_or(args.running.variance, 0)};
    return finish_statistics<Compute<T>>(args, channel, fetched.given.get(args), running,
                                         moments.of(fetched.shift, sums), writes);
  }
};

template <class T>
struct NormalizePass {
  using F = Compute<T>;
  using Coefficients = Normalizer<F>;
  static constexpr bool kHasSamples = false;
  static constexpr bool kReadsSums = true;
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 2> inputs;  // x, side input
  Activator<F> activator;
  T* y;
  FinishStatistics<T> finish;

  LRN_BN_DEVICE const FinishStatistics<T>& source(int64_t) const { return finish; }

  template <class Normalizers>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[2], const Normalizers& of_lane,
                           ThreadSums<T>&) const {
    const auto& [x, side_input] = packs;
    F values[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      values[lane] = preactivation(widen(x[lane]) - of_lane[lane].mean, of_lane[lane]);
    }
    if (inputs.data[1] != nullptr) add_side_input(values, side_input);
    activator.apply(values);
    store(y, spot, narrow<T>(values));
  }
};

template <class T>
ShiftedSumsPass<T> sums_pass(const void* x, const Extent& extent) {
  return {make_inputs<T>(extent.size(), x), {x, extent}};
}

// `extent` may be empty.
template <class T>
Partials<Compute<T>> sum_batch(const void* x, const Extent& extent, Context& context) {
  const auto none = no_partials<Compute<T>>(extent.channels);
  return sweep(extent, sums_pass<T>(x, extent), Sweep::kSumming, none, context);
}

template <class T>
void forward(const BatchNormArgs& args, Context& context) {
  const Extent& extent = args.extent;
  const bool reduces = args.statistics == Statistics::kOfBatch;
  const Extent summed = reduces ? extent : Extent{0, extent.channels, 1};
  const FinishStatistics<T> finish = {{args.x, summed}, args};
  if (args.y == nullptr || extent.size() == 0) {
    return finish_channels(sum_batch<T>(args.x, summed, context), finish, context);
  }
  const NormalizePass<T> pass = {make_inputs<T>(extent.size(), args.x, args.side_input),
                                 {args.activation, static_cast<Compute<T>>(args.negative_slope)},
                                 static_cast<T*>(args.y),
                                 finish};
  if (reduces) return sweep_twice(extent, sums_pass<T>(args.x, extent), pass, pass, context);
  sweep(extent, pass, Sweep::kBackwards, no_partials<Compute<T>>(extent.channels), context);
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

void moments(const MomentsArgs& args, Context& context) {
  with_float_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    const cuda::WriteMoments<T> write = {{args.x, args.extent}, args};
    cuda::for_each_channel(cuda::sum_batch<T>(args.x, args.extent, context), write, context);
  });
}

void batch_norm(const BatchNormArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cuda::forward<decltype(element)>(args, context); });
}

}  // namespace lrn_bn::entries
