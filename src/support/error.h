#pragma once

#include <stdexcept>

#include "support/text.h"

namespace hotpass {

/// A mistake in what the caller passed, or a failure of the machine. The message is for users.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A broken invariant: a bug in Hotpass.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

template <class Kind = Error, class... Parts> [[noreturn]] void fail(const Parts&... parts) {
  throw Kind(str(parts...));
}

} // namespace hotpass

// Macros, so that the message is only put together on failure.

#define HOTPASS_CHECK(condition, ...)                                                              \
  ((condition) ? void() : ::hotpass::fail<::hotpass::Error>(__VA_ARGS__))

#define HOTPASS_ASSERT(condition, ...)                                                             \
  ((condition) ? void()                                                                            \
               : ::hotpass::fail<::hotpass::InternalError>(                                        \
                     "expected " #condition __VA_OPT__(": ", __VA_ARGS__)))
