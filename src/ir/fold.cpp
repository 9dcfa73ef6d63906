// The builder's rules for pointwise nodes and concatenation.

#include "ir/builder.h"
#include "symbolic/complexity.h"

namespace hotpass {
namespace {

constexpr size_t kMostFoldedTerms = 8;
constexpr int64_t kLongestFormula = 200;
constexpr int64_t kLargestCoefficient = int64_t{1} << 24;

/// Small enough that arithmetic on it cannot wrap where the tensor's would not, and is quick.
bool is_modest(Expr e) {
  return e.terms().size() <= kMostFoldedTerms && written_length(e) <= kLongestFormula &&
         std::all_of(e.terms().begin(), e.terms().end(), [](const Term& term) {
           return term.factors.size() <= 4 && term.coefficient < kLargestCoefficient &&
                  term.coefficient > -kLargestCoefficient;
         });
}

std::optional<Expr> fold_formulas(Math math, const Shape& x, DType input, DType result) {
  bool logical = input == DType::boolean;
  if (!logical && input != DType::i64) return std::nullopt;
  if (result != DType::boolean && result != DType::i64) return std::nullopt;
  switch (math) {
  case Math::convert: return result == DType::i64 ? x[0] : 1 - equal(x[0], 0);
  case Math::where: return x[0] * x[1] + (1 - x[0]) * x[2];
  case Math::eq: return equal(x[0], x[1]);
  case Math::ne: return 1 - equal(x[0], x[1]);
  case Math::lt: return less(x[0], x[1]);
  case Math::le: return nonneg(x[1] - x[0]);
  case Math::add: return x[0] + x[1];
  case Math::sub: return x[0] - x[1];
  case Math::mul: return x[0] * x[1];
  case Math::neg: return -x[0];
  case Math::abs: return max(x[0], -x[0]);
  case Math::min: return min(x[0], x[1]);
  case Math::max: return max(x[0], x[1]);
  case Math::div:
  case Math::rem:
    if (!proves_nonneg(x[0]) || !proves_nonneg(x[1] - 1)) return std::nullopt;
    return math == Math::div ? x[0] / x[1] : x[0] % x[1];
  case Math::bit_and: return logical ? std::optional(x[0] * x[1]) : std::nullopt;
  case Math::bit_or: return logical ? std::optional(x[0] + x[1] - x[0] * x[1]) : std::nullopt;
  case Math::bit_xor: return logical ? std::optional(x[0] + x[1] - 2 * x[0] * x[1]) : std::nullopt;
  default: return std::nullopt;
  }
}

bool holds_every_value(DType wide, DType narrow) {
  return narrow == DType::boolean ||
         (is_float(wide) == is_float(narrow) && promote(wide, narrow) == wide);
}

/// Whether the conversions from `first` to `middle` to `last` are one conversion.
bool is_detour(DType first, DType middle, DType last) {
  bool is_direct = first == last || first == DType::f32 || last == DType::f32 ||
                   (!is_narrow_float(first) && !is_narrow_float(last));
  return is_direct && holds_every_value(middle, first);
}

/// The operand that the result equals, if there is one. Adding 0.0 is not among them: it turns
/// -0.0 into 0.0.
Value* surviving_operand(Math math, const std::vector<Value*>& x, DType dtype) {
  auto unless = [&](double neutral) {
    return is_constant(x[1], neutral) ? x[0] : is_constant(x[0], neutral) ? x[1] : nullptr;
  };
  switch (math) {
  case Math::convert:
  case Math::bitcast: return x[0]->type.dtype == dtype ? x[0] : nullptr;
  case Math::where:
    return is_constant(x[0], 1) || x[1] == x[2] ? x[1] : is_constant(x[0], 0) ? x[2] : nullptr;
  case Math::mul: return unless(1);
  case Math::div: return is_constant(x[1], 1) ? x[0] : nullptr;
  case Math::add: return is_float(dtype) ? nullptr : unless(0);
  case Math::bit_or: return unless(0);
  case Math::bit_and: return dtype == DType::boolean ? unless(1) : nullptr;
  default: return nullptr;
  }
}

} // namespace

Value* Builder::fold_pointwise(Math math, const std::vector<Value*>& operands, DType dtype) {
  const Type& input = operands.back()->type;
  if (Value* same = surviving_operand(math, operands, dtype)) return same;

  const Node& before = *operands[0]->node;
  if (math == Math::convert && before.op == Op::pointwise && before.math == Math::convert &&
      is_detour(before.operands[0]->type.dtype, input.dtype, dtype)) {
    return pointwise(Math::convert, before.operands, dtype);
  }

  std::vector<Scalar> numbers;
  Shape formulas;
  for (const Value* operand : operands) {
    if (auto number = constant_of(operand)) numbers.push_back(*number);
    if (auto formula = formula_of(operand); formula && is_modest(*formula))
      formulas.push_back(*formula);
  }
  if (numbers.size() == operands.size()) {
    if (auto number = fold(math, dtype, numbers))
      return constant(*number, dtype, input.sizes, input.device);
  }
  if (formulas.size() == operands.size()) {
    auto formula = fold_formulas(math, formulas, input.dtype, dtype);
    if (formula && is_modest(*formula)) return index(*formula, dtype, input.sizes, input.device);
  }
  return nullptr;
}

Value* Builder::concatenate(const std::vector<Value*>& pieces, int axis) {
  const Type& first = pieces.front()->type;
  Shape sizes = first.sizes;
  Shape starts{0};
  for (const Value* piece : pieces) starts.push_back(starts.back() + piece->type.sizes[axis]);
  sizes[axis] = starts.back();
  const Shape at = coordinates(sizes);
  auto shifted = [&](size_t k) {
    Shape map = at;
    map[axis] = at[axis] - starts[k];
    return map;
  };

  // Pieces that continue one formula, as a position prepended to the rest does, are that formula.
  for (size_t model : {size_t{0}, pieces.size() - 1}) {
    auto formula = formula_of(pieces[model]);
    if (!formula || (first.dtype != DType::i64 && first.dtype != DType::boolean)) break;
    Expr whole = Substitution(shifted(model))(*formula);
    bool continued = true;
    for (size_t k = 0; k < pieces.size(); ++k) {
      Shape inside = coordinates(pieces[k]->type.sizes);
      inside[axis] = inside[axis] + starts[k];
      continued &= formula_of(pieces[k]) == Substitution(inside)(whole);
    }
    if (continued) return index(whole, first.dtype, sizes, first.device);
  }

  // A balanced tree of selections, so that its depth stays small.
  std::function<Value*(size_t, size_t)> select = [&](size_t begin, size_t end) {
    if (end - begin == 1) {
      Shape map = shifted(begin);
      return view(pieces[begin], sizes, map, within(map[axis], starts[end] - starts[begin]));
    }
    size_t middle = (begin + end) / 2;
    Value* is_left = index(less(at[axis], starts[middle]), DType::boolean, sizes, first.device);
    return pointwise(Math::where, {is_left, select(begin, middle), select(middle, end)});
  };
  return select(0, pieces.size());
}

} // namespace hotpass
