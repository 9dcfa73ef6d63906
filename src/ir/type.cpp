#include "ir/type.h"

#include <numeric>

namespace hotpass {

static_assert(std::ranges::all_of(kDTypes, [](auto& row) { return &info(row.dtype) == &row; }));

Interval limits(DType t) {
  if (t == DType::boolean) return {0, 1};
  if (t == DType::u8) return {0, 255};
  int64_t most = kUnbounded >> (64 - 8 * size_of(t));
  return {-most - 1, most};
}

DType promote(DType a, DType b) {
  auto rank = [](DType t) { return std::tuple(is_float(t), t != DType::boolean, size_of(t)); };
  if (a == b || rank(a) != rank(b)) return rank(a) > rank(b) ? a : b;
  return is_float(a) ? DType::f32 : DType::i16; // Such as f16 with bf16, or u8 with i8.
}

std::string to_string(DType t) { return std::string(info(t).name); }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t k = 0; k < std::size(kDTypes); ++k) {
    if (kDTypes[k].name == name) return static_cast<DType>(k);
  }
  return std::nullopt;
}

std::string to_string(Device device) {
  return device.is_cuda() ? str("cuda:", device.cuda) : "cpu";
}

std::string to_string(const Type& type) {
  switch (type.kind) {
  case Type::real: return "float";
  case Type::integer: return str("int(", type.offset, ')');
  case Type::object: return "object";
  case Type::none: return "none";
  case Type::tensor: break;
  }
  std::string text = str(type.dtype, '[', join(type.sizes), ']');
  if (type.strides.size() == type.sizes.size()) text += str('{', join(type.strides), '}');
  if (type.offset != 0) text += str("+(", type.offset, ')');
  return str(text, '@', type.device);
}

Order row_major(int rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order order_by(std::span<const int64_t> strides) {
  Order order = row_major(static_cast<int>(strides.size()));
  Order moving = order;
  std::erase_if(moving, [&](int axis) { return strides[axis] == 0; });
  std::stable_sort(moving.begin(), moving.end(),
                   [&](int a, int b) { return strides[a] > strides[b]; });
  auto next = moving.begin();
  for (int& axis : order) {
    if (strides[axis] != 0) axis = *next++;
  }
  return order;
}

Order order_of(const Type& type) {
  std::vector<int64_t> strides(type.rank());
  for (int k = 0; k < type.rank(); ++k)
    strides[k] = type.sizes[k] == 1 ? 0 : type.strides[k].hint();
  return order_by(strides);
}

Shape dense_strides(const Shape& sizes, const Order& order) {
  Shape strides(sizes.size());
  Expr step = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = step;
    if (sizes[*axis] != 0) step = step * sizes[*axis];
  }
  return strides;
}

Type dense(Type type, const Order& order) {
  type.strides = dense_strides(type.sizes, order);
  type.offset = 0;
  return type;
}

bool is_dense(const Type& type) { return same_layout(type, dense(type, order_of(type))); }

bool same_layout(const Type& a, const Type& b) {
  if (a.sizes != b.sizes || a.strides.size() != b.strides.size()) return false;
  for (size_t k = 0; k < a.strides.size(); ++k) {
    if (a.sizes[k] != 1 && a.strides[k] != b.strides[k]) return false;
  }
  return true;
}

Shape coordinates(const Shape& sizes) {
  Shape at;
  for (Expr size : sizes) at.push_back(Expr::variable(static_cast<int>(at.size()), size));
  return at;
}

Expr dot(const Shape& at, const Shape& strides) {
  Expr sum = 0;
  for (size_t k = 0; k < at.size(); ++k) sum = sum + at[k] * strides[k];
  return sum;
}

Shape unflatten(Expr flat, const Shape& sizes, const Order& order) {
  Shape at(sizes.size());
  Expr inner = 1;
  Order digits = order;
  std::erase_if(digits, [&](int axis) { return sizes[axis] == 1; });
  for (auto axis = digits.rbegin(); axis != digits.rend(); ++axis) {
    // The position is in range, so the outermost digit needs no remainder.
    at[*axis] = *axis == digits.front() ? flat / inner : flat / inner % sizes[*axis];
    inner = inner * sizes[*axis];
  }
  return at;
}

} // namespace hotpass
