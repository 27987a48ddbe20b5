// N^-beta for a small beta in float, from tables that each fit in a register.
//
// N is rounded to a few bits, and its power is the product of an entry for the mantissa and one for
// each digit of the exponent. A short series makes up for the rounding.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

class PowerTables {
  using Bits = Reg<uint32_t>;

 public:
  // Beyond this the series is too short, and an entry may overflow where the power does not.
  static constexpr double kLargestBeta = 1.5;

  PowerTables() = default;
  explicit PowerTables(double beta) {
    for (int i = 0; i < kEntries; ++i) {
      inverses_[i] = static_cast<float>(kEntries) / (kEntries + i);
      of_mantissa_[i] = static_cast<float>(std::pow(double{inverses_[i]}, beta));
      for (int digit = 0; digit < kDigits; ++digit) {
        const int exponent = (i << (digit * kIndexBits)) - (digit + 1 == kDigits ? 128 : 0);
        of_exponent_[digit][i] = static_cast<float>(std::exp2(std::min(-beta * exponent, 127.0)));
      }
    }
    double binomial = 1;
    for (int k = 0; k < kTerms; ++k) series_[k] = binomial *= (-beta - k) / (k + 1);
  }

  LRN_BN_INLINE RegF operator()(RegF n) const {
    constexpr uint32_t kOne = 127 << 23, kHalfStep = 1 << (22 - kIndexBits);
    // With the exponent's bias at 128, every entry for an N near 1 is exactly 1.
    const Bits rounded = (Bits)n + (kHalfStep + (1 << 23));
    RegF power = isa::look_up(of_mantissa_, rounded >> (23 - kIndexBits));
#pragma GCC unroll 3
    for (int digit = 0; digit < kDigits; ++digit) {
      power *= isa::look_up(of_exponent_[digit], rounded >> (23 + digit * kIndexBits));
    }
    const auto mantissa = (RegF)((rounded & ((1 << 23) - 1)) + (kOne - kHalfStep));
    const RegF inverse = isa::look_up(inverses_, rounded >> (23 - kIndexBits));
    const RegF rest = isa::fma(mantissa, inverse, splat(-1.0f).low);
    RegF sum = splat(series_[kTerms - 1]).low;
#pragma GCC unroll 5
    for (int k = kTerms - 2; k >= 0; --k) sum = isa::fma(sum, rest, splat(series_[k]).low);
    return isa::fma(power, sum * rest, power);
  }

 private:
  static constexpr int kEntries = kRegisterLanes<float>, kIndexBits = __builtin_ctz(kEntries);
  static constexpr int kDigits = ceil_div(8, kIndexBits), kTerms = kEntries == 16 ? 4 : 6;

  RegF inverses_{}, of_mantissa_{}, of_exponent_[kDigits]{};
  float series_[kTerms]{};
};

}  // namespace lrn_bn::cpu
