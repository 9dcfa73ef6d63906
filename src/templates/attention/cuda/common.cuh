// What all of attention's kernels start with.

namespace flash {

constexpr float kLog2E = 1.4426950408889634f;

/// The widths that tensor cores work on. The columns past the true ones are zero.
constexpr int kQk = (kQkWidth + 15) / 16 * 16, kValue = (kValueWidth + 15) / 16 * 16;

#ifdef HAS_WGMMA
using namespace hopper;
using Tensor = TensorMap;
constexpr bool kHasWgmma = true;
#else
using Tensor = Heads;
constexpr bool kHasWgmma = false;
DEVICE void await_previous_kernel() {}
DEVICE void allow_next_kernel() {}
#endif

template <class T> DEVICE T* row_at(const Strided<T>& tensor, Place place) {
  return tensor.data + place.batch * tensor.batch_stride + place.head * tensor.head_stride +
         place.row * tensor.row_stride;
}

/// The sums of the 16 rows from `place` on.
DEVICE float* strip_at(const Sums& sums, Place place, int width) {
  const u32 strip = (place.batch * sums.heads + place.head) * sums.strips + u32(place.row) / 16;
  return sums.data + u64(strip) * (kWarpRows * width);
}

/// Of a query in a [batch, query_heads, queries] tensor.
DEVICE u64 query_index(const Problem& problem, Place place) {
  return u64(place.batch * problem.query_heads + place.head) * problem.queries + place.row;
}

} // namespace flash
