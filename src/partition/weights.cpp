#include "partition/weights.h"

namespace hotpass {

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
