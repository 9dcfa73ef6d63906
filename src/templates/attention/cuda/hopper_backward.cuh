// Hopper: a pass of backward. Each of the two consumer warpgroups owns 64 rows.
//
// In a pass by keys, the gradient of q sums over the keys of both warpgroups, so the gradient of
// the scores also goes through shared memory. Its matmul is started one iteration late: neither
// warpgroup then waits for the other, and they can work out of phase.

namespace flash {

/// Sends a warp's rows of a gradient, from `column` on, to its sums if it has any, or else to its
/// tensor. The sums are scaled when they are rounded.
template <int kWidth, int kValues>
DEVICE void deliver(StagingBuffer<kStagingPanels>& staging, const float (&values)[kValues],
                    float scale, const Sums& sums, const TensorMap& map, Place place,
                    int column = 0) {
  if (sums.data) {
    staging.add(values, strip_at(sums, place, kWidth) + kWarpRows * column,
                kWidth % (2 * kValues) == 0 && kWidth >= 64
                    ? kValues / 4
                    : min(2 * kValues, kWidth - column) / 8);
  } else {
    staging.store(values, scale, scale, map, place, column);
  }
}

DEVICE void consume(const Arguments& arguments, Shared& shared) {
  const Problem& problem = arguments.problem;
  const int warp = consumer_warp();
  const int warpgroup = warp / 4;
  auto& staging = shared.staging[warp];
  Cursor<1> task_cursor, own_values_cursor;
  Cursor<kQkStages> qk_cursor;
  Cursor<kValueStages> values_cursor;
  Cursor<2> d_scores_writer, d_scores_reader;

  // An iteration's gradient of q is shared out as two parts, one above the other or side by side.
  using QueryPart = float[kQueryPartColumns / 2];
  const int part_row = kColumns == 128 ? 64 * warpgroup : 0;
  const int part_column = kColumns == 128 ? 0 : kQueryPartColumns * warpgroup;
  Place pending{}; // The iteration whose gradient of q is still to be computed.
  const auto start_d_q = [&](QueryPart& d_q, int slot) {
    if constexpr (kAddsToQ) {
      start_mma<kRows>(d_q, down_rows(shared.d_scores[slot], part_row),
                       down_rows(shared.own_qk, part_column), false);
    }
  };
  const auto deliver_d_q = [&](const QueryPart& d_q) {
    pending.row += part_row + warp % 4 * kWarpRows;
    deliver<kQkWidth>(staging, d_q, problem.gradient_scale, problem.q_sums, arguments.d_q, pending,
                      part_column);
  };

  while (true) {
    task_cursor.next_full(shared.own_qk_ring);
    const int iterations = uniform(shared.task.iterations);
    if (iterations == 0) break;
    const auto own_rows = [&] {
      const Place& place = shared.task.place;
      return Place{place.row + kWarpRows * warp, place.head, place.batch};
    };
    const Derivative derivative(problem, own_rows());
    if (kGivesOwn) own_values_cursor.next_full(shared.own_values_ring);

    float d_own[kQk / 2], d_v[kValue / 2];
    const auto iterate = [&](bool is_first) {
      Scores weights, d_weights;
      const int qk_slot = qk_cursor.next_full(shared.qk_ring);
      const auto& qk = shared.qk[qk_slot];
      const Strip strip(arguments, shared.score_notes[qk_slot], shared.task.place.row, warp);
      start_mma<kQk>(weights, across_columns(shared.own_qk, 64 * warpgroup), across_columns(qk),
                     false);
      const int values_slot = values_cursor.next_full(shared.values_ring);
      const auto& values = shared.values[values_slot];
      if constexpr (kGivesOwn) {
        start_mma<kValue>(d_weights, across_columns(shared.own_values, 64 * warpgroup),
                          across_columns(values), false);
      }
      await_mma<kGivesOwn ? 1 : 0>(weights);
      derivative.weigh(weights, strip);
      pin(weights);
      const int written = kAddsToQ ? d_scores_writer.next_empty(shared.d_scores_ring) : 0;
      if (kGivesOwn) await_mma<0>(d_weights);

      Pairs kept_weights, d_scores;
      derivative.differentiate(kept_weights, d_scores, weights, d_weights, strip,
                               shared.value_notes[values_slot]);
      if (kGivesV) pin(kept_weights);
      if (kGivesOwn) pin(d_scores);
      if (!kGivesV) shared.values_ring.empty[values_slot].arrive();
      if (kAddsToQ) {
        store_rows(d_scores, shared.d_scores[written], kWarpRows * warp);
        publish_to_async_units();
        shared.d_scores_ring.full[written].arrive();
      }

      QueryPart d_q;
      const bool has_pending = kAddsToQ && !is_first;
      const int read = has_pending ? d_scores_reader.next_full(shared.d_scores_ring) : 0;
      if (has_pending) start_d_q(d_q, read);
      if constexpr (kGivesOwn) start_mma<kColumns>(d_own, d_scores, down_rows(qk), !is_first);
      if constexpr (kGivesV) start_mma<kColumns>(d_v, kept_weights, down_rows(values), !is_first);
      if (has_pending) {
        await_mma<2>(d_q);
        shared.d_scores_ring.empty[read].arrive();
        deliver_d_q(d_q);
      }
      if (kAddsToQ) {
        const Place& place = strip.note.place;
        pending = {uniform(place.row), uniform(place.head), uniform(place.batch)};
      }
      if (kGivesOwn) await_mma<kGivesV ? 1 : 0>(d_own);
      shared.qk_ring.empty[qk_slot].arrive();
      if (!kGivesV) return;
      await_mma<0>(d_v);
      shared.values_ring.empty[values_slot].arrive();
    };
    iterate(true);
#pragma unroll 1
    for (int done = 1; done < iterations; ++done) iterate(false);
    if (kGivesOwn) shared.own_values_ring.empty[0].arrive();

    const Place place = own_rows();
    QueryPart d_q;
    if (kAddsToQ) {
      const int read = d_scores_reader.next_full(shared.d_scores_ring);
      start_d_q(d_q, read);
      await_mma<0>(d_q);
      shared.d_scores_ring.empty[read].arrive();
    }
    shared.own_qk_ring.empty[0].arrive();
    if (kAddsToQ) deliver_d_q(d_q);
    if (kGivesOwn) {
      deliver<kQkWidth>(staging, d_own, problem.gradient_scale, kByKeys ? problem.k_sums : Sums{},
                        kByKeys ? arguments.d_k : arguments.d_q, place);
    }
    if (kGivesV)
      deliver<kValueWidth>(staging, d_v, problem.inverse_keep, problem.v_sums, arguments.d_v,
                           place);
  }
  staging.drain();
}

/// The passes of one backward read the same inputs and write different gradients, so each starts on
/// the multiprocessors that the one before leaves free. Only the first waits for the inputs. A
/// fence before it lets the next one start shows them to that one too.
DEVICE void await_inputs() {
  if (!kFollowsPass) await_previous_kernel();
  if (!kPrecedesPass) return;
  __threadfence();
  allow_next_kernel();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  run_block<Shared, kProducerRegisters, 1, await_inputs>(arguments);
  // What waits for this pass must thereby wait for the earlier ones.
  if (kFollowsPass && blockIdx.x == 0) await_previous_kernel();
}

} // namespace flash
