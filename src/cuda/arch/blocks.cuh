// The shapes of blocks and tiles, which the host and the kernels both see.

namespace warp {

/// Rows of a result that one matrix instruction leaves in a warp's registers.
constexpr int kWarpRows = 16;
constexpr int kPanelColumns = 64;
constexpr int kRowBytes = 128;

} // namespace warp

namespace hopper {

using namespace warp;

/// One warpgroup that loads, and two that compute.
constexpr int kThreads = 384;
constexpr int kSharedBytes = 227 * 1024;

} // namespace hopper
