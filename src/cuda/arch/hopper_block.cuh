// The shape of a block, which the host and the kernels for Hopper both see.

namespace hopper {

/// One warpgroup that loads, and two that compute.
constexpr int kThreads = 384;
constexpr int kSharedBytes = 227 * 1024;
/// Rows of a tile that one warp holds in its registers.
constexpr int kWarpRows = 16;

} // namespace hopper
