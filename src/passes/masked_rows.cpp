#include "passes/masked_rows.h"

namespace hotpass {
namespace {

/// Of the values outside a head, which are not remembered.
constexpr int kMostVisits = 500;

/// One element of a value.
struct Element {
  Value* value;
  Shape at;

  /// The element that it shows. If that is padding, it is zero instead.
  Element past_view() const {
    Window window = window_of(value);
    Substitution substitute(at);
    for (Expr& e : window.map) e = substitute(e);
    return {window.source, window.map};
  }
  Element operand(size_t k) const { return {value->node->operands[k], at}; }
  bool operator==(const Element&) const = default;
};

/// A condition in a form that is the same for `y != -100` and `~(y.view(-1) == -100)`.
struct Test {
  Element element;
  std::optional<Scalar> equals; ///< None for an element that is a bool itself.
  bool is_negated = false;
};

Element past_plain_view(const Element& e) {
  return window_of(e.value).valid == 1 ? e.past_view() : e;
}

Test test_of(const Element& condition) {
  const Element e = past_plain_view(condition);
  const Node& node = *e.value->node;
  if (is_math(node, Math::bit_xor) && is_constant(node.operands[1], 1)) {
    Test test = test_of(e.operand(0));
    test.is_negated = !test.is_negated;
    return test;
  }
  if ((is_math(node, Math::eq) || is_math(node, Math::ne)) && constant_of(node.operands[1]))
    return {past_plain_view(e.operand(0)), constant_of(node.operands[1]), node.math == Math::ne};
  return {e};
}

/// What holds in a masked row.
class MaskedRow {
public:
  MaskedRow(const LossHead& head, const RowMask& mask)
      : head_(head), assumed_(test_of(element(mask.condition, mask.layout))),
        outcome_(mask.is_masked_if != assumed_.is_negated) {}

  /// Whether a member is zero, provided that what it is computed from is finite.
  bool is_zero(const Value* member) {
    auto [entry, is_new] = zeros_.try_emplace(member);
    bool& found = entry->second;
    if (is_new)
      found = computes_zero(element(member->node->result(), head_.member(member)->layout));
    return found;
  }

  bool depends_on_logits(const Value* value) {
    const LossHead::Member* member = head_.member(value);
    if (member == nullptr || member->is_wide || member->is_statistic) return member != nullptr;
    auto [entry, is_new] = dependent_.try_emplace(value);
    bool& found = entry->second;
    if (!is_new) return found;
    const Node& node = *value->node;
    auto choice = is_math(node, Math::where) ? known(element(node.operands[0], member->layout))
                                             : std::nullopt;
    found = choice ? depends_on_logits(node.operands[*choice ? 1 : 2])
                   : std::ranges::any_of(node.operands,
                                         [&](const Value* v) { return depends_on_logits(v); });
    return found;
  }

private:
  Element element(Value* value, const RowLayout& layout) const {
    const Shape& sizes = value->type.sizes;
    Shape at = coordinates({head_.rows(), layout.width(sizes)});
    return {value, layout.locate(sizes, at[0], at[1])};
  }

  std::optional<bool> known(const Element& condition) const {
    Test test = test_of(condition);
    if (test.element != assumed_.element || test.equals != assumed_.equals) return std::nullopt;
    return outcome_ != test.is_negated;
  }

  bool computes_zero(const Element& e) {
    const Node& node = *e.value->node;
    if (is_constant(e.value, 0)) return true;
    if (head_.member(e.value) == nullptr && ++visits_ > kMostVisits) return false;
    if (head_.member(e.value) != nullptr && node.op != Op::pointwise)
      return node.op != Op::matmul && is_zero(node.operands[0]);
    if (e.value->type.dtype == DType::boolean) return known(e) == false;
    if (node.op == Op::view) return computes_zero(e.past_view());
    if (node.op == Op::reduce) {
      Element term = e.operand(0);
      for (Expr axis : node.arguments[0].shape()) // Any element along it.
        term.at[axis.hint()] = Expr::variable(2 + visits_++, term.value->type.sizes[axis.hint()]);
      return node.math == Math::add && computes_zero(term);
    }
    if (node.op != Op::pointwise) return false;
    auto zero = [&](size_t k) {
      const Value* operand = node.operands[k];
      return head_.member(operand) != nullptr ? is_zero(operand) : computes_zero(e.operand(k));
    };
    switch (node.math) {
    case Math::convert:
    case Math::neg:
    case Math::div: return zero(0);
    case Math::mul: return zero(1) || zero(0);
    case Math::add:
    case Math::sub: return zero(0) && zero(1);
    case Math::where: {
      auto choice = known(e.operand(0));
      return choice ? zero(*choice ? 1 : 2) : zero(1) && zero(2);
    }
    default: return false;
    }
  }

  const LossHead& head_;
  Test assumed_;
  bool outcome_; ///< Of that test, before it is negated.
  int visits_ = 0;
  std::unordered_map<const Value*, bool> zeros_, dependent_;
};

bool makes_no_difference(const LossHead& head, const RowMask& mask) {
  MaskedRow row(head, mask);
  auto is_hidden = [&](const auto& entry) {
    return !entry.second.is_read_outside || !row.depends_on_logits(&entry.first->results[0]);
  };
  auto adds_nothing = [&](const LossHead::Result& result) {
    return result.kind == LossHead::Kind::statistic || row.is_zero(result.source);
  };
  return std::ranges::all_of(head.members, is_hidden) &&
         std::ranges::all_of(head.results, adds_nothing);
}

} // namespace

std::optional<RowMask> find_row_mask(const LossHead& head) {
  std::vector<const Node*> selections;
  for (const auto& [node, member] : head.members) {
    if (is_math(*node, Math::where) && member.layout.width(node->type().sizes) == 1 &&
        head.member(node->operands[0]) == nullptr && !head.late.contains(node))
      selections.push_back(node);
  }
  std::ranges::sort(selections, {}, [](const Node* node) { return node->results[0].id; });
  for (const Node* node : selections) {
    RowMask mask{node->operands[0], head.members.at(node).layout,
                 head.member(node->operands[1]) == nullptr};
    if (makes_no_difference(head, mask)) return mask;
  }
  return std::nullopt;
}

} // namespace hotpass
