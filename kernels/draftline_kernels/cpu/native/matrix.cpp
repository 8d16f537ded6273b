#include "matrix.h"

#include <algorithm>
#include <bit>

namespace draftline {
namespace {

float from_bf16(Word bits) { return std::bit_cast<float>(bits << 16); }

void pack(const Bf16* weights, Panels destination, Index panel) {
  const Index first = panel * kLanes, inputs = destination.inputs;
  const Index lanes = std::min(kLanes, destination.outputs - first);
  for (Index input = 0; input < inputs; input += 2) {
    Bf16Pair* pairs = destination.word(first, input);
    for (Index lane = 0; lane < lanes; ++lane) {
      const Bf16* even = weights + (first + lane) * inputs + input;
      pairs[lane] = even[0] | (input + 1 < inputs ? Bf16Pair{even[1]} << 16 : 0);
    }
  }
}

}  // namespace

Matrix::Matrix(const Kernels& kernels, const Bf16* weights, Index outputs, Index inputs, Index bits,
               int threads)
    : panels_{nullptr, nullptr, outputs, inputs, bits},
      storage_(panels_.size() + (bits == 16 ? 0 : panels_.count() * panels_.groups() * kLanes / 2)) {
  panels_.data = storage_.data();
  panels_.scales = reinterpret_cast<Bf16*>(storage_.data() + panels_.size());
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index panel = 0; panel < panels_.count(); ++panel)
    (bits == 16 ? pack : kernels.quantize)(weights, panels_, panel);
}

void Matrix::read_row(Index output, float* row) const {
  for (Index input = 0; input < panels_.inputs; ++input) {
    const Word held = *panels_.word(output, input) >> panels_.shift(input) & ((1U << panels_.bits) - 1);
    row[input] = panels_.bits == 16
                     ? from_bf16(held)
                     : static_cast<float>(held - panels_.middle()) * from_bf16(*panels_.scale(output, input));
  }
}

}  // namespace draftline
