// Autograd adds each gradient to the `.grad` that is there, which reads and writes both once more.
// Backward can add to it as it goes, in the GEMM, the scatter or the kernel that makes each term:
//
//     head = matmul(d.T, x)                     sum = matmul(d.T, x, old)
//     table = scatter.add(zeros, g, ids)   =>   sum = scatter.add(sum, g, ids)
//     return add(head, table)                   assign(old, sum)
//                                               return none
//
// Fusion then does all of that in the memory of `old`.

#include "passes/accumulate_gradients.h"

#include <utility>

#include "ir/rewriter.h"
#include "ops/matmul.h"
#include "passes/compact_scatters.h"
#include "passes/placement.h"
#include "passes/row_permutation.h"

namespace hotpass {
namespace {

/// One gradient, as terms that are added to an existing tensor.
struct Accumulation {
  const Value* gradient = nullptr; ///< Null if it is left to autograd.
  Type type;                       ///< Of that tensor.
  std::vector<const Value*> rest;  ///< The terms that a fused kernel adds.
  Value* parameter = nullptr;
  Value* sum = nullptr; ///< So far.
};

class Accumulator {
public:
  Accumulator(const Graph& graph, std::span<const ExistingGradient> existing)
      : users_(users_of(graph)), sums_(existing.size()) {
    for (size_t k = 0; k < existing.size(); ++k) {
      Value* gradient = graph.finish().value(graph.outputs().at(existing[k].position));
      const Type& like = existing[k].like;
      if (gradient == nullptr || gradient->type.kind != Type::tensor || like.kind != Type::tensor ||
          gradient->type.dtype != like.dtype || gradient->type.device != like.device ||
          gradient->type.rank() != like.rank() || !is_float(like.dtype))
        continue;
      Accumulation& sum = sums_[k];
      sum.gradient = gradient;
      sum.type = dense(gradient->type, order_of(like));
      if (!collect(sum, gradient)) sum.rest = {gradient};
      completed_.emplace(gradient->node, &sum);
      positions_.push_back(existing[k].position);
    }
  }

  bool visit(Rewriter& out, const Node& node) {
    if (node.op != Op::parameter && !std::exchange(has_parameters_, true)) {
      out.continue_from({});
      for (Accumulation& sum : sums_) {
        sum.sum = sum.parameter = out.single(
            {.op = Op::parameter}, sum.gradient != nullptr ? sum.type : Type{.kind = Type::object});
      }
    }
    if (node.op == Op::finish) {
      Argument::List results = node.arguments[0].as<Argument::List>();
      for (size_t position : positions_) results[position] = {};
      Node finish{.op = Op::finish};
      for (Argument& result : results) {
        if (const Value* old = node.value(result)) result = finish.refer(out[old]);
      }
      finish.arguments.emplace_back(std::move(results));
      out.add(std::move(finish), {});
      return true;
    }
    out.keep(node);
    if (auto found = terms_.find(&node); found != terms_.end()) add_term(out, node, *found->second);
    out.continue_from(node);
    for (auto [it, end] = completed_.equal_range(&node); it != end; ++it)
      complete(out, *it->second);
    return true;
  }

private:
  bool has_one_user(const Value* value) const { return users_[value].size() == 1; }

  /// Splits `value` into terms. False if none of them can be added where it is made.
  bool collect(Accumulation& sum, Value* value) {
    const Node& node = *value->node;
    if (const Node* maker = has_one_user(value) ? adder_of(value, sum.type) : nullptr) {
      terms_[maker] = &sum;
      return true;
    }
    bool passes_on = node.op == Op::output || node.op == Op::buffer || is_math(node, Math::add) ||
                     (is_math(node, Math::convert) && is_float(node.operands[0]->type.dtype));
    size_t before = sum.rest.size();
    bool found = false;
    for (Value* operand : passes_on&& has_one_user(value) ? node.operands : std::vector<Value*>())
      found |= collect(sum, operand);
    if (!found) {
      sum.rest.resize(before);
      sum.rest.push_back(value);
    }
    return found;
  }

  /// The node that makes `term`, if it could as well add it to a tensor of type `total`.
  const Node* adder_of(Value* term, const Type& total) const {
    const Node& node = *term->node;
    if (compacted_rows(term) != nullptr) return &node;
    if (node.op == Op::scatter) {
      bool adds = node.math == Math::add && is_constant(node.operands[0], 0);
      return adds && term->type.dtype == total.dtype ? &node : nullptr;
    }
    Window window = window_of(term);
    const Value* source = node.op == Op::alias ? node.operands[0] : window.source;
    const Node& gemm = *source->node;
    if ((gemm.op != Op::matmul && gemm.op != Op::scaled_matmul) || gemm.type().rank() != 2 ||
        gemm.value(2) != nullptr || !has_one_user(source) || !is_dense(gemm.type()) ||
        gemm.type().numel() != total.numel())
      return nullptr;
    auto placed =
        node.op == Op::alias ? term->type : as_strided(window, total, gemm.type().strides);
    bool can_widen = total.dtype == DType::f32 && wants_aligned_rows(gemm.value(0)->type);
    bool fits = placed && placed->offset == 0 && same_layout(*placed, total) &&
                (gemm.type().dtype == total.dtype || can_widen);
    return fits ? &gemm : nullptr;
  }

  static void add_term(Rewriter& out, const Node& node, Accumulation& sum) {
    std::vector<Value*> operands = out.operands_of(node);
    if (node.op == Op::scatter) {
      sum.sum = out.scatter(Math::add, sum.sum, operands[1], node.arguments[0].shape(),
                            {operands.begin() + 2, operands.end()}, node.arguments[1].shape());
    } else if (node.op == Op::gather) {
      Tensor term(out, out[&node.results[0]]);
      sum.sum = add_rows({out, sum.sum}, term, term.with(compacted_rows(term.value()))).value();
    } else {
      Type type = node.type();
      type.dtype = sum.type.dtype;
      Node gemm{.op = node.op};
      for (size_t k = 0; k < node.arguments.size(); ++k) {
        Value* operand = k == 2                     ? out.alias(out.buffer(sum.sum, sum.type), type)
                         : node.value(k) != nullptr ? out[node.value(k)]
                                                    : nullptr;
        gemm.arguments.push_back(operand != nullptr ? gemm.refer(operand) : node.arguments[k]);
      }
      sum.sum = out.alias(out.single(std::move(gemm), type), sum.type);
    }
  }

  /// `table + term`, for a term that is zero but in the rows `ids`. The others are not touched. A
  /// row that is named twice is written twice, with the same sum.
  static Tensor add_rows(Tensor table, Tensor term, Tensor ids) {
    Tensor old = pick_rows(table, ids).widen();
    Tensor rows = (old + pick_rows(term, ids).to(old.dtype())).to(table.dtype()).stored();
    Shape map{Expr::variable(2, table.size(0)), coordinates(rows.sizes())[1]};
    return table.with(table.builder().scatter(Math::second, table.value(), rows.value(), map,
                                              {ids.unsqueeze(1).broadcast(rows.sizes()).value()},
                                              {table.size(0)}));
  }

  static void complete(Rewriter& out, const Accumulation& sum) {
    Tensor total(out, sum.sum);
    for (const Value* term : sum.rest) {
      // It needs no memory of its own any more.
      bool is_copy = term->node->op == Op::output;
      total = total.widen() +
              total.with(out[is_copy ? term->node->operands[0] : term]).to(widened(sum.type.dtype));
    }
    out.add({.op = Op::assign, .operands = {sum.parameter, total.to(sum.type.dtype).value()}}, {});
  }

  PerValue<std::vector<Node*>> users_;
  std::vector<Accumulation> sums_;
  std::vector<size_t> positions_;
  std::unordered_map<const Node*, Accumulation*> terms_;
  std::unordered_multimap<const Node*, const Accumulation*> completed_;
  bool has_parameters_ = false;
};

} // namespace

Graph accumulate_gradients(const Graph& backward, std::span<const ExistingGradient> existing) {
  Accumulator accumulator(backward, existing);
  return rewrite(backward,
                 [&](Rewriter& out, const Node& node) { return accumulator.visit(out, node); });
}

} // namespace hotpass
