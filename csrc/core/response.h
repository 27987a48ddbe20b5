// GRN's once-a-channel arithmetic, shared by every device.
//
// With g a channel's L2 norm, m = mean(g) + epsilon, r = g / m, and p = sum(dy x) over the channel:
//   y  = x * gain + offset        gain = 1 + scale * r
//   dx = dy * gain + x * h / g    h = (scale * p - mean(scale p r)) / m
// As for torch's norm, the last term is 0 where g is.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/types.h"

namespace lrn_bn {

// Of one sample.
struct Response {
  double inverse_mean;  // 1 / m

  LRN_BN_HOST_DEVICE double ratio(double length) const { return length * inverse_mean; }

  LRN_BN_HOST_DEVICE double gain(double scale, double length) const {
    return 1 + scale * ratio(length);
  }

  // h, from the mean of scale * p * r.
  LRN_BN_HOST_DEVICE double length_gradient(double scale, double p, double mean) const {
    return (scale * p - mean) * inverse_mean;
  }
};

// Outside these, a sum of squares that was taken in float is taken again.
constexpr double kLeastSquares = 0x1p-90, kMostSquares = FLT_MAX;

// Whether a sum of dy * x that was taken in float will do. A 0 may come of underflow.
LRN_BN_HOST_DEVICE bool products_fit(double p) {
  return (std::fabs(p) >= kLeastSquares) & (std::fabs(p) <= kMostSquares);
}

}  // namespace lrn_bn
