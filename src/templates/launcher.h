#pragma once

// The host's side of compiled code: how a launch's operands become kernel calls.

#include "cpu/gemm.h"
#include "cuda/libraries/cublaslt.h"
#include "ir/argument.h"
#include "kernel/place.h"
#include "kernel/variant.h"

namespace hotpass {

/// The source of one function: CUDA C++, or LLVM IR for a CPU.
struct Routine {
  std::string name;
  std::string text;
  Device device;
  /// A template's kernel is compiled with floating-point contraction, and with the instructions
  /// that only its own architecture has.
  bool is_template = false;
  /// Writes a variant other than the usual one, which `text` is. That is compiled when a launch
  /// first needs it.
  std::function<std::string(Variant)> write;
};

/// An operand in one run. `data` is null if it is absent.
struct TensorArgument {
  void* data;
  const int64_t* sizes;
  const int64_t* strides;
};

struct LaunchArguments {
  std::span<const TensorArgument> operands;
  const int64_t* scalars;
  void* workspace; ///< On a GPU, aligned to 256 bytes, with no initial value.
  /// Where `Queue::function` counts from. A launcher that is made of others sets it for each.
  size_t first_routine = 0;
};

/// A launch cannot be made in this way: a library has no algorithm, or a routine has no code.
struct Unavailable : Error {
  using Error::Error;
};

class Launcher;

/// Where a launcher's kernels go: to a stream, into a CUDA graph, or into an update of one.
class Queue {
public:
  virtual void launch(const Launcher& launcher, const LaunchArguments& arguments) = 0;
  /// The loaded code of one of the launch's routines: for a `KernelCall`, or a `cpu::Entry`.
  virtual void* function(size_t routine, Variant variant = Variant::usual) = 0;
  virtual void submit(const cuda::KernelCall& call) = 0;
  /// Writes zeros to `count` times 4 bytes of the workspace.
  virtual void clear_words(void* first, size_t count) = 0;
  /// Has cuBLASLt run a GEMM, with `kBlasWorkspace` bytes of workspace. Gives whether it could.
  virtual bool multiply(const cuda::Gemm& problem, void* workspace) = 0;
  virtual cuda::TensorMap map_tensor(const cuda::TiledTensor& tensor) = 0;
  /// Runs tasks on the CPU.
  virtual cpu::ParallelFor parallel_for() const = 0;

  /// Whether work runs as it is submitted, and is not being captured. The rest needs that.
  virtual bool is_direct() = 0;
  /// Whether a CUDA graph will repeat what is chosen now.
  virtual bool precedes_capture() const = 0;
  /// Calls a function of the host, in which `Argument::Operand`s are the launch's operands as
  /// tensors. Gives whether it has done the work.
  virtual bool call_host(const std::string& name, const std::vector<Argument>& arguments) = 0;
  /// Which of `count` ways to do the launch's work is the fastest on this GPU. `run` does it one
  /// way, or gives false. The answer to `question` is kept in the cache.
  virtual size_t fastest(const std::string& question, size_t count,
                         const std::function<bool(size_t)>& run) = 0;

protected:
  ~Queue() = default;
};

/// CUDA graphs replay what a launcher has submitted, with new arguments. So the workspace, and
/// which kernels it submits in which order, may depend on its operands' sizes but on nothing else.
class Launcher {
public:
  virtual ~Launcher() = default;
  virtual size_t workspace_bytes(const LaunchArguments&) const { return 0; }
  virtual void launch(const LaunchArguments& arguments, Queue& queue) const = 0;
};

/// What kind of work an action is, for reports.
enum class WorkKind : uint8_t { fused_kernel, matmul, attention, torch_call, check };

/// Compiled code for one statement of a plan, and what to pass to it.
struct Instance {
  struct Operand {
    Place place; ///< With no buffer, it is absent. With no axes, only its address is passed.
    /// It must start on a 16-byte boundary. An input that does not is copied to one that does.
    bool needs_alignment = false;
  };

  WorkKind kind;
  std::string name;
  std::vector<std::shared_ptr<const Routine>> routines;
  /// How many of them, at the end, only timing may choose. The first steps do not wait for those.
  size_t optional_routines = 0;
  std::vector<Operand> operands;
  Shape scalars;
  std::shared_ptr<const Launcher> launcher;
  Expr flops;
  std::vector<Shape> shapes; ///< Of a GEMM's factors, if the report is to show them.
};

} // namespace hotpass
