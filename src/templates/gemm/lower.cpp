
#include "templates/gemm/lower.h"

#include "ir/grouped_matmul.h"
#include "ir/rewriter.h"
#include "ops/indexing.h"
#include "templates/gemm/parameters.h"

namespace hotpass {
namespace {

using G = GroupedArgument;

/// Tensor cores need rows of whole 16 bytes.
bool has_whole_vectors(const Node& node) {
  const Type& result = node.type();
  Expr across_a = result.rank() == 3 ? result.sizes[1] : node.value(G::a)->type.sizes[1];
  const int elements = 16 / size_of(node.value(G::a)->type.dtype);
  return std::ranges::all_of(std::array{across_a, result.sizes.back()}, [&](Expr size) {
    return proves_multiple(size, elements) && proves_nonneg(size - 1);
  });
}

/// `x` in memory with no gaps, with its last axis innermost or, if `is_transposed`, the one before.
Value* as_matrices(Tensor x, bool is_transposed) {
  Order order = row_major(x.rank());
  if (is_transposed) std::swap(order.end()[-2], order.back());
  Tensor ordered = x.permute(order);
  Builder& out = x.builder();
  return out.alias(out.buffer(ordered.value(), dense(ordered.value()->type)),
                   dense(x.value()->type, order));
}

bool lies_transposed(Tensor x) {
  const auto& strides = x.value()->source_strides;
  return strides.end()[-2] != 0 && strides.end()[-2] < strides.back();
}

/// A matrix whose rows are those of `source` that `index` names, or all of them if that is null.
struct GatheredRows {
  Tensor source, index;
};

GatheredRows look_through_gather(Tensor x) {
  Value* value = x.value();
  while (value->node->op == Op::buffer) value = value->node->operands[0];
  const Node& node = *value->node;
  if (node.op != Op::gather || node.operands.size() != 2) return {x};
  Tensor source = x.with(node.operands[0]);
  Shape at = coordinates(x.sizes());
  Window index = window_of(node.operands[1]);
  auto varies_along_row = [](Expr e) { return uses_variable(e, 1); };
  if (source.rank() != 2 || source.size(1) != x.size(1) ||
      node.arguments[0].shape() != Shape{Expr::variable(2, source.size(0)), at[1]} ||
      varies_along_row(index.valid) || std::ranges::any_of(index.map, varies_along_row)) {
    return {x};
  }
  Tensor rows = x.with(node.operands[1]).view({x.size(0)}, {at[0], 0});
  Tensor is_inside = (rows >= 0) & (rows < rows.number(source.size(0)));
  return {source, rows.require_in_range(is_inside).to(DType::i32)};
}

Value* as_vector(Tensor x) { return x ? x.stored().value() : nullptr; }

/// The kernel can gather the groups' rows of one factor, so their copy is never made.
std::array<Value*, G::count> for_hopper(Tensor a, Tensor b, Tensor ends) {
  bool is_weight_gradient = b.rank() == 2;
  GatheredRows left = look_through_gather(is_weight_gradient ? a.transpose(0, 1) : a);
  GatheredRows right = is_weight_gradient && !left.index ? look_through_gather(b) : GatheredRows{b};
  return {as_matrices(is_weight_gradient ? left.source.transpose(0, 1) : left.source,
                      is_weight_gradient),
          as_matrices(right.source, !is_weight_gradient && lies_transposed(b)), as_vector(ends),
          as_vector(left.index), as_vector(right.index)};
}

/// The groups' rows, spaced out so that each group begins at a multiple of `kTerms`.
struct PaddedGroups {
  static constexpr int kTerms = 2 * cuda::gemm::kTileK;

  PaddedGroups(Tensor given, Expr count) {
    const Expr groups = given.size(0), length = round_up(count, kTerms) + kTerms * groups;
    const Expr group = coordinates({groups})[0];
    Tensor last = clamp(given, 0, given.number(count));
    Tensor first = last.view({groups}, {group - 1}, nonneg(group - 1));
    Tensor size = maximum(last - first, 0);
    Tensor padded = (size + (kTerms - 1)) & -kTerms;
    ends = padded.scan(Math::add, 0);
    Tensor within = given.broadcast({length, groups}).position(0).to(DType::i32) - (ends - padded);
    rows = where((within >= 0) & (within < size), first + within, -1).reduce(Math::max, {1});
  }

  /// `x` with its rows in their new places and zeros between, and with its columns along memory.
  Tensor spread(Tensor x) const {
    auto look_up = [&](Tensor source, Tensor index) {
      Places places({index.size(0), source.size(1)});
      places.read(index.to(DType::i64), source.size(0));
      places.follow(1);
      return places.gather(source);
    };
    auto [source, index] = look_through_gather(x);
    Tensor row = maximum(rows, 0);
    Tensor copy =
        where(rows >= 0, look_up(source, index ? look_up(index.unsqueeze(1), row) : row), 0);
    // The first of these two copies is never made; see fusion/transposes.cpp.
    return copy.stored().transpose(0, 1).stored().transpose(0, 1);
  }

  Tensor ends;
  Tensor rows; ///< A column with the old row of each new one, or -1.
};

/// Float8 tensor cores read both factors along the terms. Those of a weight gradient are the
/// groups' rows, and TMA cannot start just anywhere along memory, so the groups are padded.
std::array<Value*, G::count> for_float8(Tensor a, Tensor b, Tensor ends) {
  if (b.rank() == 3) {
    GatheredRows left = look_through_gather(a);
    return {as_matrices(left.source, false), as_matrices(b, true), as_vector(ends),
            as_vector(left.index)};
  }
  const PaddedGroups groups(ends, b.size(0));
  return {as_matrices(groups.spread(a.transpose(0, 1)).transpose(0, 1), false),
          as_matrices(groups.spread(b), true), as_vector(groups.ends)};
}

/// With `needs_alignment`, the axis that the groups share out is never the innermost, since neither
/// its length nor a group's start need be a multiple of 16 bytes.
std::array<Value*, G::count> for_library(Tensor a, Tensor b, Tensor ends, bool needs_alignment) {
  bool is_weight_gradient = b.rank() == 2;
  return {as_matrices(a, needs_alignment ? is_weight_gradient : lies_transposed(a)),
          as_matrices(b, lies_transposed(b) && !(needs_alignment && is_weight_gradient)),
          as_vector(ends)};
}

/// Torch's kernel reads the ends on the GPU too, but leaves the rows past the last unwritten.
Tensor call_torch(Node gemm, const Type& type, Tensor ends) {
  gemm.op = Op::call;
  gemm.name = "aten._grouped_mm.default";
  Tensor y = ends.with(ends.builder().single(std::move(gemm), type));
  if (y.rank() == 3) return y;
  return where(y.position(0) < ends.to(DType::i64).slice(0, ends.size(0) - 1, 1), y, 0);
}

} // namespace

bool is_grouped_on_hopper(const Node& node, const Options& options) {
  if (node.op != Op::grouped_matmul) return false;
  const Value* index = node.value(G::a_index);
  const Shape& a = node.value(G::a)->type.sizes;
  Expr rows = index != nullptr ? index->type.sizes[0] : a[node.type().rank() - 2];
  return options.target(node.type().device).has_wgmma() &&
         options.uses(Optimization::grouped_gemm_kernel) && is_half(node.type().dtype) &&
         has_whole_vectors(node) && proves_nonneg(rows - 1) &&
         proves_within(node.value(G::ends)->type.sizes[0] - 1, cuda::gemm::kMostGroups);
}

Graph lower_groups(const Graph& graph, const Options& options) {
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    // One that has an index has been here before.
    if (node.op != Op::grouped_matmul || node.value(G::a_index) || node.value(G::b_index))
      return false;
    auto operand = [&](size_t k) { return Tensor(out, out[node.value(k)]); };
    auto [a, b, ends] = std::tuple(operand(G::a), operand(G::b), operand(G::ends));
    const Type& type = node.type();
    bool is_ours = is_grouped_on_hopper(node, options);
    Node gemm{.op = Op::grouped_matmul, .marks = node.marks};
    bool suits_torch = !is_ours && type.device.is_cuda() && a.dtype() == DType::bf16 &&
                       options.target(type.device).capability >= 80 && has_whole_vectors(node);
    for (Value* value : !is_ours               ? for_library(a, b, ends, suits_torch)
                        : is_float8(a.dtype()) ? for_float8(a, b, ends)
                                               : for_hopper(a, b, ends))
      gemm.arguments.push_back(gemm.refer(value));
    out.replace(node,
                {suits_torch ? out.buffer(call_torch(std::move(gemm), type, ends).value(), type)
                             : out.single(std::move(gemm), type)});
    return true;
  });
}

} // namespace hotpass
