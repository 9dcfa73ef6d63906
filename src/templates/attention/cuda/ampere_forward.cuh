// With `mma.sync`: forward. The tiles of k and v have one buffer each, and either is loaded while
// the other is in use. Warps that share a row each compute all of its scores.

namespace flash {

struct Shared {
  ValueTile<kRows, kQk> q;
  ValueTile<kColumns, kQk> k;
  ValueTile<kColumns, kValueSlice * kSlices> v;
  ScoreNote score_note;
  ValueNote value_note;
};
static_assert(sizeof(Shared) <= kRequestedBytes);

extern "C" __global__ void __launch_bounds__(kLoaders, 1)
    KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  const Problem& problem = arguments.problem;
  Shared& shared = shared_memory<Shared>();
  Walk walk(problem, blockIdx.x);
  const Place& rows = walk.task.place;
  const int first = first_strip(), column = slice() * kValueSlice;
  const auto place_of = [&](int strip) {
    return Place{rows.row + kWarpRows * (first + strip), rows.head, rows.batch};
  };

  copy_tile<kQkWidth>(shared.q, arguments.q, rows, problem.queries);
  Iteration iteration = walk.next();
  copy_tile<kQkWidth>(shared.k, arguments.k, walk.source_of(iteration), problem.keys);
  Softmax softmax[kStrips];
  EACH(strip, kStrips) softmax[strip].start(problem, place_of(strip));
  float out[kStrips][kValueSlice / 2] = {};

#pragma unroll 1
  for (int left = walk.task.iterations; left > 0; --left) {
    walk.describe(iteration, shared.score_note);
    await_pieces();
    __syncthreads();
    copy_tile<kValueWidth>(shared.v, arguments.v, walk.source_of(iteration), problem.keys);
    walk.describe(iteration, shared.value_note);
    Scores scores[kStrips] = {};
    add_product<kQk>(scores, across_columns(shared.q, kWarpRows * first), across_columns(shared.k));
    EACH(k, kStrips) {
      const Strip strip(arguments, shared.score_note, rows.row, first + k);
      strip.modify(scores[k]);
      strip.hide(scores[k], minus_infinity());
    }

    await_pieces();
    __syncthreads();
    if (left > 1) {
      iteration = walk.next();
      copy_tile<kQkWidth>(shared.k, arguments.k, walk.source_of(iteration), problem.keys);
    }
    Pairs weights[kStrips];
    EACH(k, kStrips) {
      softmax[k].exponentiate(scores[k]);
      softmax[k].correct(out[k]);
      make_weights(weights[k], scores[k], shared.value_note, first + k);
      softmax[k].add_rounded(weights[k]);
    }
    add_product<kColumns>(out, weights, down_rows(shared.v, column));
  }

  EACH(k, kStrips) {
    const float2 factors = softmax[k].finish(problem, place_of(k), column == 0);
    store_strip<kValueWidth>(out[k], factors, arguments.out, place_of(k), problem.queries, column);
    if (!kScoreMod || kIsFloat32) continue;
    keep_remainder(out[k], factors);
    store_strip<kValueWidth>(out[k], {1, 1}, arguments.remainder, place_of(k), problem.queries,
                             column);
  }
}

} // namespace flash
