#pragma once

#include <cmath>

#include "ir/builder.h"

namespace hotpass {

/// A value with array syntax, for writing decompositions. Operands broadcast, and a number takes
/// the dtype of the tensor beside it. Nothing is promoted: dtypes must already agree.
class Tensor {
public:
  Tensor() = default;
  Tensor(Builder& builder, Value* value) : builder_(&builder), value_(value) {}

  explicit operator bool() const { return value_ != nullptr; }
  Value* value() const { return value_; }
  Builder& builder() const { return *builder_; }
  Tensor with(Value* value) const { return {*builder_, value}; }

  DType dtype() const { return value_->type.dtype; }
  Device device() const { return value_->type.device; }
  const Shape& sizes() const { return value_->type.sizes; }
  Expr size(int axis) const { return sizes()[axis < 0 ? axis + rank() : axis]; }
  int rank() const { return value_->type.rank(); }
  Expr numel() const { return value_->type.numel(); }

  /// 0-d tensors of this dtype and device.
  Tensor number(double value) const;
  Tensor number(Expr value) const;
  /// An i64 tensor of these sizes that holds `e`, an expression of the coordinates.
  Tensor formula(Expr e) const;
  Tensor condition(Expr e) const;
  Tensor position(int axis) const { return formula(coordinates(sizes())[axis]); }

  Tensor to(DType dtype) const;
  /// In the dtype that arithmetic on it is done in.
  Tensor widen() const { return to(widened(dtype())); }
  /// With a dense buffer of its own, so that no reader computes it again.
  Tensor stored() const;

  Tensor view(const Shape& sizes, const Shape& map, Expr valid = 1) const;
  Tensor broadcast(const Shape& sizes) const;
  Tensor reshape(const Shape& sizes) const;
  Tensor permute(const Order& order) const;
  Tensor transpose(int a, int b) const;
  Tensor unsqueeze(int axis) const;
  Tensor slice(int axis, Expr start, Expr length, Expr step = 1) const;
  /// A 0-d tensor takes an axis argument as if it had one axis.
  Tensor at_least_1d() const { return rank() == 0 ? reshape({1}) : *this; }
  /// A vector laid along `axis` of a tensor of `rank` axes.
  Tensor along(int axis, int rank) const;

  /// Reduced axes stay, with size 1. The result has this dtype; it is accumulated in a wider one
  /// if this one is narrow.
  Tensor reduce(Math math, const Order& axes) const;
  Tensor scan(Math math, int axis) const;
  Tensor sum(const Order& axes) const { return reduce(Math::add, axes); }
  Tensor mean(const Order& axes) const;

  /// This tensor; the step fails with `message` wherever `ok` is false.
  Tensor require(Tensor ok, const std::string& message) const;
  /// Likewise, with an index error.
  Tensor require_in_range(Tensor ok) const;

private:
  Builder* builder_ = nullptr;
  Value* value_ = nullptr;
};

/// A tensor, or a number that will take the dtype of the other operands.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor): numbers and tensors mix in formulas.
  Operand(Tensor tensor) : tensor(tensor) {}
  Operand(double number) : number(number) {}
  // NOLINTEND(google-explicit-constructor)
  Tensor tensor;
  double number = 0;
};

Shape broadcast_sizes(const std::vector<Tensor>& tensors);
/// The dtype of at least 32 bits in which values of `dtype` are accumulated.
DType accumulator(DType dtype);

/// Narrow floats are widened for the operation and rounded after it.
Tensor apply(Math math, const std::vector<Operand>& operands);
Tensor where(Tensor condition, Operand a, Operand b);
Tensor concatenate(const std::vector<Tensor>& pieces, int axis);

#define HOTPASS_BINARY(name, math, first, second)                                                  \
  template <class A, class B>                                                                      \
    requires(std::is_same_v<A, Tensor> || std::is_same_v<B, Tensor>)                               \
  Tensor name(const A& a, const B& b) {                                                            \
    return apply(Math::math, {Operand(first), Operand(second)});                                   \
  }
HOTPASS_BINARY(operator+, add, a, b)
HOTPASS_BINARY(operator-, sub, a, b)
HOTPASS_BINARY(operator*, mul, a, b)
HOTPASS_BINARY(operator/, div, a, b)
HOTPASS_BINARY(operator&, bit_and, a, b)
HOTPASS_BINARY(operator|, bit_or, a, b)
HOTPASS_BINARY(operator^, bit_xor, a, b)
HOTPASS_BINARY(operator<, lt, a, b)
HOTPASS_BINARY(operator<=, le, a, b)
HOTPASS_BINARY(operator>, lt, b, a)
HOTPASS_BINARY(operator>=, le, b, a)
HOTPASS_BINARY(eq, eq, a, b)
HOTPASS_BINARY(ne, ne, a, b)
HOTPASS_BINARY(minimum, min, a, b)
HOTPASS_BINARY(maximum, max, a, b)
#undef HOTPASS_BINARY

inline Tensor operator-(Tensor x) { return apply(Math::neg, {x}); }
inline Tensor logical_not(Tensor x) { return x.to(DType::boolean) ^ 1; }
inline Tensor abs(Tensor x) { return apply(Math::abs, {x}); }
inline Tensor exp(Tensor x) { return apply(Math::exp, {x}); }
inline Tensor log(Tensor x) { return apply(Math::log, {x}); }
inline Tensor log1p(Tensor x) { return apply(Math::log1p, {x}); }
inline Tensor sqrt(Tensor x) { return apply(Math::sqrt, {x}); }
inline Tensor rsqrt(Tensor x) { return apply(Math::rsqrt, {x}); }
inline Tensor tanh(Tensor x) { return apply(Math::tanh, {x}); }
inline Tensor is_nan(Tensor x) { return ne(x, x); }
inline Tensor sigmoid(Tensor x) { return apply(Math::recip, {1 + exp(-x)}); }
inline Tensor clamp(Tensor x, Operand low, Operand high) { return minimum(maximum(x, low), high); }

} // namespace hotpass
