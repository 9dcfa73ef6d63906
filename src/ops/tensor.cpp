#include "ops/tensor.h"

namespace hotpass {
namespace {

/// Whether an axis of `size` elements is repeated when it meets one whose size is spelled
/// otherwise. Torch has guarded or asserted that the two are equal, unless this one was 1 while it
/// traced. It may then have left either free to grow, so that case is decided at run time.
Expr is_broadcast(Expr size) { return size.hint() == 1 ? less(size, 2) : 0; }

} // namespace

Tensor Tensor::number(double value) const {
  return with(builder_->constant(value, dtype(), {}, device()));
}

Tensor Tensor::number(Expr value) const {
  return with(builder_->index(value, DType::i64, {}, device())).to(dtype());
}

Tensor Tensor::formula(Expr e) const {
  return with(builder_->index(e, DType::i64, sizes(), device()));
}

Tensor Tensor::condition(Expr e) const {
  return with(builder_->index(e, DType::boolean, sizes(), device()));
}

Tensor Tensor::stored() const { return with(builder().buffer(value(), dense(value()->type))); }

Tensor Tensor::to(DType target) const {
  // Only f32 converts to and from the narrow floats, as in torch.
  bool indirect = target != dtype() && (is_narrow_float(target) || is_narrow_float(dtype()));
  Value* source = indirect ? builder_->pointwise(Math::convert, {value_}, DType::f32) : value_;
  return with(builder_->pointwise(Math::convert, {source}, target));
}

Tensor Tensor::view(const Shape& sizes, const Shape& map, Expr valid) const {
  return with(builder_->view(value_, sizes, map, valid));
}

Tensor Tensor::broadcast(const Shape& target) const {
  if (target == sizes()) return *this;
  HOTPASS_CHECK(sizes().size() <= target.size(), "cannot broadcast to fewer axes");
  Shape at = coordinates(target);
  Shape map(at.end() - rank(), at.end());
  for (int k = 0; k < rank(); ++k) {
    if (size(k) != target.end()[k - rank()]) map[k] = map[k] * (1 - is_broadcast(size(k)));
  }
  return view(target, map);
}

Tensor Tensor::reshape(const Shape& target) const {
  Expr flat = dot(coordinates(target), dense_strides(target));
  return view(target, unflatten(flat, sizes(), row_major(rank())));
}

Tensor Tensor::permute(const Order& order) const {
  Shape target = pick(sizes(), order);
  Shape at = coordinates(target);
  Shape map(rank());
  for (int k = 0; k < rank(); ++k) map[order[k]] = at[k];
  return view(target, map);
}

Tensor Tensor::transpose(int a, int b) const {
  Order order = row_major(rank());
  std::swap(order[a], order[b]);
  return permute(order);
}

Tensor Tensor::unsqueeze(int axis) const {
  HOTPASS_CHECK(axis >= 0 && axis <= rank(), "a tensor of ", rank(), " axes has no place for axis ",
                axis);
  Shape target = sizes();
  target.insert(target.begin() + axis, 1);
  Shape map = coordinates(target);
  map.erase(map.begin() + axis);
  return view(target, map);
}

Tensor Tensor::slice(int axis, Expr start, Expr length, Expr step) const {
  Shape target = sizes();
  target[axis] = length;
  Shape map = coordinates(target);
  map[axis] = start + map[axis] * step;
  return view(target, map);
}

Tensor Tensor::along(int axis, int rank) const {
  Shape target(rank, 1);
  target[axis] = numel();
  return reshape(target);
}

DType accumulator(DType dtype) {
  return size_of(dtype) >= 4 ? dtype : is_float(dtype) ? DType::f32 : DType::i32;
}

Tensor Tensor::reduce(Math math, const Order& axes) const {
  return with(builder_->reduce(math, to(accumulator(dtype())).value_, axes)).to(dtype());
}

Tensor Tensor::scan(Math math, int axis) const {
  return with(builder_->scan(math, to(accumulator(dtype())).value_, axis)).to(dtype());
}

Tensor Tensor::mean(const Order& axes) const {
  return sum(axes) / number(product(pick(sizes(), axes)));
}

Tensor Tensor::require(Tensor ok, const std::string& message) const {
  if (is_constant(ok.value_, 1)) return *this;
  Node node{.op = Op::require,
            .operands = {ok.broadcast(sizes()).value_, value_},
            .arguments = {message}};
  return with(
      builder_->single(node, {.dtype = dtype(), .device = device(), .sizes = sizes()}, value_));
}

Tensor Tensor::require_in_range(Tensor ok) const {
  Tensor checked = require(ok, "index out of range");
  if (checked.value_ != value_) checked.value_->node->marks.bounds = true;
  return checked;
}

Shape broadcast_sizes(const std::vector<Tensor>& tensors) {
  Shape sizes;
  for (const Tensor& tensor : tensors) {
    sizes.insert(sizes.begin(), std::max<int64_t>(tensor.rank() - std::ssize(sizes), 0), 1);
    for (int k = 1; k <= tensor.rank(); ++k) {
      Expr& size = sizes.end()[-k];
      Expr other = tensor.size(-k);
      if (size.hint() != 1 || other == 1) continue;
      size = other.hint() != 1 ? other : size + equal(size, 1) * (other - size);
    }
  }
  return sizes;
}

Tensor apply(Math math, const std::vector<Operand>& operands) {
  Tensor model;
  for (const Operand& operand : operands) {
    if (operand.tensor) model = operand.tensor;
  }
  bool widens = is_narrow_float(model.dtype()) && math != Math::where;
  std::vector<Tensor> tensors;
  for (const Operand& operand : operands) {
    Tensor tensor = operand.tensor ? operand.tensor : model.number(operand.number);
    tensors.push_back(widens ? tensor.widen() : tensor);
  }
  Shape sizes = broadcast_sizes(tensors);
  std::vector<Value*> values;
  for (const Tensor& tensor : tensors) values.push_back(tensor.broadcast(sizes).value());
  Tensor result = model.with(model.builder().pointwise(math, values));
  return widens && !is_comparison(math) ? result.to(model.dtype()) : result;
}

Tensor where(Tensor condition, Operand a, Operand b) {
  HOTPASS_ASSERT(a.tensor || b.tensor);
  return apply(Math::where, {condition.to(DType::boolean), a, b});
}

Tensor concatenate(const std::vector<Tensor>& pieces, int axis) {
  std::vector<Value*> values;
  for (const Tensor& piece : pieces) values.push_back(piece.value());
  return pieces[0].with(pieces[0].builder().concatenate(values, axis));
}

} // namespace hotpass
