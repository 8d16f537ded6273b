// Recurrent layers. `draftline_kernels.recurrent` states the arithmetic.
#pragma once

#include <bit>
#include <cmath>

#include "rowwise.h"

namespace draftline {
namespace {

// Vectors of a matrix's columns that are summed at a time. Each has one sum for the key, and one for the
// query.
constexpr Index kStateVectors = std::clamp<Index>(kAccumulators / 2, 1, 8);

inline Vec silu(Vec x) { return x / (Vec::all(1) + exp(Vec::all(0) - x)); }

inline float dot(const float* first, const float* second, Index count) {
  Vec sums = Vec::all(0);
  for (Index i = 0; i < count; i += kLanes)
    sums = fma(load_some(first + i, count - i), load_some(second + i, count - i), sums);
  return sum_of(sums);
}

// Calls `body(first column, columns in a vector, vectors)` for whole vectors, and then for any partial one.
inline void for_each_column_block(Index columns, auto body) {
  const Index whole = columns / kLanes * kLanes;
  for (Index first = 0; first < whole; first += kStateVectors * kLanes) {
    with_constant<kStateVectors>((whole - first) / kLanes, [&](auto vectors) {
      body(first, std::integral_constant<Index, kLanes>{}, vectors);
    });
  }
  if (whole < columns) body(whole, columns - whole, std::integral_constant<Index, 1>{});
}

// `result` may be `source`.
void update_state(const StateHeads& heads, const float* source, const float* entry, float* result) {
  const Index key_dim = heads.key_dim, value_dim = heads.value_dim, channels = heads.channels();
  const float *key = entry + channels, *delta = key + key_dim;
  const Vec decay = Vec::all(delta[value_dim]);
  for_each_column_block(value_dim, [=](Index first, auto lanes, auto vectors) {
    Vec deltas[decltype(vectors)::value];
    for (Index i = 0; i < vectors; ++i) deltas[i] = load_some(delta + first + i * kLanes, lanes);
    for (Index row = 0; row < key_dim; ++row) {
      const Vec factor = Vec::all(key[row]);
#pragma GCC unroll 8
      for (Index i = 0; i < decltype(vectors)::value; ++i) {
        const Index place = row * value_dim + first + i * kLanes;
        store_some(fma(factor, deltas[i], decay * load_some(source + place, lanes)), result + place, lanes);
      }
    }
  });
  const Index window = key_dim * value_dim, kept = (kTaps - 2) * channels;
  std::memmove(result + window, source + window + channels, kept * sizeof(float));
  std::copy_n(entry, channels, result + window + kept);
}

// One value head of one request.
class DeltaHead {
 public:
  DeltaHead(const StateHeads& heads, const DeltaWeights& weights, Index head, float* scratch)
      : heads_(heads),
        weights_(weights),
        head_(head),
        branch_(scratch),
        entry_(branch_ + heads.state_size()),
        mixed_(entry_ + heads.entry_size()) {}

  void run(const StatePlan& step, Index request, Rows x, Rows gates, Rows y) {
    float* own = heads_.state(step.states[request], head_);
    const std::int32_t* nodes = step.node_entries + request * step.nodes;
    for (Index row = step.row_starts[request]; row < step.row_starts[request + 1]; ++row) {
      float* result = y[row] + head_ * heads_.value_dim;
      if (const std::uint64_t mask = step.masks[row]) {
        const float* state = after(own, mask ^ std::bit_floor(mask), nodes);
        evaluate(state, x[row], gates[row], heads_.entry(nodes[std::bit_width(mask) - 1], head_), result);
        continue;
      }
      evaluate(own, x[row], gates[row], entry_, result);
      update_state(heads_, own, entry_, own);
      if (step.saved_states[row] != kNone)
        std::memmove(heads_.state(step.saved_states[row], head_), own, heads_.state_size() * sizeof(float));
    }
  }

 private:
  // The state after a node's ancestors. A sibling or a child of the last node goes on from its branch.
  const float* after(const float* own, std::uint64_t ancestors, const std::int32_t* nodes) {
    if ((in_branch_ & ~ancestors) != 0) in_branch_ = 0;
    while (in_branch_ != ancestors) {
      const int node = std::countr_zero(ancestors ^ in_branch_);
      update_state(heads_, in_branch_ != 0 ? branch_ : own, heads_.entry(nodes[node], head_), branch_);
      in_branch_ |= std::uint64_t{1} << node;
    }
    return ancestors != 0 ? branch_ : own;
  }

  void evaluate(const float* state, const float* x, const float* gates, float* entry, float* result) const {
    const Index key_dim = heads_.key_dim, value_dim = heads_.value_dim;
    convolve(state + key_dim * value_dim, x, entry);
    float *query = mixed_, *key = entry + heads_.channels(), *delta = key + key_dim;
    normalize(mixed_ + key_dim, 1, key);
    normalize(mixed_, 1 / std::sqrt(static_cast<float>(key_dim)), query);

    const float step = gates[heads_.value_heads + head_] + weights_.step_biases[head_];
    const float softplus = std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)));
    // The floor keeps slow subnormal numbers out of the matrix.
    delta[value_dim] = std::exp(std::max(-std::exp(weights_.log_rates[head_]) * softplus, -60.0F));
    const Vec decay = Vec::all(delta[value_dim]), beta = Vec::all(1 / (1 + std::exp(-gates[head_])));
    const Vec overlap = Vec::all(dot(query, key, key_dim));
    for_each_column_block(value_dim, [&](Index first, auto lanes, auto vectors) {
      Vec by_key[decltype(vectors)::value], by_query[decltype(vectors)::value];
      for (Index i = 0; i < vectors; ++i) by_key[i] = by_query[i] = Vec::all(0);
      for (Index row = 0; row < key_dim; ++row) {
#pragma GCC unroll 8
        for (Index i = 0; i < decltype(vectors)::value; ++i) {
          const Vec cells = load_some(state + row * value_dim + first + i * kLanes, lanes);
          by_key[i] = fma(Vec::all(key[row]), cells, by_key[i]);
          by_query[i] = fma(Vec::all(query[row]), cells, by_query[i]);
        }
      }
      for (Index i = 0, column = first; i < vectors; ++i, column += kLanes) {
        const Vec change = beta * (load_some(mixed_ + 2 * key_dim + column, lanes) - decay * by_key[i]);
        store_some(change, delta + column, lanes);
        store_some(fma(overlap, change, decay * by_query[i]), result + column, lanes);
      }
    });
    norm_and_gate(x + heads_.convolved_width() + head_ * value_dim, result);
  }

  // Copies this head's query, key and value to `inputs`, and convolves them into `mixed_`.
  void convolve(const float* window, const float* x, float* inputs) const {
    const Index keys = heads_.key_heads * heads_.key_dim, channels = heads_.channels();
    const Index query = head_ / (heads_.value_heads / heads_.key_heads) * heads_.key_dim;
    const Index starts[] = {query, keys + query, 2 * keys + head_ * heads_.value_dim};
    for (Index part = 0; part < 3; ++part) {
      const Index size = part < 2 ? heads_.key_dim : heads_.value_dim, first = part * heads_.key_dim;
      std::copy_n(x + starts[part], size, inputs + first);
      for (Index i = 0; i < size; i += kLanes) {
        Vec sums = Vec::all(0);
        for (Index tap = 0; tap < kTaps; ++tap) {
          const float* values = tap + 1 < kTaps ? window + tap * channels : inputs;
          const float* weights = weights_.convolution + tap * heads_.convolved_width() + starts[part];
          sums = fma(load_some(weights + i, size - i), load_some(values + first + i, size - i), sums);
        }
        store_some(silu(sums), mixed_ + first + i, size - i);
      }
    }
  }

  void normalize(const float* x, float length, float* result) const {
    const float scale = length / std::sqrt(dot(x, x, heads_.key_dim) + 1e-6F);
    for (Index i = 0; i < heads_.key_dim; ++i) result[i] = x[i] * scale;
  }

  void norm_and_gate(const float* gate, float* result) const {
    const Index size = heads_.value_dim;
    const Vec scale = Vec::all(inverse_rms(result, size, weights_.epsilon));
    for (Index i = 0; i < size; i += kLanes) {
      const Vec normed = load_some(result + i, size - i) * scale * load_some(weights_.norm + i, size - i);
      store_some(normed * silu(load_some(gate + i, size - i)), result + i, size - i);
    }
  }

  const StateHeads& heads_;
  const DeltaWeights& weights_;
  Index head_;
  float *branch_, *entry_, *mixed_;  // In the thread's scratch space.
  std::uint64_t in_branch_ = 0;      // The nodes whose updates `branch_` has had.
};

void delta_rule(const StatePlan& step, Rows x, Rows gates, const StateHeads& heads,
                const DeltaWeights& weights, Rows y, float* scratch) {
  // By head first, so that the threads share a long prefill.
  parallel_for(heads.value_heads * step.requests, [&](Index task) {
    DeltaHead(heads, weights, task / step.requests, scratch + thread_index() * heads.scratch_size())
        .run(step, task % step.requests, x, gates, y);
  });
}

}  // namespace
}  // namespace draftline
