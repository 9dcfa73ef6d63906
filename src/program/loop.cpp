#include "program/loop.h"

#include "ir/loop.h"
#include "program/pipeline.h"

namespace hotpass {
namespace {

/// Makes the entry point of a module from a region.
class RegionCompiler {
public:
  /// The results of the region at the positions in `written` go into parameters of their own.
  RegionCompiler(const Argument& region, const std::vector<size_t>& written)
      : region_(*region.as<Argument::Region>().graph), values_(region_) {
    const size_t parameters = region_.parameters().size();
    for (size_t k = 0; k < parameters; ++k) copy(*region_.nodes()[k]);
    std::vector<Value*> rows;
    for (size_t position : written) {
      Type type = dense(old_result(position)->type);
      type.offset = 0;
      rows.push_back(graph_.append({.op = Op::parameter}, {type}).result());
    }
    for (size_t k = parameters; k + 1 < region_.nodes().size(); ++k) copy(*region_.nodes()[k]);
    for (size_t k = 0; k < rows.size(); ++k) {
      Node write{.name = "aten.copy_.default"};
      write.arguments = {write.refer(rows[k]), write.refer(values_[old_result(written[k])]), false};
      graph_.append(std::move(write), {rows[k]->type});
    }
  }

  /// Returns the first `count` results. If they `are_carried`, each is a new tensor that is laid
  /// out as its parameter is.
  Program compile(size_t count, bool are_carried, const Options& options) && {
    Node finish{.op = Op::finish};
    Argument::List results(region_.outputs().begin(),
                           region_.outputs().begin() + static_cast<ptrdiff_t>(count));
    for (size_t k = 0; k < count; ++k) {
      if (old_result(k) == nullptr) continue;
      Value* value = values_[old_result(k)];
      if (are_carried && value->type.kind == Type::tensor) {
        Node clone{.name = "aten.clone.default"};
        clone.arguments = {clone.refer(value), {}};
        value = graph_.append(std::move(clone), {region_.nodes()[k]->type()}).result();
      }
      results[k] = finish.refer(value);
    }
    finish.arguments.emplace_back(std::move(results));
    graph_.append(std::move(finish), {});
    Module module;
    module.functions.push_back(std::move(graph_));
    return make_program(optimize(module, options, {}), options);
  }

private:
  const Value* old_result(size_t k) const { return region_.finish().value(region_.outputs()[k]); }

  /// Nodes are appended as they stand, since two equal calls are still two tensors.
  void copy(const Node& old) {
    Node node = old.with({});
    node.marks.backward = false; // The region runs as a whole.
    for (const Value* operand : old.operands) node.operands.push_back(values_[operand]);
    std::vector<Type> types;
    types.reserve(old.results.size());
    for (const Value& result : old.results) types.push_back(result.type);
    Node& added = graph_.append(std::move(node), std::move(types));
    for (size_t k = 0; k < old.results.size(); ++k) values_[&old.results[k]] = &added.results[k];
  }

  const Graph& region_;
  PerValue<Value*> values_;
  Graph graph_;
};

} // namespace

std::shared_ptr<LoopPrograms> compile_loop(const Node& loop, const std::vector<bool>& is_used,
                                           const Options& options) {
  using L = LoopArgument;
  const size_t carried = loop_list(loop, L::carried).size();
  const bool has_condition = !loop.arguments[L::condition].is_none();
  auto programs = std::make_shared<LoopPrograms>();
  std::vector<size_t> written;
  for (size_t k = carried; k < loop.results.size(); ++k) {
    // The first stack tells how often the condition has held.
    const bool is_needed = is_used[k] || (has_condition && programs->stacks.empty());
    if (!is_needed || loop.results[k].type.kind == Type::none) continue;
    programs->stacks.push_back(k);
    written.push_back(loop.arguments[L::history].as<bool>() ? k - carried : k);
  }
  programs->body = RegionCompiler(loop.arguments[L::body], written).compile(carried, true, options);
  if (has_condition)
    programs->condition =
        RegionCompiler(loop.arguments[L::condition], {}).compile(1, false, options);
  return programs;
}

} // namespace hotpass
