#pragma once

#include "fusion/plan.h"
#include "ir/attention.h"
#include "ir/grouped_matmul.h"
#include "kernel/source.h"
#include "program/memory.h"
#include "program/sizes.h"
#include "templates/attention/hopper.h"
#include "templates/grouped_gemm/template.h"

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

/// Generated code. Statements that do the same, as in repeated layers, share one.
struct Routine {
  KernelSpec spec;
  KernelSource source;
  Device device;
  bool is_cuda = false;
};

struct AttentionRoutine {
  cuda::AttentionVariant variant;
  bool is_backward;
  Device device;
  bool operator==(const AttentionRoutine&) const = default;
};

struct GroupedRoutine {
  cuda::GroupedVariant variant;
  Device device;
  bool operator==(const GroupedRoutine&) const = default;
};

struct Launch {
  size_t routine;
  std::vector<int> buffers; ///< For a batch, one set after another.
  SizeSlot sizes, grid, magnitude;
  std::vector<const Origin*> origins;
  std::string_view apart; ///< As in `Statement`.
};

struct Product {
  View a, b, bias, out;
  const Node* node;
  View ends; ///< Of the groups, if it is a grouped GEMM.
};

/// A grouped GEMM that our kernel for Hopper runs.
struct FusedProduct {
  struct Access {
    View view;
    bool is_written;
  };
  size_t routine;
  const Node* node;
  std::vector<View> arguments;  ///< By `GroupedArgument`.
  std::vector<Access> accesses; ///< Those of the epilogue.
  std::vector<const Origin*> origins;
};

struct Attend {
  size_t routine;
  const Node* node;
  std::vector<View> arguments; ///< By `AttentionArgument`.
  std::vector<View> results;
  SizeSlot window;
};

struct Invoke {
  const Node* node;
  std::vector<View> operands;
  Arrivals results; ///< Without those that it writes in place.
};

struct Check {
  SizeSlot condition;
  Failure failure;
};

/// What a forward may keep for its backward. See `plan_keeping`.
struct Keeping {
  size_t first = 0;          ///< The result that is the first saved tensor.
  std::vector<bool> is_kept; ///< For each saved tensor.
  std::vector<int> inputs;   ///< Those that are kept. They must not change before backward.
};

/// A forward or a backward graph, ready to run.
struct Program {
  struct Action {
    std::vector<Allocation> allocations; ///< Made before it.
    std::variant<Launch, Product, FusedProduct, Attend, Invoke, Check> work;
    std::vector<int> releases; ///< The buffers whose last use it is.
  };

  std::unique_ptr<const Graph> graph;
  SizeTable sizes;
  size_t buffer_count = 0;
  std::vector<Routine> routines;
  std::vector<AttentionRoutine> attentions;
  std::vector<GroupedRoutine> grouped_products;

  Arrivals inputs;       ///< The parameters, then the held constants.
  std::vector<int> held; ///< Where those constants are in the table of objects.
  std::vector<int> unused_inputs;
  std::vector<Allocation> reservations; ///< See `find_reservations`.
  std::vector<Action> actions;
  std::vector<Allocation> empty_outputs; ///< No action writes them.
  std::vector<View> outputs;             ///< The operands of the graph's `finish`.
  Keeping keeping;
  bool is_deterministic = false; ///< Neither timing nor earlier runs may change its results.
  bool uses_cuda_graphs = true;
  MemoryPlan memory;
  std::string listing; ///< The plan as text, if the options ask to verify.
};

inline cuda::Element element_of(DType dtype) {
  return dtype == DType::f16    ? cuda::Element::f16
         : dtype == DType::bf16 ? cuda::Element::bf16
                                : cuda::Element::f32;
}

/// Fuses `graph`, generates its kernels, and plans its memory.
Program make_program(Graph graph, const Options& options);

} // namespace hotpass
