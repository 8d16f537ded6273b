// A stack of weights, often of one, packed into panels. It serves as an embedding table too, so tied
// weights are held once.
#pragma once

#include "pages.h"

namespace draftline {

class Matrix {
 public:
  Matrix(Index count, Index outputs, Index inputs, Index bits, Index fp8_group);

  // Each weight is set once.
  void set(Index index, const Kernels& kernels, const Bf16* weights, int threads) const;
  void set_fp8(Index index, const std::uint8_t* codes, const float* scales, int threads) const;

  Index count() const { return count_; }
  Panels panels(Index index = 0) const;
  void read_row(Index output, float* row) const;

 private:
  Index count_;
  Panels layout_;
  Index words_;  // Of one weight, with its scales.
  Pages<Word> storage_;
};

}  // namespace draftline
