// The consumers of a grouped GEMM. The tensor cores do not wait for the epilogue: a warp rounds
// a finished tile, starts on the next, and works through the finished rows between its iterations.

namespace grouped {

using Sums = float[kTileColumns / 2];

/// A warp's 16 rows of a finished tile. Half of them lie in its staging buffer in shared memory,
/// where a lane can read a run of columns, and the other half wait in registers.
class PendingEpilogue {
public:
  /// In a turn each lane deals with this many runs.
  static constexpr int kRuns = Epilogue::kIsLight ? 2 : 1;
  static constexpr int kTurns = kWarpRows / (kParts * kRuns);

  DEVICE PendingEpilogue(const Parameters& p, Shared& shared, int warp)
      : p_(p), staging_(shared.staging[warp]), warp_(warp) {}

  /// Names the tile that will be taken next, so that its inputs can be fetched ahead.
  DEVICE void expect(Task task) { next_ = task; }

  DEVICE void take(const Sums& sums) {
    EACH(i, kPairs) waiting_[i] = pack(sums[4 * i], sums[4 * i + 1]);
    fill_staging();
    EACH(i, kPairs) waiting_[i] = pack(sums[4 * i + 2], sums[4 * i + 3]);
    finished_ = next_;
  }

  DEVICE void work(int turn) {
    if (turn == kTurns / 2) fill_staging();
    Run<Element> result[kRuns][kParts];
    Epilogue ready[kRuns];
    EACH(run, kRuns) {
      const u32 row = row_at(turn, run) % kStagedRows;
      EACH(part, kParts)
      result[run][part].words[0] = staging_[row][(part * kRowLanes + lane() % kRowLanes) ^ row];
      ready[run] = inputs_[run];
      inputs_[run].fetch(p_.accesses, spot_at(turn + 1, run));
      Epilogue::prefetch_inputs(p_.accesses, spot_at(turn + kPrefetchedTurns, run));
    }
    EACH(run, kRuns) {
      if (Epilogue::kSums) sum_.finish();
      ready[run].apply(p_.accesses, spot_at(u32(turn) % kTurns, run), result[run], sum_);
    }
  }

  /// Works through the last tile.
  DEVICE void finish() {
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) work(turn);
    if (Epilogue::kSums) sum_.finish();
  }

private:
  static constexpr int kStagedRows = kWarpRows / 2, kPairs = kTileColumns / 8;
  /// How far ahead inputs are brought into the L2 cache.
  static constexpr int kPrefetchedTurns = 4;

  static DEVICE u32 row_at(u32 turn, int run) {
    return (turn % kTurns * kRuns + run) * kParts + lane() / kRowLanes;
  }

  /// The turns go on into the next tile.
  DEVICE Spot spot_at(u32 turn, int run) const {
    const Task task = turn < kTurns ? finished_ : next_;
    const u32 row = task.row + kWarpRows * warp_ + row_at(turn, run);
    const u32 column = task.column + lane() % kRowLanes * kRun;
    const bool is_inside = row < task.end && column < p_.width;
    return {is_inside ? row : 0, is_inside ? column : 0, is_inside};
  }

  /// Run c of row r lies at c ^ r, so that neither side meets a bank twice.
  DEVICE void fill_staging() {
    const u32 row = lane() % 8;
    const u32 first = unhoisted(address_of(&staging_[row][lane() / 8 ^ row]));
    __syncwarp();
    EACH(i, kPairs / 4) store_matrices(waiting_ + 4 * i, (first ^ i % 2 * 64) + i / 2 * 128);
    __syncwarp();
  }

  const Parameters& p_;
  uint4 (&staging_)[kStagedRows][kTileColumns / kRun];
  const int warp_;
  Task finished_{}, next_{};
  u32 waiting_[kPairs] = {};
  Epilogue inputs_[kRuns] = {};
  RowSum sum_;
};

DEVICE void start_iteration(Sums& sums, const Shared& shared, int slot, int warpgroup,
                            bool accumulate) {
  const TileA& a = shared.a[slot];
  const TileB& b = shared.b[slot];
  if constexpr (kIsWeightGradient)
    start_mma<kTileK>(sums, down_rows(a, 64 * warpgroup), down_rows(b), accumulate);
  else if constexpr (kTermsAcrossB)
    start_mma<kTileK>(sums, across_columns(a, 64 * warpgroup), across_columns(b), accumulate);
  else
    start_mma<kTileK>(sums, across_columns(a, 64 * warpgroup), down_rows(b), accumulate);
}

DEVICE void consume(const Parameters& p, Shared& shared) {
  const int warp = consumer_warp();
  Cursor<kSlots> cursor;
  PendingEpilogue pending(p, shared, warp);
  Sums sums;
  while (true) {
    int slot = cursor.next_full(shared.ring);
    const Task task = shared.tasks[slot];
    const int iterations = uniform(task.iterations);
    pending.expect(task);
    if (iterations == 0) break;
    int turn = 0, credit = 0; // The turns are spread evenly over the iterations.
#pragma unroll 1
    for (int iteration = 0; iteration < iterations; ++iteration) {
      const int previous = slot;
      if (iteration > 0) slot = cursor.next_full(shared.ring);
      start_iteration(sums, shared, slot, warp / 4, iteration > 0);
      await_mma<1>(sums);
      if (iteration > 0) shared.ring.empty[previous].arrive();
#pragma unroll 1
      for (credit += PendingEpilogue::kTurns; credit > 0; credit -= iterations)
        pending.work(turn++);
    }
    await_mma<0>(sums);
    shared.ring.empty[slot].arrive();
    pending.take(sums);
  }
  pending.finish();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  await_previous_kernel();
  allow_next_kernel();
  if (kIsWeightGradient) sort_groups(parameters, shared_memory<Shared>());
  run_block<Shared, kProducerRegisters>(parameters);
}

} // namespace grouped
