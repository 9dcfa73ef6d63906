// A value has no layout until it is stored, and then takes that of its operands. So the layout of a
// convolution's result spreads by itself through norms, activations and pooling. What remains are
// the images that enter from elsewhere, such as inputs and tangents. One that meets channels-last
// images is transposed once, before all its users, or its layout would spread along the residual
// sums and every kernel there would read across rows:
//
//     y = convolution(x, w)                t = buffer(x), channels-last
//     z = add(x, y)                  =>    y = convolution(t, w)
//                                          z = add(t, y)

#include <numeric>

#include "ir/convolution.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// Whether a node passes the layout of `operand` on to its result: it is pointwise, or a view or a
/// gather that leaves the channels and the pixels on their axes and is no broadcast.
bool passes_layout_on(const Node& node, const Value* operand) {
  if (node.op == Op::pointwise || node.op == Op::require) return true;
  if ((node.op != Op::view && node.op != Op::gather) || operand != node.operands[0] ||
      operand->type.rank() != node.type().rank())
    return false;
  Shape map = node.arguments[0].shape();
  for (int k = 0; k < std::ssize(map); ++k) {
    if (uses_variable(map[k], 1) != (k == 1)) return false;
  }
  return std::any_of(map.begin() + 2, map.end(), [](Expr e) { return e.has_variables(); });
}

/// An image with several channels and several pixels, in memory or computed from memory.
bool has_layout_to_choose(const Value& value) {
  const std::vector<int64_t>& strides = value.source_strides;
  return (strides.size() == 4 || strides.size() == 5) && strides[1] != 0 &&
         std::any_of(strides.begin() + 2, strides.end(),
                     [](int64_t stride) { return stride != 0; });
}

/// The images that are connected by nodes that pass their layout on.
class Components {
public:
  explicit Components(const Graph& graph) : parents_(graph.value_count()) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }
  int of(const Value* value) {
    int id = value->id;
    while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
    return id;
  }
  void join(const Value* a, const Value* b) { parents_[of(a)] = of(b); }

private:
  std::vector<int> parents_;
};

} // namespace

Graph choose_layouts(const Graph& graph) {
  Components components(graph);
  PerValue<bool> enters(graph, true); // Its layout does not come from an operand.
  for (const auto& node : graph.nodes()) {
    if (node->results.size() != 1 || !has_layout_to_choose(node->results[0])) continue;
    for (const Value* operand : node->operands) {
      if (!has_layout_to_choose(*operand) || !passes_layout_on(*node, operand)) continue;
      components.join(operand, node->result());
      enters[node->result()] = false;
    }
  }
  std::set<int> convolved;
  for (const auto& node : graph.nodes()) {
    bool gives_image = node->op == Op::convolution || node->op == Op::convolution_input_gradient;
    if (gives_image && is_channels_last(node->result()))
      convolved.insert(components.of(node->result()));
  }
  PerValue<Value*> transposed(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    bool reads_elements = computes(node.op) || node.op == Op::view || is_convolution(node.op);
    if (!reads_elements) return false;
    std::vector<Value*> operands = out.operands_of(node);
    for (size_t k = 0; k < operands.size(); ++k) {
      const Value* old = node.operands[k];
      if (!enters[old] || !has_layout_to_choose(*old) || is_channels_last(old) ||
          !convolved.contains(components.of(old)))
        continue;
      if (transposed[old] == nullptr)
        transposed[old] =
            out.buffer(operands[k], dense(old->type, channels_last(old->type.rank())));
      operands[k] = transposed[old];
    }
    out.replace(node, out.copy(node, operands));
    return true;
  });
}

} // namespace hotpass
