// N^-beta and 1 / N for LRN, a vector at a time, to a few units in the last place.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/lrn_power_tables.h"

namespace lrn_bn::cpu {

enum class Beta { kHalf, kThreeQuarters, kOne, kAny };

template <class F>
struct Powers {
  Vec<F> power;
  Vec<F> reciprocal;
};

template <class F, Beta kBeta>
class NegativePower {
  using V = Vec<F>;
  using Int = LaneInt<F>;
  using Bits = Reg<std::make_unsigned_t<Int>>;

 public:
  explicit NegativePower(double beta) {
    // Few enough bits that its product with an exponent is exact.
    const double head = std::round(-beta * 1024) / 1024;
    exponent_ = static_cast<F>(-beta);
    exponent_head_ = static_cast<F>(head);
    exponent_tail_ = static_cast<F>(-beta - head);
    has_tables_ = kBeta == Beta::kAny && kEstimates && std::fabs(beta) <= PowerTables::kLargestBeta;
    if (has_tables_) tables_ = PowerTables(beta);
  }

  // For an N whose powers, and every intermediate, are normal numbers.
  Powers<F> operator()(V n) const {
    const V one = splat<F>(1);
    if constexpr (kBeta == Beta::kAny) {
      if constexpr (kEstimates) {
        if (LRN_BN_LIKELY(has_tables_)) return {{tables_(n.low), tables_(n.high)}, reciprocal(n)};
      }
      return {any_power(n), reciprocal(n)};
    } else if constexpr (kBeta == Beta::kOne) {
      const V inverse = reciprocal(n);
      return {inverse, inverse};
    } else if constexpr (!kEstimates) {
      const V root = one / sqrt(n);
      return {kBeta == Beta::kHalf ? root : root * sqrt(root), root * root};
    } else if constexpr (kBeta == Beta::kHalf) {
      const V estimate = rsqrt_estimate(n);
      const V root =
          corrected<(isa::kEstimateBits < 14)>(estimate, fma(-n * estimate, estimate, one), 0.5);
      return {root, root * root};
    } else {
      const V root = rsqrt_estimate(n), q = root * rsqrt_estimate(root);  // about N^-1/4
      const V q2 = q * q, q4 = q2 * q2, error = fma(-n, q4, one);
      return {corrected<true>(q2 * q, error, 0.75), fma(q4, fma(error, error, error), q4)};
    }
  }

 private:
  static constexpr bool kEstimates = sizeof(F) == 4 && isa::kEstimateBits > 0;
  static constexpr int kMantissaBits = std::numeric_limits<F>::digits - 1;
  static constexpr double kLn2 = 0.693147180559945309417;

  // estimate * (1 - error)^-a, from the binomial series.
  template <bool kSecondOrder>
  static V corrected(V estimate, V error, F a) {
    const V slope = kSecondOrder ? fma(error, splat<F>(a * (a + 1) / 2), splat(a)) : splat(a);
    return fma(estimate * error, slope, estimate);
  }

  static V rsqrt_estimate(V v) { return {isa::rsqrt_estimate(v.low), isa::rsqrt_estimate(v.high)}; }

  static V reciprocal(V n) {
    if constexpr (kEstimates) {
      const V estimate{isa::reciprocal_estimate(n.low), isa::reciprocal_estimate(n.high)};
      const V error = fma(-n, estimate, splat<F>(1));
      return fma(estimate, isa::kEstimateBits < 14 ? fma(error, error, error) : error, estimate);
    } else {
      return splat<F>(1) / n;
    }
  }

  // Sums coefficient(k) * x^k over k in [kFirst, kEnd), divided by x^kFirst.
  template <int kFirst, int kEnd, double (*coefficient)(int)>
  static V polynomial(V x) {
    constexpr F kLowest = static_cast<F>(coefficient(kFirst));
    if constexpr (kFirst + 1 == kEnd) {
      return splat(kLowest);
    } else {
      return fma(polynomial<kFirst + 1, kEnd, coefficient>(x), x, splat(kLowest));
    }
  }

  // log2((1 + s) / (1 - s)) / s in powers of s^2, and 2^x in powers of x.
  static constexpr double log2_term(int k) { return 2 / ((2 * k + 1) * kLn2); }
  static constexpr double exp2_term(int k) { return k == 0 ? 1 : exp2_term(k - 1) * kLn2 / k; }

  // With N = m * 2^e and m in [sqrt(1/2), sqrt(2)), N^-beta = 2^(-beta * e - beta * log2(m)). The
  // integer part is taken off before the small terms are added, so a large N loses no accuracy.
  V any_power(V n) const {
    constexpr int kLogTerms = sizeof(F) == 4 ? 5 : 11, kExpTerms = sizeof(F) == 4 ? 8 : 14;
    // Adding this rounds to an integer, which then sits in the sum's lowest bits.
    const V rounder = splat<F>(F{3} * (Int{1} << (kMantissaBits - 1)));
    const V one = splat<F>(1);
    const auto exponent_of = [](Reg<F> v) {
      return (Bits)((Reg<Int>)((Bits)v - (Bits)splat<F>(0.70710678).low) >> kMantissaBits);
    };
    const V m = by_register(
        [&](Reg<F> v) { return (Reg<F>)((Bits)v - (exponent_of(v) << kMantissaBits)); }, n);
    const V e =
        by_register([&](Reg<F> v) { return (Reg<F>)((Bits)rounder.low + exponent_of(v)); }, n) -
        rounder;
    const V s = (m - one) / (m + one);
    const V log2_m = s * polynomial<0, kLogTerms, log2_term>(s * s);

    const V large = e * splat(exponent_head_);
    const V small = fma(log2_m, splat(exponent_), e * splat(exponent_tail_));
    const V rounded = (large + small) + rounder;
    const V fraction = (large - (rounded - rounder)) + small;
    return by_register(
        [](Reg<F> v, Reg<F> k) { return (Reg<F>)((Bits)v + ((Bits)k << kMantissaBits)); },
        polynomial<0, kExpTerms, exp2_term>(fraction), rounded);
  }

  F exponent_, exponent_head_, exponent_tail_;
  bool has_tables_;
  PowerTables tables_;
};

}  // namespace lrn_bn::cpu
