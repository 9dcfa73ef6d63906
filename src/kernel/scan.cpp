#include "kernel/scan.h"

#include "ir/scan.h"
#include "kernel/formula.h"

namespace hotpass {
namespace {

Kernel combiner_of(const Node& scan) {
  const Argument::Region region = make_combiner(
      scan.operands, [&](Builder& out, const auto& both) { return combine(out, scan, both); });
  const Graph& graph = *region.graph;
  const PerValue<Place> nowhere(graph);
  FormulaWriter out(nowhere, 1, 1);
  int count = 0;
  for (const Value* input : graph.parameters())
    out.bind(input, {},
             out.add({.code = Code::input, .dtype = input->type.dtype, .buffer = count++}));
  count = 0;
  for (const Value* result : graph.finish().operands)
    out.store(count++, 0, out.element(result, {}), Level::element);
  return pruned(out.kernel);
}

} // namespace

std::vector<Id> add_scan(KernelBuilder& out, Code direction, const Node& node,
                         const std::vector<Id>& members) {
  Id tuple = kNone;
  for (Id member : members) {
    tuple = out.add({.code = Code::tuple,
                     .dtype = out.kernel.code[member].dtype,
                     .operands = {member, tuple, kNone}});
  }
  const Id scan = out.add({.code = direction,
                           .operands = {tuple, kNone, kNone},
                           .combiner = std::make_shared<const Kernel>(combiner_of(node))});
  std::vector<Id> results;
  results.reserve(members.size());
  for (int k = 0; k < std::ssize(members); ++k) {
    results.push_back(out.add({.code = Code::member,
                               .dtype = node.results[k].type.dtype,
                               .operands = {scan, kNone, kNone},
                               .buffer = k}));
  }
  return results;
}

} // namespace hotpass
