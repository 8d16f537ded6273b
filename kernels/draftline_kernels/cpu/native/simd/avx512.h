// Sixteen floats as one AVX-512 register.
#pragma once

#include <immintrin.h>

#include "../kernels.h"

namespace draftline {
namespace {

constexpr Index kAccumulators = 24;  // Vectors of sums that fit in registers beside a tile's operands.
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
  static Vec load(const Fp16* p) {
    return {_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))};
  }
  static Vec load_even(const Bf16Pair* p) { return shifted<16>(_mm512_loadu_si512(p)); }
  static Vec load_odd(const Bf16Pair* p) {
    return {_mm512_castsi512_ps(_mm512_and_si512(_mm512_set1_epi32(-65536), _mm512_loadu_si512(p)))};
  }

  Quarters quarters() const {
    return {_mm512_castps512_ps128(lanes), _mm512_extractf32x4_ps(lanes, 1), _mm512_extractf32x4_ps(lanes, 2),
            _mm512_extractf32x4_ps(lanes, 3)};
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

inline void store_low_bytes(Vec first, Vec second, void* p) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_castps_si512(first.lanes)));
  _mm_storeu_si128(static_cast<__m128i*>(p) + 1, _mm512_cvtepi32_epi8(_mm512_castps_si512(second.lanes)));
}

// One row's exact sums of `level * input`, for 16 outputs. `integer_tile.h` drives these.
struct ByteProducts {
  static constexpr Index kAccumulators = 24;  // As many as fit in the registers.
  static constexpr int kParts = 1;            // Steps that a line of levels takes.
  static constexpr bool kAppliesSubscales = false;
  using Quad = std::int32_t;  // Four inputs, a signed byte each.
  using Levels = __m512i;

  __m512i sums;

  static void store(Vec first, Vec second, Quad* quads) { store_low_bytes(first, second, quads); }
  static Levels load(const Word* line, int /*part*/) { return _mm512_loadu_si512(line); }
  static Levels load_nibbles(const Word* line, bool is_high) {
    const __m512i bytes = _mm512_loadu_si512(line);
    return _mm512_and_si512(is_high ? _mm512_srli_epi16(bytes, 4) : bytes, _mm512_set1_epi8(15));
  }
  static ByteProducts start(std::int32_t compensation) { return {_mm512_set1_epi32(compensation)}; }
  void add(Levels levels, Quad inputs, int /*part*/) {
    // With the intrinsic, GCC copies each sum between registers, and spills some.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(_mm512_set1_epi32(inputs)));
  }
  Vec finish() const { return {_mm512_cvtepi32_ps(sums)}; }
};

using NibbleProducts = ByteProducts;

}  // namespace
}  // namespace draftline
