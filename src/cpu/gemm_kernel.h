#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <utility>

#include "cpu/gemm.h"
#include "support/integers.h"

/// The matmul on one thread. A block of b is packed into panels and stays in the L2 cache
/// while every row of a passes over it, and each tile of c is summed in registers.
namespace hotpass::cpu::blocked {

constexpr int kTileRows = 6;
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kLine = 16; ///< Floats in a cache line.

/// The least multiple of `unit` such that `parts` of them cover `size`.
inline int64_t share(int64_t size, int64_t parts, int64_t unit) {
  return divide_up(size, parts * unit) * unit;
}

/// The part of `matrix` that starts at the given element.
inline Matrix from(Matrix matrix, int64_t row, int64_t column) {
  matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

struct alignas(kLine * sizeof(float)) Scratch {
  float a[kBlockRows * kBlockDepth];
  float b[kBlockColumns * kBlockDepth];
  float start[kBlockColumns]; ///< What each column's sums start from.
};

inline Scratch& thread_scratch() {
  thread_local const std::unique_ptr<Scratch> scratch = std::make_unique<Scratch>();
  return *scratch;
}

template <class Element, int kLanes> struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(Element))]] = Element;
};

/// Tiles are kTileRows by kVectors vectors of kLanes floats. Everything here is inlined into a
/// caller that names an instruction set, and so is compiled for that set. For the same reason no
/// function takes or returns a vector by value.
template <int kLanes, int kVectors> class Kernel {
public:
  /// m, n and k are positive.
  [[gnu::always_inline]] static void run(const Gemm& problem) {
    const auto& [m, n, k, a, b, c, bias, accumulate] = problem;
    Scratch& scratch = thread_scratch();
    // Equal blocks: a thin last one would cost a whole pass over a or c.
    const int64_t block_columns = share(n, divide_up(n, kBlockColumns), kWidth);
    const int64_t block_depth = share(k, divide_up(k, kBlockDepth), kLine);
    for (int64_t j = 0; j < n; j += block_columns) {
      const int64_t columns = std::min(block_columns, n - j);
      for (int64_t p = 0; p < k; p += block_depth) {
        const int64_t depth = std::min(block_depth, k - p);
        std::fill_n(scratch.start, kBlockColumns, 0.0f);
        if (bias && p == 0) std::copy_n(bias + j, columns, scratch.start);
        if (b.column_stride == 1)
          pack_rows(from(b, p, j), depth, columns, scratch.b);
        else
          pack_columns(from(b, p, j), depth, columns, scratch.b);
        for (int64_t i = 0; i < m; i += kBlockRows)
          multiply_block(from(a, i, p), scratch, from(c, i, j), std::min(kBlockRows, m - i),
                         columns, depth, accumulate || p > 0);
      }
    }
  }

private:
  using Vector = typename VectorOf<float, kLanes>::Type;
  static constexpr int64_t kWidth = int64_t{kLanes} * kVectors;
  static_assert(kBlockColumns % kWidth == 0 && kBlockRows % kTileRows == 0);

  struct Tile {
    Matrix a;
    const float* panel; ///< `depth` rows of b, kWidth apart, padded with zeros to a whole vector.
    const float* start;
    Matrix c;
    int64_t rows, columns, depth;
    bool add;
  };

  [[gnu::always_inline]] static void load(Vector& vector, const float* source) {
    Vector loaded;
    std::memcpy(&loaded, source, sizeof loaded);
    vector = loaded;
  }

  [[gnu::always_inline]] static void store(float* target, const Vector& vector) {
    const Vector stored = vector;
    std::memcpy(target, &stored, sizeof stored);
  }

  /// Where an element of a block of b goes.
  static float* packed_at(float* panels, int64_t depth, int64_t row, int64_t column) {
    return panels + (column / kWidth * depth + row) * kWidth + column % kWidth;
  }

  /// Packs a block of b whose rows are contiguous.
  [[gnu::always_inline]] static void pack_rows(Matrix b, int64_t depth, int64_t columns,
                                               float* panels) {
    constexpr int64_t kRowsAhead = 4;
    const int64_t whole = columns / kLanes * kLanes;
    for (int64_t p = 0; p < depth; ++p) {
      const float* row = from(b, p, 0).data;
      const float* ahead = from(b, std::min(p + kRowsAhead, depth - 1), 0).data;
      for (int64_t j = 0; j < whole; j += kLanes) {
        __builtin_prefetch(ahead + j);
        std::memcpy(packed_at(panels, depth, p, j), row + j, sizeof(Vector));
      }
      if (whole == columns) continue;
      float* tail = packed_at(panels, depth, p, whole);
      std::fill_n(tail, kLanes, 0.0f);
      std::copy(row + whole, row + columns, tail);
    }
  }

  /// Packs a block of b whose columns are contiguous.
  [[gnu::always_inline]] static void pack_columns(Matrix b, int64_t depth, int64_t columns,
                                                  float* panels) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, columns - j);
      const int64_t ahead = std::min<int64_t>(kLanes, columns - j - count) * b.column_stride;
      const float* source = from(b, 0, j).data;
      float* target = packed_at(panels, depth, 0, j);
      int64_t p = 0;
      for (; count == kLanes && p + kLanes <= depth; p += kLanes) {
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          __builtin_prefetch(source + i * b.column_stride + p + ahead, 0, 2);
          load(square[i], source + i * b.column_stride + p);
        }
        transpose(square, std::make_integer_sequence<int, kLanes>());
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(target + (p + i) * kWidth, square[i]);
      }
      for (; p < depth; ++p)
        for (int i = 0; i < kLanes; ++i)
          target[p * kWidth + i] = i < count ? source[i * b.column_stride + p] : 0;
    }
  }

  /// Interleaving the upper half of the rows with the lower, log2(kLanes) times, transposes them.
  template <int... kLane>
  [[gnu::always_inline]] static void transpose(Vector* rows, std::integer_sequence<int, kLane...>) {
    constexpr int kHalf = kLanes / 2, kRounds = std::countr_zero(unsigned{kLanes});
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      Vector mixed[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kHalf; ++i) {
        shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(mixed[2 * i], rows[i], rows[i + kHalf]);
        shuffle<(kHalf + kLane / 2 + kLane % 2 * kLanes)...>(mixed[2 * i + 1], rows[i],
                                                             rows[i + kHalf]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
  }

  template <int... kLane>
  [[gnu::always_inline]] static void shuffle(Vector& out, const Vector& x, const Vector& y) {
#ifdef __clang__
    out = __builtin_shufflevector(x, y, kLane...);
#else
    out = __builtin_shuffle(x, y, typename VectorOf<int, kLanes>::Type{kLane...});
#endif
  }

  /// Packs a block of a whose columns are contiguous, into strips of kTileRows rows. Read in place,
  /// each of its cache lines would be fetched for several tiles.
  [[gnu::always_inline]] static void pack_strips(Matrix a, int64_t rows, int64_t depth,
                                                 float* strips) {
    constexpr int64_t kColumnsAhead = 8;
    const int64_t whole = rows / kTileRows * kTileRows;
    for (int64_t p = 0; p < depth; ++p) {
      const float* column = from(a, 0, p).data;
      const float* ahead = from(a, 0, std::min(p + kColumnsAhead, depth - 1)).data;
      float* target = strips + p * kTileRows;
      for (int64_t i = 0; i < rows; i += kLine) __builtin_prefetch(ahead + i);
      for (int64_t i = 0; i < whole; i += kTileRows)
        std::memcpy(target + i * depth, column + i, kTileRows * sizeof(float));
      std::copy(column + whole, column + rows, target + whole * depth);
    }
  }

  [[gnu::always_inline]] static void multiply_block(Matrix a, Scratch& scratch, Matrix c,
                                                    int64_t rows, int64_t columns, int64_t depth,
                                                    bool add) {
    const bool in_place = a.column_stride == 1;
    if (!in_place) pack_strips(a, rows, depth, scratch.a);
    for (int64_t i = 0; i < rows; i += kTileRows)
      for (int64_t j = 0; j < columns; j += kWidth)
        multiply_tile<kVectors>(
            {.a = in_place ? from(a, i, 0) : Matrix{scratch.a + i * depth, 1, kTileRows},
             .panel = scratch.b + j * depth,
             .start = scratch.start + j,
             .c = from(c, i, j),
             .rows = std::min<int64_t>(kTileRows, rows - i),
             .columns = std::min(kWidth, columns - j),
             .depth = depth,
             .add = add});
  }

  template <int kUsed> [[gnu::always_inline]] static void multiply_tile(const Tile& tile) {
    if constexpr (kUsed > 1)
      if (tile.columns <= int64_t{kUsed - 1} * kLanes) return multiply_tile<kUsed - 1>(tile);

    const float* a[kTileRows];
    Vector sums[kTileRows][kUsed];
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows; ++i) {
      // Rows past the edge repeat the last one, and are dropped at the end.
      const int64_t row = std::min<int64_t>(i, tile.rows - 1);
      a[i] = from(tile.a, row, 0).data;
#pragma GCC unroll 16
      for (int v = 0; v < kUsed; ++v) {
        load(sums[i][v], tile.start + v * kLanes);
        if (v * kLanes % kLine == 0) __builtin_prefetch(from(tile.c, row, v * kLanes).data, 1, 2);
      }
    }

    const float* panel = tile.panel;
    const int64_t step = tile.a.column_stride;
    for (int64_t p = 0; p < tile.depth * step; p += step, panel += kWidth) {
      Vector b[kUsed];
#pragma GCC unroll 16
      for (int v = 0; v < kUsed; ++v) load(b[v], panel + v * kLanes);
#pragma GCC unroll 16
      for (int i = 0; i < kTileRows; ++i)
#pragma GCC unroll 16
        for (int v = 0; v < kUsed; ++v) sums[i][v] += a[i][p] * b[v];
    }

    // A tile at the edge of c goes by way of a whole one.
    const bool whole = tile.rows == kTileRows && tile.columns == int64_t{kUsed} * kLanes;
    float spare[kTileRows * kWidth];
    const Matrix c = whole ? tile.c : Matrix{spare, kWidth, 1};
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows; ++i)
#pragma GCC unroll 16
      for (int v = 0; v < kUsed; ++v) {
        float* target = c.data + i * c.row_stride + v * kLanes;
        if (whole && tile.add) {
          Vector old;
          load(old, target);
          sums[i][v] += old;
        }
        store(target, sums[i][v]);
      }
    if (whole) return;
    for (int64_t i = 0; i < tile.rows; ++i) {
      float* target = from(tile.c, i, 0).data;
      const float* sum = spare + i * kWidth;
      for (int64_t j = 0; j < tile.columns; ++j) target[j] = tile.add ? sum[j] + target[j] : sum[j];
    }
  }
};

} // namespace hotpass::cpu::blocked
