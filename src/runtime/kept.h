#pragma once

#include "program/program.h"
#include "runtime/host.h"

namespace hotpass::runtime {

/// What one forward leaves for its backward outside autograd: see `plan_keeping`.
class Kept {
public:
  /// Takes the saved sizes and the kept tensors out of the results of forward.
  /// It holds a reference to `waiting` until backward has freed them.
  Kept(const Keeping& keeping, std::vector<Item>& results, std::shared_ptr<void> waiting);
  Kept(const Kept&) = delete;
  Kept& operator=(const Kept&) = delete;

  /// The inputs of backward, given the other saved tensors and then the tangents. Unless it is to
  /// run `again`, this is left empty, so that backward frees each tensor after its last use.
  std::vector<Item> complete(std::vector<Item> given, bool again);

private:
  std::vector<Item> items_;  ///< In backward's order.
  std::vector<size_t> gaps_; ///< Where the other saved tensors belong.
  std::shared_ptr<void> waiting_;
};

} // namespace hotpass::runtime
