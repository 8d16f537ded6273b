// Sixteen floats as four of the compiler's generic vectors: NEON on Arm, SSE2 on an old x86.
#pragma once

#include <cstring>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "../kernels.h"

namespace draftline {
namespace {

#ifdef __aarch64__
constexpr Index kAccumulators = 5;  // Vectors of sums that fit beside a tile's operands.
#else
constexpr Index kAccumulators = 2;
#endif
constexpr Index kSpareVectors = 1;
constexpr Index kTileRows = kAccumulators;

using Floats = float __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using Halves = Bf16 __attribute__((vector_size(8)));

struct Vec {
  Floats quarters[4];

  template <class Quarter>
  static Vec of(Quarter quarter) {
    return {{(Floats)quarter(0), (Floats)quarter(1), (Floats)quarter(2), (Floats)quarter(3)}};
  }
  template <class Quarter, class Element>
  static Quarter read(const Element* p, Index quarter) {
    Quarter result;
    std::memcpy(&result, p + 4 * quarter, sizeof result);
    return result;
  }

  static Vec all(float x) {
    return of([x](int) { return Floats{x, x, x, x}; });
  }
  static Vec load(const float* p) {
    return of([p](int i) { return read<Floats>(p, i); });
  }
  void store(float* p) const {
    for (Index i = 0; i < 4; ++i) std::memcpy(p + 4 * i, &quarters[i], sizeof(Floats));
  }

  static Vec load(const Bf16* p) {
    return of([p](int i) { return __builtin_convertvector(read<Halves>(p, i), Words) << 16; });
  }
  static Vec load_even(const Bf16Pair* p) {
    return of([p](int i) { return read<Words>(p, i) << 16; });
  }
  static Vec load_odd(const Bf16Pair* p) {
    return of([p](int i) { return read<Words>(p, i) & 0xFFFF0000U; });
  }

  // Moves each lane's low bits into the exponent.
  Vec as_exponent() const {
    return of([this](int i) { return (Words)quarters[i] << 23; });
  }

  Floats operator[](int quarter) const { return quarters[quarter]; }
};

inline Vec operator+(Vec a, Vec b) {
  return Vec::of([&](int i) { return a[i] + b[i]; });
}
inline Vec operator-(Vec a, Vec b) {
  return Vec::of([&](int i) { return a[i] - b[i]; });
}
inline Vec operator*(Vec a, Vec b) {
  return Vec::of([&](int i) { return a[i] * b[i]; });
}
inline Vec operator/(Vec a, Vec b) {
  return Vec::of([&](int i) { return a[i] / b[i]; });
}
inline Vec max(Vec a, Vec b) {
  return Vec::of([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
inline Vec min(Vec a, Vec b) {
  return Vec::of([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}

inline Vec fma(Vec a, Vec b, Vec c) {
#ifdef __aarch64__
  return Vec::of([&](int i) { return vfmaq_f32(c[i], a[i], b[i]); });
#else
  return a * b + c;
#endif
}

}  // namespace
}  // namespace draftline
