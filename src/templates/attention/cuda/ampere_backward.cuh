// With `mma.sync`: a pass of backward. If shared memory has room for two stages, the next tiles are
// loaded during the whole of an iteration, and else only at its end.

namespace flash {

constexpr int kOwnColumns = kSliceColumns<kQk>, kValueColumns = kSliceColumns<kValue>;
constexpr int kStages = kQkStages;
static_assert(kStrips == 1);

struct Shared {
  ValueTile<kRows, kQk> own_qk;
  ValueTile<kGivesOwn ? kRows : 8, kGivesOwn ? kValue : 8> own_values;
  ValueTile<kColumns, kOwnColumns * kSlices> qk[kStages];
  ValueTile<kColumns, kValueColumns * kSlices> values[kStages];
  ValueTile<kAddsToQ ? kRows : 8, kAddsToQ ? kColumns : 8> d_scores;
  ScoreNote score_notes[kStages];
  ValueNote value_notes[kStages];
};
static_assert(sizeof(Shared) <= kRequestedBytes);

/// Sends a warp's rows of a gradient, from `column` on, to its sums if it has any, or else to its
/// tensor. A block of sums holds the first value of each lane, then the second, and so on.
template <int kWidth, int kValues>
DEVICE void deliver(const float (&values)[kValues], float scale, const Sums& sums,
                    const Heads& tensor, Place place, int rows, int column) {
  if (!sums.data) return store_strip<kWidth>(values, {scale, scale}, tensor, place, rows, column);
  float* first = strip_at(sums, place, kWidth) + kWarpRows * column + lane();
  EACH(i, kValues) {
    if (kWidth % (2 * kValues) == 0 && kSlices == 1 || column + i / 4 * 8 < kWidth)
      add_to(first + 32 * i, values[i]);
  }
}

DEVICE void store_d_scores(Shared& shared, const Pairs& pairs, int strip) {
  const int row = lane() / 4;
  const int first = (kWarpRows * strip + row) * kRowBytes + (row * 16 ^ lane() % 4 * sizeof(Pair));
  EACH(i, kColumns / 4) {
    char* panel = shared.d_scores.panels[i / 2 * kUnits / 8];
    *reinterpret_cast<Pair*>(panel + (first ^ i / 2 * kUnits % 8 * 16) + i % 2 * 8 * kRowBytes) =
        pairs[i];
  }
}

/// The warps share out an iteration's gradient of q in parts of 16 rows.
DEVICE void add_to_q(const Arguments& arguments, const Shared& shared, Place queries) {
  const Problem& problem = arguments.problem;
  constexpr int kDown = kColumns / kWarpRows;
  constexpr int kParts = kDown * ((kQk + kQueryPartColumns - 1) / kQueryPartColumns);
#pragma unroll 1
  for (int part = uniform(threadIdx.x / 32); part < kParts; part += kLoaders / 32) {
    const int row = part % kDown * kWarpRows, column = part / kDown * kQueryPartColumns;
    float d_q[1][kQueryPartColumns / 2] = {};
    add_product<kRows>(d_q, down_rows(shared.d_scores, row), down_rows(shared.own_qk, column));
    deliver<kQkWidth>(d_q[0], problem.gradient_scale, problem.q_sums, arguments.d_q,
                      {queries.row + row, queries.head, queries.batch}, problem.queries, column);
  }
}

extern "C" __global__ void __launch_bounds__(kLoaders, 1)
    KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  const Problem& problem = arguments.problem;
  Shared& shared = shared_memory<Shared>();
  Walk walk(problem, blockIdx.x);
  const Place& rows = walk.task.place;
  const int number = first_strip();
  const Place place{rows.row + kWarpRows * number, rows.head, rows.batch};

  copy_tile<kQkWidth>(shared.own_qk, kByKeys ? arguments.k : arguments.q, rows, row_count(problem));
  if constexpr (kGivesOwn) {
    copy_tile<kValueWidth>(shared.own_values, kByKeys ? arguments.v : arguments.out, rows,
                           row_count(problem));
  }
  Iteration upcoming;
  const auto load_next = [&](int stage) {
    upcoming = walk.next();
    const Place source = walk.source_of(upcoming);
    copy_tile<kQkWidth>(shared.qk[stage], kByKeys ? arguments.q : arguments.k, source,
                        column_count(problem));
    copy_tile<kValueWidth>(shared.values[stage], kByKeys ? arguments.out : arguments.v, source,
                           column_count(problem));
  };
  load_next(0);
  const Derivative derivative(problem, place);
  float d_own[1][kOwnColumns / 2] = {}, d_v[1][kValueColumns / 2] = {};

#pragma unroll 1
  for (int left = walk.task.iterations, stage = 0; left > 0; --left, stage ^= kStages - 1) {
    const Place columns = upcoming.place;
    walk.describe(upcoming, shared.score_notes[stage]);
    walk.describe(upcoming, shared.value_notes[stage]);
    await_pieces();
    __syncthreads();
    if (kStages == 2 && left > 1) load_next(stage ^ 1);

    const auto& qk = shared.qk[stage];
    const auto& values = shared.values[stage];
    const Strip strip(arguments, shared.score_notes[stage], rows.row, number);
    Scores weights[1] = {}, d_weights[1] = {};
    add_product<kQk>(weights, across_columns(shared.own_qk, kWarpRows * number),
                     across_columns(qk));
    derivative.weigh(weights[0], strip);
    if constexpr (kGivesOwn) {
      add_product<kValue>(d_weights, across_columns(shared.own_values, kWarpRows * number),
                          across_columns(values));
    }
    Pairs kept_weights[1], d_scores[1];
    derivative.differentiate(kept_weights[0], d_scores[0], weights[0], d_weights[0], strip,
                             shared.value_notes[stage], slice() == 0);
    if constexpr (kAddsToQ) store_d_scores(shared, d_scores[0], number);
    if constexpr (kGivesV)
      add_product<kColumns>(d_v, kept_weights, down_rows(values, slice() * kValueColumns));
    if constexpr (kGivesOwn)
      add_product<kColumns>(d_own, d_scores, down_rows(qk, slice() * kOwnColumns));

    if (kAddsToQ || kStages == 1) __syncthreads();
    if (kStages == 1 && left > 1) load_next(0);
    if constexpr (kAddsToQ) add_to_q(arguments, shared, columns);
  }

  if constexpr (kGivesOwn) {
    deliver<kQkWidth>(d_own[0], problem.gradient_scale, kByKeys ? problem.k_sums : Sums{},
                      kByKeys ? arguments.d_k : arguments.d_q, place, row_count(problem),
                      slice() * kOwnColumns);
  }
  if constexpr (kGivesV) {
    deliver<kValueWidth>(d_v[0], problem.inverse_keep, problem.v_sums, arguments.d_v, place,
                         problem.keys, slice() * kValueColumns);
  }
}

} // namespace flash
