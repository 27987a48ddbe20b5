// LRN's arithmetic for one element, and what its three kernels are given.
//
//   N = bias + alpha * window_sum(x^2)      y = x * N^-beta
//   dx = dy * N^-beta - 2 alpha beta * x * mirrored_window_sum(spread)      spread = dy * y / N
#pragma once

#include <cmath>

#include "cuda/approximate.cuh"
#include "cuda/pack.cuh"

namespace lrn_bn::cuda {

// The exponents that quick_power is accurate for.
inline bool is_moderate(double beta) { return std::fabs(beta) > 1e-30 && std::fabs(beta) <= 2; }

// Whether quick_power has pow's meaning for every input: N is never zero, subnormal or negative,
// and the power of a pixel of zeros is finite.
inline bool allows_quick_power(const LrnParameters& p) {
  return is_moderate(p.beta) && p.alpha >= 0 && p.alpha < 1e30 && p.bias > 1e-30 && p.bias < 1e30 &&
         std::pow(p.bias, -p.beta) < 1e30;
}

// Whether N can be so small that float loses its digits.
inline bool needs_double(const LrnParameters& p) { return !(p.bias > 1e-30); }

// Not inlined, as it is long and rarely needed.
static __device__ __attribute__((noinline)) double slow_power(double base, double exponent) {
  return pow(base, exponent);
}

template <class T, class F = Compute<T>>
class LrnMath {
 public:
  explicit LrnMath(const LrnParameters& p)
      : bias_(p.bias),
        alpha_(p.alpha),
        minus_two_alpha_beta_(-2 * p.alpha * p.beta),
        exponent_(-p.beta),
        float_exponent_(-p.beta),
        exponent_head_(bit_cast<float>(bit_cast<uint32_t>(float_exponent_) & ~0xffu)),
        exponent_tail_(exponent_ - exponent_head_),
        moderate_(is_moderate(p.beta)) {}

  LRN_BN_DEVICE F norm(F sum_of_squares) const { return fma(alpha_, sum_of_squares, bias_); }

  // N^-beta for a positive normal, infinite or NaN N.
  LRN_BN_DEVICE float quick_power(float norm) const {
    // This loses up to 1e-5 to the rounding of a large logarithm, which 16 bits cannot show.
    if (sizeof(T) == 2) return approximate_exp2(float_exponent_ * approximate_log2(norm));
    // With N = m * 2^e, the large part of the logarithm is e * head, which is exact.
    const uint32_t bits = bit_cast<uint32_t>(norm);
    const float e = bit_cast<float>(0x4b000000 + (bits >> 23)) - (0x1p23f + 127);
    const float m = bit_cast<float>((bits & 0x007fffff) | 0x3f800000);
    return approximate_exp2((norm < INFINITY ? e : norm) * exponent_head_) *
           approximate_exp2(fma(float_exponent_, approximate_log2(m), e * exponent_tail_));
  }

  LRN_BN_DEVICE F power(F norm) const {
    if constexpr (!std::is_same_v<T, double>) {
      const bool is_ordinary = moderate_ && norm > 0x1p-60f && norm < 0x1p60f;
      if (is_ordinary) return quick_power(static_cast<float>(norm));
    }
    return static_cast<F>(slow_power(norm, exponent_));
  }

  LRN_BN_DEVICE F dx(F dy_times_power, F x, F sum_of_spread) const {
    return fma(minus_two_alpha_beta_ * x, sum_of_spread, dy_times_power);
  }

 private:
  F bias_;
  F alpha_;
  F minus_two_alpha_beta_;
  double exponent_;
  float float_exponent_;
  float exponent_head_;  // its first 16 bits
  float exponent_tail_;
  bool moderate_;
};

// Which tensors a narrow kernel reads.
enum class LrnInputs { kX = 1, kXDy = 2, kXDyY = 3 };

// The forward pass has no dy and no y; the gradient may have no y.
template <class T, class F = Compute<T>>
struct LrnJob {
  Extent extent;
  int64_t before;
  int64_t after;
  LrnMath<T, F> math;
  const T* x;
  const T* dy;
  const T* y;
  T* output;
};

// Where channel 0 of a pixel lies.
LRN_BN_DEVICE int64_t pixel_offset(const Extent& extent, int64_t pixel) {
  return pixel / extent.inner * extent.channels * extent.inner + pixel % extent.inner;
}

}  // namespace lrn_bn::cuda
