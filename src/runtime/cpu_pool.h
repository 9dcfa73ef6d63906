#pragma once

#include <cstddef>

/// CPU memory that is kept for reuse. The system's allocator hands large blocks back to the kernel,
/// and faulting their pages in again costs more than most kernels do.
///
/// The pool holds little more than the most that was ever in use at once.
namespace hotpass::pool {

/// Aligned to 64 bytes. Null if there is no memory.
void* acquire(size_t bytes);
void release(void* memory);

} // namespace hotpass::pool
