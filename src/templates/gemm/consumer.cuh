// The consumers of a GEMM. The tensor cores do not wait for the epilogue of a 16-bit result: a warp
// rounds a finished tile, starts on the next, and works through the finished rows between its
// iterations. A float32 result leaves no registers for that, so its epilogue runs at once.

namespace gemm {

using Sums = float[kTileColumns / 2];

/// A warp's 16 rows of a finished tile. Their columns pass through its staging buffer in shared
/// memory, where a lane can read a run of them. Those that do not fit yet wait in registers.
class FinishedRows {
public:
  static constexpr bool kIsDeferred = sizeof(Result) == 2;
  /// In a turn each lane deals with this many runs. Two hide each other's latencies, if they fit.
  static constexpr int kRuns = kParts == 1 && Inputs::kFitTwice ? 2 : 1;
  static constexpr int kStripTurns = kWarpRows / (kTurnRows * kRuns);
  static constexpr int kTurns = kPartColumns / kPanelColumns * kStripTurns;

  DEVICE FinishedRows(const Parameters& p, Shared& shared, int warp)
      : p_(p), staging_(shared.staging[warp]), warp_(warp) {}

  /// Names the tile that will be taken next, so that its inputs can be fetched ahead. Gives the
  /// number of turns that are due meanwhile.
  DEVICE int expect(Task task) {
    next_ = task;
    if (!kIsDeferred) return 0;
    if (uniform(finished_.row < finished_.end)) return kTurns;
    prefetch_next();
    fetch(kTurns);
    return 0;
  }

  DEVICE void skip() { finished_ = {}; }

  DEVICE void take(const Sums& sums) {
    finished_ = next_;
    if constexpr (kIsDeferred) {
      u32 pairs[kStagedPairs];
      EACH(i, kStagedPairs) pairs[i] = pack(sums[2 * i], sums[2 * i + 1]);
      stage(pairs);
      EACH(i, kWaitingPairs)
      waiting_[i] = pack(sums[2 * (kStagedPairs + i)], sums[2 * (kStagedPairs + i) + 1]);
    } else {
      prefetch_next();
      fetch(0);
#pragma unroll 1
      for (int turn = 0; turn < kTurns; ++turn) {
        EACH(strip, kPanels) if (turn == strip * kStripTurns) stage_wide(sums + 32 * strip);
        work(turn);
      }
    }
  }

  DEVICE void work(int turn) {
    if (kWaitingPairs > 0 && turn == 2 / kParts * kStripTurns) stage(waiting_);
    if (kIsDeferred && turn == kTurns - kPrefetchedTurns) prefetch_next();
    Run<Result> result[kRuns][kParts];
    Inputs ready[kRuns];
    Spot spots[kRuns];
    EACH(run, kRuns) {
      EACH(part, kParts) read(result[run][part], turn, run, part);
      ready[run] = inputs_[run];
      spots[run] = spots_[run];
    }
    if (Inputs::kAreFew) fetch(turn + 1);
    EACH(run, kRuns) {
      epilogue_.apply(p_.words, spots[run], ready[run], result[run],
                      rows_in(first_panel(turn)) + first_row(turn, run));
    }
    if (!Inputs::kAreFew) fetch(turn + 1);
    if (Epilogue::kReducesColumns && u32(turn) % kStripTurns == kStripTurns - 1)
      epilogue_.finish_strip(p_.words,
                             spot_in(finished_, lane() / kStripLanes,
                                     u32(turn) / kStripTurns * kStripLanes + lane() % kStripLanes));
  }

private:
  static constexpr int kStagedPairs = kPanelColumns / 2;
  static constexpr int kWaitingPairs = kIsDeferred ? kTileColumns / 4 - kStagedPairs : 0;
  /// How far ahead a tile's inputs are brought into the L2 cache.
  static constexpr int kPrefetchedTurns = 2;

  static DEVICE u32 first_row(u32 turn, int run) {
    return (turn % kStripTurns * kRuns + run) * kTurnRows;
  }
  static DEVICE u32 first_panel(u32 turn) {
    return kIsDeferred && kParts == 1 ? turn / kStripTurns % 2 : 0;
  }
  DEVICE StripRow* rows_in(u32 panel) const {
    return reinterpret_cast<StripRow*>(staging_.panels[panel]);
  }

  /// Of one of the warp's rows, and one of the tile's runs.
  DEVICE Spot spot_in(Task task, u32 row, u32 run) const {
    row += task.row + kWarpRows * warp_;
    const u32 column = task.column + run * kRun;
    const bool is_inside = row < task.end && column < p_.width;
    return {is_inside ? row : 0, is_inside ? column : 0, is_inside};
  }

  /// The turns go on into the next tile.
  DEVICE void fetch(u32 turn) {
    EACH(run, kRuns) {
      spots_[run] =
          spot_in(turn < kTurns ? finished_ : next_, first_row(turn, run) + lane() / kStripLanes,
                  turn % kTurns / kStripTurns * kStripLanes + lane() % kStripLanes);
      inputs_[run].fetch(p_.words, spots_[run]);
    }
  }

  /// Asks for every 32nd column, which reaches each line of a float32 input.
  DEVICE void prefetch_next() const {
    EACH(strip, kPartColumns / kPanelColumns) {
      const u32 run = strip * kStripLanes + lane() % 2 * (kStripLanes / 2);
      Inputs::prefetch_at(p_.words, spot_in(next_, lane() / 2, run));
    }
  }

  DEVICE void read(Run<Result>& result, u32 turn, int run, int part) const {
    constexpr u32 kAdjacent = kPartRun / kRun;
    const u32 row = first_row(turn, run) + lane() / kStripLanes, mine = lane() % kStripLanes;
    EACH(k, Run<Result>::kAccesses) {
      const u32 chunk = !kIsDeferred  ? 2 * mine + k
                        : kParts == 1 ? first_panel(turn) * kStripLanes + mine
                                      : mine + (mine / kAdjacent + part) * kAdjacent;
      result.words[k] = rows_in(chunk / kStripLanes)[row][(chunk ^ row) % kStripLanes];
    }
  }

  template <int kPairs> DEVICE void stage(const u32 (&pairs)[kPairs]) {
    __syncwarp();
    store_rows(pairs, staging_, 0);
    __syncwarp();
  }

  /// One strip of float32 sums fills the buffer.
  DEVICE void stage_wide(const float* sums) {
    __syncwarp();
    EACH(i, 16) {
      const u32 row = lane() / 4 + i % 2 * 8, chunk = i / 2 * 2 + lane() % 4 / 2;
      uint4& word = rows_in(i / 8)[row][(chunk ^ row) % kStripLanes];
      reinterpret_cast<float2*>(&word)[lane() % 2] = {sums[2 * i], sums[2 * i + 1]};
    }
    __syncwarp();
  }

  const Parameters& p_;
  Staging& staging_;
  const int warp_;
  Task finished_{}, next_{};
  u32 waiting_[kWaitingPairs > 0 ? kWaitingPairs : 4] = {};
  Spot spots_[kRuns] = {}; ///< Of the next turn, as are the inputs.
  Inputs inputs_[kRuns] = {};
  Epilogue epilogue_;
};

/// The sums start as the bias, so that it is added in float32 and at no cost.
DEVICE void start_from_bias(Sums& sums, const uint4* bias) {
  EACH(i, kTileColumns / 32) {
    u32 pairs[4];
    load_matrices<false>(pairs, address_of(bias + 4 * i + lane() / 8));
    EACH(k, 16)
    sums[16 * i + k] = k % 2 ? Element::high(pairs[k / 4]) : Element::low(pairs[k / 4]);
  }
  // Without these, ptxas waits after every `wgmma` of the loop that follows.
  pin(sums);
  fence_wgmma();
}

template <bool kTermsAcross, class T> DEVICE auto operand_in(const T& tile, int first = 0) {
  if constexpr (kTermsAcross)
    return across_columns(tile, first);
  else
    return down_rows(tile, first);
}

/// Leaves a warp's sums for one split in memory. The warp that does so last for its rows of the
/// tile gets the total, in an order that is always the same, and true. No block waits for another.
DEVICE bool combine_splits(Sums& sums, const Parameters& p, u32 number, int warp) {
  constexpr int kFours = kTileColumns / 8;
  const u32 rows =
      (number % p.split_tiles * kCluster + block_in_cluster<kCluster>()) * kConsumerWarps + warp;
  float4* all = reinterpret_cast<float4*>(p.partial_sums) + rows * p.splits * 32 * kFours + lane();
  float4* mine = all + number / p.split_tiles * 32 * kFours;
  EACH(i, kFours) mine[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  __threadfence();
  __syncwarp();
  if (uniform(lane() == 0 ? atomicAdd(p.counters + rows, 1u) : 0) != p.splits - 1) return false;
  __threadfence();
  EACH(i, 4 * kFours) sums[i] = 0;
#pragma unroll 1
  for (int split = 0; split < p.splits; ++split, all += 32 * kFours) {
    EACH(i, kFours) {
      const float4 four = __ldcg(all + 32 * i);
      sums[4 * i] += four.x, sums[4 * i + 1] += four.y;
      sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
    }
  }
  return true;
}

DEVICE void consume(const Parameters& p, Shared& shared) {
  const int warp = consumer_warp();
  Cursor<kSlots> cursor;
  FinishedRows rows(p, shared, warp);
  Sums sums;
  for (u32 number = blockIdx.x / kCluster;; number += gridDim.x / kCluster) {
    int slot = cursor.next_full(shared.ring);
    const Task task = shared.tasks[slot];
    const int iterations = uniform(task.iterations);
    const int turns = rows.expect(task);
    if (iterations == 0) {
#pragma unroll 1
      for (int turn = 0; turn < turns; ++turn) rows.work(turn);
      return;
    }
    if (kHasBias) start_from_bias(sums, shared.bias[slot]);
    int turn = 0, credit = 0; // The turns are spread evenly over the iterations.
#pragma unroll 1
    for (int iteration = 0; iteration < iterations; ++iteration) {
      const int previous = slot;
      if (iteration > 0) slot = cursor.next_full(shared.ring);
      start_mma<kTileK>(sums, operand_in<kTermsAcrossA>(shared.a[slot], warp / 4 * 64),
                        operand_in<kTermsAcrossB>(shared.b[slot]), kHasBias || iteration > 0);
      await_mma<1>(sums);
      if (iteration > 0) shared.ring.release(previous);
#pragma unroll 1
      for (credit += turns; credit > 0; credit -= iterations) rows.work(turn++);
    }
    await_mma<0>(sums);
    shared.ring.release(slot);
    if constexpr (kIsScaled) {
      const float scale = shared.scale;
      EACH(i, kTileColumns / 2) sums[i] *= scale;
    }
    if (kSplits && number >= p.whole_tiles &&
        !combine_splits(sums, p, number - p.whole_tiles, warp))
      rows.skip();
    else
      rows.take(sums);
  }
}

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  allow_next_kernel();
  prepare_block(parameters, shared_memory<Shared>());
  run_block<Shared, kProducerRegisters, kCluster>(parameters);
}

} // namespace gemm
