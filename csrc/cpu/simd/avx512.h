// The operations that vector extensions cannot express well, for AVX-512 F, BW, DQ and VL. The
// all-ones masks keep GCC from warning about the unmasked intrinsics' undefined operand.
#pragma once

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace lrn_bn::cpu::isa {

constexpr int kEstimateBits = 14;
LRN_BN_INLINE RegF rsqrt_estimate(RegF v) { return _mm512_maskz_rsqrt14_ps(0xffff, v); }
LRN_BN_INLINE RegF reciprocal_estimate(RegF v) { return _mm512_maskz_rcp14_ps(0xffff, v); }

// By the lowest bits of each index.
LRN_BN_INLINE RegF look_up(RegF table, Reg<uint32_t> index) {
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, table);
}

// x less its nearest integer; 0 for an infinity.
LRN_BN_INLINE RegF fraction(RegF x) { return _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_NO_EXC); }
// v * 2^exponent, for a whole exponent; exactly 0 where that is at most `lowest`.
LRN_BN_INLINE RegF times_power_of_two(RegF v, RegF exponent, RegF lowest) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, lowest, _CMP_NLE_UQ), v, exponent);
}

LRN_BN_INLINE RegF fma(RegF a, RegF b, RegF c) { return _mm512_fmadd_ps(a, b, c); }
LRN_BN_INLINE RegD fma(RegD a, RegD b, RegD c) { return _mm512_fmadd_pd(a, b, c); }
LRN_BN_INLINE RegF sqrt(RegF v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
LRN_BN_INLINE RegD sqrt(RegD v) { return _mm512_maskz_sqrt_pd(0xff, v); }
LRN_BN_INLINE RegF at_least(RegF v, RegF low) { return _mm512_maskz_max_ps(0xffff, low, v); }
LRN_BN_INLINE RegD at_least(RegD v, RegD low) { return _mm512_maskz_max_pd(0xff, low, v); }
LRN_BN_INLINE RegF at_most(RegF v, RegF high) { return _mm512_maskz_min_ps(0xffff, high, v); }
LRN_BN_INLINE RegD at_most(RegD v, RegD high) { return _mm512_maskz_min_pd(0xff, high, v); }

LRN_BN_INLINE RegF zero_where_at_most(RegF v, RegF test, RegF limit) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(test, limit, _CMP_NLE_UQ), v);
}
LRN_BN_INLINE RegD zero_where_at_most(RegD v, RegD test, RegD limit) {
  return _mm512_maskz_mov_pd(_mm512_cmp_pd_mask(test, limit, _CMP_NLE_UQ), v);
}

// Of the result of a comparison.
template <class Mask>
LRN_BN_INLINE bool all(Mask mask) {
  return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
}

LRN_BN_INLINE bool all_within(Vec<float> v, RegF low, RegF high) {
  __mmask16 within = _mm512_cmp_ps_mask(v.low, low, _CMP_GE_OQ);
  within = _mm512_mask_cmp_ps_mask(within, v.high, low, _CMP_GE_OQ);
  return _mm512_mask_cmp_ps_mask(within, at_least(v.low, v.high), high, _CMP_LE_OQ) == 0xffff;
}
LRN_BN_INLINE bool all_within(Vec<double> v, RegD low, RegD high) {
  __mmask8 within = _mm512_cmp_pd_mask(v.low, low, _CMP_GE_OQ);
  within = _mm512_mask_cmp_pd_mask(within, v.high, low, _CMP_GE_OQ);
  return _mm512_mask_cmp_pd_mask(within, at_least(v.low, v.high), high, _CMP_LE_OQ) == 0xff;
}

LRN_BN_INLINE uint32_t first_bits(int count) { return (1u << count) - 1; }

LRN_BN_INLINE Vec<float> load_first(const float* p, int count) {
  return {_mm512_maskz_loadu_ps(first_bits(count), p),
          _mm512_maskz_loadu_ps(first_bits(count) >> 16, p + 16)};
}
LRN_BN_INLINE Vec<double> load_first(const double* p, int count) {
  return {_mm512_maskz_loadu_pd(first_bits(count), p),
          _mm512_maskz_loadu_pd(first_bits(count) >> 8, p + 8)};
}
LRN_BN_INLINE Halves load_first(const uint16_t* p, int count) {
  return (Halves)_mm512_maskz_loadu_epi16(first_bits(count), p);
}
LRN_BN_INLINE void store_first(float* p, Vec<float> v, int count) {
  _mm512_mask_storeu_ps(p, first_bits(count), v.low);
  _mm512_mask_storeu_ps(p + 16, first_bits(count) >> 16, v.high);
}
LRN_BN_INLINE void store_first(double* p, Vec<double> v, int count) {
  _mm512_mask_storeu_pd(p, first_bits(count), v.low);
  _mm512_mask_storeu_pd(p + 8, first_bits(count) >> 8, v.high);
}
LRN_BN_INLINE void store_first(uint16_t* p, Halves halves, int count) {
  _mm512_mask_storeu_epi16(p, first_bits(count), (__m512i)halves);
}

LRN_BN_INLINE Vec<float> widen(Halves halves, Float16) {
  return {_mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)halves, 0)),
          _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)halves, 1))};
}
LRN_BN_INLINE Halves narrow(Vec<float> v, Float16) {
  const __m256i low = _mm512_maskz_cvtps_ph(0xffff, v.low, _MM_FROUND_TO_NEAREST_INT);
  const __m256i high = _mm512_maskz_cvtps_ph(0xffff, v.high, _MM_FROUND_TO_NEAREST_INT);
  return (Halves)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1);
}

LRN_BN_INLINE Vec<float> widen(Halves halves, BFloat16) {
  const Halves twice{0, 0, 1, 1, 2,  2,  3,  3,  4,  4,  5,  5,  6,  6,  7,  7,
                     8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15};
  const auto to_high_words = [&](Halves which) {
    return (RegF)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)which, (__m512i)halves);
  };
  return {to_high_words(twice), to_high_words(twice + 16)};
}

// Rounds all 32 values at once, as high and low words. AVX512-BF16 has an instruction for the whole
// conversion, but it flushes subnormals, and looking for those costs more than it saves.
LRN_BN_INLINE Halves narrow(Vec<float> v, BFloat16) {
  const Halves evens{0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                     32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
  const __m512i low = _mm512_permutex2var_epi16((__m512i)v.low, (__m512i)evens, (__m512i)v.high);
  const __m512i high =
      _mm512_permutex2var_epi16((__m512i)v.low, (__m512i)(evens + 1), (__m512i)v.high);
  const __m512i one = _mm512_set1_epi16(1);
  // A carry must not run over a NaN's payload: 0xffff is left out, and 0x7fff saturates.
  const __mmask32 may_carry = _mm512_cmpneq_epi16_mask(high, _mm512_set1_epi16(-1));
  const __mmask32 carries =
      _mm512_mask_cmpgt_epu16_mask(may_carry, low | (high & one), _mm512_set1_epi16(INT16_MIN));
  return (Halves)_mm512_mask_adds_epi16(high, carries, high, one);
}

LRN_BN_INLINE Vec<float> load_widened(const BFloat16* p) {
  Halves halves;
  memcpy(&halves, p, sizeof(halves));
  return widen(halves, BFloat16{});
}

}  // namespace lrn_bn::cpu::isa
