// The statistics phase of every norm.
#pragma once

#include <atomic>

#include "core/moments.h"
#include "cpu/channel_walk.h"

namespace lrn_bn::cpu {

// Sums x - shift and its square. The shift is kept in the table's row for the mean.
template <class T>
struct ShiftedSumsPass {
  using V = Vec<Compute<T>>;
  static constexpr int kFirstRow = kMean;
  static constexpr int kCoefficients = 1;
  static constexpr int kSums = 2;
  static constexpr int kStreams = streams_for<T>(4);

  const T* x;

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V* sums) const {
    const V shifted = keep(load(x, place) - coefficients[kMean], place.lanes);
    sums[0] = sums[0] + shifted;
    sums[1] = fma(shifted, shifted, sums[1]);
  }
};

template <class F>
bool squares_left_the_range(double sum, double sum_of_squares, double count) {
  if (sizeof(F) == sizeof(double) || !is_finite(sum)) return false;
  return !is_finite(sum_of_squares) || (sum != 0 && sum_of_squares < count * 0x1p-100);
}

// For such a channel, one value at a time.
template <class Value>
Moments moments_in_double(const Extent& extent, int64_t channel, double shift, Value value_at) {
  double sum = 0, sum_of_squares = 0;
  for (int64_t o = 0; o < extent.outer; ++o) {
    for (int64_t i = 0; i < extent.inner; ++i) {
      const double shifted = value_at((o * extent.channels + channel) * extent.inner + i) - shift;
      sum += shifted;
      sum_of_squares += shifted * shifted;
    }
  }
  return moments_from_shifted_sums(extent.values_per_channel(), shift, sum, sum_of_squares);
}

// Takes each channel's moments in one pass, as sums around a shift that is near its mean.
template <class T>
class MomentsTaker {
  using F = Compute<T>;

 public:
  MomentsTaker(const Tiling& tiling, const ChannelTable<F>& table, const void* x)
      : tiling_(tiling),
        table_(table),
        x_(static_cast<const T*>(x)),
        sums_(tiling, 2),
        moments_(tiling.extent().channels) {}

  void take(const Share& share) const {
    share.for_channels(4, [&](Range channels) { guess_shifts(channels); });
    if (!sum_around_shifts(share)) sum_around_shifts(share);
  }

  const Moments& operator[](int64_t channel) const { return moments_[channel]; }

 private:
  // The variance is a difference of two terms, which may be this many times its size.
  static constexpr double kMostCancellation = 16;

  // The median of three values: exact for a constant channel, and blind to one outlier.
  void guess_shifts(Range channels) const {
    const Extent extent = tiling_.extent();
    F* shifts = table_[kMean];
    if (extent.size() == 0) return;
    const T* samples[3];
    for (int i = 0; i < 3; ++i) {
      const int64_t o = extent.outer * (3 * i + 2) / 11, at = extent.inner * (2 * i + 1) / 7;
      samples[i] = x_ + o * extent.channels * extent.inner + at;
    }
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      const int64_t at = c * extent.inner;
      const F a = widen(samples[0][at]), b = widen(samples[1][at]), last = widen(samples[2][at]);
      shifts[c] = std::max(std::min(a, b), std::min(std::max(a, b), last));
    }
  }

  // Returns false after moving any shift that proved too far from its channel's mean. Summing
  // again gives the other channels the same bits.
  bool sum_around_shifts(const Share& share) const {
    share.for_tiles(
        [&](const Tile& tile) { walk(tiling_, tile, table_, ShiftedSumsPass<T>{x_}, &sums_); });
    const double count = static_cast<double>(tiling_.extent().values_per_channel());
    std::atomic<bool> accurate{true};
    share.for_channels(16 + 2 * tiling_.slabs(), [&](Range channels) {
      const SumRows totals = sums_.total(channels);
      const double *sum = totals[0], *sum_of_squares = totals[1];
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        F& shift = table_[kMean][c];
        moments_[c] = count == 0
                          ? Moments{0, 0, 0}
                          : moments_from_shifted_sums(count, shift, sum[c], sum_of_squares[c]);
        if (squares_left_the_range<F>(sum[c], sum_of_squares[c], count)) {
          moments_[c] = moments_in_double(tiling_.extent(), c, shift + sum[c] / count,
                                          [&](int64_t at) { return widen(x_[at]); });
        } else if (sum_of_squares[c] > kMostCancellation * moments_[c].m2) {
          shift = static_cast<F>(moments_[c].mean);
          accurate.store(false, std::memory_order_relaxed);
        }
      }
    });
    return accurate;
  }

  const Tiling& tiling_;
  const ChannelTable<F>& table_;
  const T* x_;
  SlabSums sums_;
  Buffer<Moments> moments_;
};

}  // namespace lrn_bn::cpu
