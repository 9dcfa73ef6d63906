#include "partition/checkpoints.h"

#include "passes/storage.h"

namespace hotpass {
namespace {

/// The GPU that the call works on, or else the CPU.
Device device_of(const Node& call) {
  Device device;
  for (const Value* operand : call.operands)
    device.cuda = std::max(device.cuda, operand->type.device.cuda);
  for (const Value& result : call.results)
    device.cuda = std::max(device.cuda, result.type.device.cuda);
  return device;
}

} // namespace

bool is_heavy(const Node& node) {
  return is_external(node.op) || node.op == Op::scatter || node.op == Op::scan ||
         (node.op == Op::reduce && !is_unrolled(node));
}

PerValue<Checkpoint> find_checkpointed(const Graph& graph) {
  PerValue<Checkpoint> states(graph);
  for (const auto& node : graph.nodes()) {
    Checkpoint state = Checkpoint::outside;
    for (const Value* operand : node->operands) state = std::max(state, states[operand]);
    bool only_places = is_view_like(*node) || node->op == Op::alias || node->op == Op::buffer;
    if (node->marks.recompute && !node->marks.save) {
      state = is_heavy(*node) ? Checkpoint::heavy : std::max(state, Checkpoint::cheap);
    } else if (!only_places || node->marks.save) {
      state = Checkpoint::outside;
    }
    for (const Value& value : node->results) states[&value] = state;
  }
  return states;
}

bool can_repeat(const Node& node) {
  auto is_object = [](const Argument& argument) {
    return argument.get<Argument::Object>() != nullptr ||
           argument.get<Argument::Region>() != nullptr;
  };
  // The type `object` does not say which device's generator the call would draw from.
  auto is_untyped = [](const Value& result) { return result.type.kind == Type::object; };
  return node.op == Op::call && std::ranges::none_of(node.arguments, is_object) &&
         std::ranges::none_of(node.results, is_untyped);
}

Value* record_generators(Builder& out, const Node& call) {
  out.continue_from(call);
  return out.single({.name = "runtime.generator_state",
                     .arguments = {device_of(call)},
                     .marks = {.random = true}},
                    {.kind = Type::object});
}

std::vector<Value*> repeat(Builder& out, const Node& call, std::vector<Value*> operands,
                           Value* state) {
  Node again = call.with(std::move(operands));
  again.name = "runtime.repeat";
  std::vector<Argument> leading{again.refer(state), device_of(call), call.name};
  again.arguments.insert(again.arguments.begin(), leading.begin(), leading.end());
  for (int& position : again.inplace) position += static_cast<int>(leading.size());
  again.results = call.results;
  return out.copy(again, again.operands);
}

} // namespace hotpass
