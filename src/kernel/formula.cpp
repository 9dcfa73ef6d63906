#include "kernel/formula.h"

#include "ir/builder.h"

namespace hotpass {

Id FormulaWriter::element(const Value* value, const Shape& at, Expr guard) {
  for (auto [it, end] = known_.equal_range(value); it != end; ++it) {
    if (it->second.at == at && it->second.guard == guard) return it->second.id;
  }
  const Place& place = places_[value];
  Id id = place.buffer >= 0 ? read(place, at, guard) : compute(*value->node, at, guard);
  known_.emplace(value, Known{at, guard, id});
  return id;
}

Id FormulaWriter::read(const Place& place, const Shape& at, Expr guard) {
  if (place.type.numel() == 0) return constant(int64_t{0}, place.type.dtype);
  // A load that is in range whatever the guard says needs none, and can then be shared.
  bool is_safe = guard != 1;
  for (size_t k = 0; k < at.size() && is_safe; ++k) {
    is_safe = proves_within(at[k], place.type.sizes[k]);
    for_each_input({.expr = at[k]}, [&](Id) { is_safe = false; });
  }
  return load(place.buffer, place.type.dtype, position_in(place, at), is_safe ? 1 : guard);
}

Id FormulaWriter::require(const Node& node, Id condition, Id value, Expr guard,
                          std::string_view problem) {
  if (guard != 1)
    condition = math(Math::bit_or, DType::boolean, condition, index(1 - guard, DType::boolean));
  return add({.code = Code::require,
              .dtype = kernel.code[value].dtype,
              .operands = {condition, value, kNone},
              .failure = {str(problem, " in ", *node.origin),
                          node.op != Op::require || node.marks.bounds}});
}

Shape FormulaWriter::follow_indices(const Node& node, const Shape& at, Expr guard) {
  Shape extents = node.arguments[1].shape();
  Shape variables = at;
  for (size_t k = 0; k < extents.size(); ++k) {
    Id value = element(node.operands[node.operands.size() - extents.size() + k], at, guard);
    Id inside = math(Math::bit_and, DType::boolean, math(Math::le, DType::boolean, index(0), value),
                     math(Math::lt, DType::boolean, value, index(extents[k])));
    Id checked = require(node, inside, value, guard, "index out of range");
    variables.push_back(Expr::variable(kFirstLoaded + checked, extents[k]));
  }
  Shape map = node.arguments[0].shape();
  Substitution substitute(variables);
  for (Expr& e : map) e = substitute(e);
  return map;
}

Id FormulaWriter::unrolled(const Node& node, Shape at, Expr guard) {
  const Value* source = node.operands[0];
  Order axes;
  for (Expr axis : node.arguments[0].shape()) axes.push_back(static_cast<int>(axis.hint()));
  int64_t count = product(pick(source->type.sizes, axes)).hint();
  DType dtype = source->type.dtype;
  std::optional<Id> total;
  for (int64_t k = 0; k < count; ++k) {
    Shape inner = unflatten(k, source->type.sizes, axes);
    for (int axis : axes) at[axis] = inner[axis];
    Id term = element(source, at, guard);
    const Instruction& made = kernel.code[term];
    if (made.code == Code::constant && made.number == identity(node.math, dtype)) continue;
    total = total ? math(node.math, dtype, *total, term) : term;
  }
  return total ? *total : constant(identity(node.math, dtype), dtype);
}

Id FormulaWriter::compute(const Node& node, const Shape& at, Expr guard) {
  DType dtype = node.type().dtype;
  auto operand = [&](size_t k) {
    return k < node.operands.size() ? element(node.operands[k], at, guard) : kNone;
  };
  if (node.op != Op::constant && node.op != Op::view && node.op != Op::buffer &&
      node.op != Op::output) {
    origins.push_back(node.origin.get());
  }
  switch (node.op) {
  case Op::constant: return constant(*constant_of(&node.results[0]), dtype);
  case Op::index: return index(Substitution(at)(node.arguments[0].as<Expr>()), dtype);
  case Op::pointwise: {
    // In a fixed order, so that every build writes the same kernel.
    std::array<Id, 3> operands{operand(0), operand(1), operand(2)};
    return add({.code = Code::math, .dtype = dtype, .math = node.math, .operands = operands});
  }
  case Op::view: {
    Substitution substitute(at);
    Shape map = node.arguments[0].shape();
    for (Expr& e : map) e = substitute(e);
    Expr valid = substitute(node.arguments[1].as<Expr>());
    Id zero = constant(int64_t{0}, dtype);
    if (valid == 0) return zero;
    Id inside = element(node.operands[0], map, guard * valid);
    return math(Math::where, dtype, index(valid, DType::boolean), inside, zero);
  }
  case Op::gather: return element(node.operands[0], follow_indices(node, at, guard), guard);
  case Op::reduce: return unrolled(node, at, guard);
  case Op::random: {
    Expr position = dot(at, dense_strides(node.type().sizes));
    Id stream = add({.code = Code::argument, .expr = node.arguments[0].as<Expr>()});
    Id key = math(Math::add, DType::i64, element(node.operands[0], {}), stream);
    return add({.code = Code::random,
                .dtype = dtype,
                .operands = {key, index(position / 4), index(position % 4)}});
  }
  case Op::require: {
    Id condition = operand(0);
    return require(node, condition, operand(1), guard, node.arguments[0].as<std::string>());
  }
  case Op::upload: return element(node.operands[0], {});
  case Op::buffer:
  case Op::output:
  case Op::scatter: return operand(0); // A scatter starts from its base.
  default: fail<InternalError>("a ", node.op, " node has no formula");
  }
}

} // namespace hotpass
