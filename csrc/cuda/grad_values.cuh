// What the backward passes of every norm read of a pack.
#pragma once

#include "cuda/activation.cuh"
#include "cuda/reduce.cuh"

namespace lrn_bn::cuda {

// What a backward pass reads beside dy and x.
enum class Third { kNothing, kSideInput, kOutput };

inline Third third_of(const GradTensors& tensors) {
  return tensors.y ? Third::kOutput : tensors.side_input ? Third::kSideInput : Third::kNothing;
}

// A pack's values in a backward pass. For an activation that is a mask, y may stand for z.
template <class T, class F = Compute<T>>
struct GradValues {
  F centered[kPackSize<T>], z[kPackSize<T>], dz[kPackSize<T>];

  // dz has yet to be taken back through the activation.
  template <class Normalizers>
  LRN_BN_DEVICE GradValues(const Pack<T> (&packs)[3], Third third, Normalizers normalizer_of) {
    const auto& [dy, x, other] = packs;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const Normalizer<F> normalizer = normalizer_of(lane);
      centered[lane] = lane_of_x(x, lane) - normalizer.mean;
      z[lane] = preactivation(centered[lane], normalizer);
      dz[lane] = widen(dy[lane]);
    }
    if (third == Third::kSideInput) add_side_input(z, other);
    if (third != Third::kOutput) return;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) z[lane] = widen(other[lane]);
  }

  // It spoils the lanes that are not the spot's.
  LRN_BN_DEVICE void add_to(SumPair<F> (&sums)[kPackSize<T>], const Spot& spot) {
    zero_outside<T>(spot, dz);
    zero_outside<T>(spot, centered);
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      sums[lane].first += dz[lane];
      sums[lane].second = fma(dz[lane], centered[lane], sums[lane].second);
    }
  }
};

}  // namespace lrn_bn::cuda
