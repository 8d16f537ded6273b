// The innermost integer product: a few rows times one group of a strip's weights.
//
// A group's sums are exact, so every instruction set gets the same ones, however it orders them.
#pragma once

#include "vec.h"

namespace draftline {
namespace {

constexpr Index kQuads = kSubgroup / 4;
constexpr Index kLinesAhead = 8;  // In each plane.

// One row's quantized inputs for one subgroup.
template <class Products>
struct InputSubgroup {
  typename Products::Quad quads[kQuads];
  std::int32_t sum;  // Only for products that apply the subscales.
  float float_sum;   // Only for small groups.
  // These two are for the whole group, and are set only in its first subgroup. The compensation takes the
  // middle of the levels' range off every level.
  std::int32_t compensation;
  float scale;
};

// Where a product reads its levels.
enum class Source : std::uint8_t { kBytes, kNibbles, kUnpacked };

// One group of a strip's levels, in planes as in `Panels`.
struct GroupLevels {
  const Word* words;
  Index plane_stride, panel_stride;

  const Word* line(Index panel, Index subgroup, Index quad) const {
    return words + panel * panel_stride + quad % Panels::kPlanes * plane_stride +
           (subgroup * (kQuads / Panels::kPlanes) + quad / Panels::kPlanes) * kLanes;
  }
  // With 4 bits, a line holds two quads.
  const Word* nibble_line(Index panel, Index subgroup, Index quad) const {
    return words + panel * panel_stride + quad / 2 * plane_stride + subgroup * kLanes;
  }
};

// 4-bit levels are unpacked into bytes once for all rows.
struct Unpacked {
  static constexpr Index kPlaneStride = kMaxGroup / 4 / Panels::kPlanes * kLanes;
  static constexpr Index kPanelStride = Panels::kPlanes * kPlaneStride;

  alignas(64) Word words[2 * kPanelStride];
  // For products that apply the subscales to their sums: [panel][subgroup][output]
  alignas(64) Word steps[2][kMaxGroup / kSubgroup][kLanes], bases[2][kMaxGroup / kSubgroup][kLanes];

  GroupLevels levels() const { return {words, kPlaneStride, kPanelStride}; }
};

struct WeightGroup {
  GroupLevels levels;
  const Unpacked* unpacked;
  Index subgroups;
  Vec scales[2];
};

// Several groups of one subgroup each, as GGUF has them. A call for each would cost as much as its products.
template <bool HasZeroPoints>
struct SmallGroups {
  GroupLevels levels;
  const Unpacked* unpacked;
  Index subgroups;
  const Fp16 *scales, *zero_points;  // [subgroup][output], for the strip's first panel.
  Index panel_stride;
  float middle;  // The zero point that the inputs' compensation stands for.
};

using RowSums = Vec[2];  // One row's results for a strip.

// The sums of `Rows` rows times `PanelCount` panels, for sets whose products take one row and four inputs.
template <class Products, Index Rows, Index PanelCount>
struct TileSums {
  using Inputs = InputSubgroup<Products>;

  Products sums[Rows][PanelCount];

  [[gnu::always_inline]] explicit TileSums(const Inputs* rows) {
#pragma GCC unroll 24
    for (Index i = 0; i < Rows * PanelCount; ++i)
      sums[i / PanelCount][i % PanelCount] = Products::start(rows[i / PanelCount].compensation);
  }

  [[gnu::always_inline]] void add(const GroupLevels& levels, Index first_panel, Index subgroup, Index quad,
                                  const Inputs* rows) {
#pragma GCC unroll 4
    for (int part = 0; part < Products::kParts; ++part) {
      typename Products::Levels held[PanelCount];
#pragma GCC unroll 2
      for (Index panel = 0; panel < PanelCount; ++panel)
        held[panel] = Products::load(levels.line(first_panel + panel, subgroup, quad), part);
#pragma GCC unroll 24
      for (Index i = 0; i < Rows * PanelCount; ++i)
        sums[i / PanelCount][i % PanelCount].add(held[i % PanelCount], rows[i / PanelCount].quads[quad],
                                                 part);
    }
  }

  [[gnu::always_inline]] void add_nibbles(const GroupLevels& levels, Index first_panel, Index subgroup,
                                          Index quad, const Inputs* rows) {
#pragma GCC unroll 2
    for (Index panel = 0; panel < PanelCount; ++panel) {
      const Word* line = levels.nibble_line(first_panel + panel, subgroup, quad);
      if (quad % 2 == 0) __builtin_prefetch(line + kLinesAhead * kLanes);
      const auto held = Products::load_nibbles(line, quad % 2 == 1);
#pragma GCC unroll 24
      for (Index row = 0; row < Rows; ++row) sums[row][panel].add(held, rows[row].quads[quad], 0);
    }
  }

  [[gnu::always_inline]] Vec finish(Index row, Index panel) const { return sums[row][panel].finish(); }
};

template <Source From, class Products, Index Rows, Index PanelCount>
[[gnu::always_inline]] inline void add_subgroup(TileSums<Products, Rows, PanelCount>& tile,
                                                const GroupLevels& levels, Index first_panel, Index subgroup,
                                                const InputSubgroup<Products>* rows) {
#pragma GCC unroll 8
  for (Index quad = 0; quad < kQuads; ++quad) {
#pragma GCC unroll 2
    for (Index panel = 0; panel < PanelCount && From == Source::kBytes; ++panel)
      __builtin_prefetch(levels.line(first_panel + panel, subgroup, quad) + kLinesAhead * kLanes);
    if constexpr (From == Source::kNibbles) {
      tile.add_nibbles(levels, first_panel, subgroup, quad, rows);
    } else {
      tile.add(levels, first_panel, subgroup, quad, rows);
    }
  }
}

template <class Products, Source From, Index Rows, Index PanelCount, bool HasZeroPoints>
[[gnu::always_inline]] inline void multiply_tile(const SmallGroups<HasZeroPoints>& weights,
                                                 const GroupLevels& levels, Index first_panel,
                                                 const InputSubgroup<Products>* rows, Index block_rows,
                                                 RowSums* __restrict results) {
  for (Index subgroup = 0; subgroup < weights.subgroups; ++subgroup, rows += block_rows) {
    TileSums<Products, Rows, PanelCount> tile(rows);
    add_subgroup<From>(tile, levels, first_panel, subgroup, rows);
#pragma GCC unroll 2
    for (Index part = 0; part < PanelCount; ++part) {
      const Index panel = first_panel + part, place = panel * weights.panel_stride + subgroup * kLanes;
      const Vec scales = Vec::load(weights.scales + place);
      Vec shifts = Vec::all(weights.middle);
      if constexpr (HasZeroPoints) shifts = shifts - Vec::load(weights.zero_points + place);
#pragma GCC unroll 12
      for (Index row = 0; row < Rows; ++row) {
        if constexpr (Products::kAppliesSubscales) tile.sums[row][part].end_plain_subgroup();
        Vec sums = tile.finish(row, part);
        if constexpr (HasZeroPoints) sums = fma(shifts, Vec::all(rows[row].float_sum), sums);
        results[row][panel] = fma(sums, scales * Vec::all(rows[row].scale), results[row][panel]);
      }
    }
  }
}

template <class Products, Source From, Index Rows, Index PanelCount>
[[gnu::always_inline]] inline void multiply_tile(const WeightGroup& weights, const GroupLevels& levels,
                                                 Index first_panel, const InputSubgroup<Products>* inputs,
                                                 Index block_rows, RowSums* __restrict results) {
  TileSums<Products, Rows, PanelCount> tile(inputs);
  const InputSubgroup<Products>* rows = inputs;
  Index subgroup = 0;
  do {
    add_subgroup<From>(tile, levels, first_panel, subgroup, rows);
    if constexpr (Products::kAppliesSubscales) {
#pragma GCC unroll 4
      for (Index i = 0; i < Rows * PanelCount; ++i) {
        const Index row = i / PanelCount, panel = first_panel + i % PanelCount;
        tile.sums[row][i % PanelCount].end_subgroup(weights.unpacked->steps[panel][subgroup],
                                                    weights.unpacked->bases[panel][subgroup], rows[row].sum);
      }
    }
    rows += block_rows;
  } while (++subgroup < weights.subgroups);
#pragma GCC unroll 24
  for (Index i = 0; i < Rows * PanelCount; ++i) {
    const Index row = i / PanelCount, panel = first_panel + i % PanelCount;
    const Vec scale = weights.scales[panel] * Vec::all(inputs[row].scale);
    results[row][panel] = fma(tile.finish(row, i % PanelCount), scale, results[row][panel]);
  }
}

// Adds a group's products to `tiles` tiles of `Rows` rows. The inputs are [subgroup][row], for `block_rows`.
template <class Products, Source From, Index Rows, class Weights>
[[gnu::noinline]] void multiply_group(const Weights& weights, const InputSubgroup<Products>* inputs,
                                      Index block_rows, Index tiles, RowSums* __restrict results) {
  // Where levels come in parts, those of a second panel take the registers of one more sum.
  constexpr Index kPanels = 2 * Rows + (Products::kParts > 1) <= Products::kAccumulators ? 2 : 1;
  const GroupLevels levels = From == Source::kUnpacked ? weights.unpacked->levels() : weights.levels;
  for (; tiles > 0; --tiles, inputs += Rows, results += Rows) {
#pragma GCC unroll 1
    for (Index panel = 0; panel < 2; panel += kPanels)
      multiply_tile<Products, From, Rows, kPanels>(weights, levels, panel, inputs, block_rows, results);
  }
}

}  // namespace
}  // namespace draftline
