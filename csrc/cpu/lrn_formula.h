// LRN's arithmetic on one vector, given the window sums.
#pragma once

#include <atomic>

#include "core/args.h"
#include "cpu/lrn_power.h"

namespace lrn_bn::cpu {

// The values of N for which N^-beta, its quotient by N and their intermediates are normal numbers.
template <class F>
struct OrdinaryNorms {
  explicit OrdinaryNorms(double beta) {
    const double largest_exponent = std::numeric_limits<F>::max_exponent - 8;
    const double bound = std::exp2(largest_exponent / (std::fabs(beta) + 1));
    high = std::fabs(beta) < 64 ? static_cast<F>(bound) : 0;
    low = static_cast<F>(1 / bound);
  }

  F low, high;
};

template <class F, Beta kBeta>
class LrnFormula {
  using V = Vec<F>;
  static constexpr F kInfinity = std::numeric_limits<F>::infinity();

 public:
  // Sets `met_extreme` at an N that is neither ordinary nor truly 0, infinite or NaN.
  LrnFormula(const LrnParameters& p, std::atomic<bool>* met_extreme)
      : negative_power_(p.beta),
        ordinary_(p.beta),
        bias_(static_cast<F>(p.bias)),
        alpha_(static_cast<F>(p.alpha)),
        spread_factor_(static_cast<F>(-2 * p.alpha * p.beta)),
        power_of_zero_(static_cast<F>(std::pow(0.0, -p.beta))),
        power_of_infinity_(static_cast<F>(std::pow(double{kInfinity}, -p.beta))),
        power_of_nan_(static_cast<F>(std::pow(double{NAN}, -p.beta))),
        met_extreme_(met_extreme) {}

  // `x` is the value that each window is centred on. Unused lanes get N = 1.
  template <class Lanes>
  Powers<F> powers(V sum_of_squares, V x, Lanes lanes) const {
    V n = keep<F>(fma(sum_of_squares, splat(alpha_), splat(bias_)), lanes, 1);
    Powers<F> result = negative_power_(n);
    if (LRN_BN_UNLIKELY(!isa::all_within(n, splat(ordinary_.low).low, splat(ordinary_.high).low))) {
      mend(n.low, x.low, result.power.low, result.reciprocal.low);
      mend(n.high, x.high, result.power.high, result.reciprocal.high);
    }
    return result;
  }

  // dx, from dy * N^-beta and the sum of dy * y / N over the mirrored window.
  V input_gradient(V direct, V x, V spread) const {
    return fma(x * splat(spread_factor_), spread, direct);
  }

 private:
  // Zeros and NaNs are common in real data, so they stay in vectors. A square that underflowed or
  // overflowed shows at the window that is centred on it.
  LRN_BN_INLINE void mend(Reg<F> n, Reg<F> x, Reg<F>& power, Reg<F>& reciprocal) const {
    const auto ordinary = (n >= ordinary_.low) & (n <= ordinary_.high);
    const auto zero = n == 0, infinite = n == kInfinity;
    const auto overflows = (x * x > ordinary_.high) & (x - x == 0);
    if (!isa::all(ordinary | (n != n) | (zero & (x == 0)) | (infinite & ~overflows))) {
      met_extreme_->store(true, std::memory_order_relaxed);
    }
    const Reg<F> special = zero       ? splat(power_of_zero_).low
                           : infinite ? splat(power_of_infinity_).low
                                      : splat(power_of_nan_).low;
    power = ordinary ? power : special;
    reciprocal = ordinary ? reciprocal : 1 / n;
  }

  NegativePower<F, kBeta> negative_power_;
  OrdinaryNorms<F> ordinary_;
  F bias_, alpha_, spread_factor_, power_of_zero_, power_of_infinity_, power_of_nan_;
  std::atomic<bool>* met_extreme_;
};

// Calls visit(T{}, formula) with the element type and the cheapest formula for this beta. Returns
// whether the formula met an extreme N.
template <class Visit>
bool with_formula(DType dtype, const LrnParameters& p, Visit visit) {
  std::atomic<bool> met{false};
  with_float_type(dtype, [&](auto element) {
    using F = Compute<decltype(element)>;
    if (p.beta == 0.5) return visit(element, LrnFormula<F, Beta::kHalf>(p, &met));
    if (p.beta == 0.75) return visit(element, LrnFormula<F, Beta::kThreeQuarters>(p, &met));
    if (p.beta == 1) return visit(element, LrnFormula<F, Beta::kOne>(p, &met));
    visit(element, LrnFormula<F, Beta::kAny>(p, &met));
  });
  return met;
}

}  // namespace lrn_bn::cpu
