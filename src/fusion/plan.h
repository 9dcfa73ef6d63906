#pragma once

#include "ir/graph.h"
#include "ir/target.h"
#include "kernel/place.h"
#include "kernel/tiling.h"

namespace hotpass {

struct KernelTemplate;

/// One allocation, or one Python object.
struct Buffer {
  enum Source : uint8_t {
    allocated, ///< By the runtime, as `type` says.
    given,     ///< A parameter or a held constant.
    returned,  ///< By a call.
  };
  Type type;
  Source source = allocated;
  bool is_shared = false; ///< Other buffers may be views of the same memory.
  bool is_output = false; ///< The user gets it, and no other output may share it.
  /// Of the value that it holds. Null if it is that of the statement that fills it.
  const Origin* origin = nullptr;
};

/// The second result of a library's GEMM: the sums of a factor over the terms, or GELU of the
/// first.
enum class LibraryEpilogue : uint8_t { none, sums_of_a, sums_of_b, gelu };

/// One kernel, or one node that is not generated.
struct Statement {
  const Node* node = nullptr;                 ///< Null for a fused kernel.
  const KernelTemplate* claimed_by = nullptr; ///< The template that runs the node, if one does.
  std::vector<Place> operands;
  std::vector<int> results;

  /// Its loads and stores name buffers of the plan. Beside a node it is the template's epilogue,
  /// which takes the place of `results`.
  Kernel kernel;
  Expr part_distance;           ///< Of an epilogue that takes the result as two parts, or else 0.
  std::vector<Kernel> siblings; ///< The same kernel on other buffers, in the same launch.
  Tiling tiling;
  Device device;
  std::vector<const Origin*> origins;
  /// Why it is not a part of the last statement that writes what it reads.
  std::string_view apart;
  bool is_copy = false; ///< Of one whole buffer to another, element for element.

  /// If there are any, they are all that it does: each does the same work, and timing picks one.
  /// The first runs where nothing can be timed.
  std::vector<std::vector<Statement>> ways;

  LibraryEpilogue library_epilogue = LibraryEpilogue::none;

  /// Nothing moves across it or fuses across it.
  bool is_barrier = false;

  bool has_epilogue() const { return claimed_by != nullptr && results.empty(); }
  bool is(Op op) const { return node != nullptr && node->op == op; }
  bool is_input() const { return is(Op::parameter) || is(Op::held); }
  /// Whether torch gets its operands as tensors.
  bool goes_to_torch() const { return (is(Op::call) && claimed_by == nullptr) || is(Op::finish); }

  /// Calls `visit(buffer, is_written)` with a reference to each buffer that it names.
  template <class Visit> void for_each_buffer(const Visit& visit) {
    for (size_t k = 0; k <= siblings.size(); ++k) {
      for (Instruction& i : (k == 0 ? kernel : siblings[k - 1]).code) {
        if (i.is_access()) visit(i.buffer, i.code == Code::store);
      }
    }
    for (Place& operand : operands) visit(operand.buffer, false);
    for (int& result : results) visit(result, true);
    for (std::vector<Statement>& way : ways) {
      for (Statement& statement : way) statement.for_each_buffer(visit);
    }
  }
};

/// A graph as statements over buffers. It points into the graph, which must outlive it. Parameters
/// are statements too, and the last statement is the graph's `finish`.
struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Statement> statements;

  int add_buffer(Buffer buffer) {
    buffers.push_back(std::move(buffer));
    return static_cast<int>(buffers.size()) - 1;
  }
};

/// Gives each stored value a buffer, and a kernel of its own that computes it from other buffers.
Plan make_stages(const Graph& graph, const Options& options);

/// Drops each copy whose source can serve as its destination. This is what lets a scatter, a
/// mutating call or a matmul with an addend work in place, and a library write straight into an
/// output.
void elide_copies(Plan& plan);

/// Moves each write into a parameter, and the kernel that computes the new value, up to the last
/// use of what they touch, so that they fuse however many parameters there are.
void advance_writes(Plan& plan);

/// Merges kernels that pass data to each other or read the same data.
void fuse(Plan& plan, const Options& options);

/// On a GPU, has the kernel that writes a float8 tensor write its transposed copy too.
void fuse_transposes(Plan& plan, const Options& options);

/// Moves the kernels that follow a template into its epilogue, where it has one that can run them.
void attach_epilogues(Plan& plan, const Options& options);

/// Lets cuBLASLt sum a bias gradient or apply GELU within a GEMM, if timing shows a gain.
void attach_library_epilogues(Plan& plan, const Options& options);

/// Chooses each kernel's shape and tiling, and splits the reductions that need it.
void tile(Plan& plan, const Options& options);

/// Horizontal fusion: puts independent GPU kernels that differ only in their buffers into one
/// launch. An optimizer has one of each kind for every parameter, and a model for every layer.
void fuse_horizontally(Plan& plan, const Options& options);

/// Moves independent statements between the start of each collective and its wait.
void overlap_collectives(Plan& plan);

/// All of these, in that order.
Plan make_plan(const Graph& graph, const Options& options);

std::string to_string(const Plan& plan);

} // namespace hotpass
