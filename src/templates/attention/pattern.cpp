#include "templates/attention/pattern.h"

#include <set>
#include <utility>

namespace hotpass {
namespace {

using Users = PerValue<std::vector<Node*>>;

constexpr int kLongestScoreFunction = 64;

bool is(const Node& node, std::string_view name) {
  return node.origin->refusal.empty() && node.name.starts_with("aten.") &&
         node.name.substr(5, node.name.rfind('.') - 5) == name;
}

bool is_last_axis(const Argument& axis, const Node& node) {
  return axis.integer() == -1 || axis.integer() + 1 == node.type().rank();
}

/// As where a layer returns its weights, and its caller leaves them unused.
bool adds_nothing(const Node& node) {
  return is(node, "add") && node.arguments.back() == Argument(1) &&
         std::ranges::any_of(node.operands, [](Value* v) { return v->node->op == Op::absent; });
}

class Matcher {
public:
  Matcher(const Users& users, const Node& output) : users_(users) { match_.output = &output; }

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
    } while (is_passive(*node) || adds_nothing(*node));
    return node;
  }

  /// From the output back to the logits.
  bool match_weights() {
    const Node* node = &source_of(match_.output->value(0));
    if (is(*node, "native_dropout")) {
      inside_.insert(match_.dropout = node);
      node = &source_of(node->value(0));
    }
    const Node* cut = is(*node, "slice") ? node : nullptr;
    if (cut != nullptr) node = &source_of(cut->value(0));
    if (!is(*node, "_softmax") || !is_last_axis(node->arguments[1], *node)) return false;
    inside_.insert(softmax_ = node);
    match_.logits = without_shift(node->value(0));
    if (cut != nullptr && !match_sinks(*cut)) return false;
    return match_.logits->type.rank() >= 3;
  }

  /// `x`, if `value` is `x - x.max(-1, keepdim=True).values`, which a softmax does not notice.
  const Value* without_shift(const Value* value) {
    const std::set<const Node*> before = inside_;
    const Node& shift = source_of(value);
    if (is(shift, "sub") && shift.value(1) != nullptr && shift.arguments.back() == Argument(1)) {
      const Node& largest = source_of(shift.value(1));
      if (largest.name == "aten.max.dim" && largest.value(0) == shift.value(0) &&
          is_last_axis(largest.arguments[1], largest) && largest.arguments[2] == Argument(true) &&
          shift.type().sizes == value->type.sizes) {
        inside_.insert({&shift, largest_ = &largest});
        return shift.value(0);
      }
    }
    inside_ = before; // The casts and views on the way belong to the function of the scores.
    return value;
  }

  bool match_sinks(const Node& cut) {
    const Node& joined = source_of(match_.logits);
    if (!is(joined, "cat") || !is_last_axis(joined.arguments[1], joined)) return false;
    const auto& pieces = joined.arguments[0].as<Argument::List>();
    if (pieces.size() != 2 || joined.type().sizes != softmax_->type().sizes) return false;
    inside_.insert({&cut, &joined});
    match_.logits = joined.value(pieces[0]);
    match_.sinks = joined.value(pieces[1]);
    return match_.sinks->type.sizes.back() == 1 && takes_logits(cut);
  }

  /// Whether a slice takes all columns but the sink's.
  bool takes_logits(const Node& slice) const {
    return slice.type().sizes == match_.logits->type.sizes && slice.arguments[4] == Argument(1) &&
           (slice.arguments[2].is_none() || slice.arguments[2] == Argument(0));
  }

  /// Whether `node` comes from the first matmul through calls that keep the number of elements.
  bool leads_to_scores(const Node& node, int depth) {
    if (function_.contains(&node)) return true;
    if (depth > kLongestScoreFunction || !tried_.insert(&node).second || node.op != Op::call ||
        !node.type().has_elements() || node.type().numel() != match_.logits->type.numel()) {
      return false;
    }
    bool leads = false;
    if (is(node, "bmm") || is(node, "baddbmm")) {
      leads = match_.scores == nullptr && node.type().sizes == match_.output->value(0)->type.sizes;
      if (leads) match_.scores = &node;
    } else if (!is(node, "mm") && !is(node, "addmm")) {
      for (const Value* operand : node.operands)
        leads |= leads_to_scores(*operand->node, depth + 1);
    }
    if (leads) function_.insert(&node);
    return leads;
  }

  bool match_scores() {
    if (!leads_to_scores(*match_.logits->node, 0)) return false;
    const size_t first = is(*match_.scores, "baddbmm") ? 1 : 0;
    match_.queries = match_.scores->value(first);
    match_.transposed_keys = match_.scores->value(first + 1);
    const Shape &flat = match_.scores->type().sizes, &sizes = match_.logits->type.sizes;
    if (flat[1] != sizes.end()[-2] || flat[2] != sizes.back()) return false;
    // With other readers in forward, the scores would be needed in memory anyway.
    return std::ranges::all_of(function_, [&](const Node* node) {
      return std::ranges::all_of(users_[&node->results[0]], [&](Node* user) {
        return user->op != Op::finish && (user->marks.backward || function_.contains(user) ||
                                          inside_.contains(user) || is(*user, "detach"));
      });
    });
  }

  /// The matmul in backward that has the transpose of `value` as its operand `k`, and gives a
  /// gradient for `other`.
  const Node* matmul_with_transpose(const Value* value, size_t k, const Value* other) const {
    for (Node* user : users_[value]) {
      if (!is(*user, "transpose") || user->arguments[1] != Argument(1) ||
          user->arguments[2] != Argument(2))
        continue;
      for (const Node* matmul : users_[user->result()]) {
        if (is(*matmul, "bmm") && matmul->marks.backward && matmul->value(k) == user->result() &&
            matmul->type().sizes == other->type.sizes)
          return matmul;
      }
    }
    return nullptr;
  }

  bool match_backward() {
    const Value *weights = match_.output->value(0), *values = match_.output->value(1);
    if ((match_.d_v = matmul_with_transpose(weights, 0, values)) != nullptr) {
      inside_.insert(match_.d_v->value(0)->node);
      match_.gradient = match_.d_v->value(1);
    }
    const Node* node = matmul_with_transpose(values, 1, weights);
    if (node == nullptr) return true;
    if (match_.gradient != nullptr && match_.gradient != node->value(0)) return false;
    match_.gradient = node->value(0);

    node = next_after(node);
    if (match_.dropout != nullptr) {
      if (!is(*node, "native_dropout_backward") || &source_of(node->value(1)) != match_.dropout)
        return false;
      node = next_after(node);
    }
    if (match_.sinks != nullptr) {
      if (!is(*node, "slice_backward")) return false;
      node = next_after(node);
    }
    if (!is(*node, "_softmax_backward_data") || &source_of(node->value(1)) != softmax_)
      return false;
    if (largest_ != nullptr) node = after_shift_backward(*node);
    if (node == nullptr || !match_logit_gradients(*node)) return false;

    match_.d_q = matmul_with_transpose(match_.transposed_keys, 1, match_.queries);
    match_.d_k = matmul_with_transpose(match_.queries, 0, match_.transposed_keys);
    if (match_.d_q != nullptr) match_.d_scores = match_.d_q->value(0);
    if (match_.d_k == nullptr) return true;
    const Value* other = std::exchange(match_.d_scores, match_.d_k->value(1));
    return other == nullptr || other == match_.d_scores;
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

  /// The gradient `g` of a shifted row sums to zero, so `g + scatter(sum(-g))` is `g` again.
  const Node* after_shift_backward(const Node& softmax_backward) {
    const Node* gradient = last_passive(&softmax_backward);
    for (const Node* sum : users_[&gradient->results[0]]) {
      if (!is(*sum, "add") || sum->operands.size() != 2) continue;
      const Node& scatter = *sum->value(sum->value(0)->node == gradient ? 1 : 0)->node;
      if (!is(scatter, "scatter") || !scatter.value(3) || &source_of(scatter.value(2)) != largest_)
        continue;
      const Node &zeros = *scatter.value(0)->node, &total = source_of(scatter.value(3));
      if (!is(total, "sum")) continue;
      const Node& negated = *total.value(0)->node;
      if (!is(negated, "neg") || negated.value(0)->node != gradient) continue;
      inside_.insert({&scatter, &zeros, &total, &negated});
      return sum;
    }
    return nullptr;
  }

  bool match_logit_gradients(const Node& whole) {
    if (match_.sinks == nullptr) {
      inside_.erase(match_.d_logits = &whole);
      return true;
    }
    for (const Node* slice : users_[&last_passive(&whole)->results[0]]) {
      if (!is(*slice, "slice")) return false;
      const bool is_sink = slice->type().sizes == match_.sinks->type.sizes &&
                           slice->arguments[2] == Argument(match_.logits->type.sizes.back());
      if (!is_sink && !takes_logits(*slice)) return false;
      if (std::exchange(is_sink ? match_.d_sinks : match_.d_logits, slice) != nullptr) return false;
    }
    return true;
  }

  bool stays_inside(const Value* value) const {
    return std::ranges::all_of(users_[value], [&](const Node* user) {
      const bool is_exit = user == match_.output || user == match_.d_v || user == match_.d_logits ||
                           user == match_.d_sinks;
      return is_exit || inside_.contains(user) ||
             (is(*user, "detach") && stays_inside(&user->results[0]));
    });
  }

  const Users& users_;
  AttentionPattern match_;
  const Node *softmax_ = nullptr, *largest_ = nullptr;
  std::set<const Node*> inside_;   ///< What the kernel replaces.
  std::set<const Node*> function_; ///< From the scores to the logits.
  std::set<const Node*> tried_;
};

} // namespace

std::optional<AttentionPattern> match_attention(const Node& output, const Users& users) {
  if (!is(output, "bmm") || output.marks.backward) return std::nullopt;
  try {
    return Matcher(users, output).run();
  } catch (const Error&) {
    return std::nullopt; // Its arguments are not those of torch's operators.
  }
}

} // namespace hotpass
