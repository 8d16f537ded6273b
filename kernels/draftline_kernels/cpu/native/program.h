// A forward pass, recorded once and replayed for steps of any size.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "matrix.h"
#include "plan.h"
#include "state_cache.h"
#include "workspace.h"

namespace draftline {

// Activations that live in one of the program's buffers.
struct View {
  Index buffer, width;
  bool outputs_only;
};

// As `draftline_kernels.Routing`.
struct Routing {
  Index chosen, groups, chosen_groups;
  bool normalizes;
  float scale;
  Index shared;
};

// As `draftline_kernels.ExpertOptions`.
struct ExpertOptions {
  using Floats = std::optional<std::span<const float>>;

  Gating gating;
  Floats gate_up_bias, down_bias;
};

// The caller must keep the caches and every recorded weight alive.
class Program {
 public:
  using Floats = std::span<const float>;

  // The layers of any second cache are numbered after those of the first.
  Program(const Kernels& kernels, const KvCache& kv_cache, const KvCache* window_cache,
          const StateCache* states);

  void embed(const Matrix& table, bool by_position, View y);
  // With a stack of weights, head `i` of `x` is multiplied by weight `i`.
  void linear(View x, const Matrix& weight, std::optional<Floats> bias, View y);
  void rms_norm(View x, std::optional<View> addend, Floats weight, float epsilon, View y);
  void rms_norm_heads(View x, Floats weight, Index head_dim, float epsilon);
  void layer_norm(View x, View addend, Floats weight, Floats bias, float epsilon, View y);
  void gelu(View x, View y);
  void gated(View x, Gating gating, View y);
  void add(View x, View other, View y);
  void scale(View x, Floats factors, View y);
  void sigmoid_gate(View x, View gates, View y);
  void softcap(View x, float cap, View y);
  // If `qkv` is only as wide as the queries, nothing is stored.
  void rotate_and_store(View qkv, Index layer, RopeTable rope, Index positions, View queries);
  void attend(View queries, Index layer, float scale, std::optional<Floats> sinks, View y);
  void delta_rule(View x, View gates, Index layer, std::array<Floats, 4> constants, float epsilon, View y);
  void outputs(View x, View y);
  void columns(View x, Index start, View y);
  void take_columns(View x, Floats order, View y);
  void join(View first, View second, Index heads, View y);

  // In moe.cpp. `weights` has a column for each expert, and 0 where the row does not take it.
  void route(View scores, Floats bias, Routing routing, bool softmax, std::optional<Floats> scales,
             View weights);
  void mix_experts(View x, View weights, const Matrix& gate_up, const Matrix& down, ExpertOptions options,
                   std::array<View, 2> temporaries, View y);

  // The thread that called `run` calls `callback` here. It may throw.
  void pause(View x, std::function<void()> callback);

  void run(const Step& step, const Step& windowed, int threads);
  void release_working_memory();  // The next run allocates it again.

  // The rows that the last run wrote to a view, and the storage that keeps them alive.
  std::pair<Rows, Workspace::Storage> result(View view) const;

 private:
  struct Buffer {
    Index row_stride = 0, output_stride = 0;  // The largest strides of all-row and output-row views.
    Workspace workspace;
  };

  // A KV cache, and its plan of the step being run.
  struct Paging {
    const KvCache& kv_cache;
    Planner planner;
    StepPlan plan;
  };

  static void require_same_rows(View x, View y);
  void reserve_scratch_for(const Matrix& weight);
  void multiply(Rows x, const Panels& weight, const float* bias, Rows y) const;
  void record(std::initializer_list<View> views, std::function<void()> call);
  static Index query_heads(View queries, const KvCacheLayer& kv_cache);
  std::pair<const StepPlan*, KvCacheLayer> find_layer(Index layer) const;
  const StepPlan& plan() const { return pagings_[0].plan; }
  Rows rows(View view) const;
  void reserve_workspaces(int threads);

  const Kernels& kernels_;
  std::vector<Paging> pagings_;
  const StateCache* states_;
  std::vector<std::function<void()>> calls_;
  std::vector<Buffer> buffers_;
  Index vocabulary_ = INT32_MAX, positions_ = INT32_MAX, widest_input_ = 0;

  // The step being run.
  Index row_count_ = 0, output_count_ = 0;
  StatePlan state_plan_{};
  Workspace scratch_;
};

}  // namespace draftline
