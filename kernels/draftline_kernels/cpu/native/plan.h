// Checks a step, and resolves its block tables once for all layers.
#pragma once

#include <span>
#include <vector>

#include "kv_cache.h"

namespace draftline {

// The arrays of `draftline_kernels.step.Step`.
struct Step {
  using Ints = std::span<const std::int32_t>;

  Ints token_ids, positions, slots, prefix_lens;
  std::span<const std::uint64_t> masks;
  Ints row_starts, lengths, block_tables, output_rows;
  Ints states, saved_states, node_entries;
};

class Planner {
 public:
  explicit Planner(const KvCache& kv_cache) : kv_cache_(kv_cache) {}

  // The plan lasts until the next call.
  StepPlan plan(const Step& step);

 private:
  void check_rows(const Step& step) const;
  Index first_offset(const Step& step, Index request) const;
  void resolve(Step::Ints table, Index first, Index length);
  void form_cascade_groups(const Step& step);
  Index shared_runs(Index first, Index second) const;

  const KvCache& kv_cache_;
  std::vector<RequestPlan> requests_;
  std::vector<RowPlan> rows_;
  std::vector<CascadeGroup> cascade_groups_;
  std::vector<KeyRun> runs_;
  std::vector<Index> values_;
};

}  // namespace draftline
