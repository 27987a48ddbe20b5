// Polynomials over a device's `Math`; see activation.h.
#pragma once

#include "core/types.h"

namespace lrn_bn {

// The coefficients run from the highest power down.
template <class Math, class V, class... Rest>
LRN_BN_IN_KERNEL V horner(V x, double highest, Rest... rest) {
  using F = typename Math::Scalar;
  V sum = Math::constant(static_cast<F>(highest));
  ((sum = Math::fma(sum, x, Math::constant(static_cast<F>(rest)))), ...);
  return sum;
}

// 2^x for |x| <= 1/2, from Chebyshev fits: good to 2e-7 in float, and to the last place in double.
template <class Math, class V>
LRN_BN_IN_KERNEL V exp2_near_zero(V x) {
  if constexpr (sizeof(typename Math::Scalar) == 4) {
    return horner<Math>(x, 1.33813025e-3, 9.66636852e-3, 5.55038101e-2, 0.240223490, 0.693147181,
                        1.0);
  } else {
    return horner<Math>(x, 4.4549605981865186e-10, 7.072585949269223e-09, 1.0178062445845774e-07,
                        1.321544258792169e-06, 1.525273382983612e-05, 0.0001540353044173605,
                        0.0013333558146416936, 0.009618129107606888, 0.0555041086648216,
                        0.24022650695910097, 0.6931471805599453, 1.0);
  }
}

}  // namespace lrn_bn
