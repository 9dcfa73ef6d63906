#pragma once

#include <cstdint>
#include <vector>

namespace hotpass {

/// A flow network, cut by Dinic's algorithm. It uses no recursion, so paths may be of any length.
class MinCut {
public:
  static constexpr int64_t kInfinite = int64_t{1} << 61;
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;

  /// `vertices` counts the source and the sink.
  explicit MinCut(int vertices) : arcs_of_(vertices) {}
  void add_edge(int from, int to, int64_t capacity);

  /// For each vertex, whether it is on the source's side. Of several least cuts, this is the one
  /// nearest the source.
  std::vector<bool> solve();

private:
  struct Arc {
    int to;
    int64_t room;
  };
  bool measure_levels();
  void push_blocking_flow();

  std::vector<Arc> arcs_; ///< Arc `k ^ 1` is the reverse of arc `k`.
  std::vector<std::vector<int>> arcs_of_;
  std::vector<int> level_;
};

} // namespace hotpass
