#include "templates/gemm/configuration.h"

#include <cmath>

#include "ir/grouped_matmul.h"

namespace hotpass::cuda::gemm {
namespace {

/// The cycles of a tile, by its width. A narrow one spends more of them on shared memory.
struct TileCost {
  int columns;
  double iteration, start;
};
constexpr TileCost kTileCosts[] = {{256, 1024, 700}, {192, 810, 600}, {128, 600, 500}};
/// The cycles in which a block writes or reads one column of its partial sums.
constexpr double kCyclesPerPartialColumn = 24;
constexpr double kCyclesToClearCounters = 4000;
/// Each block then loads all of its tile of `b`.
constexpr double kSlowdownWithoutCluster = 1.05;
constexpr int kMostSplits = 16, kLeastIterationsOfSplit = 8;
/// The sums of the splits stay in the L2 cache, and in the workspace that cuBLASLt would take.
constexpr int64_t kMostPartialBytes = 30 << 20;

} // namespace

Sharing share_out(const Configuration& c, const Extent& extent, int multiprocessors) {
  const TileCost& cost = *std::ranges::find(kTileCosts, c.tile_columns, &TileCost::columns);
  const int64_t tiles = divide_up(extent.rows, int64_t{c.cluster} * kTileRows) *
                        divide_up(extent.width, c.tile_columns / c.parts);
  const int64_t iterations = divide_up(extent.terms, kTileK);
  const int64_t clusters = multiprocessors / c.cluster, rest = tiles % clusters;
  const int64_t partial_bytes = rest * c.cluster * kTileRows * c.tile_columns * 4;
  const double iteration = cost.iteration * (c.cluster == 1 ? kSlowdownWithoutCluster : 1);
  auto cycles_of = [&](int64_t tasks, int64_t length, double extra) {
    return static_cast<double>(divide_up(tasks, clusters)) *
           (static_cast<double>(length) * iteration + cost.start + extra);
  };
  Sharing best{tiles, 0, 1, cycles_of(tiles, iterations, 0)};
  const double moving = kCyclesPerPartialColumn * c.tile_columns;
  for (int splits = 2; c.splits && splits <= kMostSplits; ++splits) {
    if (iterations / splits < kLeastIterationsOfSplit || splits * partial_bytes > kMostPartialBytes)
      break;
    const double cycles = kCyclesToClearCounters + cycles_of(tiles - rest, iterations, 0) +
                          cycles_of(rest * splits, divide_up(iterations, splits), moving) +
                          splits * moving;
    if (cycles < best.cycles) best = {tiles - rest, rest, splits, cycles};
  }
  return best;
}

Configuration configure(const ClaimedNode& claimed, const Target& target) {
  const Node& node = claimed.node;
  const Type& a = node.value(0)->type;
  const Type& b = node.value(1)->type;
  const bool is_grouped = node.op == Op::grouped_matmul;
  const int64_t distance = claimed.part_distance.constant().value_or(0);
  const bool has_float8 = is_float8(a.dtype);
  Configuration c{
      .element = has_float8 ? node.type().dtype : a.dtype,
      .result = node.type().dtype,
      .float8 = has_float8 ? std::optional(Float8Factors{a.dtype, b.dtype}) : std::nullopt,
      .is_grouped = is_grouped,
      .is_grouped_weight_gradient = is_grouped && b.rank() == 2,
      .terms_across_a = is_grouped ? b.rank() == 3 || has_float8 : a.strides[1] == 1,
      .terms_across_b = b.strides.back() != 1,
      .gathers_a = is_grouped && node.value(GroupedArgument::a_index) != nullptr,
      .gathers_b = is_grouped && node.value(GroupedArgument::b_index) != nullptr,
      .has_bias = !is_grouped && node.value(2) != nullptr,
      .parts = claimed.part_distance == 0 ? 1 : 2,
      .part_run = distance > 0 && kPanelColumns % distance == 0 ? static_cast<int>(distance)
                                                                : kPanelColumns};
  // The sizes of the groups are not known, and two blocks' rows may belong to two of them.
  if (is_grouped) return c;

  const Extent extent{a.sizes[0].hint(), b.sizes[1].hint() / c.parts,
                      a.sizes[1].hint() / c.terms_in_element()};
  c.splits = true;
  Configuration best = c;
  double least = INFINITY;
  for (c.cluster = extent.rows > kTileRows && target.processors > 1 ? 2 : 1; c.cluster > 0;
       --c.cluster) {
    for (const TileCost& cost : kTileCosts) {
      c.tile_columns = cost.columns;
      if (c.tile_columns % (c.parts * kPanelColumns) != 0) continue;
      const Sharing sharing = share_out(c, extent, target.processors);
      if (sharing.cycles >= least) continue;
      least = sharing.cycles;
      best = c;
      best.splits = sharing.splits > 1;
    }
  }
  return best;
}

} // namespace hotpass::cuda::gemm
