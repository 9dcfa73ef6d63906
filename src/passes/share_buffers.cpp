// A value that a library reads from a `buffer` and a kernel reads too would be saved twice:
//
//     a = gelu(h)                       a = gelu(h)
//     s = sum(a)                  =>    b = buffer(a)
//     b = buffer(a)                     s = sum(b)
//     y = matmul(b, w)                  y = matmul(b, w)

#include "ir/convolution.h"
#include "ir/rewriter.h"
#include "passes/liveness.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// Whether a `buffer` or an `output` turns a channels-last image into another layout. The image's
/// other users must not read that copy, or they would pass its layout on.
bool transposes(const Node& copy) {
  return is_channels_last(copy.operands[0]) && !is_channels_last(&copy.results[0]);
}

} // namespace

Graph share_buffers(const Graph& graph) {
  NodeSet forward = forward_nodes(graph);
  auto users = users_of(graph);
  NodeSet moved;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (moved.contains(&node)) return true;
    out.keep(node);
    if (node.op == Op::parameter) return true;
    bool is_computed = computes(node.op);
    for (const Value& result : node.results) {
      for (const Node* user : users[&result]) {
        bool shares = is_computed && user->op == Op::buffer && user->type().kind == Type::tensor;
        if ((!shares && user->op != Op::output) ||
            forward.contains(user) != forward.contains(&node))
          continue;
        out.keep(*user);
        moved.insert(user);
        if (!is_computed || transposes(*user)) continue;
        out[&result] = out[&user->results[0]];
        is_computed = false;
      }
    }
    return true;
  });
}

} // namespace hotpass
