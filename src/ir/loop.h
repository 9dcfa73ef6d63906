#pragma once

// A loop is a call that the core runs itself. Its body is compiled once, whatever the trip count:
//
//     %h, %ys = runtime.loop((n), none, region(%h, %x, %w) { ... return (%next, %y) },
//                            [%h0], [%xs], [%w], false)
//
// The body takes the carried values, one slice of each sliced tensor, and the captured values. It
// returns the next carried values, and then what is to be stacked. The loop's results are the last
// carried values, and then the stacks.

#include "ir/graph.h"

namespace hotpass {

constexpr std::string_view kLoop = "runtime.loop";

struct LoopArgument {
  enum : uint8_t {
    trip_count, ///< None if there is a condition.
    condition,  ///< A region from the carried and captured values to an integer or a 0-d tensor.
    body,
    carried,
    sliced, ///< Along their first axis.
    captured,
    /// Whether the stacks are those of the carried values. If no iteration runs, each then holds
    /// the initial value.
    history,
    count,
  };
};

inline const Argument::List& loop_list(const Node& loop, size_t position) {
  return loop.arguments[position].as<Argument::List>();
}

void verify_loop(const Node& loop);

} // namespace hotpass
