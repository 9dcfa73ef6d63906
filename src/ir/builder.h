#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Appends nodes to a graph, simplifying as it goes: constants fold, views compose, integer
/// tensors made from positions become index expressions, and a node that is already there is
/// reused. Passes rebuild their graph through a builder, so each one leaves it simplified.
class Builder {
public:
  explicit Builder(Graph& graph) : graph_(graph) {}

  /// Later nodes take the origin of `node`, and its place in forward or backward.
  void continue_from(const Node& node);

  /// Adds `node` as it stands, unless it is pure and an equal one is there.
  Node& add(Node node, std::vector<Type> types);
  /// Adds a node like `model` with other operands, and gives what stands for its results.
  std::vector<Value*> copy(const Node& model, std::vector<Value*> operands);

  Value* constant(Scalar value, DType dtype, const Shape& sizes, Device device);
  /// The value of `e` at each coordinate. The dtype is i64, or bool for a condition.
  Value* index(Expr e, DType dtype, const Shape& sizes, Device device);
  /// `dtype` is only read for convert and bitcast.
  Value* pointwise(Math math, std::vector<Value*> operands, DType dtype = DType::boolean);
  /// `source[map]` where `valid` holds, and zero elsewhere.
  Value* view(Value* source, const Shape& sizes, Shape map, Expr valid = 1);
  /// `source[map]`, where the map also has a variable for each of `indices`, numbered after the
  /// coordinates. The step fails unless each index is in [0, its extent).
  Value* gather(Value* source, const Shape& sizes, const Shape& map,
                const std::vector<Value*>& indices, const Shape& extents);
  /// `base`, with each of `values` combined into the place that the map gives, as for a gather.
  Value* scatter(Math math, Value* base, Value* values, const Shape& map,
                 const std::vector<Value*>& indices, const Shape& extents);
  Value* reduce(Math math, Value* source, Order axes);
  Value* scan(Math math, Value* source, int axis);

  /// `source` in memory, laid out as `type` says.
  Value* buffer(Value* source, Type type);
  /// Other sizes and strides over the same memory. The offset counts from that of `source`.
  Value* alias(Value* source, Type type);
  /// A node with one result, whose `source_strides` are those of `like`.
  Value* single(Node node, Type type, const Value* like = nullptr);

  /// The joined value of `pieces` along `axis`.
  Value* concatenate(const std::vector<Value*>& pieces, int axis);

private:
  Value* fold_pointwise(Math math, const std::vector<Value*>& operands, DType dtype);

  Graph& graph_;
  std::shared_ptr<const Origin> origin_;
  Marks marks_;
  std::unordered_multimap<uint64_t, Node*> known_;
};

std::optional<Scalar> constant_of(const Value* value);
bool is_constant(const Value* value, double number);
inline bool is_math(const Node& node, Math math) {
  return node.op == Op::pointwise && node.math == math;
}
/// The expression of an integer or bool value that depends on its coordinates alone.
std::optional<Expr> formula_of(const Value* value);

/// A value as a view, whether or not it is one.
struct Window {
  Value* source;
  Shape map;
  Expr valid;
};
Window window_of(Value* value);

} // namespace hotpass
