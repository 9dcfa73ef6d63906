#include "templates/attention/score_function.h"

namespace hotpass {
namespace {

constexpr int kDeepestMask = 8;

/// Takes the masks out of an expression.
struct Peeler {
  /// `x` where no condition hides it. A constant of at most `lowest` hides a score. The
  /// reader of `x` rounds it to `rounding`, which may take the lowest float32 to infinity.
  Tensor peel(Tensor x, double lowest, int depth = 0, DType rounding = DType::f64) {
    if (x.value() == lifter.scores().value() || depth > kDeepestMask) return x;
    const Tensor open = opened(x);
    const Node& node = *open.value()->node;
    if (node.op != Op::pointwise || !is_float(node.operands.back()->type.dtype)) return x;
    const int deeper = lifter.depends(x.value()) ? depth : depth + 1;
    auto operand = [&](size_t k) { return operand_of(open, k); };
    auto inner = [&](size_t k, double factor = 1) {
      return peel(operand(k), lowest / factor, deeper);
    };
    switch (node.math) {
    case Math::convert:
      return peel(operand(0), lowest, deeper,
                  size_of(rounding) < size_of(x.dtype()) ? rounding : x.dtype())
          .to(x.dtype());
    case Math::where:
      for (size_t k : {1, 2}) {
        const auto filling = number_of(operand(k).to(rounding));
        if (!filling || !(*filling <= lowest) || lifter.depends(node.operands[0])) continue;
        conditions.push_back({operand(0), k == 2});
        has_finite |= *filling != -INFINITY;
        return inner(3 - k);
      }
      for (size_t k : {1, 2}) note_term(operand(k), lowest);
      return x;
    case Math::sub:
      if (!lifter.depends(node.operands[0])) return x;
      note_term(-operand(1), lowest);
      return inner(0) - operand(1);
    case Math::add: {
      if (!seen.insert(open.value()).second) return x;
      const Tensor a = inner(0), b = inner(1);
      for (const Tensor& term : {a, b}) note_term(term, lowest);
      return number_of(a) == 0 ? b : number_of(b) == 0 ? a : a + b;
    }
    case Math::mul:
    case Math::div: {
      const size_t k = node.math == Math::div || number_of(operand(1)) ? 1 : 0;
      const double number = number_of(operand(k)).value_or(0);
      if (!(number > 0) || std::isinf(number)) return x;
      return node.math == Math::div ? inner(0, 1 / number) / operand(1)
                                    : inner(1 - k, number) * operand(k);
    }
    default: return x;
    }
  }

  void note_term(Tensor term, double lowest) {
    if (!lifter.depends(term.value()) && !number_of(term)) added_masks.emplace_back(term, lowest);
  }

  ScoreLifter& lifter;
  std::vector<Condition> conditions;
  bool has_finite = false;
  /// Terms that may hide scores by their values, each with the highest value that does.
  std::vector<std::pair<Tensor, double>> added_masks;
  std::set<const Value*> seen; ///< Keeps a sum that is used many times from being walked as often.
};

Tensor dot_products(const AttentionInputs& in) {
  return in.scores ? in.scores : matmul_heads(in.q.widen(), in.k.widen().transpose(2, 3));
}

} // namespace

ScoreFunction::ScoreFunction(const AttentionInputs& in)
    : lifter(dot_products(in)), sizes(lifter.scores().sizes()) {
  const Tensor scores = lifter.scores();
  Tensor whole = in.modified ? lifter.lift(in.modified) : scores * in.scale;
  std::vector<Condition> given;
  if (in.causal) {
    const Shape at = coordinates(sizes);
    given.push_back({scores.condition(nonneg(at[kQueryAxis] - at[kKeyAxis]))});
  }
  if (in.mask && in.mask.dtype() == DType::boolean) given.push_back({in.mask.broadcast(sizes)});
  if (in.mask && in.mask.dtype() != DType::boolean)
    whole = whole + in.mask.broadcast(sizes).to(scores.dtype());

  auto split = [&](double lowest) {
    Peeler peeler{lifter, given};
    // The classes describe the given mask alone, and no condition is evaluated in a full tile.
    modified = in.classes ? whole : peeler.peel(whole, lowest);
    conditions = peeler.conditions;
    mask = analyze_mask(conditions, sizes);
    return peeler;
  };
  const Peeler found = split(kUnreachableScore);
  if (found.has_finite && !in.sinks && !(found.added_masks.empty() && mask.is_never_empty(sizes))) {
    const Tensor seen = all_of(conditions);
    Tensor is_real = seen;
    for (const auto& [term, lowest] : found.added_masks) is_real = is_real & (term > lowest);
    const Tensor is_empty = logical_not(compacted(is_real).reduce(Math::max, {kKeyAxis}));
    is_needed = (compacted(seen) | is_empty).broadcast(sizes);
    split(-INFINITY);
  }
  scale = multiple_of(modified, scores);
  if (scale && !(static_cast<float>(*scale) > 0)) scale.reset();
}

} // namespace hotpass
