#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Whether it is a `call` that a kernel template's pass has made for the template's own kernels.
/// Torch never sees such a call or its operands, and it gives the same results each time.
inline bool is_template_call(const Node& node) {
  return node.op == Op::call && node.name.starts_with("template.");
}

} // namespace hotpass
