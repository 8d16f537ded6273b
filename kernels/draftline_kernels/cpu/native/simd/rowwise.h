// The small operations, each fused into one pass over a row.
#pragma once

#include <cmath>
#include <vector>

#include "kv_head.h"

namespace draftline {
namespace {

void rms_norm(Rows x, const Rows* addend, const float* weight, float epsilon, Rows y) {
  parallel_for(x.count, [&](Index row) {
    Vec squares = Vec::all(0);
    for (Index i = 0; i < x.width; i += kLanes) {
      Vec value = load_some(x[row] + i, x.width - i);
      if (addend != nullptr) value = value + load_some((*addend)[row] + i, x.width - i);
      value.store(x[row] + i);
      squares = fma(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / static_cast<float>(x.width) + epsilon);
    for (Index i = 0; i < x.width; ++i) y[row][i] = x[row][i] * scale * weight[i];
  });
}

// 1 / sqrt(mean(x * x) + epsilon).
inline float inverse_rms(const float* x, Index width, float epsilon) {
  Vec squares = Vec::all(0);
  for (Index i = 0; i < width; i += kLanes) {
    const Vec value = load_some(x + i, width - i);
    squares = fma(value, value, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + epsilon);
}

void layer_norm(Rows x, Rows addend, const float* weight, const float* bias, float epsilon, Rows y) {
  parallel_for(x.count, [&](Index row) {
    Vec total = Vec::all(0);
    for (Index i = 0; i < x.width; i += kLanes) {
      const Vec value = load_some(x[row] + i, x.width - i) + load_some(addend[row] + i, x.width - i);
      value.store(x[row] + i);
      total = total + value;
    }
    const float mean = sum_of(total) / static_cast<float>(x.width);
    for (Index i = 0; i < x.width; ++i) y[row][i] = x[row][i] - mean;
    const float scale = inverse_rms(y[row], x.width, epsilon);
    for (Index i = 0; i < x.width; ++i) y[row][i] = y[row][i] * scale * weight[i] + bias[i];
  });
}

void rms_norm_heads(Rows x, const float* weight, Index head_dim, float epsilon) {
  parallel_for(x.count, [&](Index row) {
    for (Index start = 0; start < x.width; start += head_dim) {
      const float scale = inverse_rms(x[row] + start, head_dim, epsilon);
      for (Index i = start; i < start + head_dim; ++i) x[row][i] = x[row][i] * scale * weight[i];
    }
  });
}

// The tanh approximation, computed through `(1 + tanh(t)) / 2 = sigmoid(2 * t)`.
void gelu(Rows x, Rows y) {
  parallel_for(x.count, [&](Index row) {
    for (Index i = 0; i < x.width; i += kLanes) {
      const Vec value = load_some(x[row] + i, x.width - i);
      const Vec cubic = value * fma(value * value, Vec::all(0.044715F), Vec::all(1));
      (value / (Vec::all(1) + exp(cubic * Vec::all(-1.59576912F)))).store(y[row] + i);
    }
  });
}

void gated(Rows x, Gating gating, Rows y) {
  parallel_for(x.count, [&](Index row) {
    for (Index i = 0; i < y.width; i += kLanes) {
      const Vec one = Vec::all(1), limit = Vec::all(gating.limit);
      const Vec gate = min(limit, load_some(x[row] + i, y.width - i));
      const Vec up = max(Vec::all(-gating.limit), min(limit, load_some(x[row] + y.width + i, y.width - i)));
      const Vec cubic = gate * fma(gate * Vec::all(gating.cubic), gate, one);
      (gate / (one + exp(cubic * Vec::all(-gating.slope))) * (up + Vec::all(gating.shift))).store(y[row] + i);
    }
  });
}

void sigmoid_gate(Rows x, Rows gates, Rows y) {
  parallel_for(x.count, [&](Index row) {
    for (Index i = 0; i < x.width; i += kLanes) {
      const Vec gate = gates.width == 1 ? Vec::all(*gates[row]) : load_some(gates[row] + i, x.width - i);
      (load_some(x[row] + i, x.width - i) / (Vec::all(1) + exp(Vec::all(0) - gate))).store(y[row] + i);
    }
  });
}

void softcap(Rows x, float cap, Rows y) {
  parallel_for(x.count, [&](Index row) {
    for (Index i = 0; i < x.width; i += kLanes) {
      const Vec power = exp(load_some(x[row] + i, x.width - i) * Vec::all(2 / cap));
      ((power - Vec::all(1)) / (power + Vec::all(1)) * Vec::all(cap)).store(y[row] + i);
    }
  });
}

// Applies RoPE to one head. Its first `2 * pairs` elements are the rope dimensions, and the rest (nope) are
// copied.
inline void rotate(const float* head, Index head_dim, const float* cosines, Index pairs, float* result) {
  const float* sines = cosines + pairs;
  for (Index i = 0; i < pairs; ++i) result[i] = head[i] * cosines[i] - head[pairs + i] * sines[i];
  for (Index i = 0; i < pairs; ++i) result[pairs + i] = head[pairs + i] * cosines[i] + head[i] * sines[i];
  std::copy(head + 2 * pairs, head + head_dim, result + 2 * pairs);
}

void rotate_and_store(const StepPlan& step, Rows qkv, RopeTable rope, KvCacheLayer kv_cache, Rows queries) {
  const Index key_dim = kv_cache.key_dim, group_width = queries.width / kv_cache.kv_heads;
  // Threads divide the work by KV head first, to avoid false sharing: adjacent slots' keys share cache lines.
  const Index chunks = ceil_div(qkv.count, kLanes);
  parallel_for(kv_cache.kv_heads * chunks, [&](Index task) {
    const Index head = task / chunks, first = task % chunks * kLanes;
    KvWriter writer(kv_cache, head);
    std::vector<float> key(key_dim);
    for (Index row = first; row < std::min(first + kLanes, qkv.count); ++row) {
      const float* cosines = rope.table + 2 * rope.pairs * step.positions[row];
      for (Index start = head * group_width; start < (head + 1) * group_width; start += key_dim)
        rotate(qkv[row] + start, key_dim, cosines, rope.pairs, queries[row] + start);
      if (qkv.width == queries.width) continue;
      const float *keys = qkv[row] + queries.width, *values = keys + kv_cache.kv_heads * key_dim;
      rotate(keys + head * key_dim, key_dim, cosines, rope.pairs, key.data());
      writer.store_key(step.slots[row], key.data());
      if (!kv_cache.is_mla) writer.store_value(step.slots[row], values + head * kv_cache.value_dim);
    }
  });
}

}  // namespace
}  // namespace draftline
