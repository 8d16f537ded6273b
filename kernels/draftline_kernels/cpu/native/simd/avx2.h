// Sixteen floats as two AVX2 registers.
#pragma once

#include <immintrin.h>

#include "../kernels.h"

namespace draftline {
namespace {

constexpr Index kAccumulators = 6;  // Vectors of sums that fit beside a tile's operands.
constexpr Index kSpareVectors = 1;
constexpr Index kTileRows = 6;

struct Vec {
  __m256 low, high;

  static Vec all(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
  static Vec load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
  void store(float* p) const {
    _mm256_storeu_ps(p, low);
    _mm256_storeu_ps(p + 8, high);
  }

  static Vec load(const Bf16* p) {
    const auto* halves = reinterpret_cast<const __m128i*>(p);
    return {shifted<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves))),
            shifted<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves + 1)))};
  }
  static Vec load_even(const Bf16Pair* p) {
    const auto* halves = reinterpret_cast<const __m256i*>(p);
    return {shifted<16>(_mm256_loadu_si256(halves)), shifted<16>(_mm256_loadu_si256(halves + 1))};
  }
  static Vec load_odd(const Bf16Pair* p) {
    const __m256 top = _mm256_castsi256_ps(_mm256_set1_epi32(-65536));
    const auto* floats = reinterpret_cast<const float*>(p);
    return {_mm256_and_ps(top, _mm256_loadu_ps(floats)), _mm256_and_ps(top, _mm256_loadu_ps(floats + 8))};
  }

  // Moves each lane's low bits into the exponent.
  Vec as_exponent() const {
    return {shifted<23>(_mm256_castps_si256(low)), shifted<23>(_mm256_castps_si256(high))};
  }

  template <int Bits>
  static __m256 shifted(__m256i x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(x, Bits));
  }
};

inline Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)}; }
inline Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)}; }
inline Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)}; }
inline Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)}; }
inline Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
inline Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)}; }
inline Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

}  // namespace
}  // namespace draftline
