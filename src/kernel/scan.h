#pragma once

// A scan in the kernel IR. Its members are chained, since an instruction has few operands:
//
//     v2 = tuple v0
//     v3 = tuple v1 v2
//     v4 = scan_row v3       with a combiner
//     v5 = member #1 v4
//
// The combiner is a kernel of constants and `math`. With n members, its inputs 0 to n - 1 are the
// earlier tuple and the next n the later one. It stores member k into buffer k.

#include "ir/graph.h"
#include "kernel/kernel.h"

namespace hotpass {

/// Adds a scan of `members` with the combiner of `node`, and gives the members of its result.
std::vector<Id> add_scan(KernelBuilder& out, Code direction, const Node& node,
                         const std::vector<Id>& members);

/// The `tuple` instruction of each member of `scan`, in order.
template <class Instructions> std::vector<Id> tuple_of(const Instructions& code, Id scan) {
  std::vector<Id> links;
  for (Id link = code[scan].operands[0]; link != kNone; link = code[link].operands[1])
    links.insert(links.begin(), link);
  return links;
}

} // namespace hotpass
