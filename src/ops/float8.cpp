// What torch does with float8: conversions, copies and scaled matmuls.

#include "ops/float8.h"

#include "ir/scaled_matmul.h"
#include "ops/matmul.h"
#include "ops/table.h"

namespace hotpass {
namespace {

constexpr std::string_view kFloat8Operators[] = {
    "_scaled_mm",      "_scaled_mm_v2",        "_to_copy",      "cat",          "clone",
    "constant_pad_nd", "convert_element_type", "copy",          "embedding",    "empty",
    "empty_like",      "empty_strided",        "index",         "index_select", "new_empty",
    "new_zeros",       "select_scatter",       "slice_scatter", "stack",        "zeros",
    "zeros_like"};

/// The arguments that the two versions of `_scaled_mm` have in common.
struct ScaledCall {
  Tensor a_scale, b_scale;
  size_t bias, fast_accumulation; ///< Positions.
};

/// What is refused either stays with torch's own kernels, or makes torch raise.
Tensor scaled_mm(const Call& c, const ScaledCall& call) {
  Tensor a = c.tensor(0);
  Tensor b = c.tensor(1);
  DType dtype = c.out().dtype;
  if (!is_float8(a.dtype()) || !is_float8(b.dtype()) ||
      (a.dtype() == DType::f8e5m2 && b.dtype() == DType::f8e5m2))
    refuse("its factors are not float8 with at least one e4m3");
  if (!is_half(dtype) && dtype != DType::f32) refuse("its result is not a 16-bit or 32-bit float");
  for (const Tensor& scale : {call.a_scale, call.b_scale}) {
    if (scale.numel() != 1 || scale.dtype() != DType::f32)
      refuse("it has more than one float32 scale for each factor");
  }
  Tensor bias = c.has(call.bias) ? c.tensor(call.bias) : Tensor();
  if (bias && (bias.dtype() != dtype || !is_half(dtype) || bias.rank() != 1))
    refuse("its bias is not a 16-bit row of the result's dtype");
  // Tracing does not compare these sizes, so they may be different symbols.
  c.expect_sizes({b.size(0)}, {a.size(1)});
  b = b.slice(0, 0, a.size(1));
  if (bias) {
    c.expect_sizes(bias.sizes(), {b.size(1)});
    bias = bias.slice(0, 0, b.size(1));
  }
  if (c.device().is_cuda()) {
    if (!c.decomposer.options.target(c.device()).has_float8()) refuse("this GPU has no float8");
    for (Expr size : b.sizes())
      c.expect(equal(size % kFloat8Multiple, 0),
               "the second factor's sizes must be multiples of 16");
  }
  return scaled_matmul(a, b, bias, call.a_scale.reshape({}), call.b_scale.reshape({}), dtype,
                       c.flag(call.fast_accumulation));
}

Tensor scaled_mm_v1(const Call& c) {
  if (c.has(5)) refuse("it scales its result");
  return scaled_mm(c, {c.tensor(2), c.tensor(3), 4, 7});
}

Tensor scaled_mm_v2(const Call& c) {
  // Each factor has a list of scales, one of recipes and one of swizzles. 0 is the plain choice.
  auto scale_at = [&](size_t k) {
    std::vector<Tensor> scales = c.tensors(k);
    Shape swizzles = c[k + 2].shape();
    if (scales.size() != 1 || c[k + 1].shape() != Shape{0} || swizzles != Shape(swizzles.size(), 0))
      refuse("its recipe is not one scale for each factor");
    return scales[0];
  };
  if (c.has(10) && !c[10].shape().empty()) refuse("it names the axes to contract");
  return scaled_mm(c, {scale_at(2), scale_at(5), 8, 11});
}

} // namespace

Tensor scaled_matmul(Tensor a, Tensor b, Tensor bias, Tensor a_scale, Tensor b_scale, DType dtype,
                     bool fast_accumulation) {
  HOTPASS_CHECK(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0),
                "the matrices do not fit together");
  Node node{.op = Op::scaled_matmul};
  for (const Tensor& operand : {a, b, bias, a_scale, b_scale})
    node.arguments.push_back(node.refer(operand.value()));
  node.arguments.emplace_back(fast_accumulation);
  Type type{.dtype = dtype, .device = a.device(), .sizes = {a.size(0), b.size(1)}};
  return a.with(a.builder().single(node, dense(type)));
}

void refuse_float8_arithmetic(const Call& call) {
  const Node& node = call.node;
  auto holds_float8 = [](const Value* value) { return is_float8(value->type.dtype); };
  if (std::ranges::none_of(node.operands, holds_float8) &&
      std::ranges::none_of(node.results,
                           [&](const Value& result) { return holds_float8(&result); }))
    return;
  std::string_view name = std::string_view(node.name).substr(node.name.find('.') + 1);
  if (std::ranges::count(kFloat8Operators, name.substr(0, name.find('.'))) == 0)
    refuse("it computes with float8");
}

Tensor convert_as_torch(Tensor x, DType dtype, const Options& options) {
  if (dtype != DType::f8e4m3 || x.dtype() == dtype || !options.float8_overflows) return x.to(dtype);
  constexpr double kLargestRoundedDown = 464; // Halfway from 448 to the number that is missing.
  Tensor wide = x.to(DType::f32);
  return where(abs(wide) > kLargestRoundedDown, NAN, wide).to(dtype);
}

void add_float8(OperatorTable& t) {
  t.add("_scaled_mm.default", scaled_mm_v1);
  t.add("_scaled_mm_v2.default", scaled_mm_v2);
}

} // namespace hotpass
