#include "ops/written_attention.h"

#include <set>

#include "ops/matmul.h"

namespace hotpass {

struct WrittenAttention::Match {
  const Node* scores = nullptr; ///< The product of queries and keys.
  const Node* softmax = nullptr;
  const Node* dropout = nullptr;
  const Node* output = nullptr;
  std::vector<const Node*> steps; ///< Scalings and masks, from the softmax back to the scores.

  const Value* gradient = nullptr; ///< Of the output.
  const Node* d_q = nullptr;
  const Node* d_k = nullptr;
  const Node* d_v = nullptr;

  // In the new graph.
  Node* forward = nullptr;
  Tensor is_empty;     ///< For each query, whether it sees no key. Null if none can.
  Tensor empty_weight; ///< What the softmax then gives each key.
  Tensor is_spoilt;    ///< For each query, whether it sees a key that the kernel was spared.
};

namespace {

using Match = WrittenAttention::Match;
using Users = PerValue<std::vector<Node*>>;

constexpr int64_t kLeastKeys = 32;
/// Beside any sane score, one this low has a weight of exactly zero.
constexpr double kHiddenScore = -1e4;

bool is(const Node& node, std::string_view name) {
  return node.origin->refusal.empty() && node.name.starts_with("aten.") &&
         node.name.substr(5, node.name.rfind('.') - 5) == name;
}

bool scales(const Node& node) {
  return (is(node, "mul") || is(node, "div")) && node.arguments.size() == 2;
}

/// The argument through which the scores pass a step. An added mask may come on either side.
size_t passage(const Node& step) {
  if (is(step, "where")) return step.value(1) && step.value(1)->type.rank() > 0 ? 1 : 2;
  const Value* first = step.value(0);
  return first != nullptr && first->type.sizes == step.type().sizes ? 0 : 1;
}

class Matcher {
public:
  Matcher(const Users& users, const Node& output) : users_(users) { match_.output = &output; }

  std::optional<Match> run() {
    if (!match_forward() || !match_backward()) return std::nullopt;
    for (const Node* node : inside_) {
      for (const Value& result : node->results) {
        if (!stays_inside(&result)) return std::nullopt;
      }
    }
    return match_;
  }

private:
  /// Whether it keeps each element, in row-major order.
  bool is_passive(const Node& node) const {
    if (is(node, "_to_copy")) {
      const Type& type = node.type();
      return type.kind == Type::tensor && type.device == node.value(0)->type.device &&
             (type.dtype == match_.output->type().dtype || size_of(type.dtype) >= 4) &&
             is_float(type.dtype);
    }
    if (is(node, "permute")) {
      Shape moved = node.arguments[1].shape();
      const Shape& sizes = node.value(0)->type.sizes;
      std::erase_if(moved, [&](Expr k) {
        return k.hint() >= 0 && k.hint() < std::ssize(sizes) && sizes[k.hint()] == 1;
      });
      return std::ranges::is_sorted(moved, {}, &Expr::hint) &&
             (moved.empty() || moved[0].hint() >= 0);
    }
    bool reshapes = is(node, "squeeze") || is(node, "unsqueeze") ||
                    node.name == "aten.view.default" || is(node, "_unsafe_view") ||
                    is(node, "expand") || is(node, "clone") || is(node, "detach") ||
                    is(node, "alias");
    return reshapes && node.type().numel() == node.value(0)->type.numel();
  }

  const Node& source_of(const Value* value) {
    for (; is_passive(*value->node); value = value->node->value(0)) inside_.insert(value->node);
    return *value->node;
  }

  /// The one node that reads `node`'s result, past those that are passive.
  const Node* next_after(const Node* node) {
    do {
      inside_.insert(node);
      const auto& users = users_[&node->results[0]];
      if (users.size() != 1) return node;
      node = users[0];
    } while (is_passive(*node));
    return node;
  }

  bool match_forward() {
    const Node* node = &source_of(match_.output->value(0));
    if (is(*node, "native_dropout")) {
      inside_.insert(match_.dropout = node);
      node = &source_of(node->value(0));
    }
    if (!is(*node, "_softmax")) return false;
    inside_.insert(match_.softmax = node);
    const Shape& sizes = node->type().sizes;
    int64_t axis = node->arguments[1].integer();
    if (sizes.size() < 3 || sizes.size() > 4 || (axis != -1 && axis + 1 != std::ssize(sizes)))
      return false;
    for (node = &source_of(node->value(0)); !is(*node, "bmm");) {
      bool masks = is(*node, "masked_fill") || node->name == "aten.where.self" ||
                   (is(*node, "add") && node->arguments.back() == Argument(1));
      if (!scales(*node) && !(masks && node->type().sizes == sizes)) return false;
      const Value* scores = node->value(passage(*node));
      if (scores == nullptr || scores->type.sizes != node->type().sizes) return false;
      inside_.insert(node);
      match_.steps.push_back(node);
      node = &source_of(scores);
    }
    inside_.insert(match_.scores = node);
    const Shape& flat = node->type().sizes;
    return flat == match_.output->value(0)->type.sizes && flat[1] == sizes.end()[-2] &&
           flat[2] == sizes.back();
  }

  /// The product in backward that has the transpose of `value` as its operand `k`.
  const Node* product_with_transpose(const Value* value, size_t k) const {
    for (Node* user : users_[value]) {
      if (!is(*user, "transpose") || user->arguments[1] != Argument(1) ||
          user->arguments[2] != Argument(2))
        continue;
      for (const Node* product : users_[user->result()]) {
        if (is(*product, "bmm") && product->marks.backward && product->value(k) == user->result())
          return product;
      }
    }
    return nullptr;
  }

  bool match_backward() {
    if ((match_.d_v = product_with_transpose(match_.output->value(0), 0)) != nullptr) {
      inside_.insert(match_.d_v->value(0)->node);
      match_.gradient = match_.d_v->value(1);
    }
    const Node* node = product_with_transpose(match_.output->value(1), 1);
    if (node == nullptr) return true;
    if (match_.gradient != nullptr && match_.gradient != node->value(0)) return false;
    match_.gradient = node->value(0);

    node = next_after(node);
    if (match_.dropout != nullptr) {
      if (!is(*node, "native_dropout_backward") || &source_of(node->value(1)) != match_.dropout)
        return false;
      node = next_after(node);
    }
    if (!is(*node, "_softmax_backward_data") || &source_of(node->value(1)) != match_.softmax)
      return false;
    // A hook or a derivative of the user's would show as a difference from forward's steps.
    for (const Node* step : match_.steps) {
      if (is(*step, "add")) continue;
      node = next_after(node);
      if (!mirrors(*node, *step)) return false;
    }
    next_after(node);
    match_.d_q = product_with_transpose(match_.scores->value(1), 1);
    match_.d_k = product_with_transpose(match_.scores->value(0), 0);
    return (match_.d_q == nullptr || &source_of(match_.d_q->value(0)) == node) &&
           (match_.d_k == nullptr || &source_of(match_.d_k->value(1)) == node);
  }

  static bool mirrors(const Node& backward, const Node& step) {
    size_t k = is(step, "where") ? 0 : scales(step) ? 1 - passage(step) : 1;
    size_t j = is(step, "where") ? 0 : 1;
    if (backward.name.substr(0, backward.name.rfind('.')) !=
        step.name.substr(0, step.name.rfind('.')))
      return false;
    return step.value(k) != nullptr ? backward.value(j) == step.value(k)
                                    : backward.arguments[j] == step.arguments[k];
  }

  bool stays_inside(const Value* value) const {
    return std::ranges::all_of(users_[value], [&](Node* user) {
      bool is_exit =
          user == match_.output || user == match_.d_q || user == match_.d_k || user == match_.d_v;
      return is_exit || inside_.contains(user) ||
             (is(*user, "detach") && stays_inside(user->result()));
    });
  }

  const Users& users_;
  Match match_;
  std::set<const Node*> inside_;
};

/// A tensor's one value, if it is a constant or a cast of one.
std::optional<double> number_of(Tensor x) {
  auto known = constant_of(x.value());
  return known ? std::optional(std::get<double>(convert(*known, DType::f64))) : std::nullopt;
}

/// What the steps before the softmax amount to.
struct Scores {
  double scale = 1;
  Tensor is_seen;
  double hidden = 0;       ///< The score of the keys that are not.
  bool is_swamped = false; ///< Whether those are finite, and were added and not filled in.
  bool is_filled = false;  ///< Whether any were filled in, which hides a NaN too.

  void hide(Tensor seen, double score, bool is_added) {
    if (!(score <= kHiddenScore)) refuse("it does not mask");
    if (is_seen && (score != -INFINITY || hidden != -INFINITY)) refuse("it has unlike masks");
    is_seen = is_seen ? is_seen & seen : seen;
    hidden = score;
    is_swamped |= is_added && score != -INFINITY;
    is_filled |= !is_added;
  }

  void add(const Call& c) {
    size_t k = passage(c.node);
    auto number = [&](size_t position) {
      auto known = number_of(c.as(position, c.compute()));
      if (!known) refuse("a factor or a filling is not a constant");
      return *known;
    };
    if (scales(c.node)) {
      if (is(c.node, "div") && k != 0) refuse("it divides by the scores");
      double factor = is(c.node, "div") ? 1 / number(1) : number(1 - k);
      scale *= factor;
      if (is_seen && !((hidden *= factor) <= kHiddenScore)) refuse("it scales the mask away");
    } else if (is(c.node, "masked_fill")) {
      hide(logical_not(c.tensor(1)), number(2), false);
    } else if (is(c.node, "where")) {
      hide(k == 1 ? c.tensor(0) : logical_not(c.tensor(0)), number(3 - k), false);
    } else {
      add_mask(c.tensor(1 - k));
    }
  }

  void add_mask(Tensor mask) {
    if (number_of(mask) == 0) return;
    Window window = window_of(mask.value());
    const Node& choice = *window.source->node;
    if (window.valid != 1 || choice.op != Op::pointwise || choice.math != Math::where)
      refuse("it adds a bias");
    Tensor condition = mask.with(choice.operands[0]).view(mask.sizes(), window.map);
    auto yes = number_of(mask.with(choice.operands[1]));
    auto no = number_of(mask.with(choice.operands[2]));
    if (!yes || !no || (*yes != 0 && *no != 0)) refuse("it adds a bias");
    hide(*yes == 0 ? condition : logical_not(condition), *yes + *no, true);
  }
};

/// Whether each query is known to see the key at its own position, or the first.
bool is_never_empty(Tensor is_seen, const Shape& scores) {
  auto formula = formula_of(is_seen.broadcast(scores).value());
  Expr query = coordinates(scores)[2];
  return formula && (Substitution(3, 0)(*formula) == 1 ||
                     (scores[2] == scores[3] && Substitution(3, query)(*formula) == 1));
}

bool is_causal(Tensor is_seen, const Shape& scores) {
  Shape at = coordinates(scores);
  auto formula = formula_of(is_seen.broadcast(scores).value());
  return formula == nonneg(at[2] - at[3]) || formula == 1 - less(at[2], at[3]);
}

void check_kernels_take(const Decomposer& out, Tensor q, Tensor k, Tensor v, double dropout) {
  DType dtype = q.dtype();
  if (k.dtype() != dtype || v.dtype() != dtype || k.sizes() != v.sizes() || !is_float(dtype) ||
      !q.size(1).constant() || !q.size(3).constant() || k.size(2).hint() < kLeastKeys ||
      !proves_nonneg(q.numel() * k.numel() - 1) || dropout >= 1)
    refuse("no kernel has these sizes");
  bool is_taken = !q.device().is_cuda() ? dropout == 0
                                        : dtype != DType::f64 && proves_multiple(q.size(3), 8) &&
                                              (dtype != DType::bf16 ||
                                               out.options.target(q.device()).capability >= 80);
  if (!is_taken) refuse("no kernel takes it on this device");
}

/// [batch * heads, rows, columns] with its batch and heads apart.
Tensor with_heads(Tensor x, const Match& match) {
  const Shape& scores = match.softmax->type().sizes;
  return x.reshape({scores[0], scores.size() == 4 ? scores[1] : 1, x.size(1), x.size(2)});
}

Tensor forward(Decomposer& out, Match& match) {
  auto operand = [&](const Node* node, size_t k) { return Tensor(out, out[node->value(k)]); };
  Tensor q = with_heads(operand(match.scores, 0), match);
  Tensor k = with_heads(operand(match.scores, 1).transpose(1, 2), match);
  Tensor v = with_heads(operand(match.output, 1), match);
  double dropout = 0;
  if (match.dropout != nullptr) {
    Call call(out, *match.dropout);
    if (!call.has(2) || call.flag(2)) dropout = call.number(1);
  }
  check_kernels_take(out, q, k, v, dropout);

  Scores scores;
  for (auto step = match.steps.rbegin(); step != match.steps.rend(); ++step)
    scores.add(Call(out, **step));
  if (!(scores.scale > 0) || std::isinf(scores.scale)) refuse("its scale is odd");
  Tensor mask = scores.is_seen;
  if (mask) {
    Shape sizes = mask.sizes();
    sizes.insert(sizes.begin(), match.softmax->type().sizes.size() - sizes.size(), 1);
    if (sizes.size() == 3) sizes.insert(sizes.begin() + 1, 1);
    mask = mask.reshape(sizes);
  }
  Shape all{q.size(0), q.size(1), q.size(2), k.size(2)};
  if (scores.is_filled && !is_causal(mask, all)) {
    // A kernel may add any other mask to the scores, and a NaN would get through that.
    Tensor is_broken = logical_not(abs(k.widen()) < INFINITY).reduce(Math::max, {3});
    match.is_spoilt = (mask & is_broken.transpose(2, 3)).reduce(Math::max, {3});
    k = where(is_broken, 0, k);
  }
  if (mask && !is_never_empty(mask, all)) {
    if (scores.is_swamped) refuse("a query that sees nothing would still send a gradient back");
    match.is_empty = logical_not(mask.reduce(Math::max, {3}));
    k = where(mask.reduce(Math::max, {2}).transpose(2, 3), k, 0); // Padding may hold anything.
    Tensor wide = q.widen();
    match.empty_weight = scores.hidden == -INFINITY ? wide.number(NAN) : 1 / wide.number(k.size(2));
  }

  match.forward = &attention(out, {q, k, v, mask, dropout, false, scores.scale});
  Tensor result(out, match.forward->result());
  if (match.is_spoilt) result = where(match.is_spoilt, NAN, result);
  if (!match.is_empty) return result;
  return where(match.is_empty, (v.widen().sum({2}) * match.empty_weight).to(v.dtype()), result);
}

Tensor backward(Decomposer& out, const Match& match, const Node& node) {
  Tensor gradient = with_heads({out, out[match.gradient]}, match);
  if (match.is_spoilt) gradient = where(match.is_spoilt, NAN, gradient);
  Node& added = attention_backward(out, *match.forward,
                                   match.is_empty ? where(match.is_empty, 0, gradient) : gradient);
  if (&node == match.d_q) return {out, &added.results[0]};
  if (&node == match.d_k) return Tensor(out, &added.results[1]).transpose(2, 3);
  Tensor d_v(out, &added.results[2]);
  if (!match.is_empty) return d_v;
  return d_v.widen() + where(match.is_empty, gradient.widen() * match.empty_weight, 0).sum({2});
}

} // namespace

WrittenAttention::WrittenAttention(const Graph& graph) {
  Users users = users_of(graph);
  for (const auto& node : graph.nodes()) {
    if (!is(*node, "bmm") || node->marks.backward) continue;
    std::optional<Match> found;
    try {
      found = Matcher(users, *node).run();
    } catch (const Error&) {
      continue; // Its arguments are not those of torch's operators.
    }
    if (!found) continue;
    Match* match = matches_.emplace_back(std::make_unique<Match>(std::move(*found))).get();
    for (const Node* product : {match->output, match->d_q, match->d_k, match->d_v})
      products_[product] = match;
  }
}

WrittenAttention::~WrittenAttention() = default;

bool WrittenAttention::replace(Decomposer& out, const Node& node) {
  auto found = products_.find(&node);
  if (found == products_.end()) return false;
  Match& match = *found->second;
  Tensor result;
  if (&node == match.output) {
    try {
      result = forward(out, match);
    } catch (const Error&) {
      match.forward = nullptr;
    }
  } else if (match.forward != nullptr) {
    result = backward(out, match, node);
  }
  if (result) out.replace(node, {result.to(node.type().dtype).reshape(node.type().sizes).value()});
  return static_cast<bool>(result);
}

} // namespace hotpass
