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

  static constexpr int kSamples = 9;

  struct Fetched {
    T values[kSamples];

    LRN_BN_DEVICE Compute<T> get() const {
      const auto of_three = [&](int i) {
        return median(widen(values[i]), widen(values[i + 1]), widen(values[i + 2]));
      };
      return median(of_three(0), of_three(3), of_three(6));
    }
  };

  // `first` is the element at which the channel's sample begins.
  LRN_BN_DEVICE Fetched fetch(int64_t channel, int64_t first = 0) const {
    const T* const own = x_ + first + channel * inner_;
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < kSamples; ++i) fetched.values[i] = own[offsets_[i]];
    return fetched;
  }

 private:
  const T* x_;
  int64_t inner_;
  int64_t offsets_[kSamples];
};

template <class T>
struct ShiftedSumsPass {
  using Coefficients = Compute<T>;
  static constexpr bool kHasSamples = false;
  static constexpr bool kReadsSums = false;
#if __CUDA_ARCH__ >= 1000
  static constexpr int kInFlight =
      sizeof(T) == 2 ? 4 : 8;  // with more, ptxas spills registers there
#else
  static constexpr int kInFlight = 8;
#endif
  static constexpr Summing kSumming = Summing::kCompensated;

  struct Source {
    using Fetched = typename Shift<ElementOfX<T>>::Fetched;

    const Shift<ElementOfX<T>>& shift;
    int64_t first;

    LRN_BN_DEVICE Fetched fetch(int64_t channel, bool) const { return shift.fetch(channel, first); }
    LRN_BN_DEVICE Coefficients finish(const Fetched& fetched, int64_t, const Sums&, bool) const {
      return fetched.get();
    }
  };

  Inputs<T, 1> inputs;  // x
  Shift<ElementOfX<T>> shift;
  int64_t sample_size = 0;

  LRN_BN_DEVICE Source source(int64_t sample) const { return {shift, sample * sample_size}; }

  template <class Shifts>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[1], const Shifts& shifts,
                           ThreadSums<T>& sums) const {
    Compute<T> shifted[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane)
      shifted[lane] = lane_of_x(packs[0], lane) - shifts[lane];
    zero_outside<T>(spot, shifted);
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      auto& [sum, squares] = sums.of_lane[lane];
      sum += shifted[lane];
      squares = fma(shifted[lane], shifted[lane], squares);
    }
  }
};

// Turns a channel's shifted sums into its moments.
template <class T>
struct BatchMoments {
  using Fetched = typename Shift<ElementOfX<T>>::Fetched;

  Shift<ElementOfX<T>> shift;
  double count;  // 0 where no sums were taken

  BatchMoments(const void* x, const Extent& extent)
      : shift(x, extent), count(static_cast<double>(extent.values_per_channel())) {}

  LRN_BN_DEVICE Fetched fetch(int64_t channel, int64_t first = 0) const {
    return count == 0 ? Fetched{} : shift.fetch(channel, first);
  }

  LRN_BN_DEVICE Moments of(const Fetched& fetched, const Sums& sums) const {
    if (count == 0) return {0, 0, 0};
    return moments_from_shifted_sums<Compute<T>>(count, fetched.get(), sums.first, sums.second);
  }
};

}  // namespace lrn_bn::cuda
