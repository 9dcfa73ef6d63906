#include "passes/placement.h"

#include "ops/matmul.h"

namespace hotpass {

std::optional<Type> as_strided(const Window& window, Type type, const Shape& source_strides) {
  if (window.valid != 1) return std::nullopt;
  Expr position = dot(window.map, source_strides);
  Shape unit(type.rank(), 0);
  type.offset = Substitution(unit)(position);
  type.strides.clear();
  for (Expr& step : unit) {
    step = 1;
    type.strides.push_back(Substitution(unit)(position) - type.offset);
    step = 0;
    if (!proves_nonneg(type.strides.back())) return std::nullopt;
  }
  bool is_affine = position == type.offset + dot(coordinates(type.sizes), type.strides);
  return is_affine ? std::optional(type) : std::nullopt;
}

bool has_aligned_rows(const Type& type, int inner) {
  Expr elements = 16 / size_of(type.dtype);
  for (int k = 0; k < type.rank(); ++k) {
    if (k != inner && type.sizes[k] != 1 && !proves_multiple(type.strides[k], elements))
      return false;
  }
  return proves_multiple(type.offset, elements);
}

Value* place(Builder& builder, Value* value, const Accepts& accepts, const Order& order) {
  auto over = [&](const Window& window, const Type& layout) -> Value* {
    auto type = as_strided(window, value->type, layout.strides);
    return type && accepts(*type) ? builder.alias(builder.buffer(window.source, layout), *type)
                                  : nullptr;
  };
  auto over_new_buffer = [&](const Window& window, const Order& axes) {
    Value* placed = over(window, dense(window.source->type, axes));
    return placed != nullptr || axes.empty() ? placed
                                             : over(window, padded(window.source->type, axes));
  };
  Window window = window_of(value);
  Value* source = window.source;
  Value* placed = nullptr;
  if (has_layout(source->node->op)) {
    placed = over(window, source->type);
  } else if (source->type.numel().hint() <= value->type.numel().hint()) {
    placed = over_new_buffer(window, source->order());
  }
  if (placed != nullptr) return placed;

  // Copy with the axes in memory order, so that a matrix and its transpose share one copy.
  Value* ordered = Tensor(builder, value).permute(order).value();
  Window back{ordered, pick(coordinates(value->type.sizes), order), 1};
  placed = over_new_buffer(back, row_major(value->type.rank()));
  return placed != nullptr ? placed : builder.buffer(value, dense(value->type, order));
}

Value* place_dense(Builder& builder, Value* value) {
  auto is_row_major = [](const Type& type) { return same_layout(type, dense(type)); };
  return place(builder, value, is_row_major, row_major(value->type.rank()));
}

Value* place_heads(Builder& builder, Value* value) {
  const bool is_aligned = value->type.device.is_cuda() || is_half(value->type.dtype);
  auto accepts = [&](const Type& type) {
    for (int k = 0; k < 3; ++k) {
      if (type.sizes[k] != 1 && type.strides[k] == 0) return false;
    }
    return type.strides[3] == 1 && (!is_aligned || has_aligned_rows(type, 3));
  };
  return place(builder, value, accepts, {0, 2, 1, 3});
}

} // namespace hotpass
