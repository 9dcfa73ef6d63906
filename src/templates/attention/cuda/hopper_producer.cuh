// Hopper: the shared memory of a block, and the producer that fills it, for every pass.

namespace flash {

/// Whether the rows have a tile of v or d_out beside their q or k.
constexpr bool kOwnsValues = !kIsForward && (kGivesQ || kGivesK);
constexpr bool kExchangesScores = kByKeys && kGivesQ;

template <bool kIsUsed, int kHeight, int kWidth>
using TileIf = Tile<kIsUsed ? kHeight : 8, kIsUsed ? kWidth : 8>;

struct Shared {
  Tile<kRows, kQk> own_qk;
  Tile<kColumns, kQk> qk[kQkStages];
  Tile<kColumns, kValue> values[kValueStages];
  StagingBuffer<kStagingPanels> staging[kConsumerWarps];
  TileIf<kOwnsValues, kRows, kValue> own_values;
  TileIf<kExchangesScores, kRows, kColumns> d_scores[kExchangesScores ? 2 : 1];
  ScoreNote score_notes[kQkStages];
  ValueNote value_notes[kValueStages];
  Task task; ///< Goes with `own_qk`.
  u32 task_numbers[2];
  Ring<1> own_qk_ring, own_values_ring;
  Ring<kQkStages> qk_ring;
  Ring<kValueStages> values_ring;
  Ring<2> d_scores_ring;

  DEVICE void initialize() {
    own_qk_ring.initialize(kProducerWarps);
    own_values_ring.initialize(kProducerWarps);
    qk_ring.initialize(kProducerWarps);
    values_ring.initialize(kProducerWarps);
    d_scores_ring.initialize(kConsumerWarps);
  }
};

/// The block's task for this turn. Blocks draw from one counter, so a multiprocessor that starts
/// late or is shared with another kernel just takes fewer.
DEVICE u32 draw_task(const Schedule& schedule, Shared& shared, u32 turn) {
  if (!schedule.counter) return turn == 0 ? blockIdx.x : ~0u;
  if (threadIdx.x == 0) shared.task_numbers[turn % 2] = atomicAdd(schedule.counter, 1u);
  sync_named_barrier<kLoaders>(3);
  return uniform(shared.task_numbers[turn % 2]);
}

DEVICE void produce(const Arguments& arguments, Shared& shared) {
  const Problem& problem = arguments.problem;
  const TensorMap& query_values = arguments.out;
  const TensorMap& own_qk = kByKeys ? arguments.k : arguments.q;
  const TensorMap& own_values = kByKeys ? arguments.v : query_values;
  const TensorMap& qk = kByKeys ? arguments.q : arguments.k;
  const TensorMap& values = kByKeys ? query_values : arguments.v;
  Cursor<kQkStages> qk_cursor;
  Cursor<kValueStages> values_cursor;

  u32 turn = 0;
  const auto send_task = [&](const Task& task) {
    if (kOwnsValues && task.iterations > 0) {
      Barrier& landed = shared.own_values_ring.full[0];
      shared.own_values_ring.empty[0].wait(turn % 2 ^ 1);
      if (is_loader()) load_tile(shared.own_values, own_values, task.place, landed);
      landed.arrive();
    }
    Barrier& landed = shared.own_qk_ring.full[0];
    shared.own_qk_ring.empty[0].wait(turn % 2 ^ 1);
    if (is_loader()) {
      if (task.iterations > 0) load_tile(shared.own_qk, own_qk, task.place, landed);
      shared.task = task;
    }
    landed.arrive();
  };

  for (;; ++turn) {
    const u32 number = draw_task(problem.schedule, shared, turn);
    if (number >= problem.schedule.lines * problem.schedule.tiles) break;
    Walk walk(problem, number);
    // The previous rows are in use to the end, unless the consumers keep them in registers. So the
    // first iteration is sent ahead of the new rows.
    if (kKeepsQueries) {
      send_task(walk.task);
    } else if (is_loader()) {
      prefetch_tile<Tile<kRows, kQk>>(own_qk, walk.task.place);
      if (kOwnsValues) prefetch_tile<Tile<kRows, kValue>>(own_values, walk.task.place);
    }
#pragma unroll 1
    for (int done = 0; done < walk.task.iterations; ++done) {
      const Iteration iteration = walk.next();
      const Place source = walk.source_of(iteration);
      int slot = qk_cursor.next_empty(shared.qk_ring);
      if (is_loader()) {
        load_tile(shared.qk[slot], qk, source, shared.qk_ring.full[slot]);
        if (kByKeys) prefetch_tile<Tile<kColumns, kValue>>(values, source);
      }
      walk.describe(iteration, shared.score_notes[slot]);
      shared.qk_ring.full[slot].arrive();

      slot = values_cursor.next_empty(shared.values_ring);
      if (is_loader())
        load_tile(shared.values[slot], values, source, shared.values_ring.full[slot]);
      walk.describe(iteration, shared.value_notes[slot]);
      shared.values_ring.full[slot].arrive();
      if (!kKeepsQueries && done == 0) send_task(walk.task);
    }
  }
  send_task({});
}

} // namespace flash
