// The memory-bound kernel after backward. It scales and rounds the sums. It walks the heads from
// last to first, so that it starts on what backward has left in the L2 cache.

namespace flash {

/// Each thread gathers what four neighbouring lanes held, which is eight columns of two rows.
template <int kWidth> DEVICE void finish_block(const Finish::Gradient& gradient, u32 block) {
  constexpr u32 kBlocks = kWidth / 8;
  const u64 thread = u64(block) * kSmallThreads + threadIdx.x;
  const u32 strip = thread / (8 * kBlocks), within = thread % (8 * kBlocks);
  const u32 column_block = within % kBlocks, upper = within / kBlocks;
  const u32 line = strip / gradient.sums.strips;
  const int batch = line / gradient.sums.heads, head = line % gradient.sums.heads;
  const int row = strip % gradient.sums.strips * kWarpRows + upper;
  if (row >= gradient.rows || batch >= gradient.batches) return;

  const float4* vectors = reinterpret_cast<const float4*>(gradient.sums.data) +
                          (u64(strip) * kBlocks + column_block) * 32;
  float values[4][4]; // By lane and then by register, or the other way round.
  EACH(i, 4) {
    const float4 four = __ldcs(vectors + (kHasWgmma ? 4 * upper + i : 8 * i + upper));
    memcpy(values[i], &four, sizeof four);
  }
  EACH(half, 2) {
    Pair pairs[4];
    EACH(i, 4) {
      const auto value = [&](int k) {
        return gradient.scale * (kHasWgmma ? values[i][k] : values[k][i]);
      };
      pairs[i] = pair_of(value(2 * half), value(2 * half + 1));
    }
    if (row + 8 * half >= gradient.rows) continue;
    u16* first = row_at(gradient.target, {row + 8 * half, head, batch});
    Chunk<Pair, 4>::write(first + 8 * kUnits * column_block, pairs);
  }
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    KERNEL_NAME(const __grid_constant__ Finish parameters) {
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 after_q = parameters.q.blocks, after_k = after_q + parameters.k.blocks;
  await_previous_kernel();
  if (block < after_q)
    finish_block<kQkWidth>(parameters.q, block);
  else if (block < after_k)
    finish_block<kQkWidth>(parameters.k, block - after_q);
  else
    finish_block<kValueWidth>(parameters.v, block - after_k);
}

} // namespace flash
