#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace draftline {

Matrix::Matrix(const Bf16* weights, Index outputs, Index inputs, int threads)
    : storage_(Panels{nullptr, outputs, inputs}.size()), panels_{storage_.data(), outputs, inputs} {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index first = 0; first < outputs; first += kLanes) {
    const Index lanes = std::min(kLanes, outputs - first);
    for (Index input = 0; input < inputs; input += 2) {
      Bf16Pair* pairs = storage_.data() + panels_.index(first, input);
      for (Index lane = 0; lane < lanes; ++lane) {
        const Bf16* even = weights + (first + lane) * inputs + input;
        pairs[lane] = even[0] | (input + 1 < inputs ? Bf16Pair{even[1]} << 16 : 0);
      }
    }
  }
}

void Matrix::read_row(Index output, float* row) const {
  for (Index input = 0; input < panels_.inputs; ++input) {
    const Bf16Pair pair = panels_.data[panels_.index(output, input)];
    const std::uint32_t bits = input % 2 == 0 ? pair << 16 : pair & 0xFFFF0000;
    std::memcpy(row + input, &bits, sizeof bits);
  }
}

}  // namespace draftline
