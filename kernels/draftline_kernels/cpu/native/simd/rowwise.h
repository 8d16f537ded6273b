// The small operations, each fused into one pass over a row.
#pragma once

#include <cmath>

#include "vec.h"

namespace draftline {
namespace {

void rms_norm(Rows x, const Rows* addend, const float* weight, float epsilon, Rows y) {
#pragma omp for schedule(static)
  for (Index row = 0; row < x.count; ++row) {
    Vec squares = Vec::all(0);
    for (Index i = 0; i < x.width; i += kLanes) {
      Vec value = load_some(x[row] + i, x.width - i);
      if (addend != nullptr) value = value + load_some((*addend)[row] + i, x.width - i);
      value.store(x[row] + i);
      squares = fma(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / static_cast<float>(x.width) + epsilon);
    for (Index i = 0; i < x.width; ++i) y[row][i] = x[row][i] * scale * weight[i];
  }
}

// What makes the mean square of some values 1.
inline float inverse_size(const float* x, Index width, float epsilon) {
  Vec squares = Vec::all(0);
  for (Index i = 0; i < width; i += kLanes) {
    const Vec value = load_some(x + i, width - i);
    squares = fma(value, value, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + epsilon);
}

void layer_norm(Rows x, Rows addend, const float* weight, const float* bias, float epsilon, Rows y) {
#pragma omp for schedule(static)
  for (Index row = 0; row < x.count; ++row) {
    Vec total = Vec::all(0);
    for (Index i = 0; i < x.width; i += kLanes) {
      const Vec value = load_some(x[row] + i, x.width - i) + load_some(addend[row] + i, x.width - i);
      value.store(x[row] + i);
      total = total + value;
    }
    const float mean = sum_of(total) / static_cast<float>(x.width);
    for (Index i = 0; i < x.width; ++i) y[row][i] = x[row][i] - mean;
    const float scale = inverse_size(y[row], x.width, epsilon);
    for (Index i = 0; i < x.width; ++i) y[row][i] = y[row][i] * scale * weight[i] + bias[i];
  }
}

void rms_norm_heads(Rows x, const float* weight, Index head_width, float epsilon) {
#pragma omp for schedule(static)
  for (Index row = 0; row < x.count; ++row) {
    for (Index start = 0; start < x.width; start += head_width) {
      const float scale = inverse_size(x[row] + start, head_width, epsilon);
      for (Index i = start; i < start + head_width; ++i) x[row][i] = x[row][i] * scale * weight[i];
    }
  }
}

// Half of `1 + tanh(t)` is the sigmoid of `2 * t`.
void gelu(Rows x, Rows y) {
#pragma omp for schedule(static)
  for (Index row = 0; row < x.count; ++row) {
    for (Index i = 0; i < x.width; i += kLanes) {
      const Vec value = load_some(x[row] + i, x.width - i);
      const Vec cubic = value * fma(value * value, Vec::all(0.044715F), Vec::all(1));
      (value / (Vec::all(1) + exp(cubic * Vec::all(-1.59576912F)))).store(y[row] + i);
    }
  }
}

void gated_silu(Rows x, Rows y) {
#pragma omp for schedule(static)
  for (Index row = 0; row < x.count; ++row) {
    for (Index i = 0; i < y.width; i += kLanes) {
      const Vec gate = load_some(x[row] + i, y.width - i);
      const Vec up = load_some(x[row] + y.width + i, y.width - i);
      (gate / (Vec::all(1) + exp(Vec::all(0) - gate)) * up).store(y[row] + i);
    }
  }
}

// Calls `write(element, value)` for each element of the rotated head.
template <class Write>
void rotate(const float* head, Index width, const float* cosines, Index pairs, Write write) {
  const float* sines = cosines + pairs;
  for (Index i = 0; i < pairs; ++i) write(i, head[i] * cosines[i] - head[pairs + i] * sines[i]);
  for (Index i = 0; i < pairs; ++i) write(pairs + i, head[pairs + i] * cosines[i] + head[i] * sines[i]);
  for (Index i = 2 * pairs; i < width; ++i) write(i, head[i]);
}

void rotate_and_store(const StepPlan& step, Rows qkv, Rotary rotary, CacheLayer cache, Rows queries) {
  const Index width = cache.key_width, group = queries.width / width / cache.heads;
  const Index pair_step = cache.pair_step();
  // Split by head, since neighbouring slots' keys share cache lines.
#pragma omp for schedule(static) collapse(2)
  for (Index head = 0; head < cache.heads; ++head) {
    for (Index row = 0; row < qkv.count; ++row) {
      const float* cosines = rotary.table + 2 * rotary.pairs * step.positions[row];
      for (Index start = head * group * width; start < (head + 1) * group * width; start += width) {
        float* query = queries[row] + start;
        rotate(qkv[row] + start, width, cosines, rotary.pairs, [&](Index i, float x) { query[i] = x; });
      }
      const float* keys = qkv[row] + queries.width;
      Bf16* key = cache.head(head) + cache.key(step.slots[row]);
      rotate(keys + head * width, width, cosines, rotary.pairs,
             [&](Index i, float x) { key[(i >> 1) * pair_step + (i & 1)] = to_bf16(x); });
      if (cache.is_latent) continue;

      const float* source = keys + cache.heads * width + head * cache.value_width;
      Bf16* value = cache.head(head) + cache.value(step.slots[row]);
      for (Index i = 0; i < cache.value_width; ++i) value[i] = to_bf16(source[i]);
    }
  }
}

}  // namespace
}  // namespace draftline
