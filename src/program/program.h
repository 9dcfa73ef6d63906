#pragma once

#include "fusion/plan.h"
#include "program/memory.h"
#include "program/sizes.h"
#include "program/speculation.h"
#include "templates/launcher.h"

namespace hotpass {

/// A buffer, or a strided window on it, with its sizes as slots of the size table.
struct View {
  int buffer = -1;
  Type::Kind kind = Type::none;
  DType dtype = DType::f32;
  Device device;
  int rank = 0;
  SizeSlot sizes = 0, strides = 0, offset = 0;
  bool is_whole = true; ///< Whether it is the buffer's own tensor.
};

struct Allocation {
  enum Owner : uint8_t {
    runtime,  ///< Only kernels and libraries see it, so bare memory will do.
    kept,     ///< The same, in backward too. It is a tensor only in a run that does not keep it.
    backward, ///< Torch sees it as a tensor, but the user does not.
    user,
  };
  View view;
  SizeSlot bytes = 0;
  Owner owner = user;
};

/// A value that comes from outside: a parameter, a held constant or the result of a call.
struct Arrival {
  View view;
  /// Generated code will address it, so its dtype, sizes and strides must be the expected ones.
  bool is_addressed = false;
  bool is_assigned = false; ///< The caller must see what the program writes into it.
  bool is_tensor = false;   ///< Torch gets to see it.
  bool is_freed = false;    ///< Of a parameter: nothing else holds its memory, as a rule.

  /// A symbol that gets its value from here.
  struct Binding {
    enum Source : uint8_t { value, size, stride } source;
    int axis;
    SizeSlot slot;
  };
  std::vector<Binding> bindings;
};

/// The values that arrive together, and the sizes that can be worked out once they have.
struct Arrivals {
  std::vector<Arrival> values;
  std::optional<size_t> epoch;
};

/// Runs code that Hotpass has compiled: a fused kernel, or an instance of a template.
struct Launch {
  struct Operand {
    View view;
    bool needs_alignment = false;
  };

  std::shared_ptr<const Launcher> launcher;
  std::vector<size_t> routines; ///< Their positions in the program's.
  size_t optional_routines = 0; ///< See `Instance`.
  std::vector<Operand> operands;
  SizeSlot scalars = 0;
  int scalar_count = 0;
};

/// Runs a node on a library such as cuBLASLt, into buffers that the program has allocated.
struct LibraryCall {
  const Node* node;
  std::vector<View>
      arguments; ///< One for each of the node's, with no buffer unless it is a tensor.
  std::vector<View> results;
};

struct LoopPrograms;

/// Calls a torch operator, a Python function or a loop, which allocates its own results.
struct TorchCall {
  const Node* node;
  std::vector<View> operands;
  Arrivals results;                   ///< Without those that it writes in place.
  std::shared_ptr<LoopPrograms> loop; ///< The runner takes them over.
  /// Where a capturable call's results are copied, in place of arriving. An unused one has no
  /// buffer.
  std::vector<View> targets;

  bool has_targets() const { return !targets.empty(); }
};

/// Fails the run unless a condition on sizes holds.
struct Check {
  SizeSlot condition;
  Failure failure;
};

struct BufferUse {
  int buffer;
  bool is_written;
  Expr bytes; ///< The most that a fused kernel moves. 0 for other work.
};

/// How a report and a profile show an action.
struct Summary {
  WorkKind kind;
  std::string name;
  std::vector<Shape> shapes; ///< Shown after the name, at the sizes of a run.
  std::vector<const Origin*> origins;
  /// Why a kernel is not fused with the last writer of what it reads, or why a call has no kernel.
  std::string_view reason;
  Expr flops;
};

struct Action {
  std::vector<Allocation> allocations; ///< The buffers whose first use it is.
  std::variant<Launch, LibraryCall, TorchCall, Check> work;
  std::vector<int> releases; ///< The buffers whose last use it is.

  std::vector<BufferUse> uses; ///< All that it reads, and then all that it writes.
  Device device;
  /// Whether it only queues work on its GPU, at least as a rule, and so may join a CUDA graph.
  bool only_queues = false;
  bool checks_on_host = false; ///< It is a CPU kernel that throws at a bad index or the like.
  Summary summary;
};

/// What a forward may keep for its backward. See `plan_keeping`.
struct Keeping {
  size_t first = 0;          ///< The result that is the first saved tensor.
  std::vector<bool> is_kept; ///< For each saved tensor.
  std::vector<int> inputs;   ///< Those that are kept. They must not change before backward.
  std::vector<int64_t> gradient_bytes; ///< Of each result of backward whose size is fixed.
};

/// A forward or a backward graph, ready to run.
struct Program {
  std::unique_ptr<const Graph> graph;
  SizeTable sizes;
  size_t buffer_count = 0;
  std::vector<std::shared_ptr<const Routine>> routines; ///< Repeated layers share theirs.
  Arrivals inputs;       ///< The parameters, then the held constants.
  std::vector<int> held; ///< Where those constants are in the table of objects.
  std::vector<int> unused_inputs;
  std::vector<Action> actions;
  std::vector<Allocation> empty_outputs; ///< No action writes them.
  std::vector<View> outputs;             ///< The operands of the graph's `finish`.
  Keeping keeping;
  SpeculativePrefix prefix;
  bool is_deterministic = false; ///< Neither timing nor earlier runs may change its results.
  bool uses_cuda_graphs = true;
  bool reserves = false; ///< See `ArenaRules`.
  MemoryPlan memory;
  std::string listing; ///< The plan as text, if the options ask to verify.
};

/// Fuses `graph`, generates its kernels, and plans its memory. A program that `follows_guards` is
/// what a call runs first, and may get a speculative prefix.
Program make_program(Graph graph, const Options& options, bool follows_guards = false);

} // namespace hotpass
