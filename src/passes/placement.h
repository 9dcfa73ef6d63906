#pragma once

#include "ir/builder.h"

namespace hotpass {

/// The strides and offset with which `window` reads a source of these strides, if it has any.
std::optional<Type> as_strided(const Window& window, Type type, const Shape& source_strides);

/// Whether each run along `inner` starts on a 16-byte boundary.
bool has_aligned_rows(const Type& type, int inner);

/// Whether a library can take an operand that has this layout.
using Accepts = std::function<bool(const Type&)>;

/// `value` in memory, in a layout that `accepts` likes. If it must be copied, it is laid out in
/// `order`, with padded rows if need be.
Value* place(Builder& builder, Value* value, const Accepts& accepts, const Order& order);

/// `value` in row-major order, with no gaps.
Value* place_dense(Builder& builder, Value* value);

/// A [batch, head, position, feature] operand of attention: dense features, and aligned rows.
Value* place_heads(Builder& builder, Value* value);

} // namespace hotpass
