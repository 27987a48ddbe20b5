// The operations that vector extensions cannot express well, for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace lrn_bn::cpu::isa {

constexpr int kEstimateBits = 11;
LRN_BN_INLINE RegF rsqrt_estimate(RegF v) { return _mm256_rsqrt_ps(v); }
LRN_BN_INLINE RegF reciprocal_estimate(RegF v) { return _mm256_rcp_ps(v); }

// By the lowest bits of each index.
LRN_BN_INLINE RegF look_up(RegF table, Reg<uint32_t> index) {
  return _mm256_permutevar8x32_ps(table, (__m256i)index);
}

LRN_BN_INLINE RegF fma(RegF a, RegF b, RegF c) { return _mm256_fmadd_ps(a, b, c); }
LRN_BN_INLINE RegD fma(RegD a, RegD b, RegD c) { return _mm256_fmadd_pd(a, b, c); }
LRN_BN_INLINE RegF sqrt(RegF v) { return _mm256_sqrt_ps(v); }
LRN_BN_INLINE RegD sqrt(RegD v) { return _mm256_sqrt_pd(v); }
LRN_BN_INLINE RegF at_least(RegF v, RegF low) { return _mm256_max_ps(low, v); }
LRN_BN_INLINE RegD at_least(RegD v, RegD low) { return _mm256_max_pd(low, v); }
LRN_BN_INLINE RegF at_most(RegF v, RegF high) { return _mm256_min_ps(high, v); }
LRN_BN_INLINE RegD at_most(RegD v, RegD high) { return _mm256_min_pd(high, v); }

template <class R>
LRN_BN_INLINE R zero_where_at_most(R v, R test, R limit) {
  return test <= limit ? R{} : v;
}

// Of the result of a comparison.
template <class Mask>
LRN_BN_INLINE bool all(Mask mask) {
  return _mm256_movemask_ps((RegF)mask) == 0xff;
}

template <class F>
LRN_BN_INLINE bool all_within(Vec<F> v, Reg<F> low, Reg<F> high) {
  const auto within = (v.low >= low) & (v.high >= low) & (at_least(v.low, v.high) <= high);
  return all(within);
}

LRN_BN_INLINE __m256i first_dwords(int count) {
  return (__m256i)(Reg<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count);
}

LRN_BN_INLINE Vec<float> load_first(const float* p, int count) {
  return {_mm256_maskload_ps(p, first_dwords(count)),
          _mm256_maskload_ps(p + 8, first_dwords(count - 8))};
}
LRN_BN_INLINE Vec<double> load_first(const double* p, int count) {
  return {_mm256_maskload_pd(p, first_dwords(2 * count)),
          _mm256_maskload_pd(p + 4, first_dwords(2 * count - 8))};
}

// A masked store takes dozens of cycles on AMD, so the bytes go in halves, quarters and so on.
LRN_BN_INLINE void store_first_bytes(char* p, __m256i all, int bytes) {
  __m128i part = _mm256_castsi256_si128(all);
  if (bytes & 16) {
    _mm_storeu_si128((__m128i*)p, part);
    part = _mm256_extracti128_si256(all, 1);
    p += 16;
  }
  if (bytes & 8) {
    _mm_storel_epi64((__m128i*)p, part);
    part = _mm_srli_si128(part, 8);
    p += 8;
  }
  uint64_t rest = _mm_cvtsi128_si64(part);
  if (bytes & 4) {
    memcpy(p, &rest, 4);
    rest >>= 32;
    p += 4;
  }
  if (bytes & 2) memcpy(p, &rest, 2);
}

template <class F>
LRN_BN_INLINE void store_first(F* p, Vec<F> v, int count) {
  const bool past_low = count >= kRegisterLanes<F>;
  if (past_low) _mm256_storeu_si256((__m256i*)p, (__m256i)v.low);
  store_first_bytes((char*)p + past_low * kRegisterBytes, (__m256i)(past_low ? v.high : v.low),
                    count * sizeof(F));
}

// There is no 16-bit masked access: pairs go by mask, and the last value on its own.
LRN_BN_INLINE Halves load_first(const uint16_t* p, int count) {
  const Halves position{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
  const auto pairs = (Halves)_mm256_maskload_epi32((const int*)p, first_dwords(count / 2));
  return pairs | ((Halves)(position == static_cast<uint16_t>(count)) & p[count - 1]);
}
LRN_BN_INLINE void store_first(uint16_t* p, Halves halves, int count) {
  store_first_bytes((char*)p, (__m256i)halves, 2 * count);
}

LRN_BN_INLINE Vec<float> widen(Halves halves, Float16) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1))};
}
LRN_BN_INLINE Halves narrow(Vec<float> v, Float16) {
  return (Halves)_mm256_set_m128i(_mm256_cvtps_ph(v.high, _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(v.low, _MM_FROUND_TO_NEAREST_INT));
}

constexpr int kSwapMiddleQuadwords = 0xd8;

LRN_BN_INLINE Vec<float> widen(Halves halves, BFloat16) {
  const __m256i dealt = _mm256_permute4x64_epi64((__m256i)halves, kSwapMiddleQuadwords);
  return {(RegF)_mm256_unpacklo_epi16(__m256i{}, dealt),
          (RegF)_mm256_unpackhi_epi16(__m256i{}, dealt)};
}

// A load crosses the lanes for nothing.
LRN_BN_INLINE Vec<float> load_widened(const BFloat16* p) {
  const __m256i to_high_words = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                                  0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  const auto eight = [&](const BFloat16* from) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
    return (RegF)_mm256_shuffle_epi8(twice, to_high_words);
  };
  return {eight(p), eight(p + 8)};
}

// Rounds all 16 values at once, as high and low words.
LRN_BN_INLINE Halves narrow(Vec<float> v, BFloat16) {
  const __m256i sort_words = _mm256_setr_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302,
                                                0x0d0c090805040100, 0x0f0e0b0a07060302);
  const __m256i first = _mm256_shuffle_epi8((__m256i)v.low, sort_words);
  const __m256i second = _mm256_shuffle_epi8((__m256i)v.high, sort_words);
  const auto high = (Halves)_mm256_unpackhi_epi64(first, second);
  const __m256i low = _mm256_unpacklo_epi64(first, second);
  // An average keeps the carry of low + 0x7fff + odd. It must not run over a NaN's payload.
  const Halves carry = (Halves)_mm256_avg_epu16(low, (__m256i)((high & 1) | 0x7ffe)) >> 15;
  const __m256i rounded =
      _mm256_min_epu16(_mm256_adds_epu16((__m256i)high, (__m256i)carry), (__m256i)(high | 0x7fff));
  return (Halves)_mm256_permute4x64_epi64(rounded, kSwapMiddleQuadwords);
}

}  // namespace lrn_bn::cpu::isa
