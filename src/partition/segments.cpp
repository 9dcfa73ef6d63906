#include "partition/segments.h"

#include <cmath>
#include <numeric>

#include "passes/storage.h"

namespace hotpass {
namespace {

/// A value that could be saved, and the positions of its node and of its last reader in forward.
struct Span {
  const Value* value;
  size_t begin, end;
};

double bytes_of(const Value* value) { return static_cast<double>(value->type.bytes_hint()); }

std::vector<Span> spans_of(const std::vector<const Node*>& nodes, const Graph& graph) {
  PerValue<size_t> last(graph);
  std::vector<Span> spans;
  for (size_t k = nodes.size(); k-- > 0;) {
    const Node& node = *nodes[k];
    bool is_window = is_view_like(node) || node.op == Op::alias;
    for (const Value* operand : node.operands)
      last[operand] = std::max(last[operand], is_window ? last[&node.results[0]] : k);
    if (is_window || node.operands.empty() || node.op == Op::upload) continue;
    for (const Value& value : node.results) {
      if (last[&value] > k) spans.push_back({&value, k, last[&value]});
    }
  }
  return spans;
}

} // namespace

PerValue<bool> find_crossings(const Graph& graph, const NodeSet& forward,
                              const PerValue<bool>& stored) {
  std::vector<const Node*> nodes;
  std::vector<double> made{0}; // The bytes that are stored before each position.
  for (const auto& node : graph.nodes()) {
    if (!forward.contains(node.get()) || node->op == Op::parameter) continue;
    nodes.push_back(node.get());
    made.push_back(made.back());
    for (const Value& value : node->results)
      made.back() += stored[&value] && node->op != Op::alias ? bytes_of(&value) : 0;
  }
  std::vector<Span> spans = spans_of(nodes, graph);
  std::vector<double> widths(made.size()); // What crosses a cut before each position.
  for (const Span& span : spans) {
    widths[span.begin + 1] += bytes_of(span.value);
    widths[span.end + 1] -= bytes_of(span.value);
  }
  std::partial_sum(widths.begin(), widths.end(), widths.begin());

  auto position = [&](double bytes) {
    return std::ranges::lower_bound(made, bytes) - made.begin();
  };
  auto narrowest = [&](double from, double to) {
    auto begin = widths.begin() + position(from);
    return std::min_element(begin, std::max(widths.begin() + position(to), begin + 1));
  };
  PerValue<bool> crosses(graph);
  double total = made.back();
  if (total == 0) return crosses;
  double length = std::max(std::sqrt(total * *narrowest(total / 4, total / 2)), total / 256);
  std::vector<size_t> cuts;
  for (double start = 0; start + length < total;) {
    cuts.push_back(narrowest(start + length / 2, start + 3 * length / 2) - widths.begin());
    start = made[cuts.back()];
  }
  for (const Span& span : spans) {
    auto next = std::ranges::upper_bound(cuts, span.begin);
    crosses[span.value] = next != cuts.end() && *next <= span.end;
  }
  return crosses;
}

} // namespace hotpass
