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

// Word shuffles across 128-bit lanes are slow, so these move quadwords, then words within lanes.
LRN_BN_INLINE Vec<float> widen(Halves halves, BFloat16) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), zero = _mm512_setzero_si512();
  const __m512i dealt = _mm512_maskz_permutexvar_epi64(0xff, order, (__m512i)halves);
  return {(RegF)_mm512_unpacklo_epi16(zero, dealt), (RegF)_mm512_unpackhi_epi16(zero, dealt)};
}

// Adds half a unit, except to a tie that is already even and to a NaN. AVX512-BF16 has an
// instruction for the whole conversion, but it flushes subnormals.
LRN_BN_INLINE __m512i round_to_high_words(RegF v) {
  const __m512i bits = (__m512i)v;
  const __mmask16 rounds = _mm512_mask_test_epi32_mask(_mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), bits,
                                                       _mm512_set1_epi32(0x17fff));
  return _mm512_mask_add_epi32(bits, rounds, bits, _mm512_set1_epi32(0x8000));
}
LRN_BN_INLINE Halves narrow(Vec<float> v, BFloat16) {
  const __m512i high_words = _mm512_set1_epi64(0x0f0e0b0a07060302);
  __m512i packed = _mm512_shuffle_epi8(round_to_high_words(v.low), high_words);
  packed =
      _mm512_mask_shuffle_epi8(packed, 0xff00ff00ff00ff00, round_to_high_words(v.high), high_words);
  return (Halves)_mm512_maskz_permutexvar_epi64(0xff, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                                packed);
}

LRN_BN_INLINE Vec<float> load_widened(const BFloat16* p) {
  Halves halves;
  memcpy(&halves, p, sizeof(halves));
  return widen(halves, BFloat16{});
}

}  // namespace lrn_bn::cpu::isa
