#include "partition/weights.h"

namespace hotpass {
namespace {

/// Packed weights and their scales take at most this share of the bytes that they decode to.
constexpr double kLargestPackedShare = 0.6;
/// The codes have at least one bit for each element. Token ids, say, have far fewer.
constexpr int64_t kMostElementsInByte = 8;

/// The nodes that compute `factor`, if they only expand packed parameters.
NodeSet decoding_of(const Value* factor) {
  NodeSet nodes;
  int64_t source_bytes = 0;
  bool has_codes = false;
  for (std::vector<const Value*> stack{factor}; !stack.empty();) {
    const Type& type = stack.back()->type;
    const Node* node = stack.back()->node;
    stack.pop_back();
    if (!nodes.insert(node).second) continue;
    if (node->op == Op::parameter || node->op == Op::held) {
      source_bytes = saturating_add(source_bytes, type.bytes_hint());
    } else if (!node->is_pure() || (is_statement(node->op) && !node->marks.aliases)) {
      return {};
    }
    has_codes |= has_layout(node->op) && node->op != Op::buffer && node->op != Op::alias &&
                 (!is_float(type.dtype) || is_float8(type.dtype)) &&
                 type.bytes_hint() >= factor->type.numel().hint() / kMostElementsInByte;
    stack.insert(stack.end(), node->operands.begin(), node->operands.end());
  }
  const auto bytes = static_cast<double>(factor->type.bytes_hint());
  return has_codes && static_cast<double>(source_bytes) <= kLargestPackedShare * bytes ? nodes
                                                                                       : NodeSet();
}

} // namespace

NodeSet find_decoding(const Graph& joint) {
  NodeSet decoding;
  for (const auto& node : joint.nodes()) {
    if (node->op != Op::matmul && node->op != Op::scaled_matmul && node->op != Op::grouped_matmul)
      continue;
    if (node->marks.backward) decoding.merge(decoding_of(node->value(1)));
  }
  return decoding;
}

void mark_weights(Graph& joint, std::span<const int> positions) {
  enum class Source : uint8_t { constants, weights, data };
  PerValue<Source> sources(joint, Source::data);
  std::vector<Value*> parameters = joint.parameters();
  for (int position : positions) {
    Value* weight = parameters.at(position);
    weight->node->marks.save = true; // Nothing overwrites it, so it needs no copy.
    sources[weight] = Source::weights;
  }
  for (const auto& node : joint.nodes()) {
    if (node->op == Op::parameter || node->op == Op::output || !node->is_pure()) continue;
    Source source = Source::constants;
    for (const Value* operand : node->operands) source = std::max(source, sources[operand]);
    for (const Value& result : node->results) sources[&result] = source;
    if (source != Source::weights) continue;
    node->marks.recompute = true;
    node->marks.save = false;
  }
}

} // namespace hotpass
