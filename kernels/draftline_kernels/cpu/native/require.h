// Entry points check shapes and indices, so that a caller's mistake is a ValueError and not a crash.
#pragma once

#include <stdexcept>

#include "kernels.h"

namespace draftline {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

inline bool within(Index index, Index count) { return index >= 0 && index < count; }

}  // namespace draftline
