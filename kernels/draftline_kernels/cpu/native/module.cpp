// The Python bindings. `_native.pyi` gives the same interface to the type checker.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "isa.h"
#include "program.h"
#include "require.h"
#include "sampler.h"
#include "team.h"

namespace nb = nanobind;

namespace draftline {
namespace {

template <class Element, std::size_t Dimensions = 1>
using Array = nb::ndarray<const Element, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Ints = Array<std::int32_t>;
using IntTable = nb::ndarray<const std::int32_t, nb::c_contig, nb::device::cpu>;
using Floats = Array<float>;
using Codes = Array<std::uint8_t, 2>;
using Halves = Array<std::uint16_t, 2>;  // The bits of bf16 or fp16 numbers.
// These fields are 32-bit, so that their sums cannot overflow a 64-bit `Index`.
using ViewTuple = std::tuple<int, int, bool>;
using RoutingTuple = std::tuple<int, int, int, bool, float, int>;
using GatingTuple = std::tuple<float, float, float, float>;
using DrawTuple =
    std::tuple<std::int64_t, std::uint32_t, double, Index, double, double,
               std::optional<std::tuple<Ints, Floats, Floats>>, std::optional<Array<std::uint8_t>>>;

auto span(const auto& array) { return std::span(array.data(), array.size()); }

View view(ViewTuple fields) { return std::make_from_tuple<View>(fields); }

// A program that keeps alive the Python arrays that its recorded calls point into.
struct BoundProgram : Program {
  using Program::Program;

  Program::Floats keep(const auto& array) {
    kept.emplace_back(array);
    return span(array);
  }

  template <class Array>
  std::optional<Program::Floats> keep(const std::optional<Array>& array) {
    return array ? std::optional(keep(*array)) : std::nullopt;
  }

  std::vector<nb::ndarray<nb::ro>> kept;
};

auto array_of(const Program& program, View x) {
  const auto [rows, storage] = program.result(x);
  const nb::capsule owner(new Workspace::Storage(storage),
                          [](void* held) noexcept { delete static_cast<Workspace::Storage*>(held); });
  return nb::ndarray<nb::numpy, float>(rows.data, {std::size_t(rows.count), std::size_t(rows.width)}, owner,
                                       {rows.stride, 1});
}

auto array_of(std::vector<std::uint8_t> bytes) {
  using Bytes = decltype(bytes);
  auto* kept = new Bytes(std::move(bytes));
  const nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<Bytes*>(held); });
  return nb::ndarray<nb::numpy, std::uint8_t>(kept->data(), {kept->size()}, owner);
}

Format format_named(const std::string& name) {
  static const std::map<std::string, Format> formats{{"bf16", Format::kBf16},
                                                     {"fp8", Format::kFp8},
                                                     {"fp4", Format::kFp4},
                                                     {"levels", Format::kLevels},
                                                     {"levels and zeros", Format::kLevelsAndZeros},
                                                     {"rotated levels", Format::kRotatedLevels},
                                                     {"levels and subscales", Format::kLevelsAndSubscales}};
  require(formats.contains(name), "there is no such format");
  return formats.at(name);
}

Range outputs_of(int first, const auto& array) { return {first, first + Index(array.shape(0))}; }

// The data of an array with one element for each `group` inputs of each of the outputs.
auto data_for(const Matrix& matrix, Range outputs, const auto& array, Index group = 1) {
  require(group > 0 && Index(array.shape(0)) == outputs.size() &&
              Index(array.shape(1)) == ceil_div(matrix.panels().inputs, group),
          "the array does not fit the matrix");
  return array.data();
}

void set_weights(const Matrix& self, Index index, int first, const Halves& weights, const std::string& isa,
                 int threads) {
  set_thread_count(threads);
  const Range outputs = outputs_of(first, weights);
  self.set(index, outputs, kernels_for(isa), data_for(self, outputs, weights));
}

void set_fp8(const Matrix& self, Index index, int first, const Codes& codes, const Array<float, 2>& scales,
             int threads) {
  set_thread_count(threads);
  const Range outputs = outputs_of(first, codes);
  self.set_fp8(index, outputs, data_for(self, outputs, codes),
               data_for(self, outputs, scales, self.panels().group));
}

void set_levels(const Matrix& self, Index index, int first, const Codes& levels, const Halves& scales,
                const std::optional<Halves>& zero_points, int threads) {
  const Range outputs = outputs_of(first, levels);
  const auto by_group = [&](const Halves& array) {
    return reinterpret_cast<const Fp16*>(data_for(self, outputs, array, self.panels().group));
  };
  set_thread_count(threads);
  self.set_levels(index, outputs, data_for(self, outputs, levels), by_group(scales),
                  zero_points ? by_group(*zero_points) : nullptr);
}

auto run(BoundProgram& program, const Ints& token_ids, const Ints& positions, const Ints& slots,
         const Ints& prefix_lens, const Array<std::uint64_t>& masks, const Ints& row_starts,
         const Ints& lengths, const Array<std::int32_t, 2>& block_tables, const Ints& output_rows,
         const Ints& window_slots, const IntTable& window_tables, const Ints& states,
         const Ints& saved_states, const IntTable& node_entries, ViewTuple result, int threads) {
  require(block_tables.shape(0) == lengths.size(), "each request needs one block table");
  {
    const nb::gil_scoped_release released;
    const Step step{span(token_ids),   span(positions),  span(slots),        span(prefix_lens),
                    span(masks),       span(row_starts), span(lengths),      span(block_tables),
                    span(output_rows), span(states),     span(saved_states), span(node_entries)};
    Step windowed = step;
    windowed.slots = span(window_slots), windowed.block_tables = span(window_tables);
    program.run(step, windowed, threads);
  }
  return array_of(program, view(result));
}

Rows rows_of(const Logits& logits) {
  require(logits.size() == 0 || logits.stride(1) == 1, "each row of logits must be contiguous");
  return {logits.data(), Index(logits.shape(0)), Index(logits.shape(1)), logits.stride(0)};
}

auto sample_rows(const Logits& logits, const std::vector<DrawTuple>& settings, Index top_n,
                 const std::string& isa, int threads) {
  const Rows rows = rows_of(logits);
  std::vector<Draw> draws;
  for (const auto& [seed, position, temperature, top_k, top_p, min_p, adjustment, allowed] : settings) {
    Draw& draw = draws.emplace_back(Draw{seed, position, temperature, top_k, top_p, min_p, {}, {}, {}, {}});
    if (allowed) draw.allowed = span(*allowed);
    if (!adjustment) continue;
    draw.adjusted = span(std::get<0>(*adjustment));
    draw.penalties = span(std::get<1>(*adjustment));
    draw.offsets = span(std::get<2>(*adjustment));
  }
  const nb::gil_scoped_release released;
  Ranking ranking = sample(kernels_for(isa), rows, draws, top_n, threads);
  return std::pair(std::move(ranking.token_ids), std::move(ranking.confidences));
}

auto find_top_logits(const Logits& logits, Index top_n, const std::string& isa, int threads) {
  const Rows rows = rows_of(logits);
  const nb::gil_scoped_release released;
  TopLogits top = top_logits(kernels_for(isa), rows, top_n, threads);
  return std::pair(std::move(top.token_ids), std::move(top.values));
}

void bind_storage(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, Index count, Index outputs, Index inputs, const std::string& format, Index bits,
              Index group) { new (self) Matrix(count, outputs, inputs, format_named(format), bits, group); })
      .def("set", set_weights, without_gil)
      .def("set_fp8", set_fp8, without_gil)
      .def("set_levels", set_levels, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           without_gil)
      .def_prop_ro("count", &Matrix::count)
      .def_prop_ro("outputs", [](const Matrix& self) { return self.panels().outputs; })
      .def_prop_ro("inputs", [](const Matrix& self) { return self.panels().inputs; });

  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<Index, Index, Index, Index, bool, Index, Index, Index, Index>())
      .def_prop_ro("layers", &KvCache::layers)
      .def_prop_ro("slot_width", [](const KvCache& self) { return self.shape().slot_width(); })
      .def_prop_ro("key_dim", [](const KvCache& self) { return self.shape().key_dim; })
      .def_prop_ro("value_dim", [](const KvCache& self) { return self.shape().value_dim; })
      .def("copy_slots", &KvCache::copy_slots, without_gil)
      .def("read_block", [](const KvCache& self, Index block) { return array_of(self.read_block(block)); })
      .def(
          "write_block",
          [](const KvCache& self, Index block, const Array<std::uint8_t>& data) {
            self.write_block(block, span(data));
          },
          without_gil);
}

void bind_states(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<StateCache>(module, "StateCache")
      .def("__init__",
           [](StateCache* self, const std::string& isa, int threads, Index layers, Index key_heads,
              Index value_heads, Index key_dim, Index value_dim, Index states, Index entries) {
             new (self) StateCache(kernels_for(isa), threads,
                                   {layers, key_heads, value_heads, key_dim, value_dim}, states, entries);
           })
      .def_prop_ro("value_width", &StateCache::value_width)
      .def("update", &StateCache::update, without_gil)
      .def("read_state", [](const StateCache& self, Index state) { return array_of(self.read_state(state)); })
      .def(
          "write_state",
          [](const StateCache& self, Index state, const Array<std::uint8_t>& data) {
            self.write_state(state, span(data));
          },
          without_gil);
}

void bind_program(nb::module_& module) {
  using Self = BoundProgram;
  nb::class_<Self>(module, "Program", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Self* self, const std::string& isa, const KvCache& kv_cache, const KvCache* window_cache,
             const StateCache* states) { new (self) Self(kernels_for(isa), kv_cache, window_cache, states); },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::keep_alive<1, 3>(),
          nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def(
          "embed",
          [](Self& self, const Matrix& table, bool by_position, ViewTuple y) {
            self.embed(table, by_position, view(y));
          },
          nb::keep_alive<1, 2>())
      .def(
          "linear",
          [](Self& self, ViewTuple x, const Matrix& weight, const std::optional<Floats>& bias, ViewTuple y) {
            self.linear(view(x), weight, self.keep(bias), view(y));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<1, 3>())
      .def(
          "rms_norm",
          [](Self& self, ViewTuple x, std::optional<ViewTuple> addend, const Floats& weight, float epsilon,
             ViewTuple y) {
            self.rms_norm(view(x), addend ? std::optional(view(*addend)) : std::nullopt, self.keep(weight),
                          epsilon, view(y));
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("rms_norm_heads",
           [](Self& self, ViewTuple x, const Floats& weight, Index head_dim, float epsilon) {
             self.rms_norm_heads(view(x), self.keep(weight), head_dim, epsilon);
           })
      .def("layer_norm",
           [](Self& self, ViewTuple x, ViewTuple addend, const Floats& weight, const Floats& bias,
              float epsilon, ViewTuple y) {
             self.layer_norm(view(x), view(addend), self.keep(weight), self.keep(bias), epsilon, view(y));
           })
      .def(
          "route",
          [](Self& self, ViewTuple scores, const Floats& bias, RoutingTuple routing, bool softmax,
             const std::optional<Floats>& scales, ViewTuple weights) {
            self.route(view(scores), self.keep(bias), std::make_from_tuple<Routing>(routing), softmax,
                       self.keep(scales), view(weights));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "mix_experts",
          [](Self& self, ViewTuple x, ViewTuple weights, const Matrix& gate_up, const Matrix& down,
             GatingTuple gating, const std::optional<Floats>& gate_up_bias,
             const std::optional<Floats>& down_bias, std::pair<ViewTuple, ViewTuple> temporaries,
             ViewTuple y) {
            self.mix_experts(
                view(x), view(weights), gate_up, down,
                {std::make_from_tuple<Gating>(gating), self.keep(gate_up_bias), self.keep(down_bias)},
                {view(temporaries.first), view(temporaries.second)}, view(y));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
          nb::arg(), nb::arg(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("gelu", [](Self& self, ViewTuple x, ViewTuple y) { self.gelu(view(x), view(y)); })
      .def("gated", [](Self& self, ViewTuple x, GatingTuple gating,
                       ViewTuple y) { self.gated(view(x), std::make_from_tuple<Gating>(gating), view(y)); })
      .def("add", [](Self& self, ViewTuple x, ViewTuple other,
                     ViewTuple y) { self.add(view(x), view(other), view(y)); })
      .def("scale", [](Self& self, ViewTuple x, const Floats& factors,
                       ViewTuple y) { self.scale(view(x), self.keep(factors), view(y)); })
      .def("sigmoid_gate", [](Self& self, ViewTuple x, ViewTuple gates,
                              ViewTuple y) { self.sigmoid_gate(view(x), view(gates), view(y)); })
      .def("delta_rule",
           [](Self& self, ViewTuple x, ViewTuple gates, Index layer, const Array<float, 2>& convolution,
              const Floats& log_rates, const Floats& step_biases, const Floats& norm, float epsilon,
              ViewTuple y) {
             self.delta_rule(
                 view(x), view(gates), layer,
                 {self.keep(convolution), self.keep(log_rates), self.keep(step_biases), self.keep(norm)},
                 epsilon, view(y));
           })
      .def("softcap",
           [](Self& self, ViewTuple x, float cap, ViewTuple y) { self.softcap(view(x), cap, view(y)); })
      .def("take_columns", [](Self& self, ViewTuple x, const Floats& order,
                              ViewTuple y) { self.take_columns(view(x), self.keep(order), view(y)); })
      .def("rotate_and_store",
           [](Self& self, ViewTuple qkv, Index layer, const Array<float, 3>& table, ViewTuple y) {
             require(table.shape(1) == 2, "a rotary table is [positions, 2, pairs]");
             self.rotate_and_store(view(qkv), layer, {self.keep(table).data(), Index(table.shape(2))},
                                   Index(table.shape(0)), view(y));
           })
      .def(
          "attend",
          [](Self& self, ViewTuple queries, Index layer, float scale, const std::optional<Floats>& sinks,
             ViewTuple y) { self.attend(view(queries), layer, scale, self.keep(sinks), view(y)); },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("outputs", [](Self& self, ViewTuple x, ViewTuple y) { self.outputs(view(x), view(y)); })
      .def("columns",
           [](Self& self, ViewTuple x, int start, ViewTuple y) { self.columns(view(x), start, view(y)); })
      .def("join", [](Self& self, ViewTuple first, ViewTuple second, Index heads,
                      ViewTuple y) { self.join(view(first), view(second), heads, view(y)); })
      .def("pause",
           [](Self& self, ViewTuple x, const nb::callable& callback) {
             self.pause(view(x), [&self, x, callback] {
               const nb::gil_scoped_acquire acquired;
               callback(array_of(self, view(x)));
             });
           })
      .def("run", run)
      .def("release_working_memory", &Program::release_working_memory);
}

}  // namespace
}  // namespace draftline

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // An engine usually lives until the interpreter exits.
  module.def("instruction_sets", draftline::instruction_sets);
  module.def("sample", draftline::sample_rows);
  module.def("top_logits", draftline::find_top_logits);
  draftline::bind_storage(module);
  draftline::bind_states(module);
  draftline::bind_program(module);
}
