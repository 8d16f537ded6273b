// Recurrent states, and the log entries of trees' nodes. `StateHeads` describes their layout.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan.h"

namespace draftline {

class StateCache {
 public:
  StateCache(const Kernels& kernels, int threads, const StateHeads& shape, Index states, Index entries);

  Index value_width() const { return heads_.value_heads * heads_.value_dim; }
  StateHeads layer(Index index) const;
  StatePlan plan(const Step& step) const;

  // As `draftline_kernels.recurrent.StateCache.update`.
  void update(const std::vector<Index>& updates) const;

  std::vector<std::uint8_t> read_state(Index state) const;
  void write_state(Index state, std::span<const std::uint8_t> data) const;

 private:
  std::span<std::uint8_t> bytes_of(Index state) const;

  const Kernels& kernels_;
  int threads_;
  Index state_count_, entry_count_;
  StateHeads heads_;
  Pages<float> states_, entries_;
};

}  // namespace draftline
