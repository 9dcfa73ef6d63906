// The memory-bound kernels before and after backward. Both walk the heads from last to first,
// against backward's direction, so that each kernel starts on what the previous one left in the L2
// cache.

namespace flash {

DEVICE uint4* vector_at(const Strided& tensor, int batch, int head, int row, int column) {
  return reinterpret_cast<uint4*>(tensor.data + batch * tensor.batch_stride +
                                  head * tensor.head_stride + row * tensor.row_stride + column);
}

DEVICE float dot(u32 a, u32 b) {
  const float2 x = unpack(a), y = unpack(b);
  return fmaf(x.x, y.x, x.y * y.y);
}

/// Computes `delta`, and zeroes the sums.
extern "C" __global__ void __launch_bounds__(kSmallThreads)
    hotpass_flash_prepare(const __grid_constant__ Prepare parameters) {
  constexpr int kLanesPerRow = kHeadSize / 8;
  constexpr int kRowsAtOnce = kSmallThreads / kLanesPerRow;
  constexpr int kPasses = kPrepareRows / kRowsAtOnce;
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 line = block / parameters.blocks_per_head;
  const int batch = line / parameters.heads, head = line % parameters.heads;
  const int first = block % parameters.blocks_per_head * kPrepareRows + threadIdx.x / kLanesPerRow;
  const int column = threadIdx.x % kLanesPerRow * 8;
  await_dependent_launch();

  uint4 out[kPasses], d_out[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = min(first + pass * kRowsAtOnce, parameters.rows - 1);
    // Nothing reads `out` again, so it should be the first to leave the cache.
    out[pass] = __ldcs(vector_at(parameters.out, batch, head, row, column));
    d_out[pass] = *vector_at(parameters.d_out, batch, head, row, column);
  }

  const long long begin = block * parameters.zero_vectors_per_block;
  const long long end = min(begin + parameters.zero_vectors_per_block, parameters.zero_vectors);
  for (long long i = begin + threadIdx.x; i < end; i += kSmallThreads)
    reinterpret_cast<float4*>(parameters.zeros)[i] = make_float4(0, 0, 0, 0);

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const uint4 a = out[pass], b = d_out[pass];
    float sum = (dot(a.x, b.x) + dot(a.y, b.y)) + (dot(a.z, b.z) + dot(a.w, b.w));
#pragma unroll
    for (int distance = 1; distance < kLanesPerRow; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    const int row = first + pass * kRowsAtOnce;
    if (column == 0 && row < parameters.rows)
      parameters.delta[u64(line) * parameters.rows + row] = sum * parameters.keep;
  }
}

/// Scales and rounds `kFinishFragments` fragments. Each thread gathers what four neighbouring lanes
/// held, which is eight columns of two rows.
DEVICE void finish_block(const Finish::Gradient& gradient, u32 block) {
  const u32 fragment = block * kFinishFragments + threadIdx.x / 64;
  const int eighth = threadIdx.x % 8, upper = threadIdx.x % 64 / 8;
  const u32 group = fragment / kPanels;
  const u32 line = group / gradient.sums.row_groups;
  const int batch = line / gradient.sums.heads, head = line % gradient.sums.heads;
  const int row = group % gradient.sums.row_groups * kWarpRows + upper;
  const int column = fragment % kPanels * kPanelColumns + 8 * eighth;
  if (row >= gradient.rows) return;

  const float4* vectors = reinterpret_cast<const float4*>(gradient.sums.data) + u64(fragment) * 256;
  u32 pairs[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 four = vectors[32 * eighth + 4 * upper + i];
    pairs[0][i] = pack(four.x * gradient.scale, four.y * gradient.scale);
    pairs[1][i] = pack(four.z * gradient.scale, four.w * gradient.scale);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (row + 8 * half < gradient.rows)
      *vector_at(gradient.target, batch, head, row + 8 * half, column) =
          make_uint4(pairs[half][0], pairs[half][1], pairs[half][2], pairs[half][3]);
}

/// Turns the sums into gradients.
extern "C" __global__ void __launch_bounds__(kSmallThreads)
    hotpass_flash_finish(const __grid_constant__ Finish parameters) {
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 after_q = parameters.q.blocks, after_k = after_q + parameters.k.blocks;
  await_dependent_launch();
  if (block < after_q)
    finish_block(parameters.q, block);
  else if (block < after_k)
    finish_block(parameters.k, block - after_q);
  else
    finish_block(parameters.v, block - after_k);
}

} // namespace flash
