#include "bindings/describe.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "program/account.h"

namespace hotpass {
namespace {

namespace nb = nanobind;

/// As the report's JSON spells it.
const char* name_of(WorkKind kind) {
  switch (kind) {
  case WorkKind::fused_kernel: return "kernel";
  case WorkKind::matmul: return "product";
  case WorkKind::attention: return "attention";
  case WorkKind::torch_call: return "call";
  case WorkKind::check: break;
  }
  return "check";
}

nb::dict to_python(const ActionAccount& account) {
  nb::list origins;
  for (const Origin* origin : account.origins)
    origins.append(nb::make_tuple(origin->op, origin->line));
  nb::dict action;
  action["kind"] = name_of(account.action.summary.kind);
  action["name"] = account.name;
  action["device"] = to_string(account.action.device);
  action["origins"] = origins;
  action["reason"] = std::string(account.action.summary.reason);
  action["after"] = account.after;
  action["bytes"] = account.bytes;
  action["flops"] = account.flops;
  return action;
}

/// Gathers the halves of a step.
class Description {
public:
  void add(const runtime::Runner& runner, const char* direction) {
    const Program& program = runner.program();
    std::vector<runtime::Stopwatch::Seconds> seconds;
    std::vector<int64_t> sizes;
    if (std::shared_ptr<const runtime::Stopwatch> timed = runner.latest_timed_run()) {
      nb::gil_scoped_release unlocked;
      seconds = timed->seconds();
      sizes = timed->sizes;
      symbols_.merge(program.sizes.symbols_in(sizes));
    }
    std::vector<ActionAccount> accounts = account_for(program, sizes);
    size_t first = actions_.size();
    for (size_t k = 0; k < accounts.size(); ++k) {
      if (std::optional<size_t>& after = accounts[k].after) *after += first;
      nb::dict action = to_python(accounts[k]);
      action["direction"] = direction;
      action["seconds"] = seconds.empty() ? std::nullopt : std::optional(seconds[k].working);
      action["paused_seconds"] = seconds.empty() ? 0 : seconds[k].paused;
      actions_.append(action);
    }
    for (const auto& routine : program.routines) {
      // A template's source is mostly the same few thousand lines.
      if (!routine->is_template) code_[routine->name.c_str()] = routine->text;
    }
  }

  nb::dict with(const MemoryPlan& memory) const {
    constexpr const char* kRoles[] = {"input", "temporary", "output", "saved", "gradient"};
    nb::list lifetimes;
    for (const Lifetime& life : memory.lifetimes) {
      int64_t bytes = life.begin < life.end ? evaluate(life.bytes, symbols_) : 0;
      if (bytes == 0) continue;
      nb::dict entry;
      entry["role"] = kRoles[life.role];
      entry["device"] = to_string(life.device);
      entry["bytes"] = bytes;
      entry["begin"] = life.begin;
      entry["end"] = life.role == Lifetime::input ? memory.length + 1 : life.end;
      entry["origin"] = nb::make_tuple(life.origin.op, life.origin.line);
      lifetimes.append(entry);
    }
    nb::dict result;
    result["actions"] = actions_;
    result["code"] = code_;
    result["lifetimes"] = lifetimes;
    return result;
  }

private:
  nb::list actions_;
  nb::dict code_;
  SymbolValues symbols_;
};

} // namespace

nb::dict describe(const Compilation& compilation, const runtime::Runner& forward,
                  const runtime::Runner* backward) {
  Description description;
  description.add(forward, "forward");
  if (backward == nullptr) return description.with(forward.program().memory);
  description.add(*backward, "backward");
  return description.with(plan_step(forward.program().memory, backward->program().memory,
                                    compilation.saved_tensors(), compilation.saved_sizes()));
}

} // namespace hotpass
