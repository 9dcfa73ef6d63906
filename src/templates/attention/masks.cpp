#include "templates/attention/masks.h"

#include "ir/attention.h"

namespace hotpass {
namespace {

/// Whether `value` counts, along `axis`, the places where something holds.
bool never_falls(const Value* value, int axis) {
  const Node& node = *value->node;
  if (node.op != Op::scan || node.math != Math::add || node.arguments[0].shape()[0] != axis)
    return false;
  return is_math(*node.operands[0]->node, Math::convert) &&
         node.operands[0]->node->operands[0]->type.dtype == DType::boolean;
}

Tensor both(Tensor a, Tensor b) { return a ? a & b : b; }

Tensor where_it_holds(const Condition& c) { return c.is_positive ? c.value : logical_not(c.value); }

class MaskAnalysis {
public:
  explicit MaskAnalysis(const Shape& scores) : scores_(scores), at_(coordinates(scores)) {}

  void add(const Condition& condition) {
    const auto [mask, is_positive] = condition;
    if (auto formula = formula_of(mask.value()))
      return add_formula(mask, is_positive ? *formula : 1 - *formula);
    if (!varies_along(mask, kHeadAxis) && !varies_along(mask, kQueryAxis) &&
        scores_[kQueryAxis] != 1) {
      structure.keys = both(structure.keys, where_it_holds({pick_axes(mask), is_positive}));
      return;
    }
    const Tensor open = opened(mask);
    const Node& node = *open.value()->node;
    auto operand = [&](size_t k) { return operand_of(open, k); };
    if (is_math(node, is_positive ? Math::bit_and : Math::bit_or)) {
      add({operand(0), is_positive});
      add({operand(1), is_positive});
    } else if (is_math(node, Math::bit_xor) && number_of(operand(1)) == 1) {
      add({operand(0), !is_positive});
    } else if (!is_math(node, is_positive ? Math::eq : Math::ne) || structure.documents ||
               !(add_documents(operand(0), operand(1)) || add_documents(operand(1), operand(0)))) {
      structure.rest = both(structure.rest, where_it_holds(condition));
    }
  }

  MaskStructure structure;

private:
  /// The [batch, key] values of something that varies with no other axis.
  Tensor pick_axes(Tensor full) const {
    const Shape sizes{scores_[kBatchAxis], scores_[kKeyAxis]}, at = coordinates(sizes);
    return full.view(sizes, {at[0], 0, 0, at[1]});
  }

  void add_formula(Tensor like, Expr formula) {
    if (const Atom* excluded = (1 - formula).atom();
        excluded != nullptr && excluded->kind == Atom::nonneg) {
      formula = less(excluded->a, 0);
    }
    Expr rest = formula;
    if (formula.terms().size() == 1 && formula.terms()[0].coefficient == 1) {
      rest = 1;
      for (const Atom* factor : formula.terms()[0].factors) {
        if (factor->kind != Atom::nonneg || !add_bound(factor->a)) rest = rest * Expr(*factor);
      }
    }
    if (rest != 1) structure.rest = both(structure.rest, like.condition(rest));
  }

  /// Takes the condition `slack >= 0` if it bounds the distance between query and key.
  bool add_bound(Expr slack) {
    const Expr distance = at_[kQueryAxis] - at_[kKeyAxis];
    for (auto [bound, limit] : {std::pair(&structure.lookback, slack + distance),
                                std::pair(&structure.lookahead, slack - distance)}) {
      if (limit.has_variables()) continue;
      *bound = min(limit, bound->value_or(limit));
      return true;
    }
    return false;
  }

  bool add_documents(Tensor of_query, Tensor of_key) {
    const Window q = window_of(of_query.value()), k = window_of(of_key.value());
    const int rank = q.source->type.rank();
    if (q.source != k.source || rank < 1 || rank > 2 || q.valid != 1 || k.valid != 1 ||
        scores_[kQueryAxis] != scores_[kKeyAxis] || !never_falls(q.source, rank - 1) ||
        q.map.back() != at_[kQueryAxis] || k.map.back() != at_[kKeyAxis]) {
      return false;
    }
    if (rank == 2 && ((q.map[0] != at_[kBatchAxis] && q.map[0] != 0) || k.map[0] != q.map[0]))
      return false;
    structure.documents = pick_axes(of_key);
    return true;
  }

  Shape scores_, at_;
};

} // namespace

Tensor all_of(std::span<const Condition> conditions) {
  Tensor all;
  for (const Condition& condition : conditions) all = both(all, where_it_holds(condition));
  return all;
}

bool MaskStructure::is_never_empty(const Shape& scores) const {
  // A query sees the key at its own position, or else the last.
  auto allows = [](const std::optional<Expr>& bound) { return proves_nonneg(bound.value_or(0)); };
  return !keys && !rest && allows(lookback) && allows(lookahead) &&
         (!lookback || proves_nonneg(scores[kKeyAxis] - scores[kQueryAxis]));
}

MaskStructure analyze_mask(std::span<const Condition> conditions, const Shape& scores) {
  MaskAnalysis analysis(scores);
  for (const Condition& condition : conditions) analysis.add(condition);
  return analysis.structure;
}

std::pair<Tensor, Tensor> document_bounds(Tensor documents) {
  const Shape& sizes = documents.sizes();
  const Shape at = coordinates(sizes);
  auto starts = [&](Tensor ids) {
    const Tensor before = ids.view(sizes, {at[0], max(at[1] - 1, 0)});
    return where(ne(ids, before), ids.position(1).to(DType::i32), 0).scan(Math::max, 1);
  };
  auto reversed = [&](Tensor x) { return x.view(sizes, {at[0], sizes[1] - 1 - at[1]}); };
  const Tensor from_end = reversed(starts(reversed(documents)));
  return {starts(documents), from_end.number(sizes[1]) - from_end};
}

Tensor tile_classes(Tensor mask) {
  const Shape& all = mask.sizes();
  const Shape few = compacted(mask).sizes();
  auto count = [&](int axis) { return ceil_div(all[axis], kTileClassSize); };
  auto side = [&](int axis) { return few[axis] == 1 ? 1 : kTileClassSize; };
  const Shape sizes{few[kBatchAxis], few[kHeadAxis],   count(kQueryAxis),
                    count(kKeyAxis), side(kQueryAxis), side(kKeyAxis)};
  const Shape at = coordinates(sizes);
  // A square that reaches past the end repeats the last row or column.
  auto position = [&](int axis) {
    return min(at[axis] * kTileClassSize + at[axis + 2], all[axis] - 1);
  };
  const Tensor seen = mask.view(sizes, {at[0], at[1], position(kQueryAxis), position(kKeyAxis)});
  const Tensor total = opened(seen).to(DType::i32).sum({4, 5}).reshape(pick(sizes, {0, 1, 2, 3}));
  const auto most = static_cast<double>(side(kQueryAxis) * side(kKeyAxis));
  return (total > 0).to(DType::i8) + eq(total, most).to(DType::i8);
}

Tensor apply_classes(Tensor classes, Tensor mask, const Shape& scores) {
  Shape map = coordinates(scores);
  for (int axis : {kBatchAxis, kHeadAxis}) map[axis] = classes.size(axis) == 1 ? 0 : map[axis];
  for (int axis : {kQueryAxis, kKeyAxis}) map[axis] = map[axis] / kTileClassSize;
  const Tensor each = classes.view(scores, map);
  auto is = [&](TileClass wanted) { return eq(each, static_cast<double>(wanted)); };
  return is(TileClass::full) | both(mask, is(TileClass::partial));
}

} // namespace hotpass
