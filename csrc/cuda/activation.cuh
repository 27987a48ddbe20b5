// The activations on a thread's pack. One kernel serves them all: it switches once a pack, the same
// way in every thread, and each lane only selects.
#pragma once

#include "core/normalizer.h"
#include "cuda/approximate.cuh"
#include "cuda/pack.cuh"

namespace lrn_bn::cuda {

template <class F>
LRN_BN_DEVICE F preactivation(F centered, const Normalizer<F>& normalizer) {
  return fma(centered, normalizer.gain, normalizer.offset);
}

template <class T, class F>
LRN_BN_DEVICE void add_side_input(F (&z)[kPackSize<T>], const Pack<T>& side_input) {
#pragma unroll
  for (int lane = 0; lane < kPackSize<T>; ++lane) z[lane] += widen(side_input[lane]);
}

// Every operand is a value in a register. Choosing between loads compiles to a branch.
template <class F>
struct LaneMath {
  using Scalar = F;
  using Value = F;

  static LRN_BN_DEVICE F constant(F value) { return value; }
  static LRN_BN_DEVICE F fma(F a, F b, F c) { return ::fma(a, b, c); }
  static LRN_BN_DEVICE F at_least(F v, F low) { return v < low ? low : v; }
  static LRN_BN_DEVICE F at_most(F v, F high) { return v > high ? high : v; }
  static LRN_BN_DEVICE F zero_where_at_most(F v, F test, F limit) { return test <= limit ? 0 : v; }

  static LRN_BN_DEVICE F where_at_most(F test, F limit, F then, F otherwise) {
    return test <= limit ? then : otherwise;
  }

  static LRN_BN_DEVICE F exp2(F x) {
    if constexpr (sizeof(F) == sizeof(float)) {
      return approximate_exp2(x);
    } else {
      return ::exp2(x);
    }
  }

  // The divisor is at least 1.
  static LRN_BN_DEVICE F divide(F a, F b) {
    if constexpr (sizeof(F) == sizeof(float)) {
      return a * approximate_reciprocal(b);
    } else {
      return a / b;
    }
  }
};

template <class F>
struct Activator {
  using Formulas = Activations<LaneMath<F>>;

  Activation activation;
  F negative_slope;

  template <int kLanes>
  LRN_BN_DEVICE void apply(F (&z)[kLanes]) const {
    apply(z, [slope = negative_slope](int) { return slope; });
  }

  template <int kLanes, class Leaks>
  LRN_BN_DEVICE void apply(F (&z)[kLanes], Leaks leak_of) const {
    with_activation(activation, [&](auto which) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        z[lane] = Formulas::value(decltype(which)::value, z[lane], leak_of(lane));
      }
    });
  }

  template <int kLanes>
  LRN_BN_DEVICE void take_back(F (&dy)[kLanes], const F (&z)[kLanes]) const {
    take_back(dy, z, [slope = negative_slope](int) { return slope; });
  }

  template <int kLanes, class Leaks>
  LRN_BN_DEVICE void take_back(F (&dy)[kLanes], const F (&z)[kLanes], Leaks leak_of) const {
    with_activation(activation, [&](auto which) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        dy[lane] = Formulas::gradient(decltype(which)::value, dy[lane], z[lane], leak_of(lane));
      }
    });
  }
};

}  // namespace lrn_bn::cuda
