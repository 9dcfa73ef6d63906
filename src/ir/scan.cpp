#include "ir/scan.h"

namespace hotpass {
namespace {

bool only_places(const Node& node) { return node.op == Op::buffer || node.op == Op::output; }

} // namespace

Argument::Region make_combiner(const std::vector<Value*>& members, const CombinerBody& body) {
  auto graph = std::make_shared<Graph>("region");
  Builder out(*graph);
  std::vector<Value*> parameters;
  for (size_t k = 0; k < 2 * members.size(); ++k) {
    const Type& type = members[k % members.size()]->type;
    parameters.push_back(
        out.single({.op = Op::parameter}, {.dtype = type.dtype, .device = type.device}));
  }
  Node finish{.op = Op::finish};
  Argument::List results;
  for (Value* result : body(out, parameters)) results.push_back(finish.refer(result));
  finish.arguments.emplace_back(std::move(results));
  out.add(std::move(finish), {});
  return {std::move(graph)};
}

std::vector<Value*> scan(Builder& builder, const std::vector<Value*>& members, int axis,
                         const Argument::Region& combiner) {
  const Type& first = members[0]->type;
  if (first.sizes[axis] == 1 || first.numel() == 0) return members;
  std::vector<Type> types;
  types.reserve(members.size());
  for (const Value* member : members)
    types.push_back({.dtype = member->type.dtype, .device = first.device, .sizes = first.sizes});
  // The member that is broadcast least has the most to say about the layout.
  const Value* like = *std::ranges::min_element(members, {}, [](const Value* member) {
    return std::ranges::count(member->source_strides, 0);
  });
  Node& node =
      builder.add({.op = Op::scan, .operands = members, .arguments = {Shape{axis}, combiner}},
                  std::move(types));
  std::vector<Value*> results;
  for (Value& result : node.results) {
    result.source_strides = like->source_strides;
    results.push_back(&result);
  }
  return results;
}

std::vector<Value*> scan_like(Builder& builder, const Node& model,
                              const std::vector<Value*>& members, int axis) {
  if (model.math != Math::second) return {builder.scan(model.math, members[0], axis)};
  return scan(builder, members, axis, model.arguments[1].as<Argument::Region>());
}

bool is_elementwise(const Graph& function) {
  auto is_value = [&](const Argument& result) { return function.finish().value(result); };
  return std::ranges::all_of(function.outputs(), is_value) &&
         std::ranges::all_of(function.nodes(), [](const auto& node) {
           return node->op == Op::parameter || node->op == Op::constant ||
                  node->op == Op::pointwise || node->op == Op::finish || only_places(*node);
         });
}

std::vector<Value*> apply_elementwise(Builder& builder, const Graph& function,
                                      const std::vector<Value*>& arguments) {
  const Type& like = arguments.at(0)->type;
  PerValue<Value*> values(function);
  size_t next = 0;
  for (const auto& node : function.nodes()) {
    if (node->op == Op::finish) break;
    std::vector<Value*> operands;
    for (const Value* operand : node->operands) operands.push_back(values[operand]);
    Value*& value = values[node->result()];
    const DType dtype = node->type().dtype;
    if (node->op == Op::parameter) {
      value = arguments.at(next++);
    } else if (auto number = constant_of(node->result())) {
      value = builder.constant(*number, dtype, like.sizes, like.device);
    } else {
      value = only_places(*node) ? operands[0] : builder.pointwise(node->math, operands, dtype);
    }
  }
  std::vector<Value*> results;
  for (const Argument& result : function.outputs())
    results.push_back(values[function.finish().value(result)]);
  return results;
}

std::vector<Value*> combine(Builder& builder, const Node& scan, const std::vector<Value*>& both) {
  if (scan.math != Math::second) return {builder.pointwise(scan.math, both)};
  return apply_elementwise(builder, *scan.arguments[1].as<Argument::Region>().graph, both);
}

} // namespace hotpass
