// What the kernels of every instruction set share: data layouts, and a table of entry points.
//
// Every kernel sums each output element in one fixed order, whatever the number of rows or threads
// and wherever a key lies in the KV cache. That is why speculation and batching change no token.
#pragma once

#include "panels.h"

namespace draftline {

using Floats4 = float __attribute__((vector_size(16)));

struct Quarters {
  Floats4 first, second, third, fourth;
};

constexpr Index kMaxTileRows = 12;  // The most rows that a tile computes at once.
constexpr Index kMaskBits = 64;

// Activations. Each row is padded by a strip of outputs, and the padding may hold anything.
struct Rows {
  float* data;
  Index count, width, stride;

  float* operator[](Index row) const { return data + row * stride; }
  Rows rows(Index start, Index number) const { return {(*this)[start], number, width, stride}; }
  Rows columns(Index start, Index number) const { return {data + start, count, number, stride}; }

  // An odd number of cache lines, so that rows do not compete for the same cache sets.
  static constexpr Index stride_for(Index width) { return round_up(width + kLanes, 2 * kLanes) + kLanes; }
};

// One layer of the KV cache: [span][kv_head][keys, values], where a span is 256 slots. The keys of 16
// slots form a panel, so that scoring them is a matrix product. Values are [slot][value_dim].
//
// Within a span, one KV head's slots are contiguous, which helps the prefetcher. Spans are short so that
// a mostly unused KV cache leaves most of its pages untouched.
//
// With MLA only keys are stored, as [slot][key_dim], and a value is the last elements of its key.
//
// At 8 bits a word holds four signed levels in place of a `Bf16Pair`, and each key and each value ends with
// its fp32 scale. An MLA key ends with two: one for its rope part, and one for its value.
struct KvCacheLayer {
  static constexpr Index kSpan = 256;

  Bf16* data;  // Offsets and sizes count 16-bit units, also at 8 bits.
  Index kv_heads, key_dim, value_dim;
  bool is_mla;
  Index bits;
  Index window;  // The positions that a row attends to, or 0 for all.

  Index window_start(Index positions) const {
    return window > 0 ? std::max(positions - window, Index{0}) : 0;
  }
  Index slot_width() const { return kv_heads * (key_dim + (is_mla ? 0 : value_dim)); }
  Index padded_key_dim() const { return round_up(key_dim, kLanes); }
  Index padded_value_dim() const { return round_up(value_dim, kLanes); }
  Index key_size() const { return bits == 16 ? padded_key_dim() : padded_key_dim() / 2 + (is_mla ? 4 : 2); }
  Index value_size() const {
    if (is_mla) return 0;
    return bits == 16 ? padded_value_dim() : padded_value_dim() / 2 + 2;
  }
  Index span_size() const { return kSpan * (key_size() + value_size()); }
  Bf16* head(Index head) const { return data + head * span_size(); }

  // Offsets from `head`.
  Index span(Index slot) const { return slot / kSpan * kv_heads * span_size(); }
  Index key_panel(Index slot) const { return span(slot) + slot % kSpan / kLanes * kLanes * key_size(); }
  Index key(Index slot) const { return key_panel(slot) + slot % kLanes * (is_mla ? key_size() : 2); }
  Index pair_step() const { return is_mla ? 2 : 2 * kLanes; }  // Stride of a key's words.
  Index value(Index slot) const {
    if (is_mla) return key(slot) + (bits == 16 ? key_dim - value_dim : 0);
    return span(slot) + kSpan * key_size() + slot % kSpan * value_size();
  }
};

// Consecutive offsets of a request whose keys lie side by side in one panel.
struct KeyRun {
  Index panel;  // As `KvCacheLayer::key_panel` gives it.
  std::int32_t offset, lane, count;

  bool operator==(const KeyRun&) const = default;
};

// Behind every row's window there are no runs, and each value is a stand-in, which gets a weight of 0.
struct RequestPlan {
  const KeyRun* runs;   // The last is an empty sentinel, whose offset is the request's length.
  const Index* values;  // For each offset, as `KvCacheLayer::value` gives it.
};

struct RowPlan {
  Index row;
  const RequestPlan* request;
};

// Cascade attention: the rows of requests with a shared prefix, which is read once for a whole tile of
// queries. A request that shares too little is a group of its own.
struct CascadeGroup {
  const RowPlan* rows;
  Index row_count;
  Index shared_runs;  // The length of the shared prefix, in `KeyRun`s.
};

// A step, with its block tables resolved once for all layers.
struct StepPlan {
  const std::int32_t *token_ids, *positions, *slots, *prefix_lens, *output_rows;
  const std::uint64_t* masks;
  const CascadeGroup* cascade_groups;
  Index cascade_group_count, max_length;
};

constexpr Index kTaps = 4, kNone = -1;

// The states and log entries of recurrent layers, as `draftline_kernels.recurrent.StateLayout` has them.
// Both are [index][layer][value_head].
struct StateHeads {
  Index layers, key_heads, value_heads, key_dim, value_dim;
  float *states = nullptr, *entries = nullptr;

  Index all_heads() const { return layers * value_heads; }
  Index channels() const { return 2 * key_dim + value_dim; }
  Index convolved_width() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  Index state_size() const { return round_up(key_dim * value_dim + (kTaps - 1) * channels(), kLanes); }
  Index entry_size() const { return round_up(channels() + key_dim + value_dim + 1, kLanes); }
  Index scratch_size() const { return state_size() + 2 * entry_size(); }  // For one thread.
  float* state(Index index, Index head) const { return states + (index * all_heads() + head) * state_size(); }
  float* entry(Index index, Index head) const {
    return entries + (index * all_heads() + head) * entry_size();
  }
};

// A step, as recurrent layers see it.
struct StatePlan {
  Index requests, nodes;  // The size of `node_entries`.
  const std::int32_t *row_starts, *states, *saved_states, *node_entries;
  const std::uint64_t* masks;
};

// As `draftline_kernels.recurrent.DeltaWeights`.
struct DeltaWeights {
  const float *convolution, *log_rates, *step_biases, *norm;
  float epsilon;
};

struct RopeTable {
  const float* table;  // [position][cosines, sines][pairs]
  Index pairs;
};

// As `draftline_kernels.Gating`.
struct Gating {
  float slope, cubic, limit, shift;
};

// The scores that attention takes the softmax of.
struct Scoring {
  float scale;
  const float* sinks;  // One for each query head, or null.
};

constexpr Index kStagedValues = 64;  // Values of an 8-bit cache that are dequantized at a time.

// Floats of scratch space that one thread needs for staging: two panels of keys, and rows of values.
inline Index staging_scratch(const KvCacheLayer& kv_cache) {
  return (kLanes + kStagedValues / 2) * kv_cache.padded_key_dim() +
         kStagedValues / 2 * kv_cache.padded_value_dim();
}

// The same for all of attention: the staging area, and a tile's queries, sums, scores and weights.
inline Index attention_scratch(Index max_length, const KvCacheLayer& kv_cache) {
  return staging_scratch(kv_cache) + kMaxTileRows * (kv_cache.padded_key_dim() + kv_cache.padded_value_dim() +
                                                     2 * Rows::stride_for(max_length));
}

struct Kernels {
  // These run on the calling thread's team.
  void (*linear)(Rows x, Panels weight, const float* bias, Rows y, float* scratch);
  void (*integer_linear)(Rows x, Panels weight, const float* bias, Rows y, float* scratch);
  void (*fp8_linear)(Rows x, Panels weight, const float* bias, Rows y, float* scratch);
  void (*rms_norm)(Rows x, const Rows* addend, const float* weight, float epsilon, Rows y);
  void (*layer_norm)(Rows x, Rows addend, const float* weight, const float* bias, float epsilon, Rows y);
  void (*rms_norm_heads)(Rows x, const float* weight, Index head_dim, float epsilon);
  void (*gelu)(Rows x, Rows y);
  void (*gated)(Rows x, Gating, Rows y);
  void (*sigmoid_gate)(Rows x, Rows gates, Rows y);
  void (*softcap)(Rows x, float cap, Rows y);
  // If `qkv` is only as wide as the queries, nothing is stored.
  void (*rotate_and_store)(const StepPlan&, Rows qkv, RopeTable, KvCacheLayer, Rows queries);
  void (*attend)(const StepPlan&, Rows queries, KvCacheLayer, Scoring, Rows y, float* scratch);
  void (*delta_rule)(const StatePlan&, Rows x, Rows gates, const StateHeads&, const DeltaWeights&, Rows y,
                     float* scratch);
  void (*quantize)(const Bf16* weights, Range outputs, Panels destination);

  // These run on one thread.
  void (*update_state)(const StateHeads&, const float* source, const float* entry, float* result);
  float (*maximum)(const float* values, Index count);  // NaN if any value is NaN or +infinity.
  void (*exponentials)(const float* values, Index count, float shift, float scale, float* results);
  void (*random_bits)(std::uint64_t seed, std::uint32_t position, Index count, std::uint32_t* bits);
};

}  // namespace draftline
