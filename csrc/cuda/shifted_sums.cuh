// The statistics pass of every norm.
#pragma once

#include "core/moments.h"
#include "cuda/sweep.cuh"

namespace lrn_bn::cuda {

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

  // `first` is the element at which the channel's sample begins.
  LRN_BN_DEVICE Compute<T> of(int64_t channel, int64_t first = 0) const {
    Compute<T> v[kSamples];
#pragma unroll
    for (int i = 0; i < kSamples; ++i) v[i] = widen(x_[first + channel * inner_ + offsets_[i]]);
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
  static constexpr bool kHasSamples = false;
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

  LRN_BN_DEVICE Moments of(int64_t channel, const Sums& sums, int64_t first = 0) const {
    if (count == 0) return {0, 0, 0};
    return moments_from_shifted_sums<Compute<T>>(count, shift.of(channel, first), sums.first,
                                                 sums.second);
  }
};

}  // namespace lrn_bn::cuda
