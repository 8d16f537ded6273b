// Paged tree attention, read from the blocks in place.
//
// A query's scores are laid out by position, a tree's ancestors moved up behind the prefix. Softmax
// and the weighted sum then run in order of position, so a token gets the same bits as a tree node,
// as a lone decode and as part of a prompt.
#pragma once

#include "tile.h"

namespace draftline {
namespace {

constexpr Index kValuesAhead = 16;

// Adds `weights[row][i] * value i` to each row's sums, for `count` values in turn.
struct WeightedSum {
  const float* weights;
  Index weights_stride;
  const Bf16* head;
  const Index* values;
  Index count;
  float* sums;
  Index width;

  template <Index Rows>
  void add() const {
    constexpr Index kWidth = kAccumulators >= 4 * Rows ? 4 : panels_for(Rows);
    Index column = 0;
    for (; column + kWidth * kLanes <= width; column += kWidth * kLanes) add_columns<Rows, kWidth>(column);
    for (; column < width; column += kLanes) add_columns<Rows, 1>(column);
  }

  template <Index Rows, Index Width>
  [[gnu::noinline]] void add_columns(Index column) const {
    Vec totals[Rows][Width];
#pragma GCC unroll 24
    for (Index i = 0; i < Rows * Width; ++i) {
      totals[i / Width][i % Width] = Vec::load(sums + i / Width * width + column + i % Width * kLanes);
    }
    const Bf16* columns = head + column;
    for (Index i = 0; i < count; ++i) {
      const Bf16* ahead = columns + values[std::min(i + kValuesAhead, count - 1)];
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + 2 * kLanes);
#pragma GCC unroll 4
      for (Index part = 0; part < Width; ++part) {
        const Vec value = Vec::load(columns + values[i] + part * kLanes);
#pragma GCC unroll 12
        for (Index row = 0; row < Rows; ++row) {
          totals[row][part] = fma(Vec::all(weights[row * weights_stride + i]), value, totals[row][part]);
        }
      }
    }
#pragma GCC unroll 24
    for (Index i = 0; i < Rows * Width; ++i) {
      totals[i / Width][i % Width].store(sums + i / Width * width + column + i % Width * kLanes);
    }
  }
};

// Replaces `count` scores by their exponentials, and returns the sum.
inline float exponentiate(float* scores, Index count, float scale) {
  Vec::all(-kInfinity).store(scores + count);
  Vec highest = Vec::all(-kInfinity), total = Vec::all(0);
  for (Index i = 0; i < count; i += kLanes) highest = max(highest, Vec::load(scores + i));
  highest = Vec::all(max_of(highest));
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weight = exp((Vec::load(scores + i) - highest) * Vec::all(scale));
    weight.store(scores + i);
    total = total + weight;
  }
  return sum_of(total);
}

// Attention for `Count` queries of one cohort that share a cache head.
template <Index Count>
class QueryTile {
 public:
  struct Query {
    const RequestPlan* request;
    const float* input;
    float* output;
    Index visible;
    std::uint64_t mask;

    Index length() const { return visible + (mask ? kMaskBits - __builtin_clzll(mask) : 0); }
  };

  QueryTile(CacheLayer cache, Index head, Index longest, float* scratch)
      : cache_(cache),
        head_(cache.head(head)),
        turned_(reinterpret_cast<Bf16Pair*>(scratch)),
        packed_(scratch + kLanes / 2 * cache.key_room()),
        sums_(scratch + (kLanes / 2 + Count) * cache.key_room()),
        scores_{sums_ + Count * cache.value_room(), Count, longest, Rows::stride_for(longest)} {}

  void attend(const Query (&queries)[Count], Index shared_runs, float scale) const {
    const RequestPlan& first = *queries[0].request;
    const bool is_one_request = queries[Count - 1].request == &first;
    Index common = queries[0].visible, length = 0;
    for (Index i = 0; i < Count; ++i) {
      pack_row(queries[i].input, cache_.key_width, i, Count, packed_);
      common = std::min(common, queries[i].visible);
      length = std::max(length, queries[i].length());
    }
    if (!is_one_request) length = std::min(length, Index{first.runs[shared_runs].offset});
    common = std::min(common, length);
    score<Count>(0, first.runs, length);
    for (Index i = 0; i < Count && !is_one_request; ++i) {
      pack_row(queries[i].input, cache_.key_width, 0, 1, packed_);
      score<1>(i, queries[i].request->runs + shared_runs, queries[i].length());
    }

    float totals[Count];
    for (Index i = 0; i < Count; ++i) {
      Index count = queries[i].visible;
      for_each_node(queries[i], [&](Index offset) { scores_[i][count++] = scores_[i][offset]; });
      totals[i] = exponentiate(scores_[i], count, scale);
    }

    std::memset(sums_, 0, Count * cache_.value_room() * sizeof(float));
    weighted(0, 0, first.values, common).template add<Count>();
    for (Index i = 0; i < Count; ++i) finish(i, queries[i], common, totals[i]);
  }

 private:
  // A panel is scored whole. The lanes of other slots may hold anything, and are dropped.
  template <Index Packed>
  void score(Index first_query, const KeyRun* run, Index length) const {
    for (; run->offset < length; ++run) {
      float lanes[Packed][kLanes];
      const bool whole = run->count == kLanes;
      multiply<Packed, 1, 1>({.inputs = packed_,
                              .groups = cache_.key_room() / kLanes,
                              .weights = cache_.is_latent ? turn(panel(run[0])) : panel(run[0]),
                              .sums = whole ? scores_[first_query] + run->offset : lanes[0],
                              .sums_row_stride = whole ? scores_.stride : kLanes,
                              .ahead = panel(run[1]),
                              .ahead_step = kLanes});
      for (Index i = 0; i < Packed && !whole; ++i) {
        std::memcpy(scores_[first_query + i] + run->offset, lanes[i] + run->lane, run->count * sizeof(float));
      }
    }
  }

  const Bf16Pair* panel(const KeyRun& run) const {
    return reinterpret_cast<const Bf16Pair*>(head_ + run.panel);
  }

  // Makes a panel of 16 keys that lie one after another.
  const Bf16Pair* turn(const Bf16Pair* keys) const {
    const Index pairs = cache_.key_room() / 2;
    for (Index pair = 0; pair < pairs; ++pair) {
      for (Index lane = 0; lane < kLanes; ++lane) turned_[pair * kLanes + lane] = keys[lane * pairs + pair];
    }
    return turned_;
  }

  // Adds the values that only this query sees, and writes its result.
  void finish(Index i, const Query& query, Index common, float total) const {
    const Index* values = query.request->values;
    Index nodes[kMaskBits], node_count = 0;
    for_each_node(query, [&](Index offset) { nodes[node_count++] = values[offset]; });
    if (query.visible > common)
      weighted(i, common, values + common, query.visible - common).template add<1>();
    if (node_count > 0) weighted(i, query.visible, nodes, node_count).template add<1>();
    const float* sums = sums_ + i * cache_.value_room();
    for (Index column = 0; column < cache_.value_width; ++column) query.output[column] = sums[column] / total;
  }

  WeightedSum weighted(Index query, Index position, const Index* values, Index count) const {
    const Index width = cache_.value_room();
    return {scores_[query] + position, scores_.stride, head_, values, count, sums_ + query * width, width};
  }

  template <class Visit>
  static void for_each_node(const Query& query, Visit visit) {
    for (std::uint64_t mask = query.mask; mask != 0; mask &= mask - 1) {
      visit(query.visible + __builtin_ctzll(mask));
    }
  }

  CacheLayer cache_;
  const Bf16* head_;
  Bf16Pair* turned_;
  float* packed_;
  float* sums_;
  Rows scores_;
};

void attend(const StepPlan& step, Rows queries, CacheLayer cache, float scale, Rows y, float* own_scratch) {
  const Index group = queries.width / cache.key_width / cache.heads;
  for (Index index = 0; index < step.cohort_count; ++index) {
    const Cohort& cohort = step.cohorts[index];
    const Index count = cohort.row_count * group, tiles = ceil_div(count, kTileRows);
#pragma omp for schedule(dynamic) nowait
    for (Index task = 0; task < cache.heads * tiles; ++task) {
      const Index head = task / tiles, first = task % tiles * kTileRows;
      with_constant<kTileRows>(count - first, [&](auto constant) {
        constexpr Index kCount = decltype(constant)::value;
        typename QueryTile<kCount>::Query tile[kCount];
        for (Index i = 0; i < kCount; ++i) {
          const auto [row, request] = cohort.rows[(first + i) / group];
          const Index query_head = head * group + (first + i) % group;
          tile[i] = {request, queries[row] + query_head * cache.key_width,
                     y[row] + query_head * cache.value_width, step.visible[row], step.masks[row]};
        }
        QueryTile<kCount>(cache, head, step.longest, own_scratch).attend(tile, cohort.shared_runs, scale);
      });
    }
  }
#pragma omp barrier
}

}  // namespace
}  // namespace draftline
