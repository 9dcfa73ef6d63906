#pragma once

#include "support/error.h"

namespace hotpass {

/// An index is out of range. Python raises it as an `IndexError`, as eager does.
struct IndexError : Error {
  using Error::Error;
};

/// What a run reports when a condition on data or on sizes does not hold.
struct Failure {
  std::string message;
  bool is_index_error = false;

  [[noreturn]] void raise() const {
    if (is_index_error) fail<IndexError>(message);
    fail(message);
  }
  bool operator==(const Failure&) const = default;
};

} // namespace hotpass
