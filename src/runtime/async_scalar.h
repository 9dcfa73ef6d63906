#pragma once

#include <mutex>

#include "runtime/frame.h"

/// Brings a count from a GPU to the host without draining the GPU's queue.
///
/// Forward posts the count and keeps a handle, a plain integer. Backward collects it. The count
/// says how much work may be skipped, so 0 is always a safe answer.
namespace hotpass::runtime {

/// Starts the copy. A handle below zero carries the count itself.
int64_t post(Frame& frame, const View& count);

/// Collects the counts of one program, each of which comes from a numbered source.
///
/// Waiting keeps the host from running ahead. So where the last step's count was 0, one that
/// `may_guess` takes this step's to be 0 too, and only looks at it a step later.
class AsyncScalarReader {
public:
  explicit AsyncScalarReader(bool may_guess) : may_guess_(may_guess) {}

  int64_t collect(Frame& frame, int64_t handle, int64_t source);

private:
  bool may_guess_;
  std::mutex mutex_;
  std::map<int64_t, int64_t> previous_; ///< The last handle of each source.
};

} // namespace hotpass::runtime
