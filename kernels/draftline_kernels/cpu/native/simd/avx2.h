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

  Quarters quarters() const {
    return {_mm256_castps256_ps128(low), _mm256_extractf128_ps(low, 1), _mm256_castps256_ps128(high),
            _mm256_extractf128_ps(high, 1)};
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

inline void store_low_bytes(Vec first, Vec second, void* p) {
  const auto halves = [mask = _mm256_set1_epi32(255)](Vec x) {
    return _mm256_packus_epi32(_mm256_and_si256(_mm256_castps_si256(x.low), mask),
                               _mm256_and_si256(_mm256_castps_si256(x.high), mask));
  };
  // Packing works within each half of a register, so the words are then put back in order.
  const __m256i bytes = _mm256_packus_epi16(halves(first), halves(second));
  _mm256_storeu_si256(static_cast<__m256i*>(p),
                      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// Four inputs' levels for each of 16 outputs. Those of 8 bits are made signed.
struct Levels {
  __m256i low, high;

  template <int Bits>
  static Levels load(const Word* p, bool high_halves) {
    const auto half = [&](Index start) {
      const __m256i line = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p + start));
      if (Bits == 8) return _mm256_xor_si256(line, _mm256_set1_epi8(-128));
      return _mm256_and_si256(high_halves ? _mm256_srli_epi16(line, 4) : line, _mm256_set1_epi8(15));
    };
    return {half(0), half(8)};
  }
};

// Exact sums of `(level - middle) * input` over one group. `correction` is `-middle` times its inputs' sum.
//
// The byte product adds pairs in 16 bits. A whole group of 4-bit levels fits in those. At 8 bits one
// pair fits only if the weight's sign is moved to the input.
template <int Bits>
struct Products {
  static constexpr Index kRows = 4, kPanels = 1;  // As many as fit in the registers.

  __m256i low, high;

  static Products start(std::int32_t /*correction*/) {
    return {_mm256_setzero_si256(), _mm256_setzero_si256()};
  }
  void add(Levels levels, std::int32_t inputs) {
    const auto half = [x = _mm256_set1_epi32(inputs)](__m256i sums, __m256i w) {
      sums = Bits == 4 ? _mm256_add_epi16(sums, _mm256_maddubs_epi16(w, x))
                       : _mm256_add_epi32(
                             sums, widen(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))));
      asm("" : "+x"(sums));  // Otherwise the compiler regroups the additions, and spills their terms.
      return sums;
    };
    low = half(low, levels.low);
    high = half(high, levels.high);
  }
  Vec finish(std::int32_t correction) const {
    const auto half = [&](__m256i sums) {
      return _mm256_cvtepi32_ps(Bits == 8 ? sums
                                          : _mm256_add_epi32(widen(sums), _mm256_set1_epi32(correction)));
    };
    return {half(low), half(high)};
  }

  static __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
};

}  // namespace
}  // namespace draftline
