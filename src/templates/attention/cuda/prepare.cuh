// The memory-bound kernel before backward. It computes `delta`, and zeroes the sums. It walks the
// heads from last to first, so that backward starts on what it has left in the L2 cache.

namespace flash {

DEVICE float dot(u32 a, u32 b) {
  if (kIsFloat32) return bit_cast<f32>(a) * bit_cast<f32>(b);
  return fmaf(Element::low(a), Element::low(b), Element::high(a) * Element::high(b));
}

DEVICE float dot(uint4 a, uint4 b) {
  return (dot(a.x, b.x) + dot(a.y, b.y)) + (dot(a.z, b.z) + dot(a.w, b.w));
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    KERNEL_NAME(const __grid_constant__ Prepare parameters) {
  constexpr int kVectors = kValueWidth * kUnits / 8, kLanesPerRow = kVectors % 16 == 0 ? 16 : 8;
  constexpr int kRowsAtOnce = kSmallThreads / kLanesPerRow, kPasses = kPrepareRows / kRowsAtOnce;
  constexpr int kEach = (kVectors + kLanesPerRow - 1) / kLanesPerRow;
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 line = block / parameters.blocks_per_head;
  const int batch = line / parameters.heads, head = line % parameters.heads;
  const int first = block % parameters.blocks_per_head * kPrepareRows + threadIdx.x / kLanesPerRow;
  const int first_vector = threadIdx.x % kLanesPerRow;
  await_previous_kernel();
  allow_next_kernel();

  uint4 out[kPasses][kEach] = {}, d_out[kPasses][kEach] = {}, remainder[kPasses][kEach] = {};
  EACH(pass, kPasses) EACH(k, kEach) {
    const Place place{min(first + pass * kRowsAtOnce, parameters.rows - 1), head, batch};
    const int vector = first_vector + k * kLanesPerRow;
    if (vector >= kVectors) continue;
    // Nothing reads `out` again, so it should be the first to leave the cache.
    out[pass][k] = __ldcs(reinterpret_cast<const uint4*>(row_at(parameters.out, place)) + vector);
    d_out[pass][k] = reinterpret_cast<const uint4*>(row_at(parameters.d_out, place))[vector];
    if (kHasRemainder)
      remainder[pass][k] =
          __ldcs(reinterpret_cast<const uint4*>(row_at(parameters.remainder, place)) + vector);
  }

  if (block == 0 && threadIdx.x < kMostPasses) parameters.counters[threadIdx.x] = 0;
  const i64 begin = block * parameters.zero_vectors_per_block;
  const i64 end = min(begin + parameters.zero_vectors_per_block, parameters.zero_vectors);
  for (i64 i = begin + threadIdx.x; i < end; i += kSmallThreads)
    reinterpret_cast<float4*>(parameters.zeros)[i] = {0, 0, 0, 0};

  EACH(pass, kPasses) {
    float sum = 0;
    EACH(k, kEach) {
      sum += dot(out[pass][k], d_out[pass][k]);
      if (kHasRemainder) sum += dot(remainder[pass][k], d_out[pass][k]);
    }
    sum = across_lanes<Add, kLanesPerRow>(sum);
    const int row = first + pass * kRowsAtOnce;
    if (first_vector != 0 || row >= parameters.rows) continue;
    const u64 index = u64(line) * parameters.rows + row;
    parameters.delta[index] =
        (sum - (parameters.d_lse ? parameters.d_lse[index] : 0)) * parameters.keep;
  }
}

} // namespace flash
