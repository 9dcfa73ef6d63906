#pragma once

#include "ir/rewriter.h"

// For rewrites that replace several nodes at the place of the first.
namespace hotpass {

/// Knows which values could be computed sooner than they are.
class Hoisting {
public:
  explicit Hoisting(const Graph& graph);

  size_t position(const Node& node) const { return places_.at(&node).position; }
  /// Whether `value` is there before `node`, or generated code could compute it there. Nothing
  /// moves across an effect, which may give it its sizes.
  bool can_precede(const Value* value, const Node& node) const;

private:
  struct Place {
    size_t position, effects_before;
  };
  std::unordered_map<const Node*, Place> places_;
};

/// What stands for `old`, after carrying over whatever it needs that has not had its turn yet.
Value* hoist(Rewriter& out, const Value* old);

/// Lets `value` stand for the result of `node`, in the same layout if its `readers` count on that.
void replace_keeping_layout(Rewriter& out, const Node& node, Value* value,
                            const std::vector<Node*>& readers);

} // namespace hotpass
