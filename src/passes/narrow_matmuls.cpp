// LoRA keeps its adapters in float32 beside a bfloat16 model. Each of their matmuls is bound by
// memory, since one side is as large as an activation and the others are thin. The large side need
// not be float32, because a thin float32 matrix is the sum of three bfloat16 ones:
//
//     t: f32 = matmul(convert(x), a)     =>    p: f32 = matmul(x, [a0, a1, a2]);  t = p0 + p1 + p2
//     u: f32 = matmul(t, b)              =>    u: bf16 = matmul([t0, t1, t0], [b0; b0; b1])
//
// The first is exact. The second keeps 16 bits, and is done only if `u` ends up in bfloat16.

#include "ops/matmul.h"
#include "passes/hoisting.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// Three times this many columns still leave a matmul bound by memory.
constexpr int64_t kMostThinColumns = 128;
constexpr int64_t kLeastLargeElements = 1 << 18;

bool is_thin(Expr size) { return size.constant().value_or(kUnbounded) <= kMostThinColumns; }

bool is_large(const Type& matrix) {
  return matrix.numel().hint() >= kLeastLargeElements &&
         std::ranges::none_of(matrix.sizes, is_thin);
}

bool is_converted_from(Value* value, DType dtype) {
  const Node& node = *window_of(value).source->node;
  return is_math(node, Math::convert) && node.operands[0]->type.dtype == dtype;
}

/// A float32 tensor that is exactly `values`, in bfloat16, times the one number `scale`.
struct Scaled {
  Tensor values, scale;
};

std::optional<Scaled> as_bfloat16(Tensor x) {
  const Node& node = *x.value()->node;
  auto operand = [&](size_t k) { return x.with(node.operands[k]); };
  if (is_math(node, Math::convert)) {
    if (operand(0).dtype() != DType::bf16) return std::nullopt;
    return Scaled{operand(0), x.number(1.0)};
  }
  if (node.op == Op::view) {
    std::optional<Scaled> inner = as_bfloat16(operand(0));
    const Window window = window_of(x.value());
    if (inner) inner->values = inner->values.view(x.sizes(), window.map, window.valid);
    return inner;
  }
  for (size_t k = 0; is_math(node, Math::mul) && k < 2; ++k) {
    const Window factor = window_of(node.operands[k]);
    const std::optional<Scalar> constant = constant_of(node.operands[k]);
    const bool is_number = constant || (factor.source->type.numel() == 1 && factor.valid == 1);
    const bool is_mask = is_converted_from(node.operands[k], DType::boolean);
    std::optional<Scaled> inner = is_number || is_mask ? as_bfloat16(operand(1 - k)) : std::nullopt;
    if (!inner) continue;
    if (!is_number) return Scaled{inner->values * operand(k).to(DType::bf16), inner->scale};
    return Scaled{inner->values, inner->scale * (constant ? x.number(std::get<double>(*constant))
                                                          : x.with(factor.source).reshape({}))};
  }
  return std::nullopt;
}

Tensor is_finite(Tensor x) { return abs(x) < INFINITY; }

/// `high + middle + low` is a float32 number. Only `high` may be infinite or NaN, and `finite_high`
/// is 0 in its place, so that an infinity meets no other term.
enum Term : uint8_t { high, middle, low, finite_high };

/// These terms of `x`, side by side along `axis`. One formula gives all, so one kernel does.
Tensor join_terms(Tensor x, int axis, const std::vector<Term>& wanted) {
  if (axis == 0) return join_terms(x.transpose(0, 1), 1, wanted).transpose(0, 1);
  const Shape sizes{x.size(0), x.size(1) * std::ssize(wanted)};
  const Shape at = coordinates(sizes);
  const Tensor repeated = x.view(sizes, {at[0], at[1] % x.size(1)});
  auto rounded = [](Tensor y) { return y.to(DType::bf16).widen(); };
  const Tensor first = rounded(repeated);
  const Tensor rest = where(is_finite(first), repeated - first, 0);
  const Tensor terms[] = {first, rest, rest - rounded(rest), where(is_finite(first), first, 0)};
  Tensor joined = terms[wanted[0]];
  for (int k = 1; k < std::ssize(wanted); ++k)
    joined = where(repeated.condition(less(at[1], k * x.size(1))), joined, terms[wanted[k]]);
  return joined.to(DType::bf16).stored();
}

/// Both kinds of matmul find their three terms in one tensor, from `first` on.
Tensor three_terms(Tensor x, int axis, int first) {
  return join_terms(x, axis, {low, high, middle, finite_high})
      .slice(axis, first * x.size(axis), 3 * x.size(axis));
}

/// `large` times `thin` if `axis` is 1, and `thin` times `large` if it is 0.
Tensor multiply_exactly(const Scaled& large, Tensor thin, int axis) {
  const Tensor terms = three_terms(thin, axis, 0);
  const Tensor products = axis == 1 ? matmul(large.values, terms, {}, DType::f32)
                                    : matmul(terms, large.values, {}, DType::f32);
  auto product = [&](int k) { return products.slice(axis, k * thin.size(axis), thin.size(axis)); };
  // An infinity in `large` would turn to NaN with the lesser terms.
  const Tensor lesser = where(is_finite(product(1)), product(0) + product(2), 0);
  return (product(1) + lesser) * large.scale;
}

Tensor multiply_to_bfloat16(Tensor a, Tensor b) {
  const Tensor right = join_terms(b, 0, {high, finite_high, middle});
  return matmul(three_terms(a, 1, 1), right, {}, DType::bf16).widen();
}

/// Whether all that becomes of `value` is to be scaled, added to a bfloat16, and rounded to one.
bool ends_in_bfloat16(const Value* value, const PerValue<std::vector<Node*>>& users) {
  return std::ranges::all_of(users[value], [&](const Node* user) {
    if (is_math(*user, Math::convert)) return user->type().dtype == DType::bf16;
    const bool keeps_precision =
        user->op == Op::view || is_math(*user, Math::mul) ||
        (is_math(*user, Math::add) && std::ranges::any_of(user->operands, [](Value* term) {
           return is_converted_from(term, DType::bf16);
         }));
    return keeps_precision && ends_in_bfloat16(&user->results[0], users);
  });
}

} // namespace

Graph narrow_matmuls(const Graph& graph, const Options& options) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.op != Op::matmul || node.value(0)->type.dtype != DType::f32 ||
        node.type().rank() != 2 || node.value(2) != nullptr ||
        !options.target(node.type().device).has_mma_sync()) {
      return false;
    }
    const std::array<Tensor, 2> factors{Tensor(out, out[node.value(0)]),
                                        Tensor(out, out[node.value(1)])};
    Tensor result;
    if (is_thin(factors[0].size(1)) && is_large(node.type()) &&
        ends_in_bfloat16(&node.results[0], users)) {
      result = multiply_to_bfloat16(factors[0], factors[1]);
    }
    for (int axis : {0, 1}) {
      const Tensor other = factors[1 - axis];
      if (!is_thin(node.type().sizes[axis]) || !is_large(other.value()->type)) continue;
      if (auto large = as_bfloat16(other)) result = multiply_exactly(*large, factors[axis], axis);
    }
    if (result) replace_keeping_layout(out, node, result.value(), users[&node.results[0]]);
    return static_cast<bool>(result);
  });
}

} // namespace hotpass
