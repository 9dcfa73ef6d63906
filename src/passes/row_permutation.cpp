#include "passes/row_permutation.h"

#include "ops/indexing.h"
#include "passes/hoisting.h"
#include "passes/liveness.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// With fewer ignored rows than one in this many, a GPU gains less than waiting for them costs.
constexpr int64_t kLeastShareOnGpu = 4;

} // namespace

Tensor pick_rows(Tensor x, Tensor rows) {
  Shape sizes = x.sizes();
  sizes[0] = rows.size(0);
  Shape map = coordinates(sizes);
  map[0] = Expr::variable(x.rank(), x.size(0));
  Value* index = rows.along(0, x.rank()).broadcast(sizes).value();
  return x.with(x.builder().gather(x.value(), sizes, map, {index}, {x.size(0)}));
}

Tensor RowPermutation::shrink(Tensor x) const { return pick_rows(x, order); }

Tensor RowPermutation::expand(Tensor x) const {
  Tensor kept = minimum(place, place.number(order.size(0) - 1)); // One row of NaN is like another.
  return where(counts.unsqueeze(1), pick_rows(x, where(counts, kept, 0)), 0);
}

RowPermutation sort_rows(Tensor counts, Tensor statistic, int64_t number, const Node& model) {
  Builder& out = counts.builder();
  Expr rows = counts.size(0);
  Expr handle = Expr::symbol(str("handle", number), -kUnbounded, 0);
  // With a hint of 0, memory is planned for the worst case, in which no row is ignored.
  Expr ignored = Expr::symbol(str("ignored", number), 0, 0);

  out.continue_from({.origin = model.origin});
  Tensor total = logical_not(counts).to(DType::i64).sum({0});
  if (counts.device().is_cuda())
    total = where(total * kLeastShareOnGpu >= total.formula(rows), total, 0);
  Node post{.name = std::string(kPost), .marks = {.effect = true}};
  post.arguments = {post.refer(total.stored().value())};
  out.single(std::move(post), {.kind = Type::integer, .offset = handle});

  out.continue_from(model);
  out.single({.name = std::string(kCollect),
              .arguments = {handle, Expr(number)},
              .marks = {.effect = true}},
             {.kind = Type::integer, .offset = ignored});
  // Few distinct sizes suit both the allocator and the library's choice of kernels.
  Expr kept = min(round_up(max(rows - ignored + 1, 1), counts.device().is_cuda() ? 128 : 8), rows);
  // NOLINTNEXTLINE(misc-redundant-expression): NaN for an infinity as well as for a NaN.
  Tensor is_broken = logical_not(counts) & (statistic ? is_nan(statistic - statistic) : counts);
  Tensor counted = counts.to(DType::i64).scan(Math::add, 0);
  Tensor broken = is_broken.to(DType::i64).scan(Math::add, 0);
  auto all = [&](Tensor so_far) { return so_far.slice(0, rows - 1, 1); };
  Tensor others = counted.position(0) - counted - broken;
  Tensor place =
      where(counts, counted - 1, all(counted) + where(is_broken, broken - 1, all(broken) + others));
  return {counts | is_broken, place, inverse_permutation(place).slice(0, 0, kept)};
}

Graph advance_posts(const Graph& graph) {
  Hoisting hoisting(graph);
  std::vector<const Node*> posts;
  for (const auto& node : graph.nodes()) {
    if (node->name == kPost) posts.push_back(node.get());
  }
  NodeSet posted;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    for (const Node* post : is_external(node.op) ? posts : std::vector<const Node*>()) {
      if (posted.contains(post) || !hoisting.can_precede(post->operands[0], node)) continue;
      hoist(out, &post->results[0]);
      posted.insert(post);
    }
    return posted.contains(&node);
  });
}

} // namespace hotpass
