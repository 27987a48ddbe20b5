// The same operations with no intrinsics. Compilers turn these fixed-length loops into SSE2 or
// NEON.
#pragma once

#include <cmath>

#include "core/convert.h"
#include "cpu/simd/types.h"

namespace lrn_bn::cpu::isa {

template <class R>
constexpr int kLanesOf = sizeof(R) / sizeof(R{}[0]);

constexpr int kEstimateBits = 0;  // none of the next three: callers do without
RegF rsqrt_estimate(RegF v);
RegF reciprocal_estimate(RegF v);
RegF look_up(RegF table, Reg<uint32_t> index);

template <class R>
LRN_BN_INLINE R fma(R a, R b, R c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  R result;
  for (int i = 0; i < kLanesOf<R>; ++i) result[i] = std::fma(a[i], b[i], c[i]);
  return result;
#else
  return a * b + c;
#endif
}

template <class R>
LRN_BN_INLINE R sqrt(R v) {
  R result;
  for (int i = 0; i < kLanesOf<R>; ++i) result[i] = std::sqrt(v[i]);
  return result;
}

template <class R>
LRN_BN_INLINE R at_least(R v, R low) {
  return low > v ? low : v;
}
template <class R>
LRN_BN_INLINE R at_most(R v, R high) {
  return high < v ? high : v;
}

template <class R>
LRN_BN_INLINE R zero_where_at_most(R v, R test, R limit) {
  return test <= limit ? R{} : v;
}

// Of the result of a comparison.
template <class Mask>
LRN_BN_INLINE bool all(Mask mask) {
  const auto halves = (Reg<int64_t>)mask;
  return (halves[0] & halves[1]) == -1;
}

template <class F>
LRN_BN_INLINE bool all_within(Vec<F> v, Reg<F> low, Reg<F> high) {
  return all((v.low >= low) & (v.high >= low) & (v.low <= high) & (v.high <= high));
}

// Out of line: these run once a row, and would otherwise be most of the library's code.
template <class T>
__attribute__((noinline)) auto load_first(const T* p, int count) {
  std::conditional_t<sizeof(T) == 2, Halves, Vec<Compute<T>>> v{};
  memcpy(&v, p, count * sizeof(T));
  return v;
}
template <class T, class V>
__attribute__((noinline)) void store_first(T* p, V v, int count) {
  memcpy(p, &v, count * sizeof(T));
}

typedef uint32_t Dwords __attribute__((vector_size(2 * kRegisterBytes)));

#ifdef __aarch64__
typedef float Floats __attribute__((vector_size(2 * kRegisterBytes)));

LRN_BN_INLINE Vec<float> widen(Halves halves, Float16) {
  const Floats floats = __builtin_convertvector((Reg<__fp16>)halves, Floats);
  return bit_cast<Vec<float>>(floats);
}
LRN_BN_INLINE Halves narrow(Vec<float> v, Float16) {
  Floats floats;
  memcpy(&floats, &v, sizeof(v));
  return (Halves) __builtin_convertvector(floats, Reg<__fp16>);
}
#else
__attribute__((noinline)) inline Vec<float> widen(Halves halves, Float16) {
  float floats[kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) floats[i] = to_float(Float16{halves[i]});
  return bit_cast<Vec<float>>(floats);
}
__attribute__((noinline)) inline Halves narrow(Vec<float> v, Float16) {
  float floats[kLanes<float>];
  memcpy(floats, &v, sizeof(v));
  Halves halves;
  for (int i = 0; i < kLanes<float>; ++i) halves[i] = to_float16(floats[i]).bits;
  return halves;
}
#endif

LRN_BN_INLINE Vec<float> widen(Halves halves, BFloat16) {
  const Dwords bits = __builtin_convertvector(halves, Dwords) << 16;
  return bit_cast<Vec<float>>(bits);
}
LRN_BN_INLINE Halves narrow(Vec<float> v, BFloat16) {
  const Reg<uint32_t> rounded[] = {bfloat16_bits(v.low), bfloat16_bits(v.high)};
  Dwords bits;
  memcpy(&bits, rounded, sizeof(bits));
  return __builtin_convertvector(bits, Halves);
}

LRN_BN_INLINE Vec<float> load_widened(const BFloat16* p) {
  Halves halves;
  memcpy(&halves, p, sizeof(halves));
  return widen(halves, BFloat16{});
}

}  // namespace lrn_bn::cpu::isa
