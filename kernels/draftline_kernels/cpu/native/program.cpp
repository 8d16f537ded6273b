#include "program.h"

#include <algorithm>

#include "require.h"
#include "team.h"

namespace draftline {
namespace {

constexpr Index kMaxBuffers = 1024, kMaxWidth = 1 << 24;

}  // namespace

Program::Program(const Kernels& kernels, const KvCache& kv_cache, const KvCache* window_cache,
                 const StateCache* states)
    : kernels_(kernels), states_(states) {
  for (const KvCache* each : {&kv_cache, window_cache}) {
    if (each != nullptr) pagings_.push_back({*each, Planner(*each), {}});
  }
}

void Program::embed(const Matrix& table, bool by_position, View y) {
  require(y.width == table.panels().inputs && !y.outputs_only, "embed: the result does not fit the table");
  require(table.panels().format != Format::kFp8, "embed: a table cannot be FP8");
  Index& limit = by_position ? positions_ : vocabulary_;
  limit = std::min(limit, table.panels().outputs);
  record({y}, [this, &table, by_position, y] {
    const std::int32_t* indices = by_position ? plan().positions : plan().token_ids;
    parallel_for(row_count_, [&](Index row) { table.read_row(indices[row], rows(y)[row]); });
  });
}

void Program::linear(View x, const Matrix& weight, std::optional<Floats> bias, View y) {
  const Index inputs = weight.panels().inputs, outputs = weight.panels().outputs;
  require_same_rows(x, y);
  require(x.width == weight.count() * inputs && y.width == weight.count() * outputs,
          "linear: the widths do not fit the weight");
  require(!bias || std::ssize(*bias) == y.width, "linear: the bias does not fit the weight");
  reserve_scratch_for(weight);
  record({x, y}, [=, this, &weight] {
    // Heads must run in order: a head's last vector store may overwrite the start of the next head.
    for (Index head = 0; head < weight.count(); ++head) {
      multiply(rows(x).columns(head * inputs, inputs), weight.panels(head),
               bias ? bias->data() + head * outputs : nullptr, rows(y).columns(head * outputs, outputs));
    }
  });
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

void Program::rms_norm_heads(View x, Floats weight, Index head_dim, float epsilon) {
  const Index width = std::ssize(weight);
  require(head_dim > 0 && width % head_dim == 0 && width <= x.width, "rms_norm_heads: the heads do not fit");
  record({x},
         [=, this] { kernels_.rms_norm_heads(rows(x).columns(0, width), weight.data(), head_dim, epsilon); });
}

void Program::layer_norm(View x, View addend, Floats weight, Floats bias, float epsilon, View y) {
  require_same_rows(x, y);
  require_same_rows(x, addend);
  for (const Index width : {addend.width, y.width, Index{std::ssize(weight)}, Index{std::ssize(bias)}})
    require(width == x.width, "layer_norm: the widths differ");
  record({x, addend, y}, [=, this] {
    kernels_.layer_norm(rows(x), rows(addend), weight.data(), bias.data(), epsilon, rows(y));
  });
}

void Program::gelu(View x, View y) {
  require_same_rows(x, y);
  require(x.width == y.width, "gelu: the widths differ");
  record({x, y}, [=, this] { kernels_.gelu(rows(x), rows(y)); });
}

void Program::gated(View x, Gating gating, View y) {
  require_same_rows(x, y);
  require(x.width == 2 * y.width, "gated: the input must be twice as wide as the result");
  record({x, y}, [=, this] { kernels_.gated(rows(x), gating, rows(y)); });
}

void Program::add(View x, View other, View y) {
  require_same_rows(x, y);
  require_same_rows(other, y);
  require(x.width == y.width && other.width == y.width, "add: the widths differ");
  record({x, other, y}, [=, this] {
    parallel_for(rows(y).count, [&](Index row) {
      std::transform(rows(x)[row], rows(x)[row] + x.width, rows(other)[row], rows(y)[row], std::plus());
    });
  });
}

void Program::scale(View x, Floats factors, View y) {
  require_same_rows(x, y);
  require(x.width == y.width && (factors.size() == 1 || std::ssize(factors) == x.width),
          "scale: the widths differ");
  record({x, y}, [=, this] {
    parallel_for(rows(y).count, [&](Index row) {
      const float* values = rows(x)[row];
      float* results = rows(y)[row];
      for (Index i = 0; i < x.width; ++i) results[i] = values[i] * factors[factors.size() == 1 ? 0 : i];
    });
  });
}

void Program::sigmoid_gate(View x, View gates, View y) {
  require_same_rows(x, y);
  require_same_rows(gates, y);
  require(x.width == y.width && (gates.width == 1 || gates.width == x.width),
          "sigmoid_gate: the widths differ");
  record({x, gates, y}, [=, this] { kernels_.sigmoid_gate(rows(x), rows(gates), rows(y)); });
}

void Program::softcap(View x, float cap, View y) {
  require_same_rows(x, y);
  require(x.width == y.width, "softcap: the widths differ");
  record({x, y}, [=, this] { kernels_.softcap(rows(x), cap, rows(y)); });
}

void Program::rotate_and_store(View qkv, Index layer, RopeTable rope, Index positions, View queries) {
  const auto found = find_layer(layer);
  const KvCacheLayer kv_cache = found.second;
  require_same_rows(qkv, queries);
  const Index stored = qkv.width - query_heads(queries, kv_cache) * kv_cache.key_dim;
  require(stored == 0 || stored == kv_cache.slot_width(),
          "rotate_and_store: the input does not fit the cache");
  require(2 * rope.pairs <= kv_cache.key_dim, "rotate_and_store: the rotary table is wider than a head");
  positions_ = std::min(positions_, positions);
  record({qkv, queries},
         [=, this] { kernels_.rotate_and_store(*found.first, rows(qkv), rope, kv_cache, rows(queries)); });
}

void Program::attend(View queries, Index layer, float scale, std::optional<Floats> sinks, View y) {
  const auto found = find_layer(layer);
  const KvCacheLayer kv_cache = found.second;
  const Index heads = query_heads(queries, kv_cache);
  require_same_rows(queries, y);
  require(y.width == heads * kv_cache.value_dim, "attend: the result does not fit the cache");
  require(scale > 0, "attend: the scale must be positive");
  require(!sinks || std::ssize(*sinks) == heads, "attend: each head needs one sink");
  const Scoring scoring{scale, sinks ? sinks->data() : nullptr};
  record({queries, y}, [=, this] {
    kernels_.attend(*found.first, rows(queries), kv_cache, scoring, rows(y), scratch_.data());
  });
}

void Program::delta_rule(View x, View gates, Index layer, std::array<Floats, 4> constants, float epsilon,
                         View y) {
  require(states_ != nullptr, "delta_rule: the program has no recurrent states");
  const StateHeads heads = states_->layer(layer);
  require(!x.outputs_only && !gates.outputs_only && !y.outputs_only && y.width == states_->value_width() &&
              x.width == heads.convolved_width() + y.width && gates.width == 2 * heads.value_heads,
          "delta_rule: the views do not fit the states");
  require(y.buffer != x.buffer && y.buffer != gates.buffer, "delta_rule: it cannot work in place");
  const auto [convolution, log_rates, step_biases, norm] = constants;
  require(std::ssize(convolution) == kTaps * heads.convolved_width() &&
              std::ssize(log_rates) == heads.value_heads && std::ssize(step_biases) == heads.value_heads &&
              std::ssize(norm) == heads.value_dim,
          "delta_rule: the weights do not fit the states");
  const DeltaWeights weights{convolution.data(), log_rates.data(), step_biases.data(), norm.data(), epsilon};
  record({x, gates, y}, [=, this] {
    kernels_.delta_rule(state_plan_, rows(x), rows(gates), heads, weights, rows(y), scratch_.data());
  });
}

void Program::outputs(View x, View y) {
  require(!x.outputs_only && y.outputs_only && x.width == y.width, "outputs: the views do not fit");
  record({x, y}, [=, this] {
    parallel_for(output_count_,
                 [&](Index row) { std::copy_n(rows(x)[plan().output_rows[row]], x.width, rows(y)[row]); });
  });
}

void Program::columns(View x, Index start, View y) {
  require_same_rows(x, y);
  require(start >= 0 && start + y.width <= x.width, "columns: the range lies outside the input");
  record({x, y}, [=, this] {
    parallel_for(rows(x).count, [&](Index row) { std::copy_n(rows(x)[row] + start, y.width, rows(y)[row]); });
  });
}

void Program::take_columns(View x, Floats order, View y) {
  require_same_rows(x, y);
  const auto is_column = [&](float index) { return index >= 0 && index < static_cast<float>(x.width); };
  require(std::ssize(order) == y.width && std::ranges::all_of(order, is_column),
          "take_columns: the order does not fit");
  record({x, y}, [=, this] {
    parallel_for(rows(y).count, [&](Index row) {
      const float* values = rows(x)[row];
      std::ranges::transform(order, rows(y)[row],
                             [&](float index) { return values[static_cast<Index>(index)]; });
    });
  });
}

void Program::join(View first, View second, Index heads, View y) {
  require_same_rows(first, y);
  require_same_rows(second, y);
  require(heads > 0 && first.width % heads == 0 && second.width % heads == 0 &&
              y.width == first.width + second.width,
          "join: the widths do not fit");
  record({first, second, y}, [=, this] {
    parallel_for(rows(y).count, [&](Index row) {
      float* place = rows(y)[row];
      for (Index head = 0; head < heads; ++head) {
        for (const View part : {first, second})
          place = std::copy_n(rows(part)[row] + head * part.width / heads, part.width / heads, place);
      }
    });
  });
}

void Program::pause(View x, std::function<void()> callback) { record({x}, std::move(callback)); }

void Program::run(const Step& step, const Step& windowed, int threads) {
  set_thread_count(threads);
  for (Paging& paging : pagings_)
    paging.plan = paging.planner.plan(&paging == pagings_.data() ? step : windowed);
  if (states_ != nullptr) state_plan_ = states_->plan(step);
  for (const Index token : step.token_ids)
    require(within(token, vocabulary_), "a token lies outside the vocabulary");
  for (const Index position : step.positions)
    require(within(position, positions_), "a position lies outside the context");
  row_count_ = std::ssize(step.token_ids);
  output_count_ = std::ssize(step.output_rows);
  reserve_workspaces(threads);
  for (const auto& call : calls_) call();
}

void Program::release_working_memory() {
  for (Buffer& buffer : buffers_) buffer.workspace.release();
  scratch_.release();
}

std::pair<Rows, Workspace::Storage> Program::result(View view) const {
  require(within(view.buffer, std::ssize(buffers_)), "the program has no such buffer");
  const Buffer& buffer = buffers_[view.buffer];
  require(buffer.workspace.storage() && view.width > 0 &&
              Rows::stride_for(view.width) <= (view.outputs_only ? buffer.output_stride : buffer.row_stride),
          "the program wrote no such view");
  return {rows(view), buffer.workspace.storage()};
}

void Program::require_same_rows(View x, View y) {
  require(x.outputs_only == y.outputs_only, "an operation mixes all rows with output rows");
}

void Program::reserve_scratch_for(const Matrix& weight) {
  widest_input_ = std::max(widest_input_, weight.panels().depth());
}

void Program::multiply(Rows x, const Panels& weight, const float* bias, Rows y) const {
  const auto narrow = weight.format == Format::kFp8 ? kernels_.fp8_linear : kernels_.integer_linear;
  (weight.bits == 16 ? kernels_.linear : narrow)(x, weight, bias, y, scratch_.data());
}

void Program::record(std::initializer_list<View> views, std::function<void()> call) {
  for (const View view : views) {
    require(within(view.width - 1, kMaxWidth) && within(view.buffer, kMaxBuffers),
            "a view is empty, too wide or names no buffer");
    if (view.buffer >= std::ssize(buffers_)) buffers_.resize(view.buffer + 1);
    Buffer& buffer = buffers_[view.buffer];
    Index& stride = view.outputs_only ? buffer.output_stride : buffer.row_stride;
    stride = std::max(stride, Rows::stride_for(view.width));
  }
  calls_.push_back(std::move(call));
}

std::pair<const StepPlan*, KvCacheLayer> Program::find_layer(Index layer) const {
  const Index first_layers = pagings_[0].kv_cache.layers();
  const bool is_windowed = pagings_.size() > 1 && layer >= first_layers;
  const Paging& paging = pagings_[is_windowed ? 1 : 0];
  return {&paging.plan, paging.kv_cache.layer(is_windowed ? layer - first_layers : layer)};
}

Index Program::query_heads(View queries, const KvCacheLayer& kv_cache) {
  require(!queries.outputs_only && queries.width % (kv_cache.kv_heads * kv_cache.key_dim) == 0,
          "the queries do not divide among the cache's heads");
  return queries.width / kv_cache.key_dim;
}

Rows Program::rows(View view) const {
  return {buffers_[view.buffer].workspace.data(), view.outputs_only ? output_count_ : row_count_, view.width,
          Rows::stride_for(view.width)};
}

void Program::reserve_workspaces(int threads) {
  for (Buffer& buffer : buffers_) {
    buffer.workspace.reserve(std::max(row_count_ * buffer.row_stride, output_count_ * buffer.output_stride));
  }
  Index scratch = std::max(row_count_, output_count_) * widest_input_;
  for (const Paging& paging : pagings_)
    scratch = std::max(scratch, threads * attention_scratch(paging.plan.max_length, paging.kv_cache.shape()));
  if (states_ != nullptr) scratch = std::max(scratch, threads * states_->layer(0).scratch_size());
  scratch_.reserve(scratch);
}

}  // namespace draftline
