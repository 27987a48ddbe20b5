// The vector types, at this library's register width.
#pragma once

#include "core/types.h"

#define LRN_BN_INLINE inline __attribute__((always_inline))
// For a function that holds a hot loop: whatever it calls is inlined into it, and it into nothing.
#define LRN_BN_HOT_LOOP __attribute__((flatten, noinline))
#define LRN_BN_LIKELY(condition) __builtin_expect(condition, 1)
#define LRN_BN_UNLIKELY(condition) __builtin_expect(condition, 0)

namespace lrn_bn::cpu {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

template <class T>
struct RegisterOf {
  typedef T Type __attribute__((vector_size(kRegisterBytes)));
};

template <class T>
using Reg = typename RegisterOf<T>::Type;
using RegF = Reg<float>;
using RegD = Reg<double>;
using Halves = Reg<uint16_t>;

template <class T>
constexpr int kRegisterLanes = kRegisterBytes / sizeof(T);

// Two registers wide: their instructions interleave, which hides the latency of LRN's long
// dependency chains, and one register of 16-bit elements fills both.
template <class F>
struct Vec {
  Reg<F> low;
  Reg<F> high;
};

template <class F>
constexpr int64_t kLanes = 2 * kRegisterLanes<F>;

// Rounds to nearest even, into each lane's low word. Arithmetic leaves NaNs quiet, so cutting one
// short keeps it a NaN.
LRN_BN_INLINE Reg<uint32_t> bfloat16_bits(RegF v) {
  const auto bits = (Reg<uint32_t>)v;
  return (bits + ((0x7fff + ((bits >> 16) & 1)) & (Reg<uint32_t>)(v == v))) >> 16;
}

}  // namespace lrn_bn::cpu
