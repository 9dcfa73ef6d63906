#include "fusion/plan.h"

#include "kernel/transforms.h"
#include "kernel/verify.h"

namespace hotpass {

namespace {

void tile(std::vector<Statement>& untiled, Plan& plan, const Options& options) {
  std::vector<Statement> statements;
  for (Statement& statement : untiled) {
    for (std::vector<Statement>& way : statement.ways) tile(way, plan, options);
    if (statement.node == nullptr) {
      const Target& target = options.target(statement.device);
      statement.kernel = overlap_pieces(choose_width(statement.kernel));
      if (target.cuda) statement.kernel = pair_rows(statement.kernel, target);
      statement.tiling = choose_tiling(statement.kernel, target);
      if (statement.tiling.split) {
        auto [partial, total] = split_reductions(
            statement.kernel, *statement.tiling.split, statement.tiling.parts(),
            [&](DType dtype, Expr size) {
              return plan.add_buffer(
                  {dense({.dtype = dtype, .device = statement.device, .sizes = {size}})});
            });
        statement.kernel = std::move(partial);
        statements.push_back(statement);
        statement.kernel = std::move(total);
        statement.apart = "it combines the partial results of that kernel's threads";
        statement.tiling = choose_tiling(statement.kernel, target, false);
      } else if (target.cuda && statement.tiling.loops) {
        statement.kernel = merge_softmax_walks(statement.kernel);
      }
    }
    statements.push_back(std::move(statement));
  }
  untiled = std::move(statements);
}

std::string listing_of(const std::vector<Statement>& statements, const Plan& plan) {
  std::string text;
  auto describe = [&](int buffer) { return str('#', buffer, ": ", plan.buffers[buffer].type); };
  for (const Statement& statement : statements) {
    if (!statement.ways.empty()) {
      text += str("either\n",
                  join(statement.ways, "or\n", [&](auto& way) { return listing_of(way, plan); }),
                  "end\n");
      continue;
    }
    if (statement.node == nullptr) {
      text += to_string(statement.kernel);
      if (!statement.siblings.empty())
        text += str("and ", statement.siblings.size(), " more like it\n");
      continue;
    }
    text += str(
        join(statement.results, ", ", describe), statement.results.empty() ? "" : " = ",
        statement.node->op == Op::call ? statement.node->name : str(statement.node->op), '(',
        join(statement.operands, ", ", [](const Place& place) { return str('#', place.buffer); }),
        ")\n");
    if (statement.has_epilogue()) text += str("with the epilogue ", statement.kernel);
  }
  return text;
}

void verify_kernels(const std::vector<Statement>& statements) {
  for (const Statement& statement : statements) {
    verify_generated(statement.kernel);
    for (const Kernel& sibling : statement.siblings) verify_generated(sibling);
    for (const std::vector<Statement>& way : statement.ways) verify_kernels(way);
  }
}

} // namespace

void tile(Plan& plan, const Options& options) { tile(plan.statements, plan, options); }

Plan make_plan(const Graph& graph, const Options& options) {
  Plan plan = make_stages(graph, options);
  elide_copies(plan);
  advance_writes(plan);
  fuse(plan, options);
  fuse_transposes(plan, options);
  attach_epilogues(plan, options);
  attach_library_epilogues(plan, options);
  tile(plan, options);
  if (options.uses(Optimization::horizontal_fusion)) fuse_horizontally(plan, options);
  overlap_collectives(plan);
  if (options.verify) verify_kernels(plan.statements);
  return plan;
}

std::string to_string(const Plan& plan) { return listing_of(plan.statements, plan); }

} // namespace hotpass
