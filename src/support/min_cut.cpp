#include "support/min_cut.h"

#include <algorithm>

#include "support/error.h"
#include "support/interrupt.h"

namespace hotpass {

void MinCut::add_edge(int from, int to, int64_t capacity) {
  arcs_of_[from].push_back(static_cast<int>(arcs_.size()));
  arcs_.push_back({to, capacity});
  arcs_of_[to].push_back(static_cast<int>(arcs_.size()));
  arcs_.push_back({from, 0});
}

bool MinCut::measure_levels() {
  level_.assign(arcs_of_.size(), -1);
  level_[kSource] = 0;
  std::vector<int> queue{kSource};
  for (size_t next = 0; next < queue.size(); ++next) {
    int vertex = queue[next];
    for (int k : arcs_of_[vertex]) {
      if (arcs_[k].room == 0 || level_[arcs_[k].to] >= 0) continue;
      level_[arcs_[k].to] = level_[vertex] + 1;
      queue.push_back(arcs_[k].to);
    }
  }
  return level_[kSink] >= 0;
}

void MinCut::push_blocking_flow() {
  std::vector<size_t> tried(arcs_of_.size());
  std::vector<int> path;
  while (true) {
    allow_interrupt();
    int vertex = path.empty() ? kSource : arcs_[path.back()].to;
    if (vertex == kSink) {
      int64_t flow = kInfinite;
      for (int k : path) flow = std::min(flow, arcs_[k].room);
      HOTPASS_ASSERT(flow < kInfinite / 2, "no cut is finite");
      for (int k : path) {
        arcs_[k].room -= flow;
        arcs_[k ^ 1].room += flow;
      }
      path.erase(std::find_if(path.begin(), path.end(), [&](int k) { return arcs_[k].room == 0; }),
                 path.end());
    } else if (tried[vertex] == arcs_of_[vertex].size()) {
      if (path.empty()) return;
      level_[vertex] = -1; // A dead end.
      path.pop_back();
    } else if (int k = arcs_of_[vertex][tried[vertex]];
               arcs_[k].room > 0 && level_[arcs_[k].to] == level_[vertex] + 1) {
      path.push_back(k);
    } else {
      ++tried[vertex];
    }
  }
}

std::vector<bool> MinCut::solve() {
  while (measure_levels()) push_blocking_flow();
  std::vector<bool> with_source(level_.size());
  for (size_t vertex = 0; vertex < level_.size(); ++vertex)
    with_source[vertex] = level_[vertex] >= 0;
  return with_source;
}

} // namespace hotpass
