// Backward. A block owns 128 keys at a time, keeps the gradients of k and v in registers, and walks
// the queries that see those keys. Scores are computed transposed, a row for each key, so that the
// weights and their gradients feed the next products straight from registers.
//
// The gradient of q sums over the keys of both consumer warpgroups, so the gradient of the scores
// also goes through shared memory. Its product is started one step late: neither warpgroup then
// waits for the other, and they can work out of phase.

namespace flash {

constexpr int kStepQueries = kStepValues / kHeadSize;
constexpr int kSlots = 5;

/// A value for each query of a step, ordered so that a consumer thread reads its four of every 16
/// in one access.
template <class T> struct PerQuery {
  struct alignas(16) Four {
    T values[4];
  };
  Four fours[kStepQueries / 4];

  DEVICE void write(int query, T value) {
    fours[query / 16 * 4 + query % 8 / 2].values[query % 16 / 8 * 2 + query % 2] = value;
  }
  DEVICE Four read(int sixteen) const { return fours[4 * sixteen + lane() % 4]; }
  /// Which of a `Four` goes with value `i` of a thread's eight in those 16 columns.
  static DEVICE int index_of(int i) { return i / 4 * 2 + i % 2; }
};

struct QueryNote {
  Visibility<kStepQueries> visibility;
  PerQuery<float> lse; ///< In base 2.
  Place place;
};

struct GradientNote {
  PerQuery<float> delta;
  PerQuery<u32> kept[kTileRows / 32];
};

struct BackwardShared {
  union Note {
    QueryNote q;
    GradientNote d_out;
  };

  HeadTile<kTileRows> k, v;
  HeadTile<kStepQueries> tiles[kSlots]; ///< q and d_out in turn.
  Tile<kTileRows, kStepQueries> d_scores[2];
  StagingBuffer staging[kConsumerWarps];
  Note notes[kSlots];
  Task task; ///< Goes with k.
  Ring<kSlots> ring;
  Ring<1> k_ring, v_ring;
  Ring<2> d_scores_ring;

  DEVICE void initialize() {
    ring.initialize(kProducerWarps);
    k_ring.initialize(kProducerWarps);
    v_ring.initialize(kProducerWarps);
    d_scores_ring.initialize(kConsumerWarps);
  }
};

/// Sends one step's q and d_out. `seeing` holds the queries that see this thread's key.
DEVICE void send_step(const Backward& parameters, BackwardShared& shared, Cursor<kSlots>& cursor,
                      Place place, int first_key, Span seeing, const Dropout& dropout) {
  const Problem& problem = parameters.problem;
  const int column = threadIdx.x % kStepQueries;
  const int query = place.row + column;
  const bool writes_column = threadIdx.x < kStepQueries;
  float lse = 0, delta = 0;
  if (writes_column && query < problem.queries) {
    const u64 index = u64(place.batch * problem.query_heads + place.head) * problem.queries + query;
    lse = problem.lse[index];
    delta = parameters.delta[index];
  }

  int slot = cursor.next_empty(shared.ring);
  if (is_loader()) {
    shared.tiles[slot].load(parameters.q, place, shared.ring.full[slot]);
    prefetch_tile<kPanels>(parameters.d_out, place);
    shared.notes[slot].q.place = place;
  }
  shared.notes[slot].q.visibility.write(seeing, place.row);
  if (writes_column) shared.notes[slot].q.lse.write(column, lse * kLog2E);
  shared.ring.full[slot].arrive();

  constexpr int kWords = kDropout ? kStepQueries / 32 : 0;
  const int first_word = threadIdx.x / kStepQueries * kWords;
  u32 kept[kStepQueries / 32];
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    kept[i] = dropout.kept(problem.threshold, query, first_key / 32 + first_word + i);

  slot = cursor.next_empty(shared.ring);
  if (is_loader()) shared.tiles[slot].load(parameters.d_out, place, shared.ring.full[slot]);
  GradientNote& note = shared.notes[slot].d_out;
  if (writes_column) note.delta.write(column, delta);
#pragma unroll
  for (int i = 0; i < kWords; ++i) note.kept[first_word + i].write(column, kept[i]);
  shared.ring.full[slot].arrive();
}

DEVICE void produce(const Backward& parameters, BackwardShared& shared) {
  const Problem& problem = parameters.problem;
  Cursor<kSlots> cursor;
  Cursor<1> k_cursor, v_cursor;

  for_each_tile(problem.schedule, [&](u32 line, int rank) {
    const int batch = line * parameters.heads_per_line / problem.query_heads;
    const u32 first_head = line * parameters.heads_per_line % problem.query_heads;
    const int first = rank * kTileRows;
    const int last = min(first + kTileRows, problem.keys) - 1;
    const Place keys{first, int(first_head / problem.group), batch};
    if (is_loader()) {
      prefetch_tile<kPanels>(parameters.k, keys);
      prefetch_tile<kPanels>(parameters.v, keys);
    }

    // Where the gradient of q is stored directly, the queries that see nothing need their zeros.
    Span queries{0, problem.queries};
    if (parameters.q_sums.data)
      queries = key_mask_hides_tile(problem, batch, first)
                    ? Span{0, 0}
                    : queries_seeing(problem, batch, first, last);
    const Span steps = covering_tiles(queries, kStepQueries);
    const int key = first + threadIdx.x;
    const Span seeing =
        key_is_visible(problem, batch, key) ? queries_seeing(problem, batch, key, key) : Span{0, 0};

#pragma unroll 1
    for (int head = 0; head < parameters.heads_per_line; ++head) {
      const Dropout dropout(problem, batch, first_head + head);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        const Place place{step * kStepQueries, int(first_head + head), batch};
        send_step(parameters, shared, cursor, place, first, seeing, dropout);
        if (head > 0 || step > steps.begin) continue;
        // The previous keys are in use to the end, so the first step was sent ahead of the new.
        v_cursor.next_empty(shared.v_ring);
        if (is_loader()) shared.v.load(parameters.v, keys, shared.v_ring.full[0]);
        shared.v_ring.full[0].arrive();
        k_cursor.next_empty(shared.k_ring);
        if (is_loader()) {
          shared.k.load(parameters.k, keys, shared.k_ring.full[0]);
          shared.task = {keys, (steps.end - steps.begin) * parameters.heads_per_line};
        }
        shared.k_ring.full[0].arrive();
      }
    }
  });

  k_cursor.next_empty(shared.k_ring);
  if (is_loader()) shared.task.steps = 0;
  shared.k_ring.full[0].arrive();
}

using Scores = float[kStepQueries / 2];
using Pairs = u32[kStepQueries / 4];

DEVICE void recompute_weights(Scores& scores, const QueryNote& note, float scale, int warp) {
  const bool is_masked = note.visibility.affects(warp);
#pragma unroll
  for (int sixteen = 0; sixteen < kStepQueries / 16; ++sixteen) {
    const auto lse = note.lse.read(sixteen);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& score = scores[8 * sixteen + i];
      score = fast_exp2(fmaf(score, scale * kLog2E, -lse.values[note.lse.index_of(i)]));
    }
  }
  if (is_masked) note.visibility.apply(scores, warp, 0);
}

/// The softmax's derivative. Gives the weights after dropout and the gradient of the scores, both
/// rounded, and both still to be multiplied by `inverse_keep`.
DEVICE void differentiate(Pairs& kept_weights, Pairs& d_scores, const Scores& weights,
                          const Scores& d_weights, const GradientNote& note, int warp) {
  const u32 upper_bit = 1u << Dropout::bit_of(warp % 2 * 2, lane() / 4);
  const u32 lower_bit = 1u << Dropout::bit_of(warp % 2 * 2 + 1, lane() / 4);
#pragma unroll
  for (int sixteen = 0; sixteen < kStepQueries / 16; ++sixteen) {
    const auto delta = note.delta.read(sixteen);
    PerQuery<u32>::Four kept;
    if (kDropout) kept = note.kept[warp / 2].read(sixteen);
    float used[8], gradient[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int query = note.delta.index_of(i);
      const float weight = weights[8 * sixteen + i], d_weight = d_weights[8 * sixteen + i];
      if (kDropout) {
        used[i] = kept.values[query] & (i / 2 % 2 ? lower_bit : upper_bit) ? weight : 0;
        gradient[i] = fmaf(used[i], d_weight, -weight * delta.values[query]);
      } else {
        used[i] = weight;
        gradient[i] = weight * (d_weight - delta.values[query]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      kept_weights[4 * sixteen + i] = pack(used[2 * i], used[2 * i + 1]);
      d_scores[4 * sixteen + i] = pack(gradient[2 * i], gradient[2 * i + 1]);
    }
  }
  pin(kept_weights);
  pin(d_scores);
}

/// Sends a warp's rows of a gradient, from `panel` on, to its sums if it has any, or else to its
/// tensor. The sums are scaled when they are rounded.
template <int kValues>
DEVICE void deliver(StagingBuffer& staging, const float (&values)[kValues], float scale,
                    const Sums& sums, const TensorMap& map, Place place, int panel = 0) {
  if (sums.data) {
    const u32 group =
        (place.batch * sums.heads + place.head) * sums.row_groups + u32(place.row) / kWarpRows;
    staging.add(values, sums.data + u64(group * kPanels + panel) * (kWarpRows * kPanelColumns));
  } else {
    staging.store(values, scale, scale, map, place, panel * kPanelColumns);
  }
}

DEVICE void consume(const Backward& parameters, BackwardShared& shared) {
  const Problem& problem = parameters.problem;
  const int warp = consumer_warp();
  const int warpgroup = warp / 4;
  StagingBuffer& staging = shared.staging[warp];
  Cursor<kSlots> cursor;
  Cursor<1> k_cursor, v_cursor;
  Cursor<2> d_scores_writer, d_scores_reader;
  const float gradient_scale = problem.scale * problem.inverse_keep;

  // A step's gradient of q is two squares of 64, side by side or one above the other.
  const int d_q_panel = kHeadSize == 128 ? warpgroup : 0;
  const int d_q_square = kHeadSize == 128 ? 0 : warpgroup;
  Place pending{}; // The step whose gradient of q is still to be computed.
  const auto start_d_q = [&](float (&d_q)[32], int slot) {
    start_mma<kTileRows>(d_q, down_rows(shared.d_scores[slot], d_q_square),
                         down_rows(shared.k, d_q_panel), false);
  };
  const auto deliver_d_q = [&](const float (&d_q)[32]) {
    pending.row += 64 * d_q_square + warp % 4 * kWarpRows;
    deliver(staging, d_q, gradient_scale, parameters.q_sums, parameters.d_q, pending, d_q_panel);
  };

  while (true) {
    k_cursor.next_full(shared.k_ring);
    const int steps = uniform(shared.task.steps);
    if (steps == 0) break;
    v_cursor.next_full(shared.v_ring);

    float d_k[kHeadSize / 2], d_v[kHeadSize / 2];
    const auto run_step = [&](bool is_first) {
      Scores weights, d_weights;
      const int q_slot = cursor.next_full(shared.ring);
      const auto& q = shared.tiles[q_slot];
      start_mma<kHeadSize>(weights, across_columns(shared.k, 64 * warpgroup), across_columns(q),
                           false);
      const int d_out_slot = cursor.next_full(shared.ring);
      const auto& d_out = shared.tiles[d_out_slot];
      start_mma<kHeadSize>(d_weights, across_columns(shared.v, 64 * warpgroup),
                           across_columns(d_out), false);
      await_mma<1>(weights);
      recompute_weights(weights, shared.notes[q_slot].q, problem.scale, warp);
      pin(weights);
      const int written = d_scores_writer.next_empty(shared.d_scores_ring);
      await_mma<0>(d_weights);

      Pairs kept_weights, d_scores;
      differentiate(kept_weights, d_scores, weights, d_weights, shared.notes[d_out_slot].d_out,
                    warp);
      auto& exchange = shared.d_scores[written];
      store_rows(d_scores, exchange.address(0, kWarpRows * warp), exchange.kPanelBytes);
      publish_to_async_units();
      shared.d_scores_ring.full[written].arrive();

      float d_q[32];
      const int read = is_first ? 0 : d_scores_reader.next_full(shared.d_scores_ring);
      if (!is_first) start_d_q(d_q, read);
      start_mma<kStepQueries>(d_k, d_scores, down_rows(q), !is_first);
      start_mma<kStepQueries>(d_v, kept_weights, down_rows(d_out), !is_first);
      if (!is_first) {
        await_mma<2>(d_q);
        shared.d_scores_ring.empty[read].arrive();
        deliver_d_q(d_q);
      }
      const Place& place = shared.notes[q_slot].q.place;
      pending = {uniform(place.row), uniform(place.head), uniform(place.batch)};
      await_mma<1>(d_k);
      shared.ring.empty[q_slot].arrive();
      await_mma<0>(d_v);
      shared.ring.empty[d_out_slot].arrive();
    };
    run_step(true);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) run_step(false);
    shared.v_ring.empty[0].arrive();

    Place keys = shared.task.place;
    keys.row += kWarpRows * warp;
    float d_q[32];
    const int read = d_scores_reader.next_full(shared.d_scores_ring);
    start_d_q(d_q, read);
    await_mma<0>(d_q);
    shared.d_scores_ring.empty[read].arrive();
    shared.k_ring.empty[0].arrive();
    deliver_d_q(d_q);
    deliver(staging, d_k, gradient_scale, parameters.k_sums, parameters.d_k, keys);
    deliver(staging, d_v, problem.inverse_keep, parameters.v_sums, parameters.d_v, keys);
  }
  staging.drain();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hotpass_flash_backward(const __grid_constant__ Backward parameters) {
  run_block<BackwardShared, kProducerRegisters>(parameters);
}

} // namespace flash
