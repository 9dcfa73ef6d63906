#pragma once

// A scan runs over a tuple of tensors that have equal sizes, its members. Its combiner takes the
// members of an earlier tuple and then those of a later one, and must be associative. This one
// gives h[t] = a[t] * h[t - 1] + b[t]:
//
//     %p, %h = scan(%a, %b, [0], region(%a0, %b0, %a1, %b1) {
//       return (mul(%a0, %a1), add(mul(%a1, %b0), %b1))
//     })
//
// `scan.add(%x, [0])` is short for one member and a combiner of one operation.

#include "ir/builder.h"

namespace hotpass {

inline int scan_axis(const Node& scan) {
  return static_cast<int>(scan.arguments[0].shape().at(0).hint());
}

/// Builds what a combiner gives from its parameters, which are 0-d.
using CombinerBody = std::function<std::vector<Value*>(Builder&, const std::vector<Value*>&)>;

Argument::Region make_combiner(const std::vector<Value*>& members, const CombinerBody& body);

std::vector<Value*> scan(Builder& builder, const std::vector<Value*>& members, int axis,
                         const Argument::Region& combiner);
/// With the combiner of `model`, in either form.
std::vector<Value*> scan_like(Builder& builder, const Node& model,
                              const std::vector<Value*>& members, int axis);

/// Whether each element that `function` returns comes from that element of its parameters alone.
bool is_elementwise(const Graph& function);
/// Repeats such a function on arguments of any one size.
std::vector<Value*> apply_elementwise(Builder& builder, const Graph& function,
                                      const std::vector<Value*>& arguments);
/// Applies the combiner of `scan` to the members of two tuples.
std::vector<Value*> combine(Builder& builder, const Node& scan, const std::vector<Value*>& both);

} // namespace hotpass
