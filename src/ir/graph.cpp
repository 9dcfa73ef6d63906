#include "ir/graph.h"

#include "support/interrupt.h"

namespace hotpass {
namespace {

constexpr std::string_view kOps[] = {
    "constant",     "index",         "pointwise",      "view",      "gather",
    "reduce",       "scan",          "random",         "require",   "upload",
    "absent",       "either",        "scatter",        "buffer",    "output",
    "alias",        "parameter",     "held",           "assign",    "check",
    "call",         "matmul",        "grouped_matmul", "attention", "attention_backward",
    "call_forward", "call_backward", "finish"};
static_assert(std::size(kOps) == static_cast<size_t>(Op::finish) + 1);

} // namespace

std::string to_string(Op op) { return std::string(kOps[static_cast<int>(op)]); }

std::optional<Op> op_named(std::string_view name) {
  const auto* found = std::find(std::begin(kOps), std::end(kOps), name);
  return found == std::end(kOps) ? std::nullopt : std::optional(static_cast<Op>(found - kOps));
}

std::string to_string(const Origin& origin) {
  return origin.line.empty() ? origin.op : str(origin.op, " at ", origin.line);
}

Value* Node::value(const Argument& argument) const {
  const auto* operand = argument.get<Argument::Operand>();
  return operand != nullptr ? operands[operand->index] : nullptr;
}

Argument Node::refer(Value* operand) {
  if (operand == nullptr) return {};
  operands.push_back(operand);
  return Argument::Operand{static_cast<int>(operands.size()) - 1};
}

Node Node::with(std::vector<Value*> others) const {
  return {op, math, name, std::move(others), arguments, inplace, marks, origin, {}};
}

Node& Graph::append(Node node, std::vector<Type> types) {
  static const auto unknown = std::make_shared<const Origin>();
  allow_interrupt();
  Node& added = *nodes_.emplace_back(std::make_unique<Node>(std::move(node)));
  if (!added.origin) added.origin = unknown;
  added.results.clear();
  for (Type& type : types) {
    std::vector<int64_t> steps(type.rank());
    for (size_t k = 0; k < type.strides.size(); ++k) {
      steps[k] = type.sizes[k] == 1 ? 0 : type.strides[k].hint();
    }
    added.results.push_back({&added, std::move(type), value_count_++, std::move(steps)});
  }
  return added;
}

std::vector<Value*> Graph::parameters() const {
  std::vector<Value*> result;
  for (const auto& node : nodes_) {
    if (node->op != Op::parameter) break;
    result.push_back(node->result());
  }
  return result;
}

const Graph& Module::function(std::string_view name) const {
  for (const Graph& graph : functions) {
    if (graph.name == name) return graph;
  }
  fail("there is no function @", name);
}

void for_each_expr(const Node& node, const std::function<void(Expr)>& visit) {
  for_each_leaf(node.arguments, [&](const Argument& argument) {
    if (const auto* e = argument.get<Expr>()) visit(*e);
  });
  for (const Value& value : node.results) {
    for (Expr size : value.type.sizes) visit(size);
    for (Expr stride : value.type.strides) visit(stride);
    visit(value.type.offset);
  }
}

PerValue<std::vector<Node*>> users_of(const Graph& graph) {
  PerValue<std::vector<Node*>> users(graph);
  for (const auto& node : graph.nodes()) {
    for (Value* operand : node->operands) users[operand].push_back(node.get());
  }
  return users;
}

Value* storage_of(Value* value) {
  while (value->node->op == Op::alias) value = value->node->operands[0];
  return value;
}

} // namespace hotpass
