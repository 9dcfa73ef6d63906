// A row whose label is ignored has a gradient of zeros. Backward moves the rows that count to the
// front, and multiplies only those:
//
//                                            handle = runtime.post(count of ignored labels)
//     # backward                             kept = rows - runtime.collect(handle)  # backward
//     d = where(counts, ..., 0)        =>    order = (the rows that count, then the rest)[:kept]
//     dx = matmul(d, w)                      dx = unsort(matmul(d[order], w))
//     dw = matmul(d.T, x)                    dw = matmul(d[order].T, x[order])
//
// The matmuls need `kept` on the host, so it travels as an asynchronous scalar. Forward starts the
// copy as soon as the labels are known. By the time backward waits for it, it has long arrived and
// the GPU has work queued behind it.
//
// If the logits do not leave the graph, forward has no use for those rows either. The whole head
// then runs on `x[order]`, and it is forward that waits, with the model's other layers queued.

#include "ops/matmul.h"
#include "passes/head_rows.h"
#include "passes/hoisting.h"
#include "passes/masked_rows.h"
#include "passes/passes.h"
#include "passes/row_permutation.h"

namespace hotpass {
namespace {

// In multiply-adds. Below these, permuting the rows costs about as much as it can save.
constexpr int64_t kLeastWorkOnGpu = int64_t{1} << 36;
constexpr int64_t kLeastWorkOnCpu = int64_t{1} << 24;
constexpr int kDeepestSearch = 24;

/// A gradient `value` that is zero wherever `support` is false. If the logits are an output too,
/// their `tangent` is added to the real gradient, and `value` only holds while that one is absent.
struct Sparse {
  Tensor value, support;
  Value* tangent = nullptr;
  /// Null, or a statistic of each row, such as its log-sum-exp, that went into a factor of those
  /// zeros. Where it is not finite they are NaN instead.
  Tensor statistic;
  explicit operator bool() const { return static_cast<bool>(support); }
};

/// The tangent that `value` is a view or a cast of, or null.
Value* tangent_behind(Value* value) {
  while (value->node->op == Op::view || is_math(*value->node, Math::convert))
    value = value->node->operands[0];
  bool is_tangent = value->node->op == Op::parameter && value->node->marks.backward;
  return is_tangent && value->type.rank() > 0 ? value : nullptr;
}

/// The nearest value that pointwise work on the way to `x` broadcasts along its last axis, or null.
Tensor nearest_row_statistic(Tensor x) {
  std::vector<Value*> queue{x.value()};
  for (size_t next = 0; next < queue.size() && next < kDeepestSearch; ++next) {
    const Node& node = *queue[next]->node;
    if (node.op == Op::pointwise)
      queue.insert(queue.end(), node.operands.begin(), node.operands.end());
    const Type* source = node.op == Op::view ? &node.operands[0]->type : nullptr;
    if (source != nullptr && source->rank() > 0 && source->sizes.back() == 1 &&
        is_float(source->dtype))
      return x.with(queue[next]);
  }
  return {};
}

class RowAnalysis {
public:
  Sparse of(Tensor x, int depth = 0) {
    if (auto found = known_.find(x.value()); found != known_.end()) return found->second;
    const Node& node = *x.value()->node;
    Sparse result;
    if (depth < kDeepestSearch && node.op == Op::view) {
      Window window = window_of(x.value());
      result = of(x.with(window.source), depth + 1);
      if (result) {
        result.value = result.value.view(x.sizes(), window.map, window.valid);
        result.support = result.support.view(x.sizes(), window.map, window.valid);
        if (result.statistic)
          result.statistic = result.statistic.view(x.sizes(), window.map, window.valid);
      }
    } else if (depth < kDeepestSearch && node.op == Op::pointwise && node.marks.backward) {
      result = of_pointwise(x, node, depth + 1);
    }
    return known_[x.value()] = result;
  }

private:
  Sparse of_pointwise(Tensor x, const Node& node, int depth) {
    auto operand = [&](size_t k) { return of(x.with(node.operands[k]), depth); };
    // Where operand `k` is zero, so is the result.
    auto through = [&](size_t k) {
      Sparse inner = operand(k);
      if (!inner) return inner;
      std::vector<Value*> operands = node.operands;
      operands[k] = inner.value.value();
      inner.value = x.with(x.builder().pointwise(node.math, operands, x.dtype()));
      return inner;
    };
    switch (node.math) {
    case Math::convert:
    case Math::neg:
    case Math::div: return through(0);
    case Math::mul: {
      size_t k = operand(1) ? 1 : 0;
      Sparse product = through(k);
      if (product && !product.statistic)
        product.statistic = nearest_row_statistic(x.with(node.operands[1 - k]));
      return product;
    }
    case Math::where:
      if (!is_constant(node.operands[2], 0)) return {};
      if (operand(1)) return through(1);
      if (!node.origin || !node.origin->op.starts_with("aten.nll_loss_backward")) return {};
      return {x, x.with(node.operands[0])};
    case Math::add:
      for (size_t k : {0, 1}) {
        Value* tangent = tangent_behind(node.operands[1 - k]);
        if (Sparse other = operand(k); tangent != nullptr && other && other.tangent == nullptr)
          return {other.value, other.support, tangent, other.statistic};
      }
      [[fallthrough]];
    case Math::sub: {
      Sparse a = operand(0);
      Sparse b = operand(1);
      bool agree = a && b && a.support.value() == b.support.value();
      if (!agree || a.tangent != nullptr || b.tangent != nullptr) return {};
      return {x, a.support, nullptr, a.statistic ? a.statistic : b.statistic};
    }
    default: return {};
    }
  }

  std::unordered_map<const Value*, Sparse> known_;
};

/// A matrix as one number for each row, if that is all it varies with. Columns that were padded on
/// do not matter.
Tensor rows_of(Tensor matrix) {
  Window window = window_of(matrix.value());
  Expr column = coordinates(matrix.sizes())[1];
  auto by_column = [](Expr e) { return uses_variable(e, 1); };
  if (std::ranges::any_of(window.map, by_column) || window.valid.terms().size() != 1) return {};
  for (const Atom* factor : window.valid.terms()[0].factors) {
    bool ends_row = factor->kind == Atom::nonneg && !(factor->a + column).has_variables();
    if (by_column(Expr(*factor)) && !ends_row) return {};
  }
  Shape rows{matrix.size(0)};
  return matrix.view(rows, {coordinates(rows)[0], 0});
}

bool is_large_matmul(const Node& node) {
  return node.op == Op::matmul && node.type().rank() == 2 &&
         (node.type().numel() * node.value(0)->type.sizes[1]).hint() >=
             (node.type().device.is_cuda() ? kLeastWorkOnGpu : kLeastWorkOnCpu);
}

/// A head that computes only the rows that its mask leaves, in both directions.
class MaskedHead {
public:
  MaskedHead(Rewriter& out, const LossHead& head, const RowMask& mask, int64_t& permutations)
      : out_(out), head_(head), permutation_(sort(mask, permutations++)),
        rows_(
            out, head, permutation_.order.size(0),
            [permutation = permutation_](Tensor all) { return permutation.shrink(all); },
            HeadRows::Mode::plain) {}

  void run(size_t sweep, std::span<Tensor> joined) {
    for (size_t k = 0; k < joined.size(); ++k) {
      const LossHead::Result& result = head_.results[k];
      if (result.sweep != sweep) continue;
      Tensor piece = rows_.piece(result, {});
      joined[k] = result.sums_rows() ? piece : permutation_.expand(piece);
    }
  }

private:
  RowPermutation sort(const RowMask& mask, int64_t number) const {
    const Node& logits = *head_.logits[0];
    Tensor condition(out_, hoist(out_, mask.condition));
    Tensor input(out_, hoist(out_, logits.value(0)));
    out_.continue_from({.origin = logits.origin});
    condition = as_head_matrix(head_, mask.layout, condition);
    Tensor has_row = condition.condition(mask.layout.map.exists);
    Tensor is_masked = has_row & (mask.is_masked_if ? condition : logical_not(condition));
    // Logits are not finite where their input is not.
    return sort_rows(logical_not(is_masked).reshape({head_.rows()}),
                     input.widen().sum({1}).reshape({head_.rows()}), number,
                     {.origin = logits.origin});
  }

  Rewriter& out_;
  const LossHead& head_;
  RowPermutation permutation_;
  HeadRows rows_;
};

/// Shrinks the matmuls and sums of backward that read a `Sparse` gradient.
class SparseGradients {
public:
  SparseGradients(const Graph& graph, int64_t& permutations)
      : users_(users_of(graph)), forward_(forward_nodes(graph)), count_(permutations) {}

  bool visit(Rewriter& out, const Node& node) {
    if (forward_.contains(&node)) return false;
    bool sums_rows = node.op == Op::reduce && node.math == Math::add && node.type().rank() == 2 &&
                     node.arguments[0].shape() == Shape{0};
    if (!sums_rows && (!is_large_matmul(node) || node.value(2) != nullptr)) return false;
    Tensor a(out, out[node.operands[0]]);
    auto shrunk = [&](Tensor x) { return match(node, x, !sums_rows); };
    Match found = shrunk(a);
    Tensor result;
    if (sums_rows) {
      if (found) result = found.rows.sum({0});
    } else {
      Tensor b(out, out[node.value(1)]);
      DType dtype = node.type().dtype;
      Tensor flipped = a.transpose(0, 1);
      if (found) {
        result = found.permutation->expand(matmul(found.rows, b, {}, dtype));
      } else if (found = shrunk(flipped); found) {
        result = matmul(found.rows.transpose(0, 1), found.permutation->shrink(b), {}, dtype);
      } else if (found = shrunk(b); found) {
        result = matmul(found.permutation->shrink(flipped).transpose(0, 1), found.rows, {}, dtype);
      }
    }
    if (!result) return false;
    Value* value = result.value();
    if (found.tangent != nullptr) {
      Value* whole = out.copy(node, out.operands_of(node))[0];
      value = out.single({.op = Op::either, .operands = {found.tangent, value, whole}},
                         {.dtype = result.dtype(), .device = a.device(), .sizes = result.sizes()},
                         whole);
    }
    replace_keeping_layout(out, node, value,
                           sums_rows ? std::vector<Node*>() : users_[&node.results[0]]);
    return true;
  }

private:
  /// The rows that count of a `Sparse` gradient, with its `tangent`.
  struct Match {
    Tensor rows;
    const RowPermutation* permutation = nullptr;
    Value* tangent = nullptr;
    explicit operator bool() const { return permutation != nullptr; }
  };

  Match match(const Node& node, Tensor x, bool may_sort) {
    Sparse sparse = analysis_.of(x);
    Tensor counts = sparse ? rows_of(sparse.support) : Tensor();
    if (!counts || (!may_sort && !permutations_.contains(counts.value()))) return {};
    auto [entry, is_new] = permutations_.try_emplace(counts.value());
    if (is_new)
      entry->second = sort_rows(counts, sparse.statistic ? rows_of(sparse.statistic) : Tensor(),
                                count_++, {.marks = {.backward = true}, .origin = node.origin});
    return {entry->second.shrink(sparse.value), &entry->second, sparse.tangent};
  }

  PerValue<std::vector<Node*>> users_;
  NodeSet forward_;
  int64_t& count_; ///< Of all permutations in the graph.
  RowAnalysis analysis_;
  std::unordered_map<const Value*, RowPermutation> permutations_;
};

} // namespace

Graph skip_ignored_rows(const Graph& graph) {
  std::vector<LossHead> heads;
  std::vector<RowMask> masks;
  for (LossHead& head : find_loss_heads(graph, is_large_matmul)) {
    if (auto mask = find_row_mask(head)) {
      heads.push_back(std::move(head));
      masks.push_back(*mask);
    }
  }
  int64_t permutations = 0;
  std::unordered_map<size_t, MaskedHead> masked;
  HeadRewriter in_heads(
      graph, heads, [&](Rewriter& out, size_t number, size_t sweep, std::span<Tensor> joined) {
        masked.try_emplace(number, out, heads[number], masks[number], permutations)
            .first->second.run(sweep, joined);
      });
  SparseGradients elsewhere(graph, permutations);
  return advance_posts(rewrite(graph, [&](Rewriter& out, const Node& node) {
    return in_heads.visit(out, node) || elsewhere.visit(out, node);
  }));
}

} // namespace hotpass
