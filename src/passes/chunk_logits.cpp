// A wide matmul whose rows are only ever reduced, as logits are to a loss, is computed in chunks of
// rows and never held whole. Backward computes each chunk again. With two chunks:
//
//     logits = matmul(x, w)                 for c in 0, 1:
//     lse = logsumexp(logits)                 lse[c] = logsumexp(matmul(x[c], w))
//     # backward                       =>   for c in 0, 1:  # backward
//     d = f(logits, lse)                      d = f(matmul(x[c], w), lse[c])
//     dx = matmul(d, w.T)                     dx[c] = matmul(d, w.T)
//     dw = matmul(x.T, d)                     dw += matmul(x[c].T, d)

#include "ops/matmul.h"
#include "passes/hoisting.h"
#include "passes/liveness.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastBytes = 16 << 20;
/// Each chunk reads and writes the weight's whole gradient, which must stay small beside the chunk.
/// So both the rows and the columns must be this many times the inner size,
constexpr int64_t kLeastAspect = 4;
/// and so must the rows of one chunk be this many.
constexpr int64_t kRowsPerInner = 2;
constexpr int64_t kMostChunks = 8;
constexpr size_t kLargestHead = 200;

using Nodes = std::vector<const Node*>;

Expr width_of(const Value* value) { return value->type.sizes.back(); }
Shape leading(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

/// Whether a map takes each row of a domain of `rank` axes from one row of its source.
bool keeps_rows(const Shape& map, int rank) {
  if (rank < 2 || map.size() < 2) return false;
  for (int axis = 0; axis < rank - 1; ++axis) {
    if (uses_variable(map.back(), axis)) return false;
  }
  return std::ranges::none_of(leading(map), [&](Expr e) { return uses_variable(e, rank - 1); });
}

/// A matrix as a window, with its axes swapped if `transposed`.
Window matrix_window(Value* value, bool transposed) {
  Window window = window_of(value);
  if (!transposed) return window;
  Shape at = coordinates(pick(value->type.sizes, {1, 0}));
  Substitution swap(Shape{at[1], at[0]});
  for (Expr& e : window.map) e = swap(e);
  return {window.source, window.map, swap(window.valid)};
}

/// A matmul, the `members` that are computed from it row by row, and the nodes whose results the
/// rest of the graph reads.
struct LossHead {
  const Node* logits;
  NodeSet members;
  Nodes statistics; ///< In forward: one number for each row, such as its maximum.
  Nodes gradients;  ///< In backward: the matmuls and column sums that read the members.
  int64_t chunks;

  bool has(const Value* value) const { return members.contains(value->node); }

  /// Which operand of the matmul `user` is a member, and whether it is transposed.
  std::optional<std::pair<size_t, bool>> operand_of(const Node& user) const {
    for (auto [k, transposed] : {std::pair<size_t, bool>{0, false}, {0, true}, {1, false}}) {
      Window window = matrix_window(user.value(k), transposed);
      if (has(window.source) && keeps_rows(window.map, 2) &&
          !has(window_of(user.value(1 - k)).source))
        return std::pair{k, transposed};
    }
    return std::nullopt;
  }

  /// The number of rows that one of `gradients` reads.
  Expr rows_of(const Node& user) const {
    if (user.op == Op::reduce) return user.operands[0]->type.sizes[0];
    auto [k, transposed] = operand_of(user).value_or(std::pair<size_t, bool>());
    return user.value(k)->type.sizes[transposed ? 1 : 0];
  }
};

class HeadFinder {
public:
  explicit HeadFinder(const Graph& graph)
      : hoisting_(graph), forward_(forward_nodes(graph)), users_(users_of(graph)) {}

  const std::vector<Node*>& users(const Node& node) const { return users_[&node.results[0]]; }

  std::optional<LossHead> find(const Node& logits) const {
    if (logits.op != Op::matmul || logits.type().rank() != 2 || !forward_.contains(&logits))
      return std::nullopt;
    int64_t rows = logits.type().sizes[0].hint();
    int64_t inner = std::max<int64_t>(width_of(logits.value(0)).hint(), 1);
    if (logits.type().bytes_hint() < kLeastBytes ||
        std::min(rows, logits.type().sizes[1].hint()) < kLeastAspect * inner)
      return std::nullopt;
    LossHead head{.logits = &logits,
                  .members = {&logits},
                  .chunks = std::min(rows / (kRowsPerInner * inner), kMostChunks)};
    return grow(head) && can_compute_together(head) ? std::optional(std::move(head)) : std::nullopt;
  }

private:
  static bool is_row_by_row(const Node& node, const LossHead& head) {
    int rank = node.results.empty() ? 0 : node.type().rank();
    switch (node.op) {
    case Op::pointwise: return true;
    case Op::reduce: return node.arguments[0].shape() == Shape{rank - 1};
    case Op::view: return keeps_rows(node.arguments[0].shape(), rank);
    case Op::gather: {
      Shape map = node.arguments[0].shape();
      if (node.operands.size() != 2 || head.has(node.operands[1]) || !keeps_rows(map, rank))
        return false;
      bool picks_rows =
          std::ranges::any_of(leading(map), [&](Expr e) { return uses_variable(e, rank); });
      Window index = window_of(node.operands[1]);
      return !picks_rows || (index.valid == 1 && std::ranges::none_of(index.map, [&](Expr e) {
                               return uses_variable(e, rank - 1);
                             }));
    }
    default: return false;
    }
  }

  bool is_gradient(const Node& node, const LossHead& head) const {
    if (forward_.contains(&node) || node.results.empty() || node.type().rank() != 2) return false;
    if (node.op == Op::matmul) return node.value(2) == nullptr && head.operand_of(node);
    return node.op == Op::reduce && node.math == Math::add && node.arguments[0].shape() == Shape{0};
  }

  /// Collects the members. False if something needs all rows of a wide one at once.
  bool grow(LossHead& head) const {
    std::map<size_t, const Node*> waiting;
    auto reach = [&](const Node& node) {
      for (const Node* user : users(node)) waiting.emplace(hoisting_.position(*user), user);
    };
    for (reach(*head.logits); !waiting.empty(); waiting.erase(waiting.begin())) {
      const Node& node = *waiting.begin()->second;
      auto is_wide = [&](Value* v) { return head.has(v) && is_wide_member(*v->node, head); };
      bool reads_wide = std::ranges::any_of(node.operands, is_wide);
      // Backward reads forward's statistics as they were saved.
      if (!reads_wide && !forward_.contains(&node)) continue;
      if (is_row_by_row(node, head)) {
        head.members.insert(&node);
        reach(node);
        if (!reads_wide || width_of(&node.results[0]) != 1) continue;
        if (forward_.contains(&node)) head.statistics.push_back(&node);
      } else if (is_gradient(node, head)) {
        head.gradients.push_back(&node);
      } else if (node.op == Op::view && reads_wide) { // A transpose, if only matmuls read it.
        for (const Node* user : users(node)) {
          if (user->op != Op::matmul || !is_gradient(*user, head)) return false;
        }
        reach(node);
        for (const Node* user : users(node)) head.gradients.push_back(user);
      } else if (reads_wide) {
        return false;
      }
      if (head.members.size() > kLargestHead) return false;
    }
    std::ranges::sort(head.gradients, {}, [&](const Node* n) { return hoisting_.position(*n); });
    return !head.statistics.empty();
  }

  /// Whether computing it needs whole rows of the logits, and not just their statistics.
  bool is_wide_member(const Node& node, const LossHead& head) const {
    if (&node == head.logits) return true;
    if (width_of(&node.results[0]) == 1 && forward_.contains(&node)) return false;
    return node.op != Op::view || is_wide_member(*node.operands[0]->node, head);
  }

  /// Whether each direction's results have the same rows, and can be computed at one place.
  bool can_compute_together(const LossHead& head) const {
    const Node& first = *head.statistics[0];
    for (const Node* node : head.statistics) {
      if (node->type().sizes != first.type().sizes) return false;
    }
    for (const Node* node : head.gradients) {
      if (head.rows_of(*node) != head.rows_of(*head.gradients[0])) return false;
      for (const Value* operand : node->operands) {
        if (!hoisting_.can_precede(operand, *head.gradients[0])) return false;
      }
    }
    return std::ranges::all_of(head.statistics, [&](const Node* node) {
      return hoisting_.can_precede(&node->results[0], first);
    });
  }

  Hoisting hoisting_;
  NodeSet forward_;
  PerValue<std::vector<Node*>> users_;
};

/// A selection of a value's rows. `map` gives the leading coordinates of row i0 of the selection.
/// If those depend on data, its variable 2 + k stands for `indices[k]`, as in a gather.
struct Rows {
  Shape map;
  std::vector<Value*> indices;
  Shape extents;
  bool operator==(const Rows&) const = default;
};

/// Computes one chunk of rows of the head's values, each as a matrix.
class Chunk {
public:
  Chunk(Rewriter& out, const LossHead& head, const Node& at, Expr rows, int64_t number)
      : out_(out), head_(head), at_(at), start_(number * rows / head.chunks),
        length_(max((number + 1) * rows / head.chunks - start_, 0)) {}

  /// This chunk's rows of a value that has the same rows as the logits.
  Tensor of(const Value* value) { return take(value, mine(value->type.sizes)); }
  Tensor of(Value* matrix, bool transposed) {
    Shape sizes = transposed ? pick(matrix->type.sizes, {1, 0}) : matrix->type.sizes;
    return through(matrix_window(matrix, transposed), sizes, mine(sizes));
  }

  Tensor whole(const Value* old) {
    Tensor tensor(out_, hoist(out_, old));
    continue_from(at_);
    return tensor;
  }

private:
  /// The chunk is a checkpointed region, so that the partition saves only its statistics.
  void continue_from(const Node& node) {
    out_.continue_from(
        {.marks = {.backward = at_.marks.backward, .recompute = true}, .origin = node.origin});
  }

  static Expr inside(Expr e, Expr extent) { return min(max(e, 0), extent - 1); }

  /// Whether each chunk computes its own rows of `value`, and does not read them from the whole.
  /// That holds for any large pointwise value, which would else be stored for the chunks to share.
  bool is_cut(const Value* value) const {
    return head_.has(value) ||
           (value->node->op == Op::pointwise &&
            value->type.numel().hint() >= head_.logits->type().numel().hint() / 2);
  }

  Rows mine(const Shape& sizes) const {
    Shape outer = leading(sizes);
    Expr row = start_ + Expr::variable(0, length_);
    return {unflatten(row, outer, row_major(static_cast<int>(outer.size())))};
  }

  Tensor read(Tensor x, const Rows& rows) const {
    Shape sizes{length_, x.size(-1)};
    Shape map = rows.map;
    map.push_back(coordinates(sizes)[1]);
    std::vector<Value*> indices;
    for (Value* index : rows.indices) indices.push_back(x.with(index).broadcast(sizes).value());
    return x.with(out_.gather(x.value(), sizes, map, indices, rows.extents));
  }

  Tensor take(const Value* value, const Rows& rows) {
    bool is_saved = at_.marks.backward && !value->node->marks.backward && width_of(value) == 1;
    if (!is_cut(value) || is_saved) return read(whole(value), rows);
    for (auto [it, end] = known_.equal_range(value); it != end; ++it) {
      if (it->second.first == rows) return it->second.second;
    }
    return known_.emplace(value, std::pair{rows, compute(*value->node, rows)})->second.second;
  }

  Tensor compute(const Node& node, const Rows& rows) {
    const Type& type = node.type();
    if (node.op == Op::matmul) {
      Tensor bias = node.value(2) != nullptr ? whole(node.value(2)) : Tensor();
      Tensor input = take(node.value(0), rows);
      return matmul(input, whole(node.value(1)), bias, type.dtype);
    }
    if (node.op == Op::view)
      return through({node.operands[0], node.arguments[0].shape(), node.arguments[1].as<Expr>()},
                     type.sizes, rows);
    if (node.op == Op::gather) return gather(node, rows);
    std::vector<Value*> operands;
    for (const Value* operand : node.operands) operands.push_back(take(operand, rows).value());
    continue_from(node);
    return {out_, node.op == Op::reduce ? out_.reduce(node.math, operands[0], {1})
                                        : out_.pointwise(node.math, operands, type.dtype)};
  }

  /// Sends `rows` through the map of a view or a gather. Gives the rows of its source, and the
  /// source's column as an expression of the chunk's.
  std::pair<Rows, Expr> follow(const Shape& map, Expr width, Rows rows, Expr in_rows = 0,
                               Expr in_columns = 0) const {
    Shape values = rows.map;
    values.insert(values.end(), {coordinates({length_, width})[1], in_columns});
    Expr column = Substitution(values)(map.back());
    values.back() = in_rows;
    Substitution substitute(values);
    rows.map = leading(map);
    for (Expr& e : rows.map) e = substitute(e);
    return {rows, column};
  }

  Tensor through(const Window& window, const Shape& sizes, const Rows& rows) {
    if (!is_cut(window.source) || !keeps_rows(window.map, static_cast<int>(sizes.size())))
      return read(whole(window.source).view(sizes, window.map, window.valid), rows);
    auto [inner, column] = follow(window.map, sizes.back(), rows);
    Shape own{length_, sizes.back()};
    Expr row = coordinates(own)[0];
    if (window.valid == 1) return take(window.source, inner).view(own, {row, column});
    const Shape& limits = window.source->type.sizes;
    for (size_t k = 0; k < inner.map.size(); ++k) inner.map[k] = inside(inner.map[k], limits[k]);
    Tensor x = take(window.source, inner).view(own, {row, column}, within(column, limits.back()));
    Value* valid = out_.index(window.valid, DType::boolean, sizes, x.device());
    return where(read(x.with(valid), rows), x, 0);
  }

  Tensor gather(const Node& node, const Rows& rows) {
    Expr extent = node.arguments[1].shape()[0];
    Tensor index = take(node.operands[1], rows);
    auto [inner, column] = follow(node.arguments[0].shape(), index.size(1), rows,
                                  Expr::variable(2 + static_cast<int>(rows.indices.size()), extent),
                                  Expr::variable(2, extent));
    auto is_used = [&](Expr e) {
      return uses_variable(e, 2 + static_cast<int>(rows.indices.size()));
    };
    if (std::ranges::any_of(inner.map, is_used)) {
      inner.indices.push_back(index.slice(1, 0, 1).value());
      inner.extents.push_back(extent);
    }
    Tensor source = take(node.operands[0], inner);
    Shape map{coordinates(index.sizes())[0], column};
    if (!uses_variable(column, 2)) return source.view(index.sizes(), map);
    continue_from(node);
    return source.with(out_.gather(source.value(), index.sizes(), map, {index.value()}, {extent}));
  }

  Rewriter& out_;
  const LossHead& head_;
  const Node& at_;
  Expr start_, length_;
  std::unordered_multimap<const Value*, std::pair<Rows, Tensor>> known_;
};

using Replacements = std::unordered_map<const Node*, Tensor>;

/// Each chunk's statistics are stored at once. Left to fusion, they would be computed in the
/// concatenation, and all chunks of the logits would be alive until then.
void compute_statistics(Rewriter& out, const LossHead& head, Replacements& results) {
  const Node& first = *head.statistics[0];
  std::unordered_map<const Node*, std::vector<Tensor>> pieces;
  for (int64_t k = 0; k < head.chunks; ++k) {
    Chunk chunk(out, head, first, first.type().numel(), k);
    for (const Node* node : head.statistics) {
      Tensor piece = chunk.of(&node->results[0]);
      piece.value()->node->marks.recompute = false;
      pieces[node].push_back(piece.stored());
    }
  }
  out.continue_from(first);
  for (const Node* node : head.statistics)
    results[node] = concatenate(pieces[node], 0).stored().reshape(node->type().sizes);
}

void compute_gradients(Rewriter& out, const LossHead& head, Replacements& results) {
  const Node& first = *head.gradients[0];
  std::unordered_map<const Node*, std::vector<Tensor>> pieces;
  for (int64_t k = 0; k < head.chunks; ++k) {
    Chunk chunk(out, head, first, head.rows_of(first), k);
    for (const Node* node : head.gradients) {
      std::vector<Tensor>& done = pieces[node];
      if (std::ssize(done) > k) continue;
      if (node->op == Op::reduce) {
        Tensor sum = chunk.of(node->operands[0]).sum({0});
        done.push_back(k == 0 ? sum : done.back() + sum);
        continue;
      }
      auto [operand, transposed] = head.operand_of(*node).value_or(std::pair<size_t, bool>());
      DType dtype = node->type().dtype;
      if (operand == 0 && !transposed) {
        done.push_back(
            matmul(chunk.of(node->value(0), false), chunk.whole(node->value(1)), {}, dtype));
      } else {
        done.push_back(matmul(chunk.of(node->value(0), true).transpose(0, 1),
                              chunk.of(node->value(1), false), k == 0 ? Tensor() : done.back(),
                              widened(dtype)));
      }
    }
  }
  for (const Node* node : head.gradients) {
    bool has_rows = node->op == Op::matmul && head.operand_of(*node) == std::pair<size_t, bool>();
    results[node] =
        has_rows ? concatenate(pieces[node], 0) : pieces[node].back().to(node->type().dtype);
  }
}

} // namespace

Graph chunk_logits(const Graph& graph) {
  HeadFinder finder(graph);
  std::vector<LossHead> heads;
  Replacements results;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (auto head = finder.find(node)) heads.push_back(std::move(*head));
    for (const LossHead& head : heads) {
      if (&node == head.statistics[0]) compute_statistics(out, head, results);
      if (!head.gradients.empty() && &node == head.gradients[0])
        compute_gradients(out, head, results);
    }
    auto found = results.find(&node);
    if (found == results.end()) return false;
    replace_keeping_layout(out, node, found->second.value(),
                           node.op == Op::matmul ? finder.users(node) : std::vector<Node*>());
    return true;
  });
}

} // namespace hotpass
