#include "program.h"

#include <omp.h>

#include <algorithm>

#include "require.h"

namespace draftline {
namespace {

// Untouched pages are free, so growing in big strides costs nothing.
void reserve(Program::Storage& storage, Index floats) {
  if (!storage || storage->size() < floats) storage = std::make_shared<Pages<float>>(2 * floats);
}

void require_same_rows(View x, View y) {
  require(x.outputs_only == y.outputs_only, "an operation mixes all rows with output rows");
}

}  // namespace

void Program::embed(const Matrix& table, View y) {
  require(y.width == table.panels().inputs && !y.outputs_only, "embed: the result does not fit the table");
  vocabulary_ = std::min(vocabulary_, table.panels().outputs);
  record({y}, [this, &table, y] {
#pragma omp for schedule(static)
    for (Index row = 0; row < row_count_; ++row) table.read_row(plan_.token_ids[row], rows(y)[row]);
  });
}

void Program::linear(View x, const Matrix& weight, std::optional<Floats> bias, View y) {
  const Panels panels = weight.panels();
  require_same_rows(x, y);
  require(x.width == panels.inputs && y.width == panels.outputs, "linear: the widths do not fit the weight");
  require(!bias || std::ssize(*bias) == y.width, "linear: the bias does not fit the weight");
  widest_input_ = std::max(widest_input_, round_up(x.width, Panels::kGroup));
  const auto multiply = panels.bits == 16 ? kernels_.linear : kernels_.integer_linear;
  record({x, y},
         [=, this] { multiply(rows(x), panels, bias ? bias->data() : nullptr, rows(y), scratch_->data()); });
}

void Program::rms_norm(View x, std::optional<View> addend, Floats weight, float epsilon, View y) {
  const View other = addend.value_or(x);
  require_same_rows(x, y);
  require_same_rows(x, other);
  require(std::ssize(weight) == x.width && y.width == x.width && other.width == x.width,
          "rms_norm: the widths differ");
  record({x, other, y}, [=, this] {
    const Rows added = rows(other);
    kernels_.rms_norm(rows(x), addend ? &added : nullptr, weight.data(), epsilon, rows(y));
  });
}

void Program::gated_silu(View x, View y) {
  require_same_rows(x, y);
  require(x.width == 2 * y.width, "gated_silu: the input must be twice as wide as the result");
  record({x, y}, [=, this] { kernels_.gated_silu(rows(x), rows(y)); });
}

void Program::rotate_and_store(View qkv, Index layer, Rotary rotary, Index positions, View queries) {
  const CacheLayer cache = cache_.layer(layer);
  require_same_rows(qkv, queries);
  require(qkv.width ==
              query_heads(queries) * cache.key_width + cache.heads * (cache.key_width + cache.value_width),
          "rotate_and_store: the input does not fit the cache");
  require(2 * rotary.pairs <= cache.key_width, "rotate_and_store: the rotary table is wider than a head");
  positions_ = std::min(positions_, positions);
  record({qkv, queries},
         [=, this] { kernels_.rotate_and_store(plan_, rows(qkv), rotary, cache, rows(queries)); });
}

void Program::attend(View queries, Index layer, float scale, View y) {
  const CacheLayer cache = cache_.layer(layer);
  require_same_rows(queries, y);
  require(y.width == query_heads(queries) * cache.value_width, "attend: the result does not fit the cache");
  require(scale > 0, "attend: the scale must be positive");
  record({queries, y}, [=, this] {
    float* scratch = scratch_->data() + omp_get_thread_num() * scratch_per_thread_;
    kernels_.attend(plan_, rows(queries), cache, scale, rows(y), scratch);
  });
}

void Program::outputs(View x, View y) {
  require(!x.outputs_only && y.outputs_only && x.width == y.width, "outputs: the views do not fit");
  record({x, y}, [=, this] {
#pragma omp for schedule(static)
    for (Index row = 0; row < output_count_; ++row)
      std::copy_n(rows(x)[plan_.output_rows[row]], x.width, rows(y)[row]);
  });
}

void Program::run(const Step& step, int threads) {
  require(threads > 0, "threads must be positive");
  plan_ = planner_.plan(step);
  for (const Index token : step.token_ids)
    require(within(token, vocabulary_), "a token lies outside the vocabulary");
  for (const Index position : step.positions)
    require(within(position, positions_), "a position lies outside the context");
  row_count_ = std::ssize(step.token_ids);
  output_count_ = std::ssize(step.output_rows);
  make_room(threads);
#pragma omp parallel num_threads(threads)
  for (const auto& call : calls_) call();
}

std::pair<Rows, Program::Storage> Program::result(View view) const {
  require(within(view.buffer, std::ssize(buffers_)), "the program has no such buffer");
  const Buffer& buffer = buffers_[view.buffer];
  require(buffer.storage &&
              Rows::stride_for(view.width) <= (view.outputs_only ? buffer.output_stride : buffer.row_stride),
          "the program wrote no such view");
  return {rows(view), buffer.storage};
}

void Program::record(std::initializer_list<View> views, std::function<void()> call) {
  for (const View view : views) {
    require(view.width > 0 && within(view.buffer, std::ssize(buffers_) + 1),
            "a view is empty or skips a buffer");
    if (view.buffer == std::ssize(buffers_)) buffers_.emplace_back();
    Buffer& buffer = buffers_[view.buffer];
    Index& stride = view.outputs_only ? buffer.output_stride : buffer.row_stride;
    stride = std::max(stride, Rows::stride_for(view.width));
  }
  calls_.push_back(std::move(call));
}

Index Program::query_heads(View queries) const {
  const CacheLayer& shape = cache_.shape();
  require(!queries.outputs_only && queries.width % (shape.heads * shape.key_width) == 0,
          "the queries do not divide among the cache's heads");
  return queries.width / shape.key_width;
}

Rows Program::rows(View view) const {
  return {buffers_[view.buffer].storage->data(), view.outputs_only ? output_count_ : row_count_, view.width,
          Rows::stride_for(view.width)};
}

void Program::make_room(int threads) {
  for (Buffer& buffer : buffers_) {
    reserve(buffer.storage, std::max(row_count_ * buffer.row_stride, output_count_ * buffer.output_stride));
  }
  scratch_per_thread_ =
      attention_scratch(plan_.longest, cache_.shape().key_room(), cache_.shape().value_room());
  reserve(scratch_,
          std::max(threads * scratch_per_thread_, std::max(row_count_, output_count_) * widest_input_));
}

}  // namespace draftline
