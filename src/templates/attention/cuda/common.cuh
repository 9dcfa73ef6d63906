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

// Two adjacent values, as memory and the matmuls take them.
#ifdef IS_FLOAT32
using Pair = float2;
DEVICE Pair pair_of(float low, float high) { return {low, high}; }
DEVICE float sum_of(Pair pair) { return pair.x + pair.y; }
DEVICE Pair masked(Pair pair, u32 mask) { return {mask & 1 ? pair.x : 0, mask >> 16 ? pair.y : 0}; }
#else
using Pair = u32;
DEVICE Pair pair_of(float low, float high) { return pack(low, high); }
DEVICE float sum_of(Pair pair) { return Element::low(pair) + Element::high(pair); }
DEVICE Pair masked(Pair pair, u32 mask) { return pair & mask; }
#endif

/// Tensors and tiles are addressed in units of 16 bits, of which a value takes this many.
constexpr int kUnits = sizeof(Pair) / 4;
constexpr bool kIsFloat32 = kUnits == 2;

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
