#include "passes/head_rows.h"

#include <numbers>

#include "ops/matmul.h"
#include "passes/hoisting.h"

namespace hotpass {
namespace {

/// A float16 gradient is scaled so that this is its largest magnitude,
constexpr double kScaledPeak = 1 << 14;
/// unless that magnitude is below this one.
constexpr double kLeastPeak = 1e-20;

/// Whether the elements of `x` may differ along `axis`.
bool varies_along(Tensor x, int axis) {
  const Node& node = *x.value()->node;
  if (node.op != Op::view && node.op != Op::index) return node.op != Op::constant;
  bool varies = false;
  for_each_leaf(node.arguments,
                [&](const Argument& e) { varies |= uses_variable(e.as<Expr>(), axis); });
  return varies;
}

/// The factor that brings the finite elements of a matrix to the top of float16's range.
Tensor scale_for_float16(Tensor x) {
  Tensor peaks = where(abs(x) < INFINITY, abs(x), 0).reduce(Math::max, {1});
  return kScaledPeak / maximum(peaks.reduce(Math::max, {0}), kLeastPeak);
}

Tensor saved(Tensor x) {
  x.value()->node->marks.save = true;
  return x;
}

/// The value of a result, from all of its pieces.
Tensor assemble(const LossHead& head, const LossHead::Result& result, Tensor joined) {
  const Node& node = *result.node;
  if (result.kind == LossHead::Kind::column_sum) return joined.reshape(node.type().sizes);
  if (node.op == Op::matmul) return joined;
  const RowLayout& layout = head.member(result.source)->layout;
  Shape sizes = result.source->type.sizes;
  if (result.kind == LossHead::Kind::total) sizes[layout.column_axis] = 1;
  Shape at = coordinates(sizes);
  Expr row = dot(layout.outer(at), dense_strides(layout.outer(sizes)));
  Tensor own = joined.view(sizes, {Substitution(0, row)(layout.map.matrix_row), layout.column(at)});
  if (result.kind != LossHead::Kind::total) return own;
  return own.with(own.builder().copy(node, {own.value()})[0]);
}

} // namespace

Tensor as_head_matrix(const LossHead& head, const RowLayout& layout, Tensor x) {
  Shape sizes{head.rows(), layout.width(x.sizes())};
  Shape at = coordinates(sizes);
  Shape map = layout.locate(x.sizes(), at[0], at[1]);
  bool varies = false;
  for (int axis = 0; axis < x.rank(); ++axis)
    varies |= axis != layout.column_axis && varies_along(x, axis);
  return x.view(sizes, map, varies ? layout.map.exists : 1);
}

bool HeadRows::is_ahead(const Value* value) const {
  return mode_ == Mode::ahead && head_.late.contains(value->node);
}

void HeadRows::continue_from(const Node& node, bool is_wide) {
  out_.continue_from(
      {.marks = {.backward = node.marks.backward && mode_ != Mode::ahead,
                 .recompute = mode_ == Mode::recomputed ? is_wide : node.marks.recompute},
       .origin = node.origin});
}

/// A value that is no member. What is computed ahead of the seed is not rounded to 16 bits, since
/// it lacks the factor that a loss scaler would have given it.
Tensor HeadRows::whole(const Value* value) {
  if (!is_ahead(value)) return {out_, hoist(out_, value)};
  if (auto found = seeded_.find(value); found != seeded_.end()) return found->second;
  const Node& node = *value->node;
  const Type& type = value->type;
  if (value == head_.seed)
    return {out_, out_.constant(1.0, widened(type.dtype), type.sizes, type.device)};
  std::vector<Value*> operands;
  for (const Value* operand : node.operands) operands.push_back(whole(operand).widen().value());
  continue_from(node, false);
  Value* result = node.op == Op::pointwise
                      ? out_.pointwise(node.math, operands, widened(type.dtype))
                      : out_.copy(node, operands)[0];
  return seeded_[value] = Tensor(out_, result);
}

Tensor HeadRows::chosen(Tensor matrix) const {
  Shape sizes{count_, matrix.size(1)};
  if (!varies_along(matrix, 0)) return matrix.view(sizes, {0, coordinates(sizes)[1]});
  if (varies_along(matrix, 1)) return choose_(matrix);
  return choose_(matrix.slice(1, 0, 1)).view(sizes, {coordinates(sizes)[0], 0});
}

Tensor HeadRows::rows_of(const Value* value, const RowLayout& layout) {
  for (auto [it, end] = known_.equal_range(value); it != end; ++it) {
    if (it->second.first == layout) return it->second.second;
  }
  const Node& node = *value->node;
  // A large pointwise value would else be stored whole, for all choices of rows to share.
  bool is_large = node.op == Op::pointwise &&
                  2 * value->type.numel().hint() >= head_.logits[0]->type().numel().hint();
  Tensor rows;
  if (head_.member(value) != nullptr || is_large) {
    rows = compute(node, layout);
  } else {
    Tensor all = whole(value);
    continue_from(node, false);
    rows = chosen(as_head_matrix(head_, layout, all));
  }
  return known_.emplace(value, std::pair{layout, rows})->second.second;
}

Tensor HeadRows::compute(const Node& node, const RowLayout& layout) {
  if (node.op == Op::view || node.op == Op::gather) return through(node, layout);
  DType dtype = node.type().dtype;
  if (node.op == Op::matmul) {
    Tensor input = rows_of(node.value(0), layout);
    Tensor weight = whole(node.value(1));
    Tensor bias = node.value(2) != nullptr ? whole(node.value(2)) : Tensor();
    continue_from(node, true);
    return matmul(input, weight, bias, dtype);
  }
  const RowLayout& inner = node.op == Op::reduce ? head_.member(node.operands[0])->layout : layout;
  bool widens = is_ahead(&node.results[0]);
  std::vector<Value*> operands;
  for (const Value* operand : node.operands) {
    Tensor rows = rows_of(operand, inner);
    operands.push_back((widens ? rows.widen() : rows).value());
  }
  continue_from(node, node.op == Op::pointwise && layout.width(node.type().sizes) != 1);
  // Logits of 16 bits have lost far more than this does, and their kernels are bound by arithmetic.
  if (is_math(node, Math::exp) && node.marks.backward && dtype == DType::f32 &&
      wants_aligned_rows(head_.logits[0]->type()))
    return apply(Math::flushed_exp2, {Tensor(out_, operands[0]) * std::numbers::log2e});
  return {out_, node.op == Op::reduce
                    ? out_.reduce(node.math, operands[0], {1})
                    : out_.pointwise(node.math, operands, widens ? widened(dtype) : dtype)};
}

/// A view or a gather. Its rows are those of its source already, so only the columns move.
Tensor HeadRows::through(const Node& node, const RowLayout& layout) {
  const Shape& sizes = node.type().sizes;
  const Window window = window_of_node(node);
  const RowLayout& inner = head_.member(window.source)->layout;
  Tensor source = rows_of(window.source, inner);
  Tensor index = node.op == Op::gather ? rows_of(node.operands[1], layout) : Tensor();

  const Shape own{count_, layout.width(sizes)};
  Shape variables(sizes.size(), 0);
  if (layout.has_columns()) variables[layout.column_axis] = coordinates(own)[1];
  if (index) variables.push_back(Expr::variable(2, node.arguments[1].shape()[0]));
  Substitution along_row(variables);
  const Shape map{coordinates(own)[0], along_row(inner.column(window.map))};
  continue_from(node, own[1] != 1);
  if (index)
    return {out_,
            out_.gather(source.value(), own, map, {index.value()}, node.arguments[1].shape())};
  if (!layout.varies_by_row(window.valid, sizes.size()))
    return source.view(own, map, along_row(window.valid));
  Tensor valid(out_, out_.index(window.valid, DType::boolean, sizes, source.device()));
  return where(chosen(as_head_matrix(head_, layout, valid)),
               source.view(own, map, within(map[1], source.size(1))), 0);
}

Tensor HeadRows::multiply(const LossHead::Result& result, Tensor source, Tensor so_far) {
  const Node& node = *result.node;
  const bool is_first = result.source == node.value(0);
  Tensor other = whole(node.value(is_first ? 1 : 0));
  continue_from(node, false);
  if (result.sums_rows()) other = chosen(is_first ? other : other.transpose(0, 1));

  DType dtype = node.type().dtype;
  Tensor scale;
  if (mode_ == Mode::ahead && other.dtype() == DType::f16) {
    scale = scale_for_float16(source);
    source = source * scale;
    if (so_far) so_far = so_far * scale;
  }
  source = source.to(other.dtype());
  // A sum over several choices of rows is rounded once, at its end.
  if (scale || (result.sums_rows() && mode_ != Mode::plain)) dtype = widened(dtype);
  Tensor gradient = !result.sums_rows() ? matmul(source, other, {}, dtype)
                    : is_first          ? matmul(source.transpose(0, 1), other, so_far, dtype)
                                        : matmul(other.transpose(0, 1), source, so_far, dtype);
  if (mode_ == Mode::ahead) saved(gradient);
  return scale ? gradient / scale : gradient;
}

Tensor HeadRows::piece(const LossHead::Result& result, Tensor so_far) {
  const Node& node = *result.node;
  Tensor rows = rows_of(result.source, head_.member(result.source)->layout);
  if (node.op == Op::matmul) return multiply(result, rows, so_far);
  continue_from(node, false);
  if (result.kind == LossHead::Kind::total) rows = rows.reduce(node.math, {1});
  if (result.kind == LossHead::Kind::column_sum)
    rows = so_far ? so_far + rows.sum({0}) : rows.sum({0});
  if (mode_ == Mode::plain) return rows;
  // Left to fusion, it would be computed with the other pieces, and all their logits held till
  // then.
  return mode_ == Mode::ahead && result.sweep == 1 ? saved(rows.stored()) : rows.stored();
}

HeadRewriter::HeadRewriter(const Graph& graph, std::span<const LossHead> heads, Sweep sweep)
    : heads_(heads), sweep_(std::move(sweep)), users_(users_of(graph)) {
  for (const LossHead& head : heads) {
    joined_.emplace_back(head.results.size());
    for (const auto& entry : head.members) taken_.insert(entry.first);
    for (const LossHead::Result& result : head.results) taken_.insert(result.node);
  }
}

bool HeadRewriter::visit(Rewriter& out, const Node& node) {
  for (size_t number = 0; number < heads_.size(); ++number) {
    const LossHead& head = heads_[number];
    for (size_t sweep = 0; sweep < head.starts.size(); ++sweep) {
      if (head.starts[sweep] != &node) continue;
      sweep_(out, number, sweep, joined_[number]);
      for (size_t k = 0; k < head.results.size(); ++k) {
        const Node& old = *head.results[k].node;
        if (head.results[k].sweep != sweep) continue;
        out.continue_from(old);
        Tensor value = assemble(head, head.results[k], joined_[number][k]).to(old.type().dtype);
        replace_keeping_layout(out, old, value.value(),
                               old.op == Op::matmul ? users_[&old.results[0]]
                                                    : std::vector<Node*>());
      }
    }
  }
  if (taken_.contains(&node)) return true;
  // Members are copied only where something outside needs them.
  for (const Value* operand : node.operands) hoist(out, operand);
  out.continue_from(node);
  return false;
}

} // namespace hotpass
