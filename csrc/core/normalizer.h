// The coefficients that take a channel's values to z, and its gradients back, for every norm.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/args.h"
#include "core/moments.h"

namespace lrn_bn {

template <class F>
struct Normalizer {
  F mean;
  F gain;
  F offset;
};

template <class F>
struct GradCorrection {
  F mean_dz;
  F slope;
};

struct GradSums {
  double dz;
  double dz_centered;  // sum(dz * (x - mean)), with the mean rounded to F
};

// Keeps a finite factor finite, so that a tiny epsilon still gives 0 * factor = 0.
template <class F>
LRN_BN_HOST_DEVICE F saturate(double value) {
  if (sizeof(F) == sizeof(float) && fabs(value) > FLT_MAX && is_finite(value)) {
    return value > 0 ? FLT_MAX : -FLT_MAX;
  }
  return static_cast<F>(value);
}

// A variance as the reserves of type F hold it, unless it is beyond their range.
template <class F>
LRN_BN_HOST_DEVICE double rounded_variance(double variance) {
  return variance >= FLT_MIN && variance <= FLT_MAX ? static_cast<F>(variance) : variance;
}

// What rounding the mean to F loses.
template <class F>
LRN_BN_HOST_DEVICE double mean_remainder(double mean) {
  return is_finite(mean) ? mean - static_cast<F>(mean) : 0;
}

// The mean's remainder moves the offset only where it would show, hundreds of deviations from 0.
// So on other data, statistics that were rounded to F give the same z to the bit.
template <class F>
LRN_BN_HOST_DEVICE Normalizer<F> make_normalizer(double mean, double padded_variance, double gain,
                                                 double offset) {
  const double remainder = mean_remainder<F>(mean);
  if (remainder * remainder > 0x1p-32 * padded_variance) offset -= remainder * gain;
  return {static_cast<F>(mean), saturate<F>(gain), static_cast<F>(offset)};
}

// From the sums over `count` values that share a mean, with dz_centered free of its remainder.
template <class F>
LRN_BN_HOST_DEVICE GradCorrection<F> make_correction(const GradSums& sums, double count,
                                                     double inverse_std, double remainder) {
  const double share = inverse<F>(count);
  const double slope = sums.dz_centered * share * inverse_std * inverse_std;
  const double mean_dz = sums.dz * share - (remainder != 0 ? remainder * slope : 0);
  return {static_cast<F>(mean_dz), saturate<F>(slope)};
}

// Whether the second pass can take dz as the first one wrote it, with no digit lost to 16 bits.
template <class T, class Tensors>
LRN_BN_HOST_DEVICE bool rereads_dz(const Tensors& tensors) {
  return tensors.dz != nullptr && (sizeof(T) > 2 || is_mask(tensors.activation));
}

// What the second pass reads.
template <class T>
GradTensors for_second_pass(const GradTensors& tensors) {
  if (!rereads_dz<T>(tensors)) return tensors;
  return {Activation::kNone, tensors.dz, tensors.x, nullptr, nullptr, nullptr, tensors.dx};
}

}  // namespace lrn_bn
