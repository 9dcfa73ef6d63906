#include "program/keeping.h"

#include "ir/template_call.h"
#include "program/capturable_calls.h"

namespace hotpass {
namespace {

/// For each saved tensor, whether backward may hand it to torch.
std::vector<bool> seen_by_torch(const Partition& halves) {
  PerValue<bool> is_seen(halves.backward);
  for (const auto& node : halves.backward.nodes()) {
    const bool calls_torch =
        node->op == Op::call && !is_capturable_call(*node) && !is_template_call(*node);
    if (node->op != Op::finish && !calls_torch) continue;
    for (Value* operand : node->operands) is_seen[storage_of(operand)] = true;
  }
  auto parameters = halves.backward.parameters();
  std::vector<bool> seen(halves.saved_tensors);
  for (size_t k = 0; k < seen.size(); ++k) seen[k] = is_seen[parameters[halves.saved_sizes + k]];
  return seen;
}

} // namespace

void plan_keeping(Program& forward, const Partition& halves) {
  std::vector<Allocation*> own(forward.buffer_count);
  std::vector<bool> needs_tensor(forward.buffer_count);
  for (Action& action : forward.actions) {
    for (Allocation& allocation : action.allocations) {
      if (allocation.owner == Allocation::backward) own[allocation.view.buffer] = &allocation;
    }
    if (const auto* call = std::get_if<TorchCall>(&action.work); call && !call->has_targets()) {
      for (const View& operand : call->operands) needs_tensor[operand.buffer] = true;
    }
  }
  const auto& results = forward.graph->outputs();
  auto view_of = [&](size_t result) -> const View* {
    const auto* operand = results[result].get<Argument::Operand>();
    return operand != nullptr ? &forward.outputs[operand->index] : nullptr;
  };
  Keeping& keeping = forward.keeping;
  keeping.first = results.size() - halves.saved_sizes - halves.saved_tensors;
  keeping.is_kept.resize(halves.saved_tensors);
  for (size_t k = 0; k < keeping.first; ++k) {
    if (const View* view = view_of(k)) own[view->buffer] = nullptr;
  }
  std::vector<int> positions(forward.buffer_count, -1);
  for (size_t k = 0; k + forward.held.size() < forward.inputs.values.size(); ++k)
    positions[forward.inputs.values[k].view.buffer] = static_cast<int>(k);

  std::vector<bool> seen = seen_by_torch(halves);
  std::vector<Allocation*> kept;
  for (size_t k = 0; k < halves.saved_tensors; ++k) {
    const View* view = view_of(keeping.first + k);
    if (view == nullptr) continue;
    if (seen[k] || view->kind != Type::tensor) needs_tensor[view->buffer] = true;
    if (view->kind != Type::tensor) continue;
    if (own[view->buffer] != nullptr) {
      kept.push_back(own[view->buffer]);
    } else if (positions[view->buffer] >= 0 && view->is_whole) {
      keeping.inputs.push_back(positions[view->buffer]);
    } else {
      continue;
    }
    keeping.is_kept[k] = true;
  }
  for (Allocation* allocation : kept) {
    if (!needs_tensor[allocation->view.buffer]) allocation->owner = Allocation::kept;
  }
  for (const Value* gradient : halves.backward.finish().operands) {
    if (gradient->type.kind == Type::tensor && gradient->type.numel().constant())
      keeping.gradient_bytes.push_back(gradient->type.bytes_hint());
  }
}

void mark_freed_inputs(Program& backward, const Partition& halves) {
  const Node& finish = halves.forward.finish();
  const Argument::List& results = halves.forward.outputs();
  const size_t first = results.size() - halves.saved_sizes - halves.saved_tensors;
  PerValue<bool> is_output(halves.forward);
  for (size_t k = 0; k < first + halves.saved_tensors; ++k) {
    Value* value = finish.value(results[k]);
    if (value == nullptr) continue;
    Value* storage = storage_of(value);
    if (k < first) {
      is_output[storage] = true;
    } else if (storage->node->op != Op::parameter && storage->node->op != Op::held) {
      backward.inputs.values[halves.saved_sizes + k - first].is_freed = !is_output[storage];
    }
  }
}

} // namespace hotpass
