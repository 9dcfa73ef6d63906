#pragma once

#include "program/program.h"

namespace hotpass {

/// Neighbouring actions that only queue short kernels on one GPU, and so can be queued at one go.
///
/// All their memory is then allocated first. Small buffers that the user never sees are cut from
/// blocks, one for each time of release, because torch gives those the same address in every step.
struct GraphSegment {
  struct Block {
    struct Piece {
      Allocation allocation;
      size_t cell;
    };
    Allocation::Owner owner;
    std::optional<DType> dtype;  ///< Of its pieces, if torch may see them: a view keeps its base's.
    std::vector<SizeSlot> cells; ///< The bytes of each. Pieces that share one take turns.
    std::vector<Piece> pieces;
  };

  size_t begin = 0, end = 0;
  Device device;
  std::vector<Block> blocks;

  std::span<const Action> actions(const Program& program) const {
    return std::span(program.actions).subspan(begin, end - begin);
  }
  /// Whether, at the sizes of a run, the kernels still take about as long as launching them does.
  bool is_light(const Program& program, std::span<const int64_t> sizes) const;
};

/// In order.
std::vector<GraphSegment> find_graph_segments(const Program& program);

} // namespace hotpass
