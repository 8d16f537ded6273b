// Activations times an 8-bit or 4-bit weight.
//
// Each row is quantized to 8 bits, with a scale for each of the weight's groups. One group of weights stays
// in the first-level cache while it is multiplied by a whole block of rows.
#pragma once

#include "../rotation.h"
#include "integer_tile.h"
#include "tiling.h"
#include "words.h"

#ifdef DRAFTLINE_I8MM
#include "arm_i8mm.h"
#endif

namespace draftline {
namespace {

constexpr Index kMaxBlockRows = 132;  // Their sums fill half of a small first-level cache.
constexpr Index kQuantizedRows = 8, kQuantizedInputs = 1536;  // For one task. A multiple of any group.
constexpr Index kMaxNibbleTiles = 3;  // For so few tiles, masking in each costs less than unpacking once.

// Quantizes `Parts` vectors of one row into subgroups that lie `stride` apart.
template <Index Parts, class Products>
void quantize_inputs(const float* x, Index count, bool rotates, int middle,
                     InputSubgroup<Products>* subgroups, Index stride) {
  Vec parts[Parts], peaks = Vec::all(0);
  for (Index i = 0; i < Parts; ++i) parts[i] = load_some(x + i * kLanes, count - i * kLanes);
  if constexpr (Parts == 4 || Parts == 8) {
    if (rotates) rotate_parts(parts, Parts);
  }
  for (const Vec part : parts) peaks = max(peaks, abs(part));
  const float peak = max_of(peaks);
  const Vec inverse = Vec::all(127 / std::max(peak, 1e-30F)), rounder = Vec::all(kRounder);
  Vec levels = Vec::all(0);
  for (Index i = 0; i < Parts / 2; ++i) {
    const Vec low = fma(parts[2 * i], inverse, rounder), high = fma(parts[2 * i + 1], inverse, rounder);
    Products::store(low, high, subgroups[i * stride].quads);
    const Vec both = (low - rounder) + (high - rounder);
    if constexpr (Products::kAppliesSubscales) subgroups[i * stride].sum = to_integer(sum_of(both));
    levels = levels + both;
  }
  // A NaN input makes the sum NaN. Storing that as the scale carries it to the output.
  const float sum = sum_of(levels);
  subgroups->scale = sum == sum ? peak * (rotates ? 1.0F / 127 / Parts : 1.0F / 127) : sum;
  subgroups->float_sum = sum;
  subgroups->compensation = -middle * to_integer(sum);
}

// The 8-bit level of each e2m1 code.
alignas(16) constexpr std::uint8_t kFp4Levels[16] = {128, 129, 130, 131, 132, 134, 136, 140,
                                                     128, 127, 126, 125, 124, 122, 120, 116};

template <class Products, int Bits>
class IntegerProduct {
  using Inputs = InputSubgroup<Products>;
  static constexpr bool kReadsNibbles = Bits == 4 && requires { Products::load_nibbles; };

 public:
  IntegerProduct(Panels weight, Rows y, float* scratch)
      : weight_(weight),
        groups_(weight.groups()),
        y_(y),
        blocks_(y.count, std::clamp(kCachedInputBytes / (weight.subgroups() * Index{sizeof(Inputs)}),
                                    kMaxBlockRows / 2, kMaxBlockRows)),
        inputs_(reinterpret_cast<Inputs*>(scratch)) {}

  void run(Rows x, const float* bias) const {
    const Index pieces = ceil_div(weight_.depth(), kQuantizedInputs);
    const Index bands = ceil_div(blocks_.size(0), kQuantizedRows);
    parallel_for(blocks_.count * bands * pieces, [&](Index task) {
      quantize(x, task / pieces / bands, task / pieces % bands * kQuantizedRows,
               task % pieces * kQuantizedInputs);
    });

    const Tiling chunks = strip_chunks(weight_);
    parallel_for(chunks.count * blocks_.count, [&](Index task) {
      const Range strips = chunks.range(task / blocks_.count), rows = blocks_.range(task % blocks_.count);
      multiply_strips(strips, rows);
      add_bias(bias, y_.rows(rows.first, rows.size()), weight_, strips);
    });
  }

 private:
  // Masking nibbles takes registers too.
  static constexpr Index tile_rows(Source from) {
    return std::min(Products::kAccumulators, from == Source::kNibbles ? Index{6} : kMaxTileRows);
  }

  // The scratch space is [block][subgroup][row].
  Inputs* inputs_at(Range rows, Index input) const {
    return inputs_ + rows.first * weight_.subgroups() + input / kSubgroup * rows.size();
  }

  // Whether 4-bit levels are multiplied as they are, and not mapped to 8-bit ones.
  bool keeps_nibbles() const {
    return Products::kAppliesSubscales ||
           (kReadsNibbles && weight_.group == kSubgroup && weight_.format != Format::kFp4);
  }

  Index subgroups_at(Index input) const {
    return std::min(weight_.group, weight_.depth() - input) / kSubgroup;
  }

  void quantize(Rows x, Index block, Index first_row, Index first_input) const {
    const Range rows = blocks_.range(block);
    const Index last_input = std::min(first_input + kQuantizedInputs, weight_.depth());
    const int middle = keeps_nibbles() && weight_.group == kSubgroup ? 8 : 128;
    for (Index input = first_input; input < last_input; input += weight_.group) {
      with_constant<kMaxGroup / kSubgroup>(subgroups_at(input), [&](auto subgroups) {
        for (Index row = first_row; row < std::min(first_row + kQuantizedRows, rows.size()); ++row) {
          quantize_inputs<2 * decltype(subgroups)::value>(x[rows.first + row] + input, x.width - input,
                                                          weight_.format == Format::kRotatedLevels, middle,
                                                          inputs_at(rows, input) + row, rows.size());
        }
      });
    }
  }

  void multiply_strips(Range strips, Range rows) const {
    if constexpr (kReadsNibbles) {
      if (keeps_nibbles() && rows.size() <= kMaxNibbleTiles * tile_rows(Source::kNibbles))
        return multiply_strips_from<Source::kNibbles>(strips, rows);
    }
    multiply_strips_from<Bits == 4 ? Source::kUnpacked : Source::kBytes>(strips, rows);
  }

  template <Source From>
  void multiply_strips_from(Range strips, Range rows) const {
    const Tiling tiles(rows.size(), tile_rows(From));
    for (Index strip = strips.first; strip < strips.last; ++strip) multiply_strip<From>(strip, rows, tiles);
  }

  template <Source From>
  void multiply_strip(Index strip, Range rows, const Tiling& tiles) const {
    const Index output = strip * kLanes, gap = weight_.strips() * kLanes;
    RowSums sums[kMaxBlockRows];
    for (Index row = 0; row < rows.size(); ++row) sums[row][0] = sums[row][1] = Vec::all(0);

    const GroupLevels levels{weight_.word(output, 0), weight_.plane_size(),
                             weight_.strips() * weight_.panel_size()};
    if (weight_.group != kSubgroup) {
      add_groups<From>(levels, strip, rows, tiles, sums);
    } else if (weight_.zero_points != nullptr) {
      add_small_groups<From, true>(levels, strip, rows, tiles, sums);
    } else {
      add_small_groups<From, false>(levels, strip, rows, tiles, sums);
    }
    for (Index row = 0; row < rows.size(); ++row) {
      float* results = y_[rows.first + row] + output;
      for (Index panel = 0; panel < 2; ++panel) {
        sums[row][panel].store(results + panel * gap);
        __builtin_prefetch(results + panel * gap + kLanes, 1, 2);  // For the next strip.
      }
    }
  }

  template <Source From, bool HasZeroPoints>
  void add_small_groups(GroupLevels levels, Index strip, Range rows, const Tiling& tiles,
                        RowSums* sums) const {
    Unpacked unpacked;
    SmallGroups<HasZeroPoints> groups{
        levels, &unpacked, 0, nullptr, nullptr, weight_.strips() * groups_ * kLanes, 1 << (Bits - 1)};
    for (Index first = 0; first < groups_; first += groups.subgroups) {
      groups.subgroups = std::min(kMaxGroup / kSubgroup, groups_ - first);
      const Index place = (strip * groups_ + first) * kLanes;
      groups.scales = weight_.scales + place;
      if constexpr (HasZeroPoints) groups.zero_points = weight_.zero_points + place;
      for (const Index line : {Index{0}, 2 * kLanes, groups.panel_stride, groups.panel_stride + 2 * kLanes}) {
        __builtin_prefetch(groups.scales + line + 2 * kLinesAhead * kLanes);
        if constexpr (HasZeroPoints) __builtin_prefetch(groups.zero_points + line + 2 * kLinesAhead * kLanes);
      }
      if constexpr (From == Source::kUnpacked) unpack<From>(groups.levels, groups.subgroups, 0, unpacked);
      multiply_tiles<From>(groups, inputs_at(rows, first * kSubgroup), rows.size(), tiles, sums);
      groups.levels.words += groups.subgroups * Bits / Panels::kPlanes * kLanes;
    }
  }

  template <Source From>
  void add_groups(GroupLevels levels, Index strip, Range rows, const Tiling& tiles, RowSums* sums) const {
    const Index gap = weight_.strips() * kLanes;
    Unpacked unpacked;
    WeightGroup group{levels, &unpacked, 0, {}};
    const Inputs* inputs = inputs_at(rows, 0);
    Index group_index = strip * groups_ * kLanes, subgroup_index = strip * weight_.subgroups() * kLanes;
    for (Index input = 0; input < weight_.depth(); input += weight_.group) {
      group.subgroups = subgroups_at(input);
      for (Index panel = 0; panel < 2; ++panel) {
        const Fp16* scales = weight_.scales + group_index + panel * gap * groups_;
        __builtin_prefetch(scales + kLinesAhead * kLanes);
        group.scales[panel] = Vec::load(scales);
      }
      if constexpr (Bits == 4) unpack<From>(group.levels, group.subgroups, subgroup_index, unpacked);
      multiply_tiles<From>(group, inputs, rows.size(), tiles, sums);
      if (weight_.zero_points != nullptr) move_zero_points(group, group_index, inputs, rows.size(), sums);

      group.levels.words += group.subgroups * Bits / Panels::kPlanes * kLanes;
      inputs += group.subgroups * rows.size();
      group_index += kLanes, subgroup_index += group.subgroups * kLanes;
    }
  }

  template <Source From>
  static void multiply_tiles(const auto& group, const Inputs* inputs, Index rows, const Tiling& tiles,
                             RowSums* sums) {
    for (const Range alike : {Range{0, tiles.larger}, Range{tiles.larger, tiles.count}}) {
      if (alike.size() == 0) continue;
      const Index first = tiles.start(alike.first);
      with_constant<tile_rows(From)>(tiles.size(alike.first), [&](auto size) {
        multiply_group<Products, From, decltype(size)::value>(group, inputs + first, rows, alike.size(),
                                                              sums + first);
      });
    }
  }

  // The products took the zero point to be in the middle of the levels.
  void move_zero_points(const WeightGroup& group, Index group_index, const Inputs* inputs, Index rows,
                        RowSums* sums) const {
    for (Index panel = 0; panel < 2; ++panel) {
      const Fp16* zero_points =
          weight_.zero_points + group_index + panel * weight_.strips() * groups_ * kLanes;
      const Vec shifts = (Vec::load(zero_points) - Vec::all(1 << (Bits - 1))) * group.scales[panel];
      for (Index row = 0; row < rows; ++row) {
        const float negated_sum = static_cast<float>(inputs[row].compensation) / 128 * inputs[row].scale;
        sums[row][panel] = fma(shifts, Vec::all(negated_sum), sums[row][panel]);
      }
    }
  }

  // A byte's `level * step + base` is at most 255, so whole words can be multiplied.
  template <Source From>
  void unpack(const GroupLevels& packed, Index subgroups, Index subscale_index,
              Unpacked& __restrict result) const {
    const bool is_kept = keeps_nibbles();
    for (Index panel = 0; panel < 2; ++panel) {
      for (Index subgroup = 0; subgroup < subgroups; ++subgroup) {
        Words steps = Words::all(1), bases = Words::all(128 - 8);
        if (weight_.subscales != nullptr) {
          const Subscale* subscales = weight_.subscales + subscale_index +
                                      (panel * weight_.strips() * weight_.subgroups() + subgroup) * kLanes;
          __builtin_prefetch(subscales + kLinesAhead * kLanes);
          const Words both = Words::widen(subscales);
          steps = both & Words::all(255), bases = both >> 8;
        }
        if constexpr (Products::kAppliesSubscales) {
          (steps * Words::all(0x10001)).store(result.steps[panel][subgroup]);
          bases.store(result.bases[panel][subgroup]);
        }
        bases = bases * Words::all(0x01010101);
#pragma GCC unroll 8
        for (Index quad = 0; quad < kQuads && From == Source::kUnpacked; ++quad) {
          const Word* line = packed.nibble_line(panel, subgroup, quad);
          if (quad % 2 == 0) __builtin_prefetch(line + kLinesAhead * kLanes);
          const Words levels = (Words::load(line) >> (quad % 2 == 0 ? 0 : 4)) & Words::all(0x0F0F0F0F);
          Word* place = result.words + (result.levels().line(panel, subgroup, quad) - result.words);
          if (is_kept) {
            levels.store(place);
          } else {
            (weight_.format == Format::kFp4 ? levels.look_up(kFp4Levels) : levels * steps + bases)
                .store(place);
          }
        }
      }
    }
  }

  Panels weight_;
  Index groups_;
  Rows y_;
  Tiling blocks_;
  Inputs* inputs_;
};

void integer_linear(Rows x, Panels weight, const float* bias, Rows y, float* scratch) {
  if (x.count == 0) return;
  if (weight.bits == 8) return IntegerProduct<ByteProducts, 8>(weight, y, scratch).run(x, bias);
  // FP4's levels take more than 4 bits once they are unpacked.
  if (weight.format == Format::kFp4) return IntegerProduct<ByteProducts, 4>(weight, y, scratch).run(x, bias);
  IntegerProduct<NibbleProducts, 4>(weight, y, scratch).run(x, bias);
}

}  // namespace
}  // namespace draftline
