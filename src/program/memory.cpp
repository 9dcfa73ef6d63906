#include "program/memory.h"

#include <numeric>

namespace hotpass {
namespace {

Expr bytes_of(const Buffer& buffer) {
  if (buffer.type.kind != Type::tensor) return 0;
  return buffer.source == Buffer::returned && buffer.is_shared ? 0 : span_bytes(buffer.type);
}

Origin origin_of(const Buffer& buffer, const Statement& statement) {
  if (buffer.origin != nullptr) return *buffer.origin;
  if (statement.node != nullptr) return statement.node->origin ? *statement.node->origin : Origin{};
  return statement.origins.empty() || statement.origins.back() == nullptr
             ? Origin{}
             : *statement.origins.back();
}

} // namespace

int64_t evaluate(Expr e, const SymbolValues& values) {
  return evaluate(e, [&](const Atom& atom) {
    auto found = values.find(atom.name);
    return found != values.end() ? found->second : atom.hint;
  });
}

Expr span_bytes(const Type& type) {
  Expr span = 1;
  for (int k = 0; k < type.rank(); ++k) span = span + (type.sizes[k] - 1) * type.strides[k];
  return max(span, 0) * size_of(type.dtype);
}

std::vector<int64_t> MemoryPlan::profile(Device device, const SymbolValues& values) const {
  std::vector<int64_t> changes(length + 2);
  for (const Lifetime& life : lifetimes) {
    if (life.device != device || life.begin >= life.end) continue;
    int64_t bytes = evaluate(life.bytes, values);
    size_t end = life.role == Lifetime::input ? length + 1 : life.end;
    changes[life.begin] = saturating_add(changes[life.begin], bytes);
    changes[end] = saturating_add(changes[end], -bytes);
  }
  changes.pop_back();
  std::partial_sum(changes.begin(), changes.end(), changes.begin(), saturating_add);
  return changes;
}

int64_t MemoryPlan::peak(Device device, const SymbolValues& values) const {
  return std::ranges::max(profile(device, values));
}

int64_t MemoryPlan::input_bytes(Device device, const SymbolValues& values) const {
  int64_t total = 0;
  for (const Lifetime& life : lifetimes) {
    if (life.device == device && life.role == Lifetime::input)
      total = saturating_add(total, evaluate(life.bytes, values));
  }
  return total;
}

MemoryPlan plan_memory(Plan& plan) {
  MemoryPlan memory{.lifetimes = std::vector<Lifetime>(plan.buffers.size())};
  for (Statement& statement : plan.statements) {
    bool is_input = statement.is_input();
    statement.for_each_buffer([&](int index, bool) {
      Lifetime& life = memory.lifetimes[index];
      if (life.end == 0) {
        const Buffer& buffer = plan.buffers[index];
        life = {.role = is_input ? Lifetime::input : Lifetime::temporary,
                .device = buffer.type.device,
                .bytes = bytes_of(buffer),
                .begin = is_input ? 0 : memory.length,
                .origin = origin_of(buffer, statement)};
      }
      life.end = memory.length + 1;
      if (statement.is(Op::finish) && life.role == Lifetime::temporary)
        life.role = Lifetime::output;
    });
    if (statement.is(Op::parameter)) memory.parameters.push_back(statement.results[0]);
    if (statement.is(Op::finish)) {
      for (const Argument& result : statement.node->arguments[0].as<Argument::List>()) {
        const auto* operand = result.get<Argument::Operand>();
        memory.results.push_back(operand != nullptr ? statement.operands[operand->index].buffer
                                                    : -1);
      }
    } else if (!is_input) {
      ++memory.length;
    }
  }
  return memory;
}

MemoryPlan plan_step(const MemoryPlan& forward, const MemoryPlan& backward, size_t saved_tensors,
                     size_t saved_sizes) {
  MemoryPlan step = forward;
  step.length += backward.length;
  step.results.resize(forward.results.size() - saved_tensors - saved_sizes);
  std::vector<Lifetime> later = backward.lifetimes;
  for (Lifetime& life : later) {
    if (life.role == Lifetime::gradient) { // One that backward adds to is there throughout.
      life.begin = 0;
      life.end = step.length + 1;
      continue;
    }
    if (life.end == 0) continue;
    life.begin += forward.length;
    life.end += forward.length;
    life.role = life.role == Lifetime::output ? Lifetime::gradient : Lifetime::temporary;
  }
  for (size_t k = 0; k < saved_tensors; ++k) {
    Lifetime& copy = later[backward.parameters[saved_sizes + k]];
    Lifetime& life = step.lifetimes[forward.results[step.results.size() + k]];
    life.end = std::max(life.end, copy.end);
    if (life.role == Lifetime::output) life.role = Lifetime::saved;
    copy = {};
  }
  for (int buffer : step.results) {
    if (buffer < 0 || step.lifetimes[buffer].role == Lifetime::input) continue;
    step.lifetimes[buffer].role = Lifetime::output;
    step.lifetimes[buffer].end = step.length + 1;
  }
  step.lifetimes.insert(step.lifetimes.end(), later.begin(), later.end());
  return step;
}

} // namespace hotpass
