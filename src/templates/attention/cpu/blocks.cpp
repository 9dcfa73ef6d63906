#include "templates/attention/cpu/blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "ir/attention.h"
#include "support/integers.h"
#include "templates/attention/cpu/dropout.h"
#include "templates/attention/cpu/softmax_rows.h"

namespace hotpass::cpu {
namespace {

Matrix transposed(Matrix matrix) { return {matrix.data, matrix.column_stride, matrix.row_stride}; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

/// A block must lie within one row of the tile classes.
int64_t block_rows(const AttentionProblem& problem) {
  return problem.classes.data != nullptr ? kTileClassSize / 2 : kTileRows;
}

/// Memory for the tiles of one thread.
template <class T> T* scratch_tiles(size_t count) {
  thread_local std::vector<T> memory;
  memory.resize(std::max<size_t>(memory.size(), count * kTileRows * kPitch));
  return memory.data();
}

/// Some queries of one head.
class Block {
public:
  Block(const AttentionProblem& problem, const BoundHooks& hooks, int64_t batch, int64_t head,
        int64_t block)
      : p_(problem), hooks_(hooks), batch_(batch), head_(head),
        rows_{block * block_rows(p_), std::min((block + 1) * block_rows(p_), p_.queries)},
        first_((batch * p_.query_heads + head) * p_.queries + rows_.begin),
        tiles_(scratch_tiles<float>(kFirstTerms + p_.sums.size())) {}

  void forward() const {
    std::array<float, kTileRows> peaks, sums;
    for (int64_t i = 0; i < rows_.size(); ++i) {
      peaks[i] =
          p_.sinks.data != nullptr ? queries(p_.sinks).data[i * p_.sinks.row_stride] : -INFINITY;
      sums[i] = peaks[i] == -INFINITY ? 0 : 1;
    }
    const Matrix out = queries(p_.out);
    clear(out, p_.value_width);
    for_each_tile([&](Range columns) {
      const Matrix scores = modified(columns, kScores);
      TileDropout dropout(p_, extent(columns));
      for (int64_t i = 0; i < rows_.size(); ++i) {
        float* row = scores.data + i * kPitch;
        const float peak = std::max(peaks[i], scale_scores(row, columns.size(), p_.scale));
        const float shift = peak == -INFINITY ? 0 : peak;
        if (peak != peaks[i] && sums[i] != 0) {
          const float shrink = std::exp(peaks[i] - shift);
          sums[i] *= shrink;
          multiply_row(out, i, shrink);
        }
        peaks[i] = peak;
        sums[i] += exponentiate(row, columns.size(), shift);
        dropout.apply(row, i);
      }
      multiply(rows_.size(), p_.value_width, columns.size(), scores, keys(p_.v, columns), out,
               true);
    });
    for (int64_t i = 0; i < rows_.size(); ++i) {
      multiply_row(out, i, sums[i] == 0 ? 0 : 1 / sums[i]);
      p_.lse[first_ + i] = (p_.peaks != nullptr ? 0 : peaks[i]) + std::log(sums[i]);
      if (p_.peaks != nullptr) p_.peaks[first_ + i] = peaks[i];
    }
  }

  /// Adds to the gradients of the keys and values, and to those of captured tensors.
  void backward() const {
    const Matrix out = queries(p_.out), d_out = queries(p_.d_out), d_q = queries(p_.d_q);
    std::array<float, kTileRows> means;
    for (int64_t i = 0; i < rows_.size(); ++i) {
      const float* row = out.data + i * out.row_stride;
      const double start = p_.d_lse != nullptr ? -p_.d_lse[first_ + i] : 0;
      means[i] = static_cast<float>(std::transform_reduce(
          row, row + p_.value_width, d_out.data + i * d_out.row_stride, start));
    }
    clear(d_q, p_.qk_width);
    for_each_tile([&](Range columns) {
      const int64_t m = rows_.size(), n = columns.size();
      const Matrix weights = modified(columns, kModified), d_weights = tile(kGradients);
      multiply(m, n, p_.value_width, d_out, transposed(keys(p_.v, columns)), d_weights, false);
      TileDropout dropout(p_, extent(columns));
      for (int64_t i = 0; i < m; ++i) {
        float* row = weights.data + i * kPitch;
        float* gradients = d_weights.data + i * kPitch;
        weigh(row, n, first_ + i);
        dropout.apply(gradients, i);
        pull_back(gradients, row, n, means[i], p_.gradient_scale);
        dropout.apply(row, i);
      }
      multiply(n, p_.value_width, m, transposed(weights), d_out, keys(p_.d_v, columns), true);
      const Matrix d_scores = hooks_.score_mod_backward ? unmodified(columns) : d_weights;
      multiply(n, p_.qk_width, m, transposed(d_scores), queries(p_.q), keys(p_.d_k, columns), true);
      multiply(m, p_.qk_width, n, d_scores, keys(p_.k, columns), d_q, true);
    });
  }

  void clear_key_gradients() const {
    for (int64_t key = 0; key < p_.keys; ++key) {
      std::fill_n(keys(p_.d_k, {key, key + 1}).data, p_.qk_width, 0.0F);
      std::fill_n(keys(p_.d_v, {key, key + 1}).data, p_.value_width, 0.0F);
    }
  }

private:
  enum Tile : uint8_t { kScores, kGradients, kModified, kFirstTerms };

  Matrix tile(size_t which) const { return {tiles_ + which * kTileRows * kPitch, kPitch, 1}; }
  static void multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix c, bool adds) {
    gemm({m, n, k, a, b, c, nullptr, adds}, 1, nullptr);
  }

  Matrix part(const Heads& heads, int64_t head, int64_t row) const {
    return {static_cast<float*>(heads.data) + batch_ * heads.batch_stride +
                head * heads.head_stride + row * heads.row_stride,
            heads.row_stride, 1};
  }
  Matrix queries(const Heads& heads) const { return part(heads, head_, rows_.begin); }
  Matrix keys(const Heads& heads, Range columns) const {
    return part(heads, head_ / (p_.query_heads / p_.key_heads), columns.begin);
  }
  TileExtent extent(Range columns) const {
    return {batch_, head_, rows_.begin, columns.begin, rows_.size(), columns.size()};
  }

  void clear(Matrix matrix, int64_t width) const {
    for (int64_t i = 0; i < rows_.size(); ++i)
      std::fill_n(matrix.data + i * matrix.row_stride, width, 0.0F);
  }
  void multiply_row(Matrix out, int64_t i, float factor) const {
    float* row = out.data + i * out.row_stride;
    std::for_each(row, row + p_.value_width, [&](float& x) { x *= factor; });
  }

  /// The scores after `score_mod`, which writes them to the tile `into`.
  Matrix modified(Range columns, Tile into) const {
    if (!hooks_.score_mod) return tile(kScores);
    hooks_.score_mod(extent(columns),
                     std::array<void*, 3>{tile(kScores).data, nullptr, tile(into).data});
    for (int64_t i = 0; i < rows_.size(); ++i)
      std::fill_n(tile(into).data + i * kPitch + columns.size(), kScoreLanes, -INFINITY);
    return tile(into);
  }

  /// The gradients of the scores before `score_mod`, from those after it.
  Matrix unmodified(Range columns) const {
    int64_t* positions = scratch_tiles<int64_t>(p_.sums.size());
    std::vector<void*> tiles{tile(kScores).data, tile(kGradients).data, tile(kModified).data};
    for (size_t k = 0; k < p_.sums.size(); ++k)
      tiles.insert(tiles.end(), {tile(kFirstTerms + k).data, positions + k * kTileRows * kPitch});
    hooks_.score_mod_backward(extent(columns), tiles);
    for (size_t k = 0; k < p_.sums.size(); ++k) {
      for (int64_t i = 0; i < rows_.size(); ++i) {
        hooks_.sums[k].add(positions + (k * kTileRows + i) * kPitch,
                           tile(kFirstTerms + k).data + i * kPitch, columns.size());
      }
    }
    return tile(kModified);
  }

  /// Turns a row of scores into the softmax's weights.
  void weigh(float* row, int64_t count, int64_t query) const {
    if (p_.lse[query] == -INFINITY) return void(std::fill_n(row, count + kScoreLanes, 0.0F));
    scale_scores(row, count, p_.scale);
    if (p_.peaks != nullptr)
      std::for_each(row, row + count, [peak = p_.peaks[query]](float& x) { x -= peak; });
    exponentiate(row, count, p_.lse[query]);
  }

  /// The keys that the band and the documents let a query see. Neither end falls as it grows.
  Range visible(int64_t query) const {
    const Range band{std::max<int64_t>(query - p_.lookback, 0),
                     std::min(query + p_.lookahead + 1, p_.keys)};
    if (p_.document_starts == nullptr) return band;
    const int64_t at = batch_ * p_.queries + query;
    return {std::max<int64_t>(band.begin, p_.document_starts[at]),
            std::min<int64_t>(band.end, p_.document_ends[at])};
  }

  TileClass class_of(int64_t key) const {
    const Heads& classes = p_.classes;
    if (classes.data == nullptr) return TileClass::partial;
    return static_cast<const TileClass*>(
        classes.data)[batch_ * classes.batch_stride + head_ * classes.head_stride +
                      rows_.begin / kTileClassSize * classes.row_stride + key / kTileClassSize];
  }

  /// Calls `visit` with each run of `all` whose tile classes are `wanted`.
  template <class Wanted, class Visit>
  void for_each_run(Range all, const Wanted& wanted, const Visit& visit) const {
    auto next_square = [](int64_t key) { return (key / kTileClassSize + 1) * kTileClassSize; };
    for (int64_t first = all.begin; first < all.end;) {
      const int64_t limit = std::min(first + kTileColumns, all.end);
      int64_t end = first;
      while (end < limit && wanted(class_of(end))) end = std::min(next_square(end), limit);
      if (end > first) visit(Range{first, end});
      first = end > first ? end : next_square(first);
    }
  }

  /// Calls `visit` with each run of keys, once their scores are masked but not yet scaled.
  template <class Visit> void for_each_tile(const Visit& visit) const {
    const uint8_t* is_seen = p_.key_mask != nullptr ? p_.key_mask + batch_ * p_.keys : nullptr;
    Range all{visible(rows_.begin).begin, visible(rows_.end - 1).end};
    while (is_seen != nullptr && all.size() > 0 && is_seen[all.begin] == 0) ++all.begin;
    while (is_seen != nullptr && all.size() > 0 && is_seen[all.end - 1] == 0) --all.end;
    for_each_run(
        all, [](TileClass c) { return c != TileClass::empty; },
        [&](Range columns) {
          multiply(rows_.size(), columns.size(), p_.qk_width, queries(p_.q),
                   transposed(keys(p_.k, columns)), tile(kScores), false);
          hide(columns, is_seen);
          visit(columns);
        });
  }

  void hide(Range columns, const uint8_t* is_seen) const {
    float* const scores = tile(kScores).data;
    const int64_t first = columns.begin, n = columns.size();
    for (int64_t i = 0; i < rows_.size(); ++i) {
      float* row = scores + i * kPitch;
      const Range seen = visible(rows_.begin + i);
      auto at = [&](int64_t key) { return row + std::clamp<int64_t>(key - first, 0, n); };
      std::fill(row, at(seen.begin), -INFINITY);
      std::fill(at(seen.end), row + n + kScoreLanes, -INFINITY);
    }
    for (int64_t j = 0; is_seen != nullptr && j < n; ++j) {
      for (int64_t i = 0; is_seen[first + j] == 0 && i < rows_.size(); ++i)
        scores[i * kPitch + j] = -INFINITY;
    }
    if (!hooks_.mask_mod) return;
    for_each_run(
        columns, [](TileClass c) { return c == TileClass::partial; },
        [&](Range run) {
          float* part = scores + (run.begin - first);
          hooks_.mask_mod(extent(run), std::array<void*, 3>{part, nullptr, part});
        });
  }

  const AttentionProblem& p_;
  const BoundHooks& hooks_;
  int64_t batch_, head_;
  Range rows_;
  int64_t first_; ///< Its first query's position among the statistics.
  float* tiles_;
};

} // namespace

void attend(const AttentionProblem& problem, const BoundHooks& hooks, bool is_backward,
            ParallelFor parallel_for) {
  const int64_t blocks = divide_up(problem.queries, block_rows(problem));
  const int64_t heads = problem.query_heads;
  if (!is_backward) {
    return for_each_task(parallel_for, problem.batch * heads * blocks, [&](int64_t task) {
      const int64_t line = task / blocks, turn = task % blocks;
      // Under a causal mask the early blocks are short, so they alternate with the late ones.
      const int64_t block = turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2;
      Block(problem, hooks, line / heads, line % heads, block).forward();
    });
  }
  // One task makes all the sums for a head of keys.
  for_each_task(parallel_for, problem.batch * problem.key_heads, [&](int64_t task) {
    const int64_t group = heads / problem.key_heads;
    const int64_t batch = task / problem.key_heads, first = task % problem.key_heads * group;
    Block(problem, hooks, batch, first, 0).clear_key_gradients();
    for (int64_t head = first; head < first + group; ++head) {
      for (int64_t block = 0; block < blocks; ++block)
        Block(problem, hooks, batch, head, block).backward();
    }
  });
}

} // namespace hotpass::cpu
