// Sixteen floats as one AVX-512 register.
#pragma once

#include <immintrin.h>

#include "../kernels.h"

namespace draftline {
namespace {

constexpr Index kAccumulators = 24;  // Vectors of sums that fit beside a tile's operands.
constexpr Index kSpareVectors = 2;
constexpr Index kTileRows = 12;

struct Vec {
  __m512 lanes;

  static Vec all(float x) { return {_mm512_set1_ps(x)}; }
  static Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
  void store(float* p) const { _mm512_storeu_ps(p, lanes); }

  static Vec load(const Bf16* p) {
    return shifted<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))));
  }
  static Vec load_even(const Bf16Pair* p) { return shifted<16>(_mm512_loadu_si512(p)); }
  static Vec load_odd(const Bf16Pair* p) {
    return {_mm512_castsi512_ps(_mm512_and_si512(_mm512_set1_epi32(-65536), _mm512_loadu_si512(p)))};
  }

  // Moves each lane's low bits into the exponent.
  Vec as_exponent() const { return shifted<23>(_mm512_castps_si512(lanes)); }

  template <int Bits>
  static Vec shifted(__m512i x) {
    return {_mm512_castsi512_ps(_mm512_slli_epi32(x, Bits))};
  }
};

inline Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.lanes, b.lanes)}; }
inline Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.lanes, b.lanes)}; }
inline Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.lanes, b.lanes)}; }
inline Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.lanes, b.lanes)}; }
inline Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.lanes, b.lanes)}; }
inline Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.lanes, b.lanes)}; }
inline Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }

#ifdef DRAFTLINE_BF16_DOT
inline void store_rounded(Vec x, Bf16* p) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), (__m256i)_mm512_cvtneps_pbh(x.lanes));
}

// Adds, in each lane, the dot product of that lane's pair of weights with one pair of inputs.
inline Vec dot(const Bf16* inputs, const Bf16Pair* weights, Vec sums) {
  int pair = 0;
  __builtin_memcpy(&pair, inputs, sizeof pair);
  return {
      _mm512_dpbf16_ps(sums.lanes, (__m512bh)_mm512_set1_epi32(pair), (__m512bh)_mm512_loadu_si512(weights))};
}
#endif

}  // namespace
}  // namespace draftline
