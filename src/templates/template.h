#pragma once

// A kernel template is a kernel that is written by hand around hooks (kernel/hook.h), for work that
// fusion cannot generate, such as a main loop on tensor cores.
//
//     graph node ─ a template claims it ─ fusion fills its hooks ─ instantiate ─ Launch
//
// Each has a folder here and a row in table.cpp. Passes may know the operator that it claims, but
// memory planning, CUDA graphs, dumps and reports see an ordinary launch.

#include "ir/graph.h"
#include "ir/target.h"
#include "kernel/hook.h"
#include "templates/launcher.h"

namespace hotpass {

/// A node that a template has claimed, as the plan has placed it.
struct ClaimedNode {
  const Node& node;
  std::span<const Place> operands; ///< Like the node's.
  std::vector<Place> results;      ///< Empty if it has an epilogue, which stores what is needed.
  const Kernel& epilogue;
  Expr part_distance; ///< Between the two parts that the epilogue takes, or else 0.

  /// The operand that an argument refers to. It has no buffer if the argument is none.
  Place place(const Argument& argument) const {
    const auto* operand = argument.get<Argument::Operand>();
    return operand != nullptr ? operands[operand->index] : Place{};
  }
  Place place(size_t position) const { return place(node.arguments.at(position)); }
};

/// What fusion needs to know in order to fill a template's epilogue.
struct EpilogueRules {
  /// Whether the epilogue may take two parts of the result that are this far apart.
  bool (*pairs)(const Node& node, Expr distance);
  /// Whether it can run this epilogue.
  bool (*accepts)(const Node& node, const Kernel& epilogue);
  /// Whether a library can run the node too. The template then gets it only with an epilogue that
  /// saves enough, and timing chooses between the two.
  bool (*has_library)(const Node& node, const Options& options);
};

struct KernelTemplate {
  /// A graph pass that runs after `decompose`. It lays out the operands of the nodes that the
  /// template will take, and hands the others of their kind to a library.
  std::string_view pass_name;
  Graph (*lower)(const Graph& graph, const Options& options);
  /// Whether it runs this node. It may take a `call`, whose results the runtime then allocates.
  bool (*claims)(const Node& node, const Options& options);
  /// Chooses a configuration for the target, and writes its source.
  Instance (*instantiate)(const ClaimedNode& claimed, const Options& options);
  const EpilogueRules* epilogue = nullptr; ///< Null if it has none.
  /// Whether it stays within its buffers, whatever offsets and indices its operands hold.
  bool bounds_indices = false;
};

/// All of them, in the order in which they are asked.
std::span<const KernelTemplate* const> kernel_templates();

/// The first that claims `node`, or null.
const KernelTemplate* template_for(const Node& node, const Options& options);

} // namespace hotpass
