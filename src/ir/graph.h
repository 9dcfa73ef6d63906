#pragma once

#include <memory>

#include "ir/argument.h"

namespace hotpass {

/// What a node does. docs/ir.md defines each, and graph.cpp has a row of traits for each.
enum class Op : uint8_t {
  // Primitives. They say what the elements are, and leave open where they are kept.
  constant,
  index,
  pointwise,
  view,
  gather,
  reduce,
  scan,
  random,
  require,
  upload,
  absent,
  either,
  // Their results have a place in memory.
  scatter,
  buffer,
  output,
  alias,
  parameter,
  held,
  // Effects.
  assign,
  check,
  // Their arguments may refer to their operands.
  call,
  matmul,
  scaled_matmul,
  grouped_matmul,
  attention,
  attention_backward,
  convolution,
  convolution_input_gradient,
  convolution_weight_gradient,
  dense_attention,
  dense_attention_backward,
  dense_scores_backward,
  call_forward,
  call_backward,
  finish,
};
std::string to_string(Op op);
std::optional<Op> op_named(std::string_view name);

/// Whether its results have a place in memory, and so strides.
bool has_layout(Op op);
/// Whether it is a statement of a plan as it stands. The others become kernels, or nothing.
bool is_statement(Op op);
/// Whether it works out new elements, as opposed to showing or keeping those of others.
bool computes(Op op);
/// Whether its operands stand among its arguments, as `Argument::Operand`s, and not before them.
bool refers_to_operands(Op op);
/// Whether a kernel template, a library or torch runs it, and not a fused kernel.
bool is_external(Op op);

struct Marks {
  bool backward : 1 = false;
  bool effect : 1 = false;
  bool random : 1 = false;
  bool aliases : 1 = false;
  bool recompute : 1 = false;
  bool save : 1 = false;
  bool bounds : 1 = false; ///< Of a `require` or a `check`: its failure is an index error.
};

/// The torch operator and the user's line that a node came from.
struct Origin {
  std::string op;
  std::string line;
  std::string refusal;  ///< Of a call: why the rule for its operator does not take it.
  std::string fallback; ///< Of a call: what is called in its place if no rule takes it.
};
/// Such as "aten.embedding.default at model.py:12".
std::string to_string(const Origin& origin);

struct Node;

struct Value {
  Node* node = nullptr;
  Type type;
  int id = 0; ///< Dense within its graph, for side tables.
  /// How far a move along each axis goes in the memory that the value is computed from. It is only
  /// a guide to the best loop order and layout; 0 means no preference.
  std::vector<int64_t> source_strides;

  Order order() const { return order_by(source_strides); }
};

struct Node {
  Op op = Op::call;
  Math math = Math::second; ///< Of a pointwise, reduce, scan or scatter.
  std::string name;         ///< Of a call.
  std::vector<Value*> operands;
  std::vector<Argument> arguments;
  std::vector<int> inplace; ///< The arguments that a call writes into.
  Marks marks;
  std::shared_ptr<const Origin> origin;
  std::vector<Value> results;

  Value* result() { return &results.front(); }
  const Type& type() const { return results.front().type; }

  /// The value that `argument` refers to, or null.
  Value* value(const Argument& argument) const;
  Value* value(size_t position) const { return value(arguments.at(position)); }
  /// An argument that refers to `operand`, which is added to the operands. None for null.
  Argument refer(Value* operand);

  /// A node like this one with other operands, and no results yet.
  Node with(std::vector<Value*> others) const;

  /// Whether it must run even if nothing uses its results.
  bool has_effect() const { return marks.effect || op == Op::assign || op == Op::check; }
  bool is_pure() const { return !has_effect() && !marks.random && inplace.empty(); }
};

/// A function in SSA form. Its nodes are in a valid order: parameters first, `finish` last. The
/// arguments of `finish` are the list of results and, in a joint graph, the list of gradients.
class Graph {
public:
  explicit Graph(std::string name = "main") : name(std::move(name)) {}
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;

  Node& append(Node node, std::vector<Type> types);

  const std::vector<std::unique_ptr<Node>>& nodes() const { return nodes_; }
  int value_count() const { return value_count_; }
  const Node& finish() const { return *nodes_.back(); }
  bool is_joint() const { return finish().arguments.size() == 2; }
  const Argument::List& outputs() const { return finish().arguments[0].as<Argument::List>(); }
  const Argument::List& gradients() const { return finish().arguments[1].as<Argument::List>(); }

  /// Tangents are the parameters that are marked `backward`.
  std::vector<Value*> parameters() const;

  std::string name;

private:
  std::vector<std::unique_ptr<Node>> nodes_;
  int value_count_ = 0;
};

struct Module {
  std::vector<Graph> functions;
  const Graph& function(std::string_view name) const;
};

/// One `T` for each value of a graph.
template <class T> class PerValue {
public:
  explicit PerValue(const Graph& graph, const T& initial = {})
      : items_(graph.value_count(), {initial}) {}
  T& operator[](const Value* value) { return items_[value->id].item; }
  const T& operator[](const Value* value) const { return items_[value->id].item; }

private:
  struct Box { // Keeps std::vector<bool> out.
    T item;
  };
  std::vector<Box> items_;
};

/// Calls `visit` on every expression in the node's arguments, regions and result types.
void for_each_expr(const Node& node, const std::function<void(Expr)>& visit);

/// The nodes that use each value, once for each use.
PerValue<std::vector<Node*>> users_of(const Graph& graph);

/// The value that holds the memory behind `value`, past any aliases.
Value* storage_of(Value* value);

} // namespace hotpass
