#include "templates/attention/masks.h"

namespace hotpass {
namespace {

enum Axis : uint8_t { batch, head, query, key };

bool uses(const Shape& map, Axis axis) {
  return std::any_of(map.begin(), map.end(), [&](Expr e) { return uses_variable(e, axis); });
}

/// Whether `value` counts, along `axis`, the places where something holds.
bool never_falls(const Value* value, int axis) {
  const Node& node = *value->node;
  if (node.op != Op::scan || node.math != Math::add || node.arguments[0].shape()[0] != axis)
    return false;
  return is_math(*node.operands[0]->node, Math::convert) &&
         node.operands[0]->node->operands[0]->type.dtype == DType::boolean;
}

class MaskAnalysis {
public:
  explicit MaskAnalysis(const Shape& scores) : scores_(scores), at_(coordinates(scores)) {}

  /// Adds the conditions in `mask`, which has the sizes of the scores. False if one is unknown.
  bool add(Tensor mask) {
    if (mask.dtype() != DType::boolean) return add_additive(mask);
    if (auto formula = formula_of(mask.value())) return add_formula(*formula);
    Window window = window_of(mask.value());
    if (window.valid != 1) return false;
    if (!uses(window.map, head) && !uses(window.map, query)) {
      Tensor keys = pick_axes(mask, key);
      structure.keys = structure.keys ? structure.keys & keys : keys;
      return true;
    }
    if (is_math(*window.source->node, Math::bit_and))
      return add(operand(mask, 0)) && add(operand(mask, 1));
    return is_math(*window.source->node, Math::eq) && !structure.documents &&
           (add_documents(operand(mask, 0), operand(mask, 1)) ||
            add_documents(operand(mask, 1), operand(mask, 0)));
  }

  MaskStructure structure;

private:
  /// Operand `k` of the pointwise node behind `mask`, seen through the same view.
  Tensor operand(Tensor mask, int k) const {
    Window window = window_of(mask.value());
    return mask.with(window.source->node->operands[k]).view(scores_, window.map);
  }

  /// The [batch, axis] values of something that varies with no other axis.
  Tensor pick_axes(Tensor full, Axis axis) const {
    Shape sizes{scores_[batch], scores_[axis]};
    Shape map{coordinates(sizes)[0], 0, 0, 0};
    map[axis] = coordinates(sizes)[1];
    return full.view(sizes, map);
  }

  bool add_additive(Tensor mask) {
    Window window = window_of(mask.value());
    if (is_constant(window.source, 0)) return true;
    if (window.valid != 1) return false;
    if (is_math(*window.source->node, Math::convert) && is_float(operand(mask, 0).dtype()))
      return add(operand(mask, 0));
    if (!is_math(*window.source->node, Math::where)) return false;
    const auto& choice = window.source->node->operands;
    if (is_constant(choice[1], 0) && is_constant(choice[2], -INFINITY))
      return add(operand(mask, 0));
    return is_constant(choice[2], 0) && is_constant(choice[1], -INFINITY) &&
           add(logical_not(operand(mask, 0)));
  }

  bool add_formula(Expr formula) {
    if (const Atom* excluded = (1 - formula).atom();
        excluded != nullptr && excluded->kind == Atom::nonneg) {
      formula = less(excluded->a, 0);
    }
    if (formula.terms().size() != 1 || formula.terms()[0].coefficient != 1) return false;
    Expr distance = at_[query] - at_[key];
    for (const Atom* condition : formula.terms()[0].factors) {
      if (condition->kind != Atom::nonneg) return false;
      if (condition->a == distance) {
        structure.causal = true;
      } else if (Expr window = condition->a + distance + 1;
                 !window.has_variables() && proves_nonneg(window - 1)) {
        structure.window = min(window, structure.window.value_or(window));
      } else {
        return false;
      }
    }
    return true;
  }

  bool add_documents(Tensor of_query, Tensor of_key) {
    Window q = window_of(of_query.value());
    Window k = window_of(of_key.value());
    if (q.source != k.source || q.map.size() != 2 || q.valid != 1 || k.valid != 1 ||
        scores_[query] != scores_[key] || !never_falls(q.source, 1)) {
      return false;
    }
    if ((q.map[0] != at_[batch] && q.map[0] != 0) || k.map[0] != q.map[0] ||
        q.map[1] != at_[query] || k.map[1] != at_[key]) {
      return false;
    }
    structure.documents = pick_axes(of_key, key).to(DType::i32);
    return true;
  }

  Shape scores_, at_;
};

} // namespace

std::optional<MaskStructure> analyze_mask(Tensor mask, const Shape& scores) {
  MaskAnalysis analysis(scores);
  return analysis.add(mask.broadcast(scores)) ? std::optional(analysis.structure) : std::nullopt;
}

} // namespace hotpass
