#include "partition/epilogues.h"

#include <ranges>

#include "templates/template.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastTermsToHideStore = 2048;

bool takes_epilogue(const Node& node, const Options& options) {
  const KernelTemplate* claimant = template_for(node, options);
  return claimant != nullptr && claimant->epilogue != nullptr;
}

bool is_rearrangement(const Node& node) {
  return node.op == Op::view || node.op == Op::buffer || node.op == Op::alias;
}

} // namespace

PerValue<bool> find_unwritten_products(const Graph& joint, const NodeSet& forward,
                                       const Options& options) {
  PerValue<bool> needs_memory(joint), unwritten(joint);
  for (const auto& node : joint.nodes() | std::views::reverse) {
    if (!forward.contains(node.get())) continue;
    const bool needs =
        node->op == Op::view ? needs_memory[node->result()] : node->op != Op::pointwise;
    for (const Value* operand : node->operands) needs_memory[operand] |= needs;
    if (takes_epilogue(*node, options)) unwritten[node->result()] = !needs_memory[node->result()];
  }
  return unwritten;
}

PerValue<bool> find_rewritten_activations(const Graph& joint, const NodeSet& forward,
                                          const Options& options) {
  PerValue<bool> is_activation(joint); // A pointwise function of products alone.
  PerValue<bool> rewritten(joint);
  for (const auto& node : joint.nodes()) {
    if (!forward.contains(node.get())) continue;
    if (node->op == Op::pointwise || node->op == Op::constant || is_rearrangement(*node)) {
      is_activation[node->result()] =
          std::ranges::all_of(node->operands, [&](const Value* v) { return is_activation[v]; });
    } else if (node->op == Op::matmul && takes_epilogue(*node, options)) {
      is_activation[node->result()] = true;
      if (node->type().sizes.back().hint() < kLeastTermsToHideStore) continue;
      for (const Value* v = node->value(0); is_activation[v]; v = v->node->operands[0]) {
        rewritten[v] = true;
        if (!is_rearrangement(*v->node)) break;
      }
    }
  }
  return rewritten;
}

} // namespace hotpass
