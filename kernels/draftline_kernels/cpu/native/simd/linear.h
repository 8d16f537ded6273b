// Activations times a packed weight.
//
// A few rows form one tile, and the weights stream past it once, at the speed of memory. Many rows
// form several tiles, which reuse a piece of the weights from the cache while they fetch the next.
#pragma once

#include <omp.h>

#include "tile.h"

namespace draftline {
namespace {

constexpr Index kLineBytes = 64;
constexpr Index kStreamAheadBytes = 1024;
constexpr Index kCachedInputBytes = Index{256} * 1024;  // Half of a small L2 cache.
constexpr Index kMaxBlockTiles = 96 / kTileRows;
constexpr Index kMaxTaskOutputs = 256;

// Rows dealt out evenly to as few tiles as can hold them.
struct Tiling {
  Index rows, tiles;

  explicit Tiling(Index count) : rows(count), tiles(ceil_div(count, kTileRows)) {}
  Index start(Index tile) const { return tile * (rows / tiles) + std::min(tile, rows % tiles); }
  Index size(Index tile) const { return rows / tiles + (tile < rows % tiles); }
};

struct Range {
  Index first, last;
  Index size() const { return last - first; }
};

class Product {
 public:
  Product(Index rows, Panels weight, Input* packed, Rows y)
      : tiling_(rows), weight_(weight), depth_(round_up(weight.inputs, kLanes)), packed_(packed), y_(y) {}

  void pack(Rows x) const {
#pragma omp for schedule(static)
    for (Index tile = 0; tile < tiling_.tiles; ++tile) {
      const Index start = tiling_.start(tile), size = tiling_.size(tile);
      for (Index row = 0; row < size; ++row) {
        pack_row(x[start + row], x.width, row, size, packed_ + start * depth_);
      }
    }
  }

  void compute(Range outputs) const {
    const Index block_tiles = ceil_div(tiling_.tiles, ceil_div(tiling_.tiles, kMaxBlockTiles));
    const Index block_bytes = block_tiles * tiling_.size(0) * depth_ * Index{sizeof(Input)};
    const Index piece = round_up(ceil_div(depth_, ceil_div(block_bytes, kCachedInputBytes)), kLanes);
    for (Index tile = 0; tile < tiling_.tiles; tile += block_tiles) {
      for (Index input = 0; input < depth_; input += piece) {
        compute_block({tile, std::min(tile + block_tiles, tiling_.tiles)},
                      {input, std::min(input + piece, depth_)}, outputs);
      }
    }
  }

 private:
  void compute_block(Range tiles, Range inputs, Range outputs) const {
    const Index width = panels_for(tiling_.size(0));
    const Index groups = inputs.size() / kLanes;
    for (Index output = outputs.first; output < outputs.last; output += width * kLanes) {
      const Bf16Pair* weights = weight_.data + weight_.index(output, inputs.first);
      const Index next = output + width * kLanes < outputs.last
                             ? weight_.index(output + width * kLanes, inputs.first)
                             : weight_.index(outputs.first, inputs.last % depth_);
      const char* ahead = tiles.size() == 1 ? reinterpret_cast<const char*>(weights) + kStreamAheadBytes
                                            : reinterpret_cast<const char*>(weight_.data + next);
      const Index ahead_step = ceil_div(kLineBytes, tiles.size());
      for (Index tile = tiles.first; tile < tiles.last; ++tile, ahead += ahead_step * inputs.size() / 2) {
        const Index start = tiling_.start(tile), size = tiling_.size(tile);
        multiply_any(size, width,
                     {packed_ + start * depth_ + inputs.first * size, weights, weight_.panel_size(), groups,
                      y_[start] + output, y_.stride, inputs.first > 0, ahead, ahead_step});
      }
    }
  }

  static void multiply_any(Index rows, Index width, const Tile& tile) {
    with_constant<kTileRows>(rows, [&](auto constant) {
      constexpr Index kRows = decltype(constant)::value;
      // Tiles differ by one row at most, and all take the width of the largest.
      if (width == panels_for(kRows)) return multiply<kRows, panels_for(kRows)>(tile);
      multiply<kRows, panels_for(kRows + 1)>(tile);
    });
  }

  Tiling tiling_;
  Panels weight_;
  Index depth_;
  Input* packed_;
  Rows y_;
};

void linear(Rows x, Panels weight, const float* bias, Rows y, float* shared_scratch) {
  if (x.count == 0) return;
  const Product product(x.count, weight, reinterpret_cast<Input*>(shared_scratch), y);
  product.pack(x);

  // Several tasks for each thread, so that one that loses its core for a moment holds nobody up.
  const Index outputs = round_up(weight.outputs, kStrip);
  const Index share = outputs / (Index{8} * omp_get_num_threads()) / kStrip * kStrip;
  const Index task = std::clamp(share, kStrip, kMaxTaskOutputs);
#pragma omp for schedule(dynamic)
  for (Index first = 0; first < outputs; first += task) {
    product.compute({first, std::min(first + task, outputs)});
    if (bias == nullptr) continue;
    for (Index row = 0; row < y.count; ++row) {
      for (Index i = first; i < std::min(first + task, y.width); ++i) y[row][i] += bias[i];
    }
  }
}

}  // namespace
}  // namespace draftline
