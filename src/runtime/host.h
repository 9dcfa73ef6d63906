#pragma once

#include "ir/argument.h"
#include "runtime/libtorch/abi.h"
#include "templates/launcher.h"

namespace hotpass::runtime {

/// A Python object that is not a tensor or a number.
using Object = std::shared_ptr<void>;

/// The memory and layout of a tensor that torch has not seen. It only goes from forward to
/// backward.
struct BareTensor {
  void* data;
  std::shared_ptr<void> owner;
  DType dtype;
  Device device;
  std::span<const int64_t> sizes, strides;
  std::shared_ptr<const void> table; ///< In which those lie.
};
using Bare = std::shared_ptr<const BareTensor>;

/// A value that passes between a program and the outside.
using Item = std::variant<std::monostate, Tensor, int64_t, double, bool, Object, Bare>;
Item share(const Item& item);

/// The arguments of one call.
struct Arguments {
  const std::vector<Argument>& list;
  const std::vector<Item>& operands;
  std::function<int64_t(Expr)> evaluate;
};

/// What a program needs from the Python side. Any thread may call it, without the GIL.
class Host {
public:
  virtual ~Host() = default;

  /// Compiles and loads code. Gives a `cuda::Module` for a GPU, and a `cpu::Entry` for the CPU.
  /// Gives null for one that was started in the background, and has failed there.
  virtual std::vector<void*> load(std::span<const Routine* const> routines) = 0;
  /// Starts to compile code that `load` may ask for some steps later.
  virtual void compile_in_background(std::span<const Routine* const> routines) = 0;

  /// The schema of a torch operator, or "" if it can only be called from Python.
  virtual std::string schema(const std::string& name) = 0;
  /// Calls an operator through Python, and gives its results flattened.
  virtual std::vector<Item> call(const std::string& name, const Arguments& arguments) = 0;
  /// An entry of the table of objects.
  virtual Item object(int index) = 0;
};

} // namespace hotpass::runtime
