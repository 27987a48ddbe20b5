// Count, mean and sum of squared deviations of a set of values, and how two sets combine.
#pragma once

#include <cmath>

#include "core/types.h"

namespace lrn_bn {

// For data of the compute type F. Beside float data, a refined float estimate is exact enough, and
// most GPUs divide in double very slowly.
template <class F>
LRN_BN_HOST_DEVICE double inverse(double value) {
  if (sizeof(F) == sizeof(double) || !(value > 0x1p-100 && value < 0x1p100)) return 1 / value;
  const double estimate = 1 / static_cast<float>(value);
  return estimate + estimate * (1 - value * estimate);
}

template <class F>
LRN_BN_HOST_DEVICE double inverse_root(double value) {
  if (sizeof(F) == sizeof(double) || !(value > 0x1p-100 && value < 0x1p100)) return 1 / sqrt(value);
  const double estimate = 1 / sqrtf(static_cast<float>(value));
  return estimate + estimate * (0.5 - 0.5 * value * estimate * estimate);
}

struct Moments {
  double count;
  double mean;
  double m2;
};

// From sum(x - shift) and sum((x - shift)^2) over count > 0 values. With one of the values as the
// shift, the subtraction below cancels at most a factor of `count`, and a constant set is exact.
template <class F = double>
LRN_BN_HOST_DEVICE Moments moments_from_shifted_sums(double count, double shift, double sum,
                                                     double sum_of_squares) {
  const double mean_of_shifted = sum * inverse<F>(count);
  const double m2 = sum_of_squares - sum * mean_of_shifted;
  return {count, shift + mean_of_shifted, m2 < 0 ? 0 : m2};
}

// The pairwise update of Chan, Golub and LeVeque. Either set may be empty.
LRN_BN_HOST_DEVICE Moments merge(const Moments& a, const Moments& b) {
  if (b.count == 0) return a;
  if (a.count == 0) return b;
  const double count = a.count + b.count;
  const double delta = b.mean - a.mean;
  const double step = delta * (b.count / count);
  return {count, a.mean + step, a.m2 + b.m2 + delta * step * a.count};
}

// Between processes, moments travel as one row a rank: [count, mean[channels], m2[channels]].
LRN_BN_HOST_DEVICE int64_t moments_row_size(int64_t channels) { return 1 + 2 * channels; }

LRN_BN_HOST_DEVICE void write_moments(double* row, int64_t channels, int64_t channel,
                                      const Moments& moments) {
  if (channel == 0) row[0] = moments.count;
  row[1 + channel] = moments.mean;
  row[1 + channels + channel] = moments.m2;
}

LRN_BN_HOST_DEVICE Moments merge_ranks(const double* rows, int64_t ranks, int64_t channels,
                                       int64_t channel) {
  Moments total{0, 0, 0};
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const double* row = rows + rank * moments_row_size(channels);
    total = merge(total, {row[0], row[1 + channel], row[1 + channels + channel]});
  }
  return total;
}

}  // namespace lrn_bn
