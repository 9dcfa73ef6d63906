#pragma once

#include "ir/builder.h"

// Activation checkpointing: the regions whose nodes are marked `recompute`.
namespace hotpass {

/// Whether a node costs more than the pointwise work that any kernel may repeat for free.
bool is_heavy(const Node& node);

enum class Checkpoint : uint8_t {
  outside, ///< The value may be saved.
  cheap,   ///< It is to be recomputed, by pointwise work alone.
  heavy,   ///< It is to be recomputed, which runs heavy nodes of its region again.
};

/// A view or a `buffer` belongs to the region of its operand, whichever node it was made for.
PerValue<Checkpoint> find_checkpointed(const Graph& graph);

// A call that may draw random numbers, as any custom operator may, is recomputed as eager does it:
//
//     %state = runtime.generator_state(device)                # forward
//     %y = my.op(%x)
//     %y = runtime.repeat(%state, device, "my.op", %x)        # backward

/// False if the call may have a generator of its own.
bool can_repeat(const Node& node);
/// The state of torch's generators, for a `call` that comes next.
Value* record_generators(Builder& out, const Node& call);
/// Runs `call` again on `operands`, from that state, and leaves the generators as they are.
std::vector<Value*> repeat(Builder& out, const Node& call, std::vector<Value*> operands,
                           Value* state);

} // namespace hotpass
