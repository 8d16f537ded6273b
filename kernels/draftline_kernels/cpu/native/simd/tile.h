// The innermost matrix product: a few rows times a few panels, with the sums in registers.
#pragma once

#include "vec.h"

namespace draftline {
namespace {

static_assert(kTileRows <= kMaxTileRows);

// With bf16 dot instructions every input is rounded to bf16, for one row as for many.
#ifdef DRAFTLINE_BF16_DOT
using Input = Bf16;
inline void store_inputs(Vec x, Input* p) { store_rounded(x, p); }
#else
using Input = float;
inline void store_inputs(Vec x, Input* p) { x.store(p); }
#endif

// Few rows take more panels, so that enough independent sums are in flight.
constexpr Index panels_for(Index rows) {
  return kAccumulators >= 4 * rows ? 4 : kAccumulators >= 2 * rows ? 2 : 1;
}

// A tile's inputs are [group of 16 inputs][row][input], padded with zeros.
inline void pack_row(const float* x, Index width, Index row, Index rows, Input* tile) {
  for (Index i = 0; i < width; i += kLanes) {
    store_inputs(load_some(x + i, width - i), tile + i * rows + row * kLanes);
  }
}

struct Tile {
  const Input* inputs;
  const Bf16Pair* weights;
  Index panel_size;
  Index groups;
  float* sums;
  Index sums_stride;
  bool resume;  // Carry on from the stored sums, which keeps the order of summation.

  // Weights to prefetch: one address in each panel for every pair of inputs, this many bytes apart.
  const char* ahead;
  Index ahead_step;
};

template <Index Rows, Index Width>
[[gnu::always_inline]] inline void add_pair(const Input* inputs, const Bf16Pair* weights, Index panel_size,
                                            Vec (&sums)[Rows][Width]) {
#ifdef DRAFTLINE_BF16_DOT
#pragma GCC unroll 12
  for (Index row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (Index panel = 0; panel < Width; ++panel) {
      sums[row][panel] = dot(inputs + row * kLanes, weights + panel * panel_size, sums[row][panel]);
    }
  }
#else
#pragma GCC unroll 2
  for (Index odd = 0; odd < 2; ++odd) {
#pragma GCC unroll 4
    for (Index panel = 0; panel < Width; ++panel) {
      const Bf16Pair* pairs = weights + panel * panel_size;
      const Vec weight = odd ? Vec::load_odd(pairs) : Vec::load_even(pairs);
#pragma GCC unroll 12
      for (Index row = 0; row < Rows; ++row) {
        sums[row][panel] = fma(Vec::all(inputs[row * kLanes + odd]), weight, sums[row][panel]);
      }
    }
  }
#endif
}

template <Index Rows, Index Width>
[[gnu::noinline]] void multiply(const Tile& tile) {
  Vec sums[Rows][Width];
#pragma GCC unroll 24
  for (Index i = 0; i < Rows * Width; ++i) {
    const float* stored = tile.sums + i / Width * tile.sums_stride + i % Width * kLanes;
    sums[i / Width][i % Width] = tile.resume ? Vec::load(stored) : Vec::all(0);
  }
  const Input* inputs = tile.inputs;
  const Bf16Pair* weights = tile.weights;
  const char* ahead = tile.ahead;
  for (Index group = 0; group < tile.groups; ++group, inputs += Rows * kLanes) {
#pragma GCC unroll 8
    for (Index pair = 0; pair < kLanes / 2; ++pair, weights += kLanes, ahead += tile.ahead_step) {
#pragma GCC unroll 4
      for (Index panel = 0; panel < Width; ++panel) {
        __builtin_prefetch(ahead + panel * tile.panel_size * sizeof(Bf16Pair), 0, 2);
      }
      add_pair(inputs + 2 * pair, weights, tile.panel_size, sums);
    }
  }
#pragma GCC unroll 24
  for (Index i = 0; i < Rows * Width; ++i) {
    sums[i / Width][i % Width].store(tile.sums + i / Width * tile.sums_stride + i % Width * kLanes);
  }
}

}  // namespace
}  // namespace draftline
