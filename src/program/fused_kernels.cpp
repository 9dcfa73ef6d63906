#include "program/fused_kernels.h"

#include <utility>

#include "cpu/codegen.h"
#include "cuda/codegen/codegen.h"
#include "support/hash.h"

namespace hotpass {
namespace {

constexpr size_t kOperatorsInName = 4;

/// "aten._to_copy.default" is "to_copy".
std::string short_name(std::string_view op) {
  op.remove_prefix(op.find('.') + 1);
  op = op.substr(0, op.find('.'));
  if (op.starts_with("native_")) op.remove_prefix(7);
  std::string name;
  std::copy_if(op.begin(), op.end(), std::back_inserter(name), [&](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || (c == '_' && !name.empty());
  });
  return name;
}

/// What a profiler shows: the operators with the most work in the kernel, and a hash.
std::string kernel_name(const Statement& statement, std::string_view identity) {
  std::map<std::string, int> counts;
  for (const Origin* origin : statement.origins) ++counts[short_name(origin->op)];
  counts.erase("");
  std::vector<std::pair<std::string, int>> ranked(counts.begin(), counts.end());
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](auto& a, auto& b) { return a.second > b.second; });
  ranked.resize(std::min(ranked.size(), kOperatorsInName));
  return str("hotpass_",
             ranked.empty() ? "copy" : join(ranked, "_", [](auto& entry) { return entry.first; }),
             '_', hash_text(identity) % 10000);
}

} // namespace

RoutineTable::Use RoutineTable::find(const Statement& statement) {
  KernelSpec spec{.kernel = statement.kernel, .tiling = statement.tiling};
  if (!statement.siblings.empty()) spec.batch = batch_capacity(statement.kernel);
  std::vector<int> buffers;
  std::unordered_map<Expr, Expr> arguments;
  for (Instruction& i : spec.kernel.code) {
    if (i.code == Code::argument) {
      Expr formal = Expr::symbol(str("argument.", arguments.size()), 0, 0);
      arguments[formal] = std::exchange(i.expr, formal);
    }
    if (!i.is_access()) continue;
    auto position = std::find(buffers.begin(), buffers.end(), i.buffer) - buffers.begin();
    if (position == std::ssize(buffers)) {
      buffers.push_back(i.buffer);
      spec.parameters.push_back(
          {.dtype = i.dtype,
           .is_on_host = plan_.buffers[i.buffer].type.device != statement.device});
    }
    i.buffer = static_cast<int>(position);
    spec.parameters[position].is_written |= i.code == Code::store;
  }
  for (const Kernel& sibling : statement.siblings)
    std::ranges::copy(buffers_of(sibling), std::back_inserter(buffers));
  const Tiling& t = spec.tiling;
  std::string identity =
      str(spec.kernel, statement.device, join(std::array{t.lanes, t.unroll, t.across, t.down}), ' ',
          t.grid_across, ' ', t.grid_down, spec.batch > 0 ? " batch " : "",
          join(spec.parameters, " ", [](auto& p) { return p.is_on_host; }));
  auto [entry, is_new] = known_.emplace(identity, routines_.size());
  if (is_new) {
    spec.name = kernel_name(statement, identity);
    bool is_cuda = options_.target(statement.device).cuda;
    KernelSource source = is_cuda ? cuda::generate(spec, false) : cpu::generate(spec);
    routines_.push_back({std::move(spec), std::move(source), statement.device, is_cuda});
  }
  Shape sizes = routines_[entry->second].source.sizes;
  for (Expr& size : sizes) size = arguments.contains(size) ? arguments[size] : size;
  return {entry->second, std::move(buffers), std::move(sizes)};
}

} // namespace hotpass
