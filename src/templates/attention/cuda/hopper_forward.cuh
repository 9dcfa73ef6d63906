// Hopper: forward. Each of the two consumer warpgroups owns 64 queries, and walks their keys with a
// running softmax.

namespace flash {

/// Makes the consumer warpgroups start their matmuls in turn, so that one does its exponentials
/// while the other has the tensor cores.
class Turns {
public:
  DEVICE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  DEVICE void take() { sync_named_barrier<256>(1 + warpgroup_); }
  DEVICE void pass() { arrive_at_named_barrier<256>(2 - warpgroup_); }

private:
  int warpgroup_;
};

DEVICE void consume(const Arguments& arguments, Shared& shared) {
  const Problem& problem = arguments.problem;
  const int warp = consumer_warp();
  Cursor<1> task_cursor;
  Cursor<kQkStages> k_cursor;
  Cursor<kValueStages> v_cursor;
  Turns turns(warp / 4);

  while (true) {
    task_cursor.next_full(shared.own_qk_ring);
    const Task task = shared.task;
    const int iterations = uniform(task.iterations);
    if (iterations == 0) break;
    const Place place{task.place.row + kWarpRows * warp, task.place.head, task.place.batch};
    u32 q[kQk / 4];
    if (kKeepsQueries) {
      load_rows(q, shared.own_qk, kWarpRows * warp);
      pin(q);
      shared.own_qk_ring.empty[0].arrive();
    }
    Softmax softmax;
    softmax.start(problem, place);

    float out[kValue / 2] = {};
    Pairs weights;
    int v_slot;
    // An iteration's softmax runs while the tensor cores multiply the previous weights with v.
    const auto iterate = [&](bool is_first) {
      Scores scores;
      const int k_slot = k_cursor.next_full(shared.qk_ring);
      const Strip strip(arguments, shared.score_notes[k_slot], task.place.row, warp);
      const auto k = across_columns(shared.qk[k_slot]);
      turns.take();
      if constexpr (kKeepsQueries)
        start_mma<kQk>(scores, q, k, false);
      else
        start_mma<kQk>(scores, across_columns(shared.own_qk, warp / 4 * 64), k, false);
      if (!is_first) start_mma<kColumns>(out, weights, down_rows(shared.values[v_slot]), true);
      turns.pass();
      is_first ? await_mma<0>(scores) : await_mma<1>(scores);
      strip.modify(scores);
      strip.hide(scores, minus_infinity());
      shared.qk_ring.empty[k_slot].arrive();
      softmax.exponentiate(scores);
      pin(scores);
      const int previous_v_slot = v_slot;
      v_slot = v_cursor.next_full(shared.values_ring);
      if (!is_first) {
        await_mma<0>(out);
        pin(scores);
        shared.values_ring.empty[previous_v_slot].arrive();
        softmax.correct(out);
      }
      make_weights(weights, scores, shared.value_notes[v_slot], warp);
      softmax.add_rounded(weights);
      pin(weights);
    };
    iterate(true);
#pragma unroll 1
    for (int done = 1; done < iterations; ++done) iterate(false);
    if (!kKeepsQueries) shared.own_qk_ring.empty[0].arrive();
    start_mma<kColumns>(out, weights, down_rows(shared.values[v_slot]), true);
    const float2 factors = softmax.finish(problem, place);
    await_mma<0>(out);
    shared.values_ring.empty[v_slot].arrive();
    shared.staging[warp].store(out, factors.x, factors.y, arguments.out, place);
    if (!kScoreMod) continue;
    keep_remainder(out, factors);
    shared.staging[warp].store(out, 1, 1, arguments.remainder, place);
  }
  shared.staging[warp].drain();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  run_block<Shared, kProducerRegisters>(arguments);
}

} // namespace flash
