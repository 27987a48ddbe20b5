// Batch norm's forward pass: sums, then y.
#include <utility>

#include "cuda/activation.cuh"
#include "cuda/sweep.cuh"

namespace lrn_bn::cuda {
namespace {

template <class F>
LRN_BN_DEVICE F median(F a, F b, F c) {
  return larger(smaller(a, b), smaller(larger(a, b), c));
}

// The value that a channel's sums are taken around: of nine of its own values, the median of three
// medians. It makes a constant channel exact, and is near the mean even if three of the nine are
// outliers. All blocks use the same one, so their sums simply add.
template <class T>
class Shift {
 public:
  Shift(const void* x, const Extent& extent) : x_(static_cast<const T*>(x)), inner_(extent.inner) {
    // Its multiples lie far apart, and not at round fractions, which are all corners of images.
    constexpr double kGoldenRatio = 1.618033988749895;
    for (int i = 0; i < kSamples; ++i) {
      const double place = std::fmod((i + 1) * kGoldenRatio, 1.0);
      const auto value = static_cast<int64_t>(place * extent.values_per_channel());
      offsets_[i] = value / inner_ * extent.channels * inner_ + value % inner_;
    }
  }

  LRN_BN_DEVICE Compute<T> of(int64_t channel) const {
    Compute<T> v[kSamples];
#pragma unroll
    for (int i = 0; i < kSamples; ++i) v[i] = widen(x_[channel * inner_ + offsets_[i]]);
    return median(median(v[0], v[1], v[2]), median(v[3], v[4], v[5]), median(v[6], v[7], v[8]));
  }

 private:
  static constexpr int kSamples = 9;

  const T* x_;
  int64_t inner_;
  int64_t offsets_[kSamples];
};

template <class T>
struct ShiftedSumsPass {
  using Coefficients = Compute<T>;
  static constexpr int kInFlight = 8;
  static constexpr Summing kSumming = Summing::kCompensated;

  Inputs<T, 1> inputs;  // x
  Shift<T> shift;

  LRN_BN_DEVICE Coefficients coefficients(int64_t channel, const Sums&, bool) const {
    return shift.of(channel);
  }

  template <class Shifts>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[1], const Shifts& shifts,
                           LaneSums<T>& sums) const {
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const Compute<T> shifted = spot.has(lane) ? widen(packs[0][lane]) - shifts[lane] : 0;
      sums[lane].first += shifted;
      sums[lane].second = fma(shifted, shifted, sums[lane].second);
    }
  }
};

// Turns a channel's shifted sums into its moments.
template <class T>
struct BatchMoments {
  Shift<T> shift;
  double count;  // 0 where no sums were taken

  LRN_BN_DEVICE Moments of(int64_t channel, const Sums& sums) const {
    if (count == 0) return {0, 0, 0};
    return moments_from_shifted_sums<Compute<T>>(count, shift.of(channel), sums.first, sums.second);
  }
};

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
