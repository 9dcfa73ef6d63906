#include "templates/attention/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/integers.h"
#include "templates/attention/softmax_rows.h"

namespace hotpass::cpu {
namespace {

/// A tile of scores stays in the L2 cache. Few rows waste little beside a causal mask's diagonal.
constexpr int64_t kRows = 72;
constexpr int64_t kColumns = 512;
/// So that the rows of a tile do not share their sets of the cache.
constexpr int64_t kPitch = kColumns + 16;

Matrix transposed(Matrix matrix) { return {matrix.data, matrix.column_stride, matrix.row_stride}; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

/// Some queries of one head.
class Block {
public:
  Block(const AttentionProblem& problem, int64_t head_size, AttentionBand band, int64_t batch,
        int64_t head, int64_t first)
      : p_(problem), width_(head_size), band_(band), batch_(batch), head_(head),
        rows_{first, std::min(first + kRows, problem.queries)},
        lse_(problem.lse + (batch * problem.query_heads + head) * problem.queries + first) {}

  void forward() const {
    std::array<float, kRows> peaks, sums{};
    peaks.fill(-INFINITY);
    const Matrix out = queries(p_.out);
    clear(out);
    for_each_tile([&](Range columns, Matrix scores) {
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
      }
      multiply(rows_.size(), width_, columns.size(), scores, keys(p_.v, columns), out, true);
    });
    for (int64_t i = 0; i < rows_.size(); ++i) {
      multiply_row(out, i, sums[i] == 0 ? 0 : 1 / sums[i]);
      lse_[i] = sums[i] == 0 ? INFINITY : peaks[i] + std::log(sums[i]);
    }
  }

  /// Adds to the gradients of the keys and values.
  void backward() const {
    const Matrix out = queries(p_.out), d_out = queries(p_.d_out), d_q = queries(p_.d_q);
    std::array<float, kRows> means;
    for (int64_t i = 0; i < rows_.size(); ++i) {
      const float* row = out.data + i * out.row_stride;
      means[i] = static_cast<float>(
          std::transform_reduce(row, row + width_, d_out.data + i * d_out.row_stride, 0.0));
    }
    clear(d_q);
    for_each_tile([&](Range columns, Matrix weights) {
      const int64_t m = rows_.size(), n = columns.size();
      const Matrix d_scores = tile(1);
      multiply(m, n, width_, d_out, transposed(keys(p_.v, columns)), d_scores, false);
      for (int64_t i = 0; i < m; ++i) {
        scale_scores(weights.data + i * kPitch, n, p_.scale);
        exponentiate(weights.data + i * kPitch, n, lse_[i]);
        pull_back(d_scores.data + i * kPitch, weights.data + i * kPitch, n, means[i], p_.scale);
      }
      multiply(n, width_, m, transposed(weights), d_out, keys(p_.d_v, columns), true);
      multiply(n, width_, m, transposed(d_scores), queries(p_.q), keys(p_.d_k, columns), true);
      multiply(m, width_, n, d_scores, keys(p_.k, columns), d_q, true);
    });
  }

  void clear_key_gradients() const {
    for (const Heads& heads : {p_.d_k, p_.d_v}) {
      for (int64_t key = 0; key < p_.keys; ++key)
        std::fill_n(keys(heads, {key, key + 1}).data, width_, 0.0F);
    }
  }

private:
  static Matrix tile(int which) {
    thread_local std::vector<float> memory(2 * kRows * kPitch);
    return {memory.data() + which * kRows * kPitch, kPitch, 1};
  }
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

  void clear(Matrix matrix) const {
    for (int64_t i = 0; i < rows_.size(); ++i)
      std::fill_n(matrix.data + i * matrix.row_stride, width_, 0.0F);
  }
  void multiply_row(Matrix matrix, int64_t i, float factor) const {
    float* row = matrix.data + i * matrix.row_stride;
    std::for_each(row, row + width_, [&](float& x) { x *= factor; });
  }

  /// The keys that all masks but the one on keys let a query see. Neither end falls as it grows.
  Range visible(int64_t query) const {
    Range range{0, band_.causal ? std::min(query + 1, p_.keys) : p_.keys};
    if (band_.windowed)
      range.begin = query + 1 - std::clamp(p_.window, query + 1 - p_.keys, query + 1);
    if (p_.documents == nullptr) return range;
    const int32_t* ids = p_.documents + batch_ * p_.queries;
    auto [first, last] = std::equal_range(ids, ids + p_.keys, ids[query]);
    return {std::max<int64_t>(range.begin, first - ids), std::min<int64_t>(range.end, last - ids)};
  }

  /// Calls `visit` with each run of keys and its scores, which are masked but not yet scaled.
  template <class Visit> void for_each_tile(const Visit& visit) const {
    const uint8_t* is_seen = p_.key_mask != nullptr ? p_.key_mask + batch_ * p_.keys : nullptr;
    Range all{visible(rows_.begin).begin, visible(rows_.end - 1).end};
    while (is_seen != nullptr && all.size() > 0 && is_seen[all.begin] == 0) ++all.begin;
    while (is_seen != nullptr && all.size() > 0 && is_seen[all.end - 1] == 0) --all.end;
    const Matrix scores = tile(0);
    for (int64_t first = all.begin; first < all.end; first += kColumns) {
      const Range columns{first, std::min(first + kColumns, all.end)};
      const int64_t n = columns.size();
      multiply(rows_.size(), n, width_, queries(p_.q), transposed(keys(p_.k, columns)), scores,
               false);
      for (int64_t i = 0; i < rows_.size(); ++i) {
        float* row = scores.data + i * kPitch;
        const Range seen = visible(rows_.begin + i);
        auto at = [&](int64_t key) { return row + std::clamp<int64_t>(key - first, 0, n); };
        std::fill(row, at(seen.begin), -INFINITY);
        std::fill(at(seen.end), row + n + kScoreLanes, -INFINITY);
      }
      for (int64_t j = 0; is_seen != nullptr && j < n; ++j) {
        for (int64_t i = 0; is_seen[first + j] == 0 && i < rows_.size(); ++i)
          scores.data[i * kPitch + j] = -INFINITY;
      }
      visit(columns, scores);
    }
  }

  const AttentionProblem& p_;
  int64_t width_;
  AttentionBand band_;
  int64_t batch_, head_;
  Range rows_;
  float* lse_;
};

} // namespace

void attend(const AttentionProblem& problem, int64_t head_size, AttentionBand band,
            bool is_backward, ParallelFor parallel_for) {
  const int64_t blocks = divide_up(problem.queries, kRows);
  const int64_t heads = problem.query_heads;
  if (!is_backward) {
    return for_each_task(parallel_for, problem.batch * heads * blocks, [&](int64_t task) {
      const int64_t line = task / blocks, turn = task % blocks;
      // Under a causal mask the early blocks are short, so they alternate with the late ones.
      const int64_t block = turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2;
      Block(problem, head_size, band, line / heads, line % heads, block * kRows).forward();
    });
  }
  // One task makes all the sums for a head of keys.
  for_each_task(parallel_for, problem.batch * problem.key_heads, [&](int64_t task) {
    const int64_t group = heads / problem.key_heads;
    const int64_t batch = task / problem.key_heads, first = task % problem.key_heads * group;
    Block(problem, head_size, band, batch, first, 0).clear_key_gradients();
    for (int64_t head = first; head < first + group; ++head) {
      for (int64_t block = 0; block < blocks; ++block)
        Block(problem, head_size, band, batch, head, block * kRows).backward();
    }
  });
}

} // namespace hotpass::cpu
