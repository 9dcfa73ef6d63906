#pragma once

#include <span>

#include "symbolic/expr.h"

namespace hotpass {

enum class DType : uint8_t { boolean, u8, i8, i16, i32, i64, f8e4m3, f8e5m2, f16, bf16, f32, f64 };

struct DTypeInfo {
  enum Kind : uint8_t { logical, unsigned_integer, signed_integer, floating };

  DType dtype;
  std::string_view name;
  std::string_view torch_name;
  int size;
  Kind kind;
};

constexpr DTypeInfo kDTypes[] = {
    {DType::boolean, "bool", "bool", 1, DTypeInfo::logical},
    {DType::u8, "u8", "uint8", 1, DTypeInfo::unsigned_integer},
    {DType::i8, "i8", "int8", 1, DTypeInfo::signed_integer},
    {DType::i16, "i16", "int16", 2, DTypeInfo::signed_integer},
    {DType::i32, "i32", "int32", 4, DTypeInfo::signed_integer},
    {DType::i64, "i64", "int64", 8, DTypeInfo::signed_integer},
    {DType::f8e4m3, "f8e4m3", "float8_e4m3fn", 1, DTypeInfo::floating},
    {DType::f8e5m2, "f8e5m2", "float8_e5m2", 1, DTypeInfo::floating},
    {DType::f16, "f16", "float16", 2, DTypeInfo::floating},
    {DType::bf16, "bf16", "bfloat16", 2, DTypeInfo::floating},
    {DType::f32, "f32", "float32", 4, DTypeInfo::floating},
    {DType::f64, "f64", "float64", 8, DTypeInfo::floating},
};

constexpr const DTypeInfo& info(DType t) { return kDTypes[static_cast<int>(t)]; }
constexpr int size_of(DType t) { return info(t).size; }
constexpr bool is_float(DType t) { return info(t).kind == DTypeInfo::floating; }
constexpr bool is_half(DType t) { return is_float(t) && size_of(t) == 2; }
constexpr bool is_float8(DType t) { return is_float(t) && size_of(t) == 1; }
/// The floats of 8 and 16 bits. They are only stored and converted, and have no arithmetic.
constexpr bool is_narrow_float(DType t) { return is_float(t) && size_of(t) < 4; }
constexpr bool is_signed_integer(DType t) { return info(t).kind == DTypeInfo::signed_integer; }
/// What arithmetic on `t` is done in.
constexpr DType widened(DType t) { return is_narrow_float(t) ? DType::f32 : t; }
/// The least and greatest value of an integer dtype.
Interval limits(DType t);
/// The greatest finite value of a float8 dtype.
constexpr double largest_float8(DType t) { return t == DType::f8e4m3 ? 448 : 57344; }
/// The dtype of an operation between tensors of dtypes `a` and `b`.
DType promote(DType a, DType b);
std::string to_string(DType t);
std::optional<DType> dtype_named(std::string_view name);

struct Device {
  int cuda = -1; ///< The GPU's index, or -1 for the CPU.
  bool is_cuda() const { return cuda >= 0; }
  bool operator==(const Device&) const = default;
};
std::string to_string(Device device);

using Shape = std::vector<Expr>;

struct Type {
  /// A `real` is a Python float. It is held as a 0-d f64 tensor on the CPU.
  enum Kind : uint8_t { tensor, real, integer, object, none };

  Kind kind = tensor;
  DType dtype = DType::f64;
  Device device;
  Shape sizes;
  Shape strides; ///< Empty while the value has no place in memory.
  Expr offset;   ///< Into storage, in elements. For an `integer`, its value.

  bool has_elements() const { return kind == tensor || kind == real; }
  int rank() const { return static_cast<int>(sizes.size()); }
  Expr numel() const { return product(sizes); }
  int64_t bytes_hint() const { return saturating_multiply(numel().hint(), size_of(dtype)); }
  bool operator==(const Type&) const = default;
};
std::string to_string(const Type& type);

/// Axes, from the outermost in memory to the innermost.
using Order = std::vector<int>;
Order row_major(int rank);
/// Sorts axes by falling step. An axis with step 0 has no preference and stays where it is.
Order order_by(std::span<const int64_t> strides);
Order order_of(const Type& type);

Shape dense_strides(const Shape& sizes, const Order& order);
inline Shape dense_strides(const Shape& sizes) {
  return dense_strides(sizes, row_major(static_cast<int>(sizes.size())));
}
/// `type`, laid out in `order` with no gaps.
Type dense(Type type, const Order& order);
inline Type dense(const Type& type) { return dense(type, row_major(type.rank())); }
bool is_dense(const Type& type);
/// Whether each element lies at the same place in both. The strides of size-1 axes do not count.
bool same_layout(const Type& a, const Type& b);

/// The variables i0, i1, ... that run over `sizes`.
Shape coordinates(const Shape& sizes);
/// The sum of `at[k] * strides[k]`.
Expr dot(const Shape& at, const Shape& strides);
/// The coordinates of position `flat` when the axes in `order` are walked. Other axes get 0.
Shape unflatten(Expr flat, const Shape& sizes, const Order& order);

/// The items at the given positions.
template <class T> std::vector<T> pick(const std::vector<T>& items, const Order& positions) {
  std::vector<T> result;
  result.reserve(positions.size());
  for (int position : positions) result.push_back(items[position]);
  return result;
}

} // namespace hotpass
