#include "templates/attention/pattern.h"

#include <set>
#include <utility>

#include "templates/attention/score_function.h"

namespace hotpass {
namespace {

using Users = PerValue<std::vector<Node*>>;
using Calls = std::vector<const Node*>;

constexpr int kLongestScoreFunction = 64, kDeepestRepeatedMask = 4;

bool is(const Node& node, std::string_view name) {
  return node.origin->refusal.empty() && node.name.starts_with("aten.") &&
         node.name.substr(5, node.name.rfind('.') - 5) == name;
}

int axis_of(const Argument& axis, const Type& type) {
  return static_cast<int>(axis.integer() + (axis.integer() < 0 ? type.rank() : 0));
}

bool is_last_axis(const Argument& axis, const Node& node) {
  return axis_of(axis, node.type()) + 1 == node.type().rank();
}

/// Whether two masks are one, or are computed in the same way.
bool are_same(const Value* a, const Value* b, int depth = 0) {
  if (a == b) return true;
  const Node &first = *a->node, &second = *b->node;
  auto alike = [&](const Value* x, const Value* y) { return are_same(x, y, depth + 1); };
  return depth < kDeepestRepeatedMask && first.name.starts_with("aten.") && !first.marks.random &&
         first.results.size() == 1 && first.name == second.name &&
         first.arguments == second.arguments &&
         std::ranges::equal(first.operands, second.operands, alike);
}

/// The number that a `masked_fill` fills in, unless it broadcasts its operand.
std::optional<double> filling_of(const Node& node) {
  if (!is(node, "masked_fill") || node.value(0)->type.sizes != node.type().sizes)
    return std::nullopt;
  if (const auto* number = node.arguments[2].get<double>()) return *number;
  return node.arguments[2] == Argument(0) ? std::optional(0.0) : std::nullopt;
}

/// As where a layer returns its weights, and its caller leaves them unused.
bool adds_nothing(const Node& node) {
  return is(node, "add") && node.arguments.back() == Argument(1) &&
         std::ranges::any_of(node.operands, [](Value* v) { return v->node->op == Op::absent; });
}

class Matcher {
public:
  /// The weights are operand `side` of `output`.
  Matcher(const Users& users, const Node& output, size_t side) : users_(users), side_(side) {
    match_.output = &output;
    match_.values = output.value(1 - side);
  }

  std::optional<AttentionPattern> run() {
    if (!match_weights() || !match_scores() || !match_backward()) return std::nullopt;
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
    if (is(node, "permute") || is(node, "transpose")) return !permutation_of(node);
    bool reshapes = is(node, "squeeze") || is(node, "unsqueeze") ||
                    node.name == "aten.view.default" || is(node, "_unsafe_view") ||
                    is(node, "expand") || is(node, "clone") || is(node, "detach") ||
                    is(node, "alias");
    return reshapes && node.type().numel() == node.value(0)->type.numel();
  }

  /// The node behind the passive ones that give `value`. Those count as inside from now on.
  const Node& source_of(const Value* value) {
    for (; is_passive(*value->node); value = value->node->value(0)) inside_.insert(value->node);
    return *value->node;
  }

  /// Also passes permutations, and puts those at the front of `path`.
  const Node& source_of(const Value* value, Calls& path) {
    const Node* node = &source_of(value);
    for (; permutation_of(*node); node = &source_of(node->value(0))) {
      inside_.insert(node);
      path.insert(path.begin(), node);
    }
    return *node;
  }

  /// The one node that reads `node`'s result, past those that are passive. If it is given a
  /// `position`, it passes permutations too, and carries that through them.
  const Node* next_after(const Node* node, Expr* position = nullptr) {
    do {
      inside_.insert(node);
      if (position != nullptr) *position = position_after(*node, *position);
      const auto& users = users_[&node->results[0]];
      if (users.size() != 1) return node;
      node = users[0];
    } while (is_passive(*node) || adds_nothing(*node) ||
             (position != nullptr && permutation_of(*node)));
    return node;
  }

  /// From the output back to the logits.
  bool match_weights() {
    Calls before_dropout, after_dropout;
    const Node* node = &source_of(weights(), after_dropout);
    if (is(*node, "native_dropout")) {
      inside_.insert(match_.dropout = node);
      node = &source_of(node->value(0), before_dropout);
    }
    const Node* zeroing = filling_of(*node) == 0 ? node : nullptr;
    const Node* cut = is(*node, "slice") ? node : nullptr;
    if (zeroing != nullptr || cut != nullptr) node = &source_of(node->value(0));
    if (!is(*node, "_softmax") || node->type().rank() == 0) return false;
    inside_.insert(softmax_ = node);
    key_axis_ = axis_of(node->arguments[1], node->type());
    match_.logits = without_shift(node->value(0));
    if (cut != nullptr && !match_sinks(*cut)) return false;
    if (zeroing != nullptr && !match_zeroing(*zeroing)) return false;

    const Shape& sizes = match_.logits->type.sizes;
    in_logits_ = in_dropout_ = dot(coordinates(sizes), dense_strides(sizes));
    for (const Node* call : before_dropout) in_dropout_ = position_after(*call, in_dropout_);
    in_weights_ = in_dropout_;
    for (const Node* call : after_dropout) in_weights_ = position_after(*call, in_weights_);
    const auto found = Arrangement::find(in_weights_, weights()->type.sizes, sizes, key_axis_);
    if (!found || found->is_transposed != (side_ == 1)) return false;
    match_.of_weights = *found;
    match_.axes = {sizes, key_axis_, *found};
    match_.drops_in_order = in_dropout_ == match_.axes.position();
    return true;
  }

  /// `x`, if `value` is `x` less the largest of each row, which a softmax does not notice.
  const Value* without_shift(const Value* value) {
    const std::set<const Node*> before = inside_;
    const Node& shift = source_of(value);
    if (is(shift, "sub") && shift.value(1) != nullptr && shift.arguments.back() == Argument(1)) {
      const Node& largest = source_of(shift.value(1));
      Shape column = value->type.sizes;
      column[key_axis_] = 1;
      if ((is(largest, "amax") || largest.name == "aten.max.dim") && reduces_rows(largest) &&
          undetached(largest.value(0)) == shift.value(0) && shift.value(1)->type.sizes == column &&
          shift.type().sizes == value->type.sizes) {
        inside_.insert({&shift, largest_ = &largest});
        return shift.value(0);
      }
    }
    inside_ = before; // The casts and views on the way belong to the function of the scores.
    return value;
  }

  static const Value* undetached(const Value* value) {
    while (is(*value->node, "detach")) value = value->node->value(0);
    return value;
  }

  /// Whether a reduction leaves one element for each row of the softmax.
  bool reduces_rows(const Node& node) const {
    const auto* axes = node.arguments[1].get<Argument::List>();
    if (axes != nullptr && axes->size() != 1) return false;
    const Value* x = node.value(0);
    return x->type.sizes == softmax_->type().sizes &&
           axis_of(axes != nullptr ? axes->front() : node.arguments[1], x->type) == key_axis_;
  }

  /// The scores under the mask have no weight anyway, unless it hides their whole row. The zeros
  /// then give what a kernel gives for a query that sees no key.
  bool match_zeroing(const Node& zeroing) {
    const Node& hiding = source_of(match_.logits);
    if (!(filling_of(hiding).value_or(0) <= kUnreachableScore) ||
        !are_same(hiding.value(1), zeroing.value(1)) ||
        hiding.type().sizes != softmax_->type().sizes ||
        zeroing.type().sizes != softmax_->type().sizes) {
      return false;
    }
    inside_.insert({&zeroing, &hiding});
    match_.hidden = zeroing.value(1);
    match_.logits = hiding.value(0);
    return true;
  }

  bool match_sinks(const Node& cut) {
    const Node& joined = source_of(match_.logits);
    if (!is(joined, "cat") || !is_last_axis(joined.arguments[1], joined) ||
        !is_last_axis(softmax_->arguments[1], *softmax_)) {
      return false;
    }
    const auto& pieces = joined.arguments[0].as<Argument::List>();
    if (pieces.size() != 2 || joined.type().sizes != softmax_->type().sizes) return false;
    inside_.insert({&cut, &joined});
    is_sink_first_ = joined.value(pieces[0])->type.sizes.back() == 1;
    match_.logits = joined.value(pieces[is_sink_first_ ? 1 : 0]);
    match_.sinks = joined.value(pieces[is_sink_first_ ? 0 : 1]);
    return match_.sinks->type.sizes.back() == 1 && takes_logits(cut);
  }

  /// Whether a slice cuts `part` out of the softmax's columns, from `start` on.
  bool cuts(const Node& slice, const Value* part, Expr start) const {
    return slice.value(0)->type.sizes == softmax_->type().sizes &&
           slice.type().sizes == part->type.sizes && slice.arguments[4] == Argument(1) &&
           (slice.arguments[2].is_none() ? Argument(0) : slice.arguments[2]) == Argument(start);
  }
  bool takes_logits(const Node& slice) const {
    return cuts(slice, match_.logits, is_sink_first_ ? 1 : 0);
  }
  bool takes_sink(const Node& slice) const {
    return cuts(slice, match_.sinks, is_sink_first_ ? 0 : match_.logits->type.sizes.back());
  }

  /// Whether `node` comes from the first matmul through calls that keep the number of elements.
  bool leads_to_scores(const Node& node, Expr position, int depth) {
    if (function_.contains(&node)) return true;
    if (depth > kLongestScoreFunction || !tried_.insert(&node).second || node.op != Op::call ||
        !node.type().has_elements() || node.type().numel() != match_.logits->type.numel()) {
      return false;
    }
    bool leads = false;
    if (is(node, "bmm") || is(node, "baddbmm")) {
      const auto found =
          Arrangement::find(position, node.type().sizes, match_.logits->type.sizes, key_axis_);
      leads = match_.scores == nullptr && found && match_.axes.suits(*found);
      if (leads) std::tie(match_.scores, match_.of_scores) = std::pair(&node, *found);
    } else if (!is(node, "mm") && !is(node, "addmm")) {
      for (const Value* operand : node.operands)
        leads |= leads_to_scores(*operand->node, position_before(node, position), depth + 1);
    }
    if (leads) function_.insert(&node);
    return leads;
  }

  bool match_scores() {
    if (!leads_to_scores(*match_.logits->node, in_logits_, 0)) return false;
    const size_t first = is(*match_.scores, "baddbmm") ? 1 : 0;
    match_.queries = match_.scores->value(first + query_side());
    match_.keys = match_.scores->value(first + 1 - query_side());
    // With other readers in forward, the scores would be needed in memory anyway.
    return std::ranges::all_of(function_, [&](const Node* node) {
      return std::ranges::all_of(users_[&node->results[0]], [&](Node* user) {
        return user->op != Op::finish && (user->marks.backward || function_.contains(user) ||
                                          inside_.contains(user) || is(*user, "detach"));
      });
    });
  }

  const Value* weights() const { return match_.output->value(side_); }
  /// Which factor of the scores the queries are.
  size_t query_side() const { return match_.of_scores.is_transposed ? 1 : 0; }

  /// The matmuls in backward that have the transpose of `value` as their operand `k`, and may give
  /// a gradient for `other`. There are several if other attentions read `value` too.
  Calls matmuls_with_transpose(const Value* value, size_t k, const Value* other) const {
    Calls found;
    for (Node* user : users_[value]) {
      if (!is(*user, "transpose") || user->arguments[1] != Argument(1) ||
          user->arguments[2] != Argument(2))
        continue;
      for (const Node* matmul : users_[user->result()]) {
        if (is(*matmul, "bmm") && matmul->marks.backward && matmul->value(k) == user->result() &&
            matmul->type().sizes == other->type.sizes)
          found.push_back(matmul);
      }
    }
    return found;
  }

  bool match_backward() {
    Calls of_weights = matmuls_with_transpose(match_.values, 1 - side_, weights());
    if (const Calls all = matmuls_with_transpose(weights(), side_, match_.values); !all.empty()) {
      match_.d_v = all[0];
      inside_.insert(match_.d_v->value(side_)->node);
      match_.gradient = match_.d_v->value(1 - side_);
      std::erase_if(of_weights, [&](auto* node) { return node->value(side_) != match_.gradient; });
    }
    if (of_weights.empty()) return true;
    match_.gradient = of_weights[0]->value(side_);
    const Node* node = softmax_backward_after(of_weights[0]);
    return node != nullptr && match_logit_gradients(*after_shift_backward(*node)) &&
           match_score_gradients();
  }

  bool match_score_gradients() {
    const size_t side = query_side();
    const Calls of_queries = matmuls_with_transpose(match_.keys, 1 - side, match_.queries);
    const Calls of_keys = matmuls_with_transpose(match_.queries, side, match_.keys);
    for (const Node* d_q : of_queries.empty() ? Calls{nullptr} : of_queries) {
      for (const Node* d_k : of_keys.empty() ? Calls{nullptr} : of_keys) {
        if (d_q != nullptr && d_k != nullptr && d_q->value(side) != d_k->value(1 - side)) continue;
        match_.d_q = d_q;
        match_.d_k = d_k;
        if (d_q != nullptr) match_.d_scores = d_q->value(side);
        if (d_k != nullptr) match_.d_scores = d_k->value(1 - side);
        return true;
      }
    }
    return false;
  }

  /// Null unless the gradient of the weights goes back the way that they came.
  const Node* softmax_backward_after(const Node* node) {
    Expr position = in_weights_;
    node = next_after(node, &position);
    if (match_.dropout != nullptr) {
      if (!is(*node, "native_dropout_backward") || &source_of(node->value(1)) != match_.dropout ||
          position != in_dropout_) {
        return nullptr;
      }
      node = next_after(node, &position);
    }
    if (position != in_logits_) return nullptr;
    if (match_.hidden != nullptr) {
      if (filling_of(*node) != 0 || node->value(1) != match_.hidden ||
          node->type().sizes != softmax_->type().sizes) {
        return nullptr;
      }
      node = next_after(node);
    }
    if (match_.sinks != nullptr) {
      if (!is(*node, "slice_backward") || node->type().sizes != softmax_->type().sizes)
        return nullptr;
      node = next_after(node);
    }
    const bool fits = is(*node, "_softmax_backward_data") && &source_of(node->value(1)) == softmax_;
    return fits ? node : nullptr;
  }

  /// The last of `node` and the passive nodes that alone read it, one after the other.
  const Node* last_passive(const Node* node) {
    while (true) {
      inside_.insert(node);
      const auto& users = users_[&node->results[0]];
      if (users.size() != 1 || !is_passive(*users[0])) return node;
      node = users[0];
    }
  }

  /// The gradient `g` of a row sums to zero, so adding a multiple of `sum(-g)` to it, as the
  /// derivative of a shift does, gives `g` again.
  const Node* after_shift_backward(const Node& softmax_backward) {
    if (largest_ == nullptr) return &softmax_backward;
    const std::set<const Node*> before = inside_;
    const Node* gradient = last_passive(&softmax_backward);
    for (const Node* sum : users_[&gradient->results[0]]) {
      if (is(*sum, "add") && sum->operands.size() == 2 && sum->arguments.back() == Argument(1) &&
          sum->type().sizes == softmax_->type().sizes &&
          is_from_row_sums(sum->value(sum->value(0)->node == gradient ? 1 : 0), gradient)) {
        return sum;
      }
    }
    inside_ = before;
    return &softmax_backward;
  }

  bool is_from_row_sums(const Value* value, const Node* gradient) {
    const Node& node = source_of(value);
    inside_.insert(&node);
    auto takes = [&](size_t k) {
      return node.value(k) != nullptr && is_from_row_sums(node.value(k), gradient);
    };
    if (is(node, "mul") || is(node, "div")) return takes(0);
    if (!is(node, "scatter") && !is(node, "sum")) return false;
    const Node& first = *node.value(0)->node;
    inside_.insert(&first);
    if (is(node, "scatter")) return (is(first, "zeros") || is(first, "new_zeros")) && takes(3);
    return reduces_rows(node) && is(first, "neg") && first.value(0)->node == gradient;
  }

  bool match_logit_gradients(const Node& whole) {
    if (match_.sinks == nullptr) {
      inside_.erase(match_.d_logits = &whole);
      return true;
    }
    for (const Node* slice : users_[&last_passive(&whole)->results[0]]) {
      if (!is(*slice, "slice")) return false;
      const bool is_sink = takes_sink(*slice);
      if (!is_sink && !takes_logits(*slice)) return false;
      if (std::exchange(is_sink ? match_.d_sinks : match_.d_logits, slice) != nullptr) return false;
    }
    return true;
  }

  bool stays_inside(const Value* value) const {
    auto is_largest = [&](const Value* x) {
      while (is_passive(*x->node)) x = x->node->value(0);
      return x->node == largest_;
    };
    return std::ranges::all_of(users_[value], [&](const Node* user) {
      const bool is_exit = user == match_.output || user == match_.d_v || user == match_.d_logits ||
                           user == match_.d_sinks;
      // What else the shift's derivative computes is unused once its sum is gone.
      const bool is_of_shift =
          user->marks.backward && std::ranges::any_of(user->operands, is_largest);
      return is_exit || is_of_shift || inside_.contains(user) ||
             (is(*user, "detach") && stays_inside(&user->results[0]));
    });
  }

  const Users& users_;
  size_t side_;
  AttentionPattern match_;
  int key_axis_ = 0;
  bool is_sink_first_ = false;
  Expr in_logits_, in_dropout_, in_weights_; ///< A score's position in each.
  const Node *softmax_ = nullptr, *largest_ = nullptr;
  std::set<const Node*> inside_;   ///< What the kernel replaces.
  std::set<const Node*> function_; ///< From the scores to the logits.
  std::set<const Node*> tried_;
};

} // namespace

std::optional<AttentionPattern> match_attention(const Node& output, const Users& users) {
  if (!is(output, "bmm") || output.marks.backward) return std::nullopt;
  try {
    auto found = Matcher(users, output, 0).run();
    return found ? found : Matcher(users, output, 1).run();
  } catch (const Error&) {
    return std::nullopt; // Its arguments are not those of torch's operators.
  }
}

} // namespace hotpass
