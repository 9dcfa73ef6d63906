#pragma once

#include "ir/rewriter.h"

// For rewrites that replace several nodes by one, at the position of the first. The operands of the
// later ones must then be computed earlier than they were.
namespace hotpass {

/// Knows which values could be computed sooner than they are.
class Hoisting {
public:
  explicit Hoisting(const Graph& graph);

  size_t position(const Node& node) const { return places_.at(&node).position; }
  /// Whether `node` is before `goal`, or could be if its operands were. Only primitives move, and
  /// not across an effect, since a call such as `nonzero` may define their sizes.
  bool can_move(const Node& node, const Node& goal) const;
  /// Whether `value` and all that it needs can move before `node`.
  bool can_precede(const Value* value, const Node& node) const;

private:
  struct Place {
    size_t position, effects_before;
  };
  std::unordered_map<const Node*, Place> places_;
};

/// The new graph's value for `old`. Copies it and its operands now, if the rewrite has yet to reach
/// them.
Value* hoist(Rewriter& out, const Value* old);

/// Replaces the result of `node` by `value`. If one of its `readers` addresses its memory by
/// strides, `value` is stored with the strides that `node` had.
void replace_keeping_layout(Rewriter& out, const Node& node, Value* value,
                            const std::vector<Node*>& readers);
/// Likewise, for one of several results.
void replace_keeping_layout(Rewriter& out, const Value& old, Value* value,
                            const std::vector<Node*>& readers);

} // namespace hotpass
