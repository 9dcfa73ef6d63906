#include "program/speculation.h"

#include <set>

#include "passes/passes.h"
#include "program/capturable_calls.h"
#include "templates/template.h"

namespace hotpass {
namespace {

/// With fewer, as one layer has, the guards take little longer than speculating does.
constexpr int64_t kFewestGuardedInputs = 32;
constexpr size_t kFewestPrefixActions = 4;
/// The host's time from a call to its graph, with cold caches.
constexpr double kSecondsOfCall = 500e-6, kSecondsOfInput = 10e-6;
/// A statement is timed by its traffic alone. That errs towards a long prefix, which costs little.
constexpr double kSecondsOfLaunch = 2e-6, kBytesInSecond = 2.5e12;
/// A larger check would take a noticeable time to repeat.
constexpr int64_t kMostPostponedElements = int64_t{1} << 20;

bool varies_with(const Kernel& kernel, KernelVariable variable) {
  return std::ranges::any_of(kernel.code,
                             [&](const Instruction& i) { return uses_variable(i.expr, variable); });
}

/// The checks of `kernel` alone, as one row if they vary along one axis. Nothing if they are large.
std::optional<Kernel> checks_of(const Kernel& kernel) {
  KernelBuilder without_stores(kernel.rows, kernel.columns);
  without_stores.splice(kernel, kernel.row(), kernel.column(), [](Id, Instruction& i) {
    i.level = Level::element;
    return i.code == Code::store ? std::optional(kNone) : std::nullopt;
  });
  const Kernel checks = pruned(without_stores.kernel);
  if (checks.is_rowwise() || checks.is_columnwise() || varies_with(checks, kPart))
    return std::nullopt;

  const Expr rows = varies_with(checks, kRow) ? checks.rows : 1;
  const bool is_flat = !varies_with(checks, kColumn);
  KernelBuilder out(is_flat ? 1 : rows, is_flat ? rows : checks.columns);
  out.splice(checks, is_flat ? out.kernel.column() : out.kernel.row(), out.kernel.column());
  if ((out.kernel.rows * out.kernel.columns).hint() > kMostPostponedElements) return std::nullopt;
  return std::move(out.kernel);
}

/// `kernel`, with 0 for each value whose check fails.
Kernel without_checks(const Kernel& kernel) {
  KernelBuilder out(kernel.rows, kernel.columns);
  out.splice(kernel, kernel.row(), kernel.column(), [&](Id, Instruction& i) -> std::optional<Id> {
    if (i.code != Code::require) return std::nullopt;
    return out.math(Math::where, i.dtype, i.operands[0], i.operands[1],
                    out.constant(int64_t{0}, i.dtype));
  });
  return pruned(out.kernel);
}

template <class Test> bool has_argument(const Node& node, const Test& test) {
  bool is_found = false;
  for_each_leaf(node.arguments, [&](const Argument& argument) { is_found |= test(argument); });
  return is_found;
}

bool is_checking_region(const Argument& argument) {
  const auto* region = argument.get<Argument::Region>();
  return region != nullptr && std::ranges::any_of(region->graph->nodes(), [](const auto& node) {
           return node->op == Op::gather || node->op == Op::require;
         });
}

/// Draws from torch's generator, and reads nothing.
bool only_draws(const Node& node) {
  return node.marks.random && node.operands.empty() && node.name.starts_with("aten.") &&
         !has_argument(node,
                       [](const Argument& a) { return a.get<Argument::Object>() != nullptr; });
}

class PrefixFinder {
public:
  PrefixFinder(Plan& plan, const Options& options)
      : plan_(plan), options_(options), is_data_(plan.buffers.size()) {
    for (size_t k = 0; k < is_data_.size(); ++k)
      is_data_[k] = plan.buffers[k].source != Buffer::allocated;
  }

  SpeculativePrefix run() {
    std::vector<Statement>& statements = plan_.statements;
    const int64_t inputs = std::ranges::count_if(statements, &Statement::is_input);
    const auto first_on_gpu = std::ranges::find_if(statements, [&](const Statement& statement) {
      return statement.node == nullptr && options_.target(statement.device).cuda;
    });
    if (inputs < kFewestGuardedInputs || first_on_gpu == statements.end()) return {};
    prefix_.device = first_on_gpu->device;

    size_t end = 0;
    double seconds = kSecondsOfCall + kSecondsOfInput * static_cast<double>(inputs);
    for (; end < statements.size() && seconds > 0; ++end) {
      if (statements[end].is_input()) continue;
      if (!admit(end)) break;
      ++prefix_.actions;
      seconds -= duration(statements[end]);
    }
    if (prefix_.actions < kFewestPrefixActions) return {};
    postpone_checks(end);
    return prefix_;
  }

private:
  /// Takes the statement into the prefix, if it may run ahead.
  bool admit(size_t position) {
    Statement& statement = plan_.statements[position];
    std::optional<Kernel> checks;
    if (statement.node == nullptr && statement.siblings.empty() && checks_data(statement.kernel))
      checks = checks_of(statement.kernel);
    if (!checks && !is_harmless(statement)) return false;
    if (checks) std::ranges::for_each(buffers_of(*checks), [&](int b) { checked_.insert(b); });

    bool reads_data = false, overwrites = false;
    statement.for_each_buffer([&](int buffer, bool is_written) {
      reads_data |= is_data_[buffer];
      overwrites |= is_written &&
                    (plan_.buffers[buffer].source == Buffer::given || checked_.contains(buffer));
    });
    if (overwrites) return false;
    statement.for_each_buffer([&](int buffer, bool is_written) {
      if (is_written && reads_data) is_data_[buffer] = true;
    });
    prefix_.draws |= statement.node != nullptr && only_draws(*statement.node);
    if (checks) postponed_.emplace_back(position, std::move(*checks));
    return true;
  }

  /// Whether a check depends on more than sizes. One that does not has passed in an earlier run.
  bool checks_data(const Kernel& kernel) const {
    std::vector<bool> is_data;
    for (const Instruction& i : kernel.code) {
      bool depends = i.code == Code::input || (i.code == Code::load && is_data_[i.buffer]);
      for_each_input(i, [&](Id input) { depends |= is_data[input]; });
      if (depends && i.code == Code::require) return true;
      is_data.push_back(depends);
    }
    return false;
  }

  /// Whether no value in its operands can make it fault.
  bool is_harmless(const Statement& statement) const {
    auto checks = [&](const Kernel& kernel) { return checks_data(kernel); };
    if (checks(statement.kernel) || std::ranges::any_of(statement.siblings, checks)) return false;
    for (const std::vector<Statement>& way : statement.ways) {
      // `is_data_` does not cover what one part of a way passes to the next.
      for (const Statement& part : way) {
        if (part.kernel.has(Code::require) || !is_harmless(part)) return false;
      }
    }
    if (statement.node == nullptr) return true;

    const Node& node = *statement.node;
    if (statement.goes_to_torch()) {
      if (only_draws(node)) return node.type().device == prefix_.device;
      if (node.name == kPost) return true;
      if (!is_capturable_call(node)) return false;
      if (node.operands.size() == 1) return true; // It has nothing to index into.
    }
    if (has_argument(node, is_checking_region)) return false;
    if (statement.claimed_by != nullptr && statement.claimed_by->bounds_indices) return true;
    // The others take offsets and indices on trust.
    auto may_be_offsets = [&](const Place& operand) {
      return is_data_[operand.buffer] && operand.type.rank() > 0 &&
             (operand.type.dtype == DType::i32 || operand.type.dtype == DType::i64);
    };
    return std::ranges::none_of(statement.operands, may_be_offsets);
  }

  double duration(Statement& statement) const {
    std::set<int> buffers;
    statement.for_each_buffer([&](int buffer, bool) { buffers.insert(buffer); });
    double bytes = 0;
    for (int buffer : buffers) {
      const Type& type = plan_.buffers[buffer].type;
      if (!type.has_elements()) continue;
      int64_t elements = type.numel().hint();
      if (statement.node == nullptr) // A gather reads only a part of its table.
        elements = std::min(elements, (statement.kernel.rows * statement.kernel.columns).hint());
      bytes += static_cast<double>(elements) * static_cast<double>(size_of(type.dtype));
    }
    return kSecondsOfLaunch + bytes / kBytesInSecond;
  }

  void postpone_checks(size_t end) {
    std::vector<Statement> added;
    for (auto& [position, checks] : postponed_) {
      Statement& original = plan_.statements[position];
      original.kernel = without_checks(original.kernel);
      const Tiling tiling = choose_tiling(checks, options_.target(original.device), false);
      added.push_back({.kernel = std::move(checks),
                       .tiling = tiling,
                       .device = original.device,
                       .origins = original.origins,
                       .apart = "it checks indices once the guards have passed"});
    }
    plan_.statements.insert(plan_.statements.begin() + static_cast<ptrdiff_t>(end),
                            std::make_move_iterator(added.begin()),
                            std::make_move_iterator(added.end()));
  }

  Plan& plan_;
  const Options& options_;
  SpeculativePrefix prefix_;
  std::vector<bool> is_data_; ///< For each buffer, whether its values depend on more than sizes.
  std::set<int> checked_;     ///< The buffers that postponed checks read.
  std::vector<std::pair<size_t, Kernel>> postponed_; ///< Each with the statement that it is from.
};

} // namespace

SpeculativePrefix plan_speculation(Plan& plan, const Options& options) {
  // Where CUDA graphs are off, memory is tight.
  if (!options.uses(Optimization::cuda_graphs) || options.skipped_passes.contains(kSpeculation))
    return {};
  return PrefixFinder(plan, options).run();
}

} // namespace hotpass
