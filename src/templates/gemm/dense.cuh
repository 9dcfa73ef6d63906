// The tiles of a dense GEMM. They take equal time, so the clusters take them in turn. The last
// ones, which are too few to go round, may be split along their terms.

namespace gemm {

/// This lane's run of a tile's bias. Only the first split adds it.
DEVICE uint4 fetch_bias(const Parameters& p, int column, int split) {
  const int start = panel_start(p, column, lane() / kStripLanes) + lane() % kStripLanes * kRun;
  const bool exists = kHasBias && split == 0 && start < kParts * p.width;
  return exists ? *reinterpret_cast<const uint4*>(p.bias + 2 * start) : uint4{};
}

DEVICE void produce(const Parameters& p, Shared& shared) {
  if (uniform(threadIdx.x / 32) > 0) return;
  Sender sender(shared);
  if (kIsScaled && lane() == 0) shared.scale = *p.a_scale * *p.b_scale;
  const u32 down = divide_up(p.rows, kCluster * kTileRows);
  const u32 across = divide_up(p.width, kPartColumns), iterations = divide_up(p.terms, kTileK);
  for (u32 number = blockIdx.x / kCluster; number < p.whole_tiles + p.split_tiles * p.splits;
       number += gridDim.x / kCluster) {
    const bool is_split = kSplits && number >= p.whole_tiles;
    const u32 splits = is_split ? p.splits : 1;
    const u32 split = is_split ? (number - p.whole_tiles) / p.split_tiles : 0;
    const Corner corner = corner_of(number - split * p.split_tiles, down, across);
    const int first = split * iterations / splits, last = (split + 1) * iterations / splits;
    const Task task{corner.row + block_in_cluster<kCluster>() * kTileRows, p.rows, corner.column,
                    last - first};
    const uint4 bias = fetch_bias(p, task.column, split);
#pragma unroll 1
    for (int iteration = first; iteration < last; ++iteration) {
      const int term = iteration * kTileK;
      const auto load_boxes = [&](int slot, Barrier& landed) {
        load_tile(shared.a[slot], p.a.map, {kTermsAcrossA ? task.row : term, 0, 0}, landed,
                  kTermsAcrossA ? term : task.row);
        load_b(shared.b[slot], p, task.column, term, 0, landed);
      };
      sender.send(task, load_boxes, [&](int slot) {
        if (kHasBias && iteration == first && lane() < kTileColumns / kRun)
          shared.bias[slot][lane()] = bias;
      });
    }
  }
  sender.stop();
}

DEVICE void prepare_block(const Parameters&, Shared&) {}

} // namespace gemm
