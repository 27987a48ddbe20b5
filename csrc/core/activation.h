// Every activation's value and derivative, for both devices. The switches have no default, so an
// activation that one of them misses does not compile.
//
// The formulas are written over a device's `Math`, whose `Value` is one number or a vector of its
// `Scalar`. It supplies constant, fma, at_least, at_most, where_at_most, zero_where_at_most, exp2
// and divide. NaN passes through at_least and at_most, and is at most nothing.
#pragma once

#include "core/polynomial.h"

namespace lrn_bn {

// The values are those of the ops' `activation` argument.
enum class Activation : int32_t {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kSilu,
  kHardswish,
  kGelu,
  kGeluTanh,
};

template <Activation kActivation>
using ActivationTag = std::integral_constant<Activation, kActivation>;

// Calls visit(ActivationTag<activation>{}). Returns false for a value that names no activation.
template <class Visit>
LRN_BN_IN_KERNEL bool with_activation(Activation activation, Visit&& visit) {
  switch (activation) {
    case Activation::kNone:
      return visit(ActivationTag<Activation::kNone>{}), true;
    case Activation::kRelu:
      return visit(ActivationTag<Activation::kRelu>{}), true;
    case Activation::kRelu6:
      return visit(ActivationTag<Activation::kRelu6>{}), true;
    case Activation::kLeakyRelu:
      return visit(ActivationTag<Activation::kLeakyRelu>{}), true;
    case Activation::kSilu:
      return visit(ActivationTag<Activation::kSilu>{}), true;
    case Activation::kHardswish:
      return visit(ActivationTag<Activation::kHardswish>{}), true;
    case Activation::kGelu:
      return visit(ActivationTag<Activation::kGelu>{}), true;
    case Activation::kGeluTanh:
      return visit(ActivationTag<Activation::kGeluTanh>{}), true;
  }
  return false;
}

// Whether the derivative is 0 or 1.
LRN_BN_HOST_DEVICE constexpr bool is_mask(Activation activation) {
  return activation == Activation::kRelu || activation == Activation::kRelu6;
}

// Whether the derivative can be told from the output as well as from the input.
LRN_BN_HOST_DEVICE constexpr bool output_tells_slope(Activation activation, double negative_slope) {
  return is_mask(activation) || (activation == Activation::kLeakyRelu && negative_slope >= 0);
}

// Each has the value and the derivative of its torch.nn.functional namesake, at its kinks too.
template <class Math>
class Activations {
  using V = typename Math::Value;
  using F = typename Math::Scalar;

 public:
  static LRN_BN_IN_KERNEL V value(Activation activation, V z, V negative_slope) {
    switch (activation) {
      case Activation::kNone:
        break;
      case Activation::kRelu:
        return Math::at_least(z, 0);
      case Activation::kRelu6:
        return clamp(z, 0, 6);
      case Activation::kLeakyRelu:
        return Math::where_at_most(z, 0, z * negative_slope, z);
      case Activation::kSilu:
        return Math::divide(z, one_plus_exp2(z * number(-kLog2E)));
      case Activation::kHardswish:
        return z * (clamp(z + number(3), 0, 6) * number(1.0 / 6));
      case Activation::kGelu:
        return z * normal(z).cumulative;
      case Activation::kGeluTanh:
        return Math::divide(z, one_plus_exp2(tanh_exponent(z)));
    }
    return z;
  }

  // `dy` times the derivative at `z`. Where that is flat, even an infinite `dy` gives 0.
  static LRN_BN_IN_KERNEL V gradient(Activation activation, V dy, V z, V negative_slope) {
    switch (activation) {
      case Activation::kNone:
        break;
      case Activation::kRelu:
        return Math::zero_where_at_most(dy, z, 0);
      case Activation::kRelu6:
        return Math::zero_where_at_most(Math::zero_where_at_most(dy, z, 0), -z, -6);
      case Activation::kLeakyRelu:
        return Math::where_at_most(z, 0, dy * negative_slope, dy);
      case Activation::kSilu:
        return dy * gated_slope(z * number(-kLog2E), z);
      case Activation::kHardswish: {
        const V between = dy * Math::fma(z, number(1.0 / 3), number(0.5));
        return Math::zero_where_at_most(Math::where_at_most(-z, -3, dy, between), z, -3);
      }
      case Activation::kGelu: {
        const Normal at_z = normal(z);
        return dy * Math::fma(z * number(kPeakDensity), at_z.bell, at_z.cumulative);
      }
      case Activation::kGeluTanh: {
        const V near = clamp(z, -kFar, kFar);  // or the cube overflows, and meets a 0
        const V steepness = Math::fma(near * near, number(3 * kTanhCubic), number(kTanhLinear));
        return dy * gated_slope(tanh_exponent(near), near * steepness);
      }
    }
    return dy;
  }

  // `dy` times the derivative of a leaky ReLU by its slope.
  static LRN_BN_IN_KERNEL V slope_gradient(V dy, V z) {
    return Math::zero_where_at_most(dy * z, -z, 0);
  }

 private:
  static constexpr double kLog2E = 1.44269504088896340736;
  static constexpr double kPeakDensity = 0.39894228040143267794;
  // GELU's tanh form is z * sigmoid(kTanhLinear * z + kTanhCubic * z^3).
  static constexpr double kTanhLinear = 4 * kPeakDensity;
  static constexpr double kTanhCubic = 0.044715 * kTanhLinear;
  static constexpr F kFar = 40;  // beyond it, both GELUs are exactly 0 or z

  struct Normal {
    V cumulative;
    V bell;  // exp(-z^2 / 2)
  };

  static LRN_BN_IN_KERNEL V number(double value) { return Math::constant(static_cast<F>(value)); }

  static LRN_BN_IN_KERNEL V clamp(V z, F low, F high) {
    return Math::at_most(Math::at_least(z, low), high);
  }

  static LRN_BN_IN_KERNEL V one_plus_exp2(V exponent) { return number(1) + Math::exp2(exponent); }

  static LRN_BN_IN_KERNEL V tanh_exponent(V z) {
    return z * Math::fma(z * z, number(-kLog2E * kTanhCubic), number(-kLog2E * kTanhLinear));
  }

  // The derivative of z * sigmoid(u), from -u / ln 2 and z * du/dz.
  static LRN_BN_IN_KERNEL V gated_slope(V exponent, V stretch) {
    const V gate = Math::divide(number(1), one_plus_exp2(exponent));
    return gate * Math::fma(stretch, number(1) - gate, number(1));
  }

  // The tail beyond a is bell / (4 + a) times a polynomial in (4 - a) / (4 + a): a Chebyshev fit
  // that is good to the last place of F for as long as the bell is a normal number.
  static LRN_BN_IN_KERNEL Normal normal(V z) {
    const V a = Math::at_most(Math::where_at_most(z, 0, -z, z), kFar);
    const V inverse = Math::divide(number(1), a + number(4));
    const V u = Math::fma(inverse, number(8), number(-1));
    V fit;
    if constexpr (sizeof(F) == 4) {
      fit = horner<Math>(u, 4.60823395e-4, -1.66145874e-3, -3.65671856e-3, 7.60328140e-3,
                         6.04264654e-2, 0.186509560, 0.387135696, 0.607897177, 0.755285149);
    } else {
      fit = horner<Math>(u, -2.278026965531962e-09, 1.1983564190921383e-08, -7.187015051714349e-09,
                         -7.607875378111299e-08, 1.4365477694949202e-07, 2.66154739181171e-07,
                         -1.0112861720111006e-06, -6.282109437325189e-07, 5.914695917320639e-06,
                         7.16793518604464e-07, -3.51428727500361e-05, -1.9084572185060307e-06,
                         0.00023109456149721753, 0.00013334436835546346, -0.001630818411350573,
                         -0.0034796923746935994, 0.0075401889635721515, 0.060396574891379284,
                         0.1865218579597566, 0.3871374007422046, 0.6078966419718912,
                         0.7552851304157515);
    }
    const V bell = Math::exp2(a * a * number(-kLog2E / 2));
    const V tail = bell * (inverse * fit);
    return {Math::where_at_most(z, 0, tail, number(1) - tail), bell};
  }
};

}  // namespace lrn_bn
