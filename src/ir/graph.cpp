#include "ir/graph.h"

#include "support/interrupt.h"

namespace hotpass {
namespace {

enum OpTrait : uint8_t {
  kHasLayout = 1,
  kIsStatement = 2,
  kComputes = 4,
  kRefersToOperands = 8,
  kIsExternal = 16,
  kStatement = kHasLayout | kIsStatement,
  kCall = kStatement | kRefersToOperands,
  kExternal = kCall | kIsExternal,
};

constexpr struct OpInfo {
  Op op;
  std::string_view name;
  uint8_t traits = 0;
} kOps[] = {
    {Op::constant, "constant"},
    {Op::index, "index"},
    {Op::pointwise, "pointwise", kComputes},
    {Op::view, "view"},
    {Op::gather, "gather", kComputes},
    {Op::reduce, "reduce", kComputes},
    {Op::scan, "scan", kComputes},
    {Op::random, "random", kComputes},
    {Op::require, "require", kComputes},
    {Op::upload, "upload"},
    {Op::absent, "absent"},
    {Op::either, "either"},
    {Op::scatter, "scatter", kHasLayout},
    {Op::buffer, "buffer", kHasLayout},
    {Op::output, "output", kHasLayout},
    {Op::alias, "alias", kHasLayout},
    {Op::parameter, "parameter", kStatement},
    {Op::held, "held", kStatement},
    {Op::assign, "assign", kStatement},
    {Op::check, "check", kStatement},
    {Op::call, "call", kExternal},
    {Op::matmul, "matmul", kExternal},
    {Op::scaled_matmul, "scaled_matmul", kExternal},
    {Op::grouped_matmul, "grouped_matmul", kExternal},
    {Op::attention, "attention", kExternal},
    {Op::attention_backward, "attention_backward", kExternal},
    {Op::convolution, "convolution", kExternal},
    {Op::convolution_input_gradient, "convolution_input_gradient", kExternal},
    {Op::convolution_weight_gradient, "convolution_weight_gradient", kExternal},
    {Op::dense_attention, "dense_attention", kCall},
    {Op::dense_attention_backward, "dense_attention_backward", kCall},
    {Op::dense_scores_backward, "dense_scores_backward", kCall},
    {Op::call_forward, "call_forward", kCall},
    {Op::call_backward, "call_backward", kCall},
    {Op::finish, "finish", kCall},
};
static_assert(std::ranges::all_of(kOps, [](const OpInfo& row) {
  return row.op == static_cast<Op>(&row - kOps);
}));

bool has_trait(Op op, OpTrait trait) { return (kOps[static_cast<int>(op)].traits & trait) != 0; }

} // namespace

bool has_layout(Op op) { return has_trait(op, kHasLayout); }
bool is_statement(Op op) { return has_trait(op, kIsStatement); }
bool computes(Op op) { return has_trait(op, kComputes); }
bool refers_to_operands(Op op) { return has_trait(op, kRefersToOperands); }
bool is_external(Op op) { return has_trait(op, kIsExternal); }

std::string to_string(Op op) { return std::string(kOps[static_cast<int>(op)].name); }

std::optional<Op> op_named(std::string_view name) {
  const auto* found = std::ranges::find(kOps, name, &OpInfo::name);
  return found == std::end(kOps) ? std::nullopt : std::optional(found->op);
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
    std::vector<int64_t> strides(type.rank());
    for (size_t k = 0; k < type.strides.size(); ++k) {
      strides[k] = type.sizes[k] == 1 ? 0 : type.strides[k].hint();
    }
    added.results.push_back({&added, std::move(type), value_count_++, std::move(strides)});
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
    // A function that a call holds binds its symbols by its own parameters.
    if (const auto* region = argument.get<Argument::Region>(); region && node.op != Op::call) {
      for (const auto& inner : region->graph->nodes()) for_each_expr(*inner, visit);
    }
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
