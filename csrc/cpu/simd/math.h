// The vector operations, as the `Math` that the formulas in core/ are written over.
#pragma once

#include <limits>

#include "core/polynomial.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

template <class F>
struct VectorMath {
  using Scalar = F;
  using Value = Vec<F>;
  using V = Value;

  static LRN_BN_INLINE V constant(F value) { return splat(value); }
  static LRN_BN_INLINE V fma(V a, V b, V c) { return cpu::fma(a, b, c); }
  static LRN_BN_INLINE V divide(V a, V b) { return a / b; }
  static LRN_BN_INLINE V at_least(V v, F low) { return cpu::at_least(v, low); }
  static LRN_BN_INLINE V at_most(V v, F high) { return cpu::at_most(v, high); }

  static LRN_BN_INLINE V zero_where_at_most(V v, V test, F limit) {
    return cpu::zero_where_at_most(v, test, limit);
  }

  static LRN_BN_INLINE V where_at_most(V test, F limit, V then, V otherwise) {
    return {test.low <= limit ? then.low : otherwise.low,
            test.high <= limit ? then.high : otherwise.high};
  }

  // Exactly 0 below the normal numbers, and infinite above them.
  static LRN_BN_INLINE V exp2(V x) {
#ifdef __AVX512F__
    if constexpr (std::is_same_v<F, float>) {
      const V fraction{isa::fraction(x.low), isa::fraction(x.high)}, whole = x - fraction;
      const V near = exp2_near_zero<VectorMath>(fraction), lowest = splat<F>(-127);
      return {isa::times_power_of_two(near.low, whole.low, lowest.low),
              isa::times_power_of_two(near.high, whole.high, lowest.high)};
    }
#endif
    using Bits = Reg<std::make_unsigned_t<LaneInt<F>>>;
    constexpr int kMantissaBits = std::numeric_limits<F>::digits - 1;
    constexpr int kBias = std::numeric_limits<F>::max_exponent - 1;
    // Adding this rounds to an integer, and leaves its biased exponent in the sum's lowest bits.
    const V rounder = splat<F>(F{3} * (LaneInt<F>{1} << (kMantissaBits - 1)) + kBias);
    x = at_most(at_least(x, -kBias), kBias + 1);
    const V rounded = x + rounder;
    const V power{(Reg<F>)((Bits)rounded.low << kMantissaBits),
                  (Reg<F>)((Bits)rounded.high << kMantissaBits)};
    return exp2_near_zero<VectorMath>(x - (rounded - rounder)) * power;
  }
};

}  // namespace lrn_bn::cpu
