// A weight, packed into panels. It serves as an embedding table too, so tied weights are held once.
#pragma once

#include "pages.h"

namespace draftline {

class Matrix {
 public:
  Matrix(const Kernels& kernels, const Bf16* weights, Index outputs, Index inputs, Index bits, int threads);

  const Panels& panels() const { return panels_; }
  void read_row(Index output, float* row) const;

 private:
  Panels panels_;
  Pages<Word> storage_;
};

}  // namespace draftline
