#include "state_cache.h"

#include <algorithm>
#include <bit>

#include "require.h"
#include "team.h"

namespace draftline {

StateCache::StateCache(const Kernels& kernels, int threads, const StateHeads& shape, Index states,
                       Index entries)
    : kernels_(kernels),
      threads_(threads),
      state_count_(checked_sizes({states, shape.layers, shape.value_heads, shape.key_dim, shape.value_dim})),
      entry_count_(checked_sizes({entries, shape.layers, shape.value_heads, shape.key_dim, shape.value_dim})),
      heads_(shape),
      states_(states * heads_.all_heads() * heads_.state_size()),
      entries_(entries * heads_.all_heads() * heads_.entry_size()) {
  require(shape.key_heads > 0 && shape.value_heads % shape.key_heads == 0,
          "the value heads do not divide among the key heads");
  heads_.states = states_.data(), heads_.entries = entries_.data();
}

StateHeads StateCache::layer(Index index) const {
  require(within(index, heads_.layers), "there is no such recurrent layer");
  StateHeads result = heads_;
  result.states = heads_.state(0, index * heads_.value_heads);
  result.entries = heads_.entry(0, index * heads_.value_heads);
  return result;
}

StatePlan StateCache::plan(const Step& step) const {
  const Index requests = std::ssize(step.lengths), nodes = std::ssize(step.node_entries) / requests;
  require(std::ssize(step.states) == requests && step.saved_states.size() == step.masks.size(),
          "each request needs a state, and each row a place to save one");
  for (const Index state : step.states) require(within(state, state_count_), "there is no such state");
  for (const Index state : step.saved_states)
    require(state == kNone || within(state, state_count_), "there is no such state");
  for (const Index entry : step.node_entries)
    require(within(entry, entry_count_), "there is no such log entry");
  for (const std::uint64_t mask : step.masks)
    require(Index(std::bit_width(mask)) <= nodes, "a node has no log entry");
  return {.requests = requests,
          .nodes = nodes,
          .row_starts = step.row_starts.data(),
          .states = step.states.data(),
          .saved_states = step.saved_states.data(),
          .node_entries = step.node_entries.data(),
          .masks = step.masks.data()};
}

void StateCache::update(const std::vector<Index>& updates) const {
  require(updates.size() % 3 == 0, "updates come in triples");
  for (auto each = updates.begin(); each != updates.end(); each += 3) {
    const Index source = each[0], destination = each[1], entry = each[2];
    require(within(destination, state_count_) && (within(source, state_count_) || source == kNone),
            "there is no such state");
    require(entry == kNone || (within(entry, entry_count_) && source != kNone), "there is no such log entry");
  }
  set_thread_count(threads_);
  parallel_for(heads_.all_heads(), [&](Index head) {
    for (auto each = updates.begin(); each != updates.end(); each += 3) {
      const Index source = each[0], destination = each[1], entry = each[2];
      float* result = heads_.state(destination, head);
      if (source == kNone) {
        std::fill_n(result, heads_.state_size(), 0);
      } else if (entry != kNone) {
        kernels_.update_state(heads_, heads_.state(source, head), heads_.entry(entry, head), result);
      } else if (source != destination) {
        std::copy_n(heads_.state(source, head), heads_.state_size(), result);
      }
    }
  });
}

std::vector<std::uint8_t> StateCache::read_state(Index state) const {
  const auto bytes = bytes_of(state);
  return {bytes.begin(), bytes.end()};
}

void StateCache::write_state(Index state, std::span<const std::uint8_t> data) const {
  const auto bytes = bytes_of(state);
  require(data.size() == bytes.size(), "the data does not fit a state");
  std::ranges::copy(data, bytes.begin());
}

std::span<std::uint8_t> StateCache::bytes_of(Index state) const {
  require(within(state, state_count_), "there is no such state");
  return {reinterpret_cast<std::uint8_t*>(heads_.state(state, 0)),
          heads_.all_heads() * heads_.state_size() * sizeof(float)};
}

}  // namespace draftline
