// The consumers of a grouped product. The tensor cores do not wait for the epilogue: a warp rounds
// a finished tile, starts on the next, and works through the finished rows between its steps.

namespace grouped {

using Sums = float[kTileColumns / 2];

/// A warp's 16 rows of a finished tile. Half of them lie in its tray in shared memory, where a lane
/// can read a run of columns, and the other half wait in registers.
class Backlog {
public:
  /// In a turn each lane deals with this many runs.
  static constexpr int kRuns = Epilogue::kIsLight ? 2 : 1;
  static constexpr int kTurns = kWarpRows / (kParts * kRuns);

  DEVICE Backlog(const Parameters& p, Shared& shared, int warp)
      : p_(p), tray_(shared.trays[warp]), warp_(warp) {}

  /// Names the tile that will be taken next, so that its inputs can be fetched ahead.
  DEVICE void expect(Task task) { next_ = task; }

  DEVICE void take(const Sums& sums) {
    EACH(i, kPairs) waiting_[i] = pack(sums[4 * i], sums[4 * i + 1]);
    fill_tray();
    EACH(i, kPairs) waiting_[i] = pack(sums[4 * i + 2], sums[4 * i + 3]);
    finished_ = next_;
  }

  DEVICE void work(int turn) {
    if (turn == kTurns / 2) fill_tray();
    Run<Element> product[kRuns][kParts];
    Epilogue ready[kRuns];
    EACH(run, kRuns) {
      const u32 row = row_at(turn, run) % kTrayRows;
      EACH(part, kParts)
      product[run][part].words[0] = tray_[row][(part * kRowLanes + lane() % kRowLanes) ^ row];
      ready[run] = inputs_[run];
      inputs_[run].fetch(p_.accesses, spot_at(turn + 1, run));
      Epilogue::announce(p_.accesses, spot_at(turn + kAnnouncedTurns, run));
    }
    EACH(run, kRuns) {
      if (Epilogue::kSums) sum_.finish();
      ready[run].apply(p_.accesses, spot_at(u32(turn) % kTurns, run), product[run], sum_);
    }
  }

  /// Works through the last tile.
  DEVICE void finish() {
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) work(turn);
    if (Epilogue::kSums) sum_.finish();
  }

private:
  static constexpr int kTrayRows = kWarpRows / 2, kPairs = kTileColumns / 8;
  /// How far ahead inputs are brought into the L2 cache.
  static constexpr int kAnnouncedTurns = 4;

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
  DEVICE void fill_tray() {
    const u32 row = lane() % 8;
    const u32 first = unhoisted(address_of(&tray_[row][lane() / 8 ^ row]));
    __syncwarp();
    EACH(i, kPairs / 4) store_matrices(waiting_ + 4 * i, (first ^ i % 2 * 64) + i / 2 * 128);
    __syncwarp();
  }

  const Parameters& p_;
  uint4 (&tray_)[kTrayRows][kTileColumns / kRun];
  const int warp_;
  Task finished_{}, next_{};
  u32 waiting_[kPairs] = {};
  Epilogue inputs_[kRuns] = {};
  RowSum sum_;
};

DEVICE void start_step(Sums& sums, const Shared& shared, int slot, int warpgroup, bool accumulate) {
  const TileA& a = shared.a[slot];
  start_product<kStepTerms>(
      sums,
      operand_at<TileA, kIsOuter>(kIsOuter ? a.address(warpgroup) : a.address(0, 64 * warpgroup)),
      operand_at<TileB, !kTermsAcrossB>(shared.b[slot].address()), accumulate);
}

DEVICE void consume(const Parameters& p, Shared& shared) {
  const int warp = consumer_warp();
  Cursor<kSlots> cursor;
  Backlog backlog(p, shared, warp);
  Sums sums;
  while (true) {
    int slot = cursor.next_full(shared.ring);
    const Task task = shared.tasks[slot];
    const int steps = uniform(task.steps);
    backlog.expect(task);
    if (steps == 0) break;
    int turn = 0, credit = 0; // The turns are spread evenly over the steps.
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int previous = slot;
      if (step > 0) slot = cursor.next_full(shared.ring);
      start_step(sums, shared, slot, warp / 4, step > 0);
      await_product<1>(sums);
      if (step > 0) shared.ring.empty[previous].arrive();
#pragma unroll 1
      for (credit += Backlog::kTurns; credit > 0; credit -= steps) backlog.work(turn++);
    }
    await_product<0>(sums);
    shared.ring.empty[slot].arrive();
    backlog.take(sums);
  }
  backlog.finish();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  if (kIsOuter) {
    follow_previous_kernel();
    sort_groups(parameters, shared_memory<Shared>());
  }
  run_block<Shared, kProducerRegisters>(parameters);
}

} // namespace grouped
