// Layer and RMS norm's once-a-pixel arithmetic, shared by every device. F is the compute type.
//
// With n the normalised values of a pixel, s the inverse of its divisor, and g = dz * scale:
//   n  = (x * unit - shift) * gain + bias
//   dx = (g - mean(g) - n * mean(g n)) * s
// RMS norm has no mean(g), and no mean(g n) either where its clamp holds.
//
// The shift is the mean as a first sum gives it, and the bias takes off what that has missed. So a
// large offset costs no digits, and a constant pixel is exact. The unit is 1, unless the squares
// have left F's range: then the sums are taken again, of the values times a power of two.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/args.h"

namespace lrn_bn {

template <class F>
class PixelFormula {
  static constexpr bool kIsFloat = sizeof(F) == sizeof(float);
  static constexpr F kLeast = kIsFloat ? 0x1p-100 : 0x1p-900, kMost = kIsFloat ? FLT_MAX : DBL_MAX;
  static constexpr F kShrink = kIsFloat ? 0x1p-80 : 0x1p-600, kGrow = 1 / kLeast;

 public:
  explicit PixelFormula(const PixelNorm& norm)
      : centers(norm.divisor == PixelDivisor::kDeviation),
        share(static_cast<F>(1.0 / norm.extent.channels)),
        clamps_(norm.divisor == PixelDivisor::kClampedRms),
        epsilon_(rounded(norm.epsilon)),
        shrunk_epsilon_(rounded(norm.epsilon * kShrink * kShrink)),
        grown_epsilon_(rounded(norm.epsilon * kGrow * kGrow)) {}

  // V is F, or a vector of the compiler's, with a pixel in each lane.
  template <class V>
  struct Terms {
    V gain;
    V bias;
    V tilt_share;   // of sum(g n)
    V better_unit;  // 1 if these will do
  };

  // From the sums of x * unit - shift and of its square.
  template <class V, class SquareRoot>
  LRN_BN_IN_KERNEL Terms<V> terms(V shift, V sum, V squares, V unit, SquareRoot root) const {
    const V epsilon = unit == 1 ? epsilon_ : unit < 1 ? shrunk_epsilon_ : grown_epsilon_;
    const V rest = sum * share, spread = squares * share - rest * rest;
    const auto is_clamped = clamps_ & (spread < epsilon);
    const V padded = is_clamped ? epsilon : spread + (clamps_ ? V{} : epsilon);
    const V gain = 1 / root(padded);
    // A pixel of large values whose squares are that small is constant.
    const auto grows = (padded < kLeast) & (-1 < shift) & (shift < 1);
    return {gain, -rest * gain, is_clamped ? V{} : share,
            grows             ? kGrow
            : padded <= kMost ? F{1}
                              : kShrink};
  }

  bool centers;
  F share;  // of one channel in a mean

 private:
  // What is positive stays so.
  static F rounded(double epsilon) {
    return kIsFloat && epsilon > 0 && epsilon < FLT_MIN ? FLT_MIN : static_cast<F>(epsilon);
  }

  bool clamps_;
  F epsilon_, shrunk_epsilon_, grown_epsilon_;
};

}  // namespace lrn_bn
