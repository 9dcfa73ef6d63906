// What legal IR is.

#include "ir/verify.h"

#include "ir/attention.h"
#include "ir/convolution.h"
#include "ir/grouped_matmul.h"
#include "ir/loop.h"
#include "ir/scaled_matmul.h"
#include "ir/scan.h"

namespace hotpass {
namespace {

#define EXPECT(condition, rule) HOTPASS_CHECK(condition, "a ", node.op, " node ", rule)

void expect_counts(const Node& node, size_t operands, size_t arguments, size_t results = 1) {
  EXPECT(node.operands.size() == operands && node.arguments.size() == arguments &&
             node.results.size() == results,
         str("has ", operands, " operands, ", arguments, " arguments and ", results, " results"));
}

void expect_like(const Node& node, const Value* operand, bool sizes, bool dtype) {
  EXPECT(operand->type.device == node.type().device, "has operands on its own device");
  EXPECT(!sizes || operand->type.sizes == node.type().sizes, "has operands of its own sizes");
  EXPECT(!dtype || operand->type.dtype == node.type().dtype, "has operands of its own dtype");
}

void expect_placed(const Node& node, const Value* value) {
  EXPECT(has_layout(value->node->op), "has operands that lie in memory");
}

void verify_pointwise(const Node& node) {
  expect_counts(node, info(node.math).arity, 0);
  std::vector<DType> dtypes;
  for (const Value* operand : node.operands) {
    expect_like(node, operand, true, false);
    dtypes.push_back(operand->type.dtype);
  }
  const std::string_view rule = broken_dtype_rule(node.math, dtypes, node.type().dtype);
  EXPECT(rule.empty(), rule);
}

/// A gather or a scatter: `first` is the position of its first index operand.
void verify_indexed(const Node& node, size_t first) {
  expect_counts(node, std::max(first, node.operands.size()), 2);
  expect_like(node, node.operands[0], node.op == Op::scatter, true);
  expect_like(node, node.operands[first - 1], false, true);
  const Shape& domain = node.op == Op::scatter ? node.operands[1]->type.sizes : node.type().sizes;
  EXPECT(node.arguments[0].shape().size() == node.operands[0]->type.sizes.size(),
         "has one expression for each axis of its first operand");
  EXPECT(node.arguments[1].shape().size() == node.operands.size() - first,
         "has one extent for each index");
  for (size_t k = first; k < node.operands.size(); ++k) {
    const Type& index = node.operands[k]->type;
    EXPECT(index.dtype == DType::i64 && index.sizes == domain,
           "has one i64 index for each element");
  }
}

void verify_combining(const Node& node) {
  bool known = node.math == Math::add || node.math == Math::mul || node.math == Math::min ||
               node.math == Math::max;
  EXPECT(known && size_of(node.type().dtype) >= 4, "does add, mul, min or max in 32 or 64 bits");
}

void verify_axes(const Node& node) {
  expect_counts(node, 1, 1);
  expect_like(node, node.operands[0], node.op == Op::scan, true);
  verify_combining(node);
  Shape sizes = node.operands[0]->type.sizes;
  for (const Argument& axis : node.arguments[0].as<Argument::List>()) {
    EXPECT(axis.integer() >= 0 && axis.integer() < std::ssize(sizes), "names axes of its operand");
    if (node.op == Op::reduce) sizes[axis.integer()] = 1;
  }
  EXPECT(sizes == node.type().sizes, "keeps each reduced axis with size 1");
}

void verify_scan(const Node& node) {
  EXPECT(!node.arguments.empty() && node.arguments[0].shape().size() == 1, "runs along one axis");
  if (node.math != Math::second) return verify_axes(node);
  const size_t count = std::max<size_t>(node.operands.size(), 1);
  expect_counts(node, count, 2, count);
  const int64_t axis = node.arguments[0].as<Argument::List>()[0].integer();
  EXPECT(axis >= 0 && axis < node.type().rank(), "names an axis of its operands");
  const Graph& combiner = *node.arguments[1].as<Argument::Region>().graph;
  const std::vector<Value*> both = combiner.parameters();
  EXPECT(is_elementwise(combiner) && both.size() == 2 * count && combiner.outputs().size() == count,
         "has an elementwise combiner from two tuples to one");
  for (size_t k = 0; k < count; ++k) {
    const Type& result = node.results[k].type;
    expect_like(node, node.operands[k], true, false);
    expect_like(node, &node.results[k], true, false);
    for (const Value* member :
         {node.operands[k], both[k], both[count + k], combiner.finish().operands[k]}) {
      EXPECT(member->type.has_elements() && member->type.dtype == result.dtype,
             "keeps the dtype of each member");
    }
  }
}

void verify_matmul(const Node& node) {
  EXPECT(node.arguments.size() == 3 && node.value(0) && node.value(1) && node.results.size() == 1,
         "takes two matrices and a bias");
  const Shape& a = node.value(0)->type.sizes;
  const Shape& b = node.value(1)->type.sizes;
  size_t rank = node.type().sizes.size();
  EXPECT((rank == 2 || rank == 3) && a.size() == rank && b.size() == rank, "has 2 or 3 axes");
  EXPECT(a[rank - 1] == b[rank - 2], "has equal inner sizes");
}

void verify_scaled_matmul(const Node& node) {
  using S = ScaledArgument;
  EXPECT(node.arguments.size() == S::count && node.results.size() == 1 &&
             node.arguments[S::fast_accumulation].get<bool>(),
         "takes two matrices, a bias, two scales and a flag");
  for (const Value* factor : {node.value(S::a), node.value(S::b)}) {
    EXPECT(factor != nullptr && is_float8(factor->type.dtype) && factor->type.rank() == 2,
           "multiplies float8 matrices");
  }
  for (const Value* scale : {node.value(S::a_scale), node.value(S::b_scale)}) {
    EXPECT(scale != nullptr && scale->type.dtype == DType::f32 && scale->type.rank() == 0,
           "has one f32 scale for each factor");
  }
  EXPECT(node.value(S::a)->type.sizes[1] == node.value(S::b)->type.sizes[0],
         "has equal inner sizes");
}

void verify_convolution(const Node& node) {
  expect_counts(node, 2, 6);
  EXPECT(node.value(0) && node.value(1), "takes two tensors, then its settings");
  for (const Value* operand : node.operands) expect_like(node, operand, false, true);
  Convolution c = Convolution::of(node);
  size_t rank = c.input.size();
  EXPECT((rank == 4 || rank == 5) && c.weight.size() == rank && c.output.size() == rank,
         "has two or three spatial axes");
  EXPECT(c.stride.size() == rank - 2 && c.padding.size() == rank - 2 &&
             c.dilation.size() == rank - 2,
         "has a stride, a padding and a dilation for each");
}

void verify_grouped_matmul(const Node& node) {
  using G = GroupedArgument;
  EXPECT(node.arguments.size() == G::count && node.results.size() == 1 && node.value(G::a) &&
             node.value(G::b) && node.value(G::ends),
         "takes two factors, the groups' ends and an index for each factor");
  for (const Value* list : {node.value(G::ends), node.value(G::a_index), node.value(G::b_index)}) {
    EXPECT(list == nullptr || (list->type.dtype == DType::i32 && list->type.rank() == 1),
           "has its ends and indices as vectors of i32");
  }
  int rank = node.type().rank();
  EXPECT(node.value(G::a)->type.rank() == 2 && node.value(G::b)->type.rank() + rank == 5 &&
             (rank == 2 || rank == 3),
         "has a batch as either its second factor or its result");
  EXPECT(!node.value(G::b_index) || (rank == 3 && !node.value(G::a_index)),
         "gathers the groups' rows of at most one factor");
  const bool has_float8 =
      is_float8(node.value(G::a)->type.dtype) && is_float8(node.value(G::b)->type.dtype);
  EXPECT(!has_float8 || node.type().dtype == DType::bf16, "multiplies float8 into bf16");
  for (size_t k : {G::a, G::b}) expect_like(node, node.value(k), false, !has_float8);
  if (!node.value(G::a_index) && !node.value(G::b_index)) return;
  for (const Value* operand : node.operands) expect_placed(node, operand);
}

bool are_heads(const Node& node, std::initializer_list<size_t> positions) {
  return std::ranges::all_of(positions, [&](size_t k) {
    return k < node.arguments.size() && node.value(k) && node.value(k)->type.rank() == 4;
  });
}

void verify_attention(const Node& node) {
  using A = AttentionArgument;
  const bool is_backward = node.op == Op::attention_backward;
  const size_t fixed = is_backward ? +A::backward_count : +A::count;
  EXPECT(node.arguments.size() == fixed + node.inplace.size() &&
             are_heads(node, {A::q, A::k, A::v}),
         "has the arguments of attention");
  const bool is_joined = is_backward && !node.arguments[A::places].is_none();
  const size_t results = node.results.size() - node.inplace.size();
  EXPECT(is_backward                              ? results == (is_joined ? 1 : 3)
         : node.arguments[A::score_mod].is_none() ? results == 2
                                                  : results == (is_half(node.type().dtype) ? 4 : 3),
         "has the results of attention");
  if (!is_joined) return;
  const auto& places = node.arguments[A::places].as<Argument::List>();
  EXPECT(places.size() == 3 &&
             std::ranges::all_of(places, [](const Argument& a) { return a.shape().size() == 5; }),
         "places each gradient by four strides and an offset");
}

void verify_dense_attention(const Node& node) {
  using D = DenseAttentionArgument;
  using B = DenseAttentionBackwardArgument;
  const size_t arguments = node.arguments.size(), results = node.results.size();
  const bool fits =
      node.op == Op::dense_attention
          ? arguments == D::count && results == 3 && are_heads(node, {D::q, D::k, D::v}) &&
                (!node.value(D::modified) || are_heads(node, {D::scores, D::modified}))
      : node.op == Op::dense_scores_backward
          ? arguments == 3 && results == 2 && are_heads(node, {0, 1, 2})
          : arguments == B::count && results == 4 && are_heads(node, {B::gradient}) &&
                node.value(B::lse) && node.value(B::lse)->node->op == Op::dense_attention;
  EXPECT(fits, "has the arguments and results of attention");
}

/// A call holds whole functions. Any other region is evaluated one element at a time, inside
/// another kernel.
void verify_region(const Node& node, const Graph& region) {
  EXPECT((is_external(node.op) || node.op == Op::scan) && !region.is_joint(),
         "takes no such region");
  if (node.op == Op::call) return verify(region);
  for (const auto& inner : region.nodes()) {
    EXPECT(may_stand_in_region(inner->op) || inner->op == Op::parameter || inner->op == Op::finish,
           str("has no ", inner->op, " node in its regions"));
  }
}

} // namespace

std::string_view broken_dtype_rule(Math math, std::span<const DType> operands, DType result) {
  const DType input = operands.back();
  for (size_t k = 0; k < operands.size(); ++k) {
    if (operands[k] != (math == Math::where && k == 0 ? DType::boolean : input))
      return "has operands of one dtype";
  }
  if (math == Math::convert) {
    bool is_direct = is_narrow_float(input) ? result == DType::f32
                                            : !is_narrow_float(result) || input == DType::f32;
    return is_direct ? "" : "converts narrow floats only to and from f32";
  }
  if (math == Math::bitcast) return size_of(input) == size_of(result) ? "" : "keeps its width";
  if (is_comparison(math)) return result == DType::boolean ? "" : "compares to bool";
  if (result != input) return "has the dtype of its operands";
  if (math != Math::where && is_narrow_float(input)) return "does no arithmetic on narrow floats";
  return is_float(input) || !is_library_function(math) ? "" : "takes floats";
}

bool may_stand_in_region(Op op) {
  return op == Op::constant || op == Op::index || op == Op::pointwise || op == Op::view ||
         op == Op::gather || op == Op::require;
}

void verify(const Node& node) {
  for_each_leaf(node.arguments, [&](const Argument& argument) {
    if (const auto* region = argument.get<Argument::Region>()) verify_region(node, *region->graph);
  });
  for (const Value& value : node.results) {
    EXPECT(!has_layout(node.op) || value.type.strides.size() == value.type.sizes.size(),
           "gives the strides of its results");
    EXPECT(value.type.has_elements() || is_statement(node.op), "gives a tensor");
    int64_t elements = 1;
    for (Expr size : value.type.sizes)
      elements = saturating_multiply(elements, std::max<int64_t>(size.hint(), 1));
    EXPECT(elements < int64_t{1} << 56, "has fewer than 2^56 elements");
    for (const Shape* exprs : {&value.type.sizes, &value.type.strides}) {
      EXPECT(std::ranges::none_of(*exprs, &Expr::has_variables) &&
                 !value.type.offset.has_variables(),
             "has no coordinates in its types");
      EXPECT(std::ranges::none_of(*exprs, [](Expr e) { return e.range().high < 0; }),
             "has no negative sizes or strides");
    }
  }
  for (const Value* operand : node.operands) {
    EXPECT(operand->type.has_elements() || refers_to_operands(node.op), "takes tensors");
  }
  for (int position : node.inplace) {
    EXPECT(position < std::ssize(node.arguments) && node.value(position) &&
               node.inplace.size() <= node.results.size(),
           "has a result for each value that it writes into");
  }
  switch (node.op) {
  case Op::constant:
    expect_counts(node, 0, 1);
    return EXPECT(is_float(node.type().dtype) ? node.arguments[0].get<double>() != nullptr
                                              : node.arguments[0].as<Expr>().constant().has_value(),
                  "holds a number of its dtype");
  case Op::index:
    expect_counts(node, 0, 1);
    return EXPECT(node.arguments[0].get<Expr>() && !is_float(node.type().dtype),
                  "holds an integer");
  case Op::pointwise: return verify_pointwise(node);
  case Op::view:
    expect_counts(node, 1, 2);
    expect_like(node, node.operands[0], false, true);
    return EXPECT(node.arguments[0].shape().size() == node.operands[0]->type.sizes.size() &&
                      node.arguments[1].get<Expr>(),
                  "has one expression for each axis of its operand, and a condition");
  case Op::gather: return verify_indexed(node, 1);
  case Op::scatter:
    verify_indexed(node, 2);
    return node.math == Math::second ? void() : verify_combining(node);
  case Op::reduce: return verify_axes(node);
  case Op::scan: return verify_scan(node);
  case Op::random:
    expect_counts(node, 1, 1);
    return EXPECT(node.operands[0]->type.rank() == 0 && node.type().dtype == DType::f32,
                  "turns one seed into f32");
  case Op::require:
    expect_counts(node, 2, 1);
    expect_like(node, node.operands[0], true, false);
    return expect_like(node, node.operands[1], true, true);
  case Op::upload:
    expect_counts(node, 1, 0);
    expect_placed(node, node.operands[0]);
    return EXPECT(node.operands[0]->type.rank() == 0, "takes one number");
  case Op::buffer:
  case Op::output:
    expect_counts(node, 1, 0);
    return expect_like(node, node.operands[0], true, true);
  case Op::alias:
    expect_counts(node, 1, 0);
    expect_placed(node, node.operands[0]);
    return expect_like(node, node.operands[0], false, true);
  case Op::held:
    expect_counts(node, 0, 1);
    return EXPECT(node.arguments[0].get<Argument::Object>(), "names an object");
  case Op::assign:
    expect_counts(node, 2, 0, 0);
    expect_placed(node, node.operands[0]);
    return EXPECT(node.operands[0]->type.sizes == node.operands[1]->type.sizes, "keeps the sizes");
  case Op::check:
    expect_counts(node, 0, 2, 0);
    return EXPECT(node.arguments[0].get<Expr>() && node.arguments[1].get<std::string>(),
                  "takes a condition and a message");
  case Op::matmul: return verify_matmul(node);
  case Op::scaled_matmul: return verify_scaled_matmul(node);
  case Op::convolution:
  case Op::convolution_input_gradient:
  case Op::convolution_weight_gradient: return verify_convolution(node);
  case Op::grouped_matmul: return verify_grouped_matmul(node);
  case Op::attention:
  case Op::attention_backward: return verify_attention(node);
  case Op::dense_attention:
  case Op::dense_attention_backward:
  case Op::dense_scores_backward: return verify_dense_attention(node);
  case Op::call:
    for (const Value* operand : node.operands) expect_placed(node, operand);
    return node.name == kLoop ? verify_loop(node) : void();
  case Op::finish: return; // A region's results have no place, so see `verify_results`.
  case Op::call_forward:
  case Op::call_backward:
    return EXPECT(!node.arguments.empty() && node.arguments[0].get<std::string>(),
                  "names a function");
  case Op::either:
    expect_counts(node, 3, 0);
    for (size_t k : {1, 2}) expect_like(node, node.operands[k], true, true);
    return;
  case Op::absent: return expect_counts(node, 0, 0);
  case Op::parameter: return;
  }
}

void verify(const Graph& graph) {
  std::vector<const Value*> defined;
  for (const auto& node : graph.nodes()) {
    for (const Value* operand : node->operands) {
      HOTPASS_CHECK(operand->id < std::ssize(defined) && defined[operand->id] == operand, "a ",
                    node->op, " node uses a value that is not defined before it");
    }
    try {
      verify(*node);
    } catch (const Error& error) {
      fail(error.what(), " (%", defined.size(), ", from ", *node->origin, ')');
    }
    for (const Value& value : node->results) defined.push_back(&value);
  }
  HOTPASS_CHECK(!graph.nodes().empty() && graph.finish().op == Op::finish,
                "a function must return");
  verify_results(graph);
}

void verify_results(const Graph& function) {
  for (const Value* result : function.finish().operands) expect_placed(function.finish(), result);
}

} // namespace hotpass
