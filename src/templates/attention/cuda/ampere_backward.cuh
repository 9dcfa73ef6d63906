// With `mma.sync`: a pass of backward. If shared memory has room for two stages, the next tiles are
// loaded during the whole of an iteration, and else only at its end.
//
// A warp that owns whole rows multiplies its scores straight from its registers. Warps that share
// rows each compute a part of the scores, and exchange them through shared memory.

namespace flash {

constexpr int kStages = kQkStages;
constexpr bool kExchanges = kSlices > 1;
constexpr bool kStoresWeights = kExchanges && kGivesV;
constexpr bool kStoresDScores = kExchanges ? kGivesOwn : kAddsToQ;
constexpr int kWeights = 0, kDScores = kStoresWeights && kStoresDScores; ///< In `Shared::scores`.
static_assert(kStripColumns * kSlices == kColumns * kStrips);

template <bool kIsUsed, int kWidth>
using RowsIf = ValueTile<kIsUsed ? kRows : 8, kIsUsed ? kWidth : 8>;
/// As wide as the slices that have any of its columns.
template <int kWidth, int kSlice>
using SlicedTile = ValueTile<kColumns, (kWidth + kSlice - 1) / kSlice * kSlice>;

struct Shared {
  ValueTile<kRows, kQk> own_qk;
  RowsIf<kGivesOwn, kValue> own_values;
  SlicedTile<kQk, kQkSlice> qk[kStages];
  SlicedTile<kValue, kValueSlice> values[kStages];
  RowsIf<kStoresWeights || kStoresDScores, kColumns> scores[kDScores + 1];
  ScoreNote score_notes[kStages];
  ValueNote value_notes[kStages];
};
static_assert(sizeof(Shared) <= kRequestedBytes);

/// Sends a warp's rows of a gradient, from `column` on, to its sums if it has any, or else to its
/// tensor. A block of sums holds the first value of each lane, then the second, and so on.
template <int kWidth, int kValues>
DEVICE void deliver(const float (&values)[kStrips][kValues], float scale, const Sums& sums,
                    const Heads& tensor, Place place, int rows, int column) {
  if (column >= kWidth) return;
  EACH(strip, kStrips) {
    const Place at{place.row + kWarpRows * strip, place.head, place.batch};
    if (!sums.data) {
      store_strip<kWidth>(values[strip], {scale, scale}, tensor, at, rows, column);
      continue;
    }
    float* first = strip_at(sums, at, kWidth) + kWarpRows * column + lane();
    EACH(i, kValues) {
      if (kWidth % (2 * kValues) == 0 || column + i / 4 * 8 < kWidth)
        add_to(first + 32 * i, values[strip][i]);
    }
  }
}

template <class T> DEVICE void store_scores(T& tile, const Pairs& pairs, const Strip& strip) {
  const u32 row = lane() / 4, bytes = strip.first_column * (sizeof(Pair) / 2);
  const u32 first = bytes / kRowBytes * T::kPanelBytes +
                    (kWarpRows * strip.number + row) * kRowBytes +
                    (row * 16 ^ bytes % kRowBytes ^ lane() % 4 * sizeof(Pair));
  EACH(i, kStripColumns / 4) {
    const u32 chunk = i / 2 * kUnits;
    char* at = reinterpret_cast<char*>(&tile) + (first ^ chunk % 8 * 16);
    *reinterpret_cast<Pair*>(at + chunk / 8 * T::kPanelBytes + i % 2 * 8 * kRowBytes) = pairs[i];
  }
}

/// Adds to the warp's slice of a gradient. The scores are in `own` or else in `exchanged`.
template <int kWidth, int kValues, class Exchanged, class Columns>
DEVICE void add_to_slice(float (&d)[kStrips][kValues], const Pairs (&own)[1],
                         const Exchanged& exchanged, const Columns& columns) {
  const int first = slice() * 2 * kValues;
  if constexpr (!kExchanges) {
    add_product<kColumns>(d, own, down_rows(columns));
  } else if (kSlices * 2 * kValues == kWidth || first < kWidth) {
    add_product<kColumns>(d, across_columns(exchanged, kWarpRows * first_strip()),
                          down_rows(columns, first));
  }
}

/// The warps share out an iteration's gradient of q in parts of `kStrips` strips.
DEVICE void add_to_q(const Arguments& arguments, const Shared& shared, Place queries) {
  const Problem& problem = arguments.problem;
  constexpr int kPartRows = kStrips * kWarpRows, kDown = kColumns / kPartRows;
  constexpr int kParts = kDown * ((kQk + kQueryPartColumns - 1) / kQueryPartColumns);
#pragma unroll 1
  for (int part = uniform(threadIdx.x / 32); part < kParts; part += kLoaders / 32) {
    const int row = part % kDown * kPartRows, column = part / kDown * kQueryPartColumns;
    float d_q[kStrips][kQueryPartColumns / 2] = {};
    add_product<kRows>(d_q, down_rows(shared.scores[kDScores], row),
                       down_rows(shared.own_qk, column));
    deliver<kQkWidth>(d_q, problem.gradient_scale, problem.q_sums, arguments.d_q,
                      {queries.row + row, queries.head, queries.batch}, problem.queries, column);
  }
}

extern "C" __global__ void __launch_bounds__(kLoaders, 1)
    KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  const Problem& problem = arguments.problem;
  Shared& shared = shared_memory<Shared>();
  Walk walk(problem, blockIdx.x);
  const Place& rows = walk.task.place;
  const auto place_of = [&](int strip) {
    return Place{rows.row + kWarpRows * strip, rows.head, rows.batch};
  };
  // Which strip of the scores is this warp's.
  const int number = first_strip() + slice() % kStrips, across = slice() / kStrips;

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
  const Derivative derivative(problem, place_of(number));
  float d_own[kStrips][kQkSlice / 2] = {}, d_v[kStrips][kValueSlice / 2] = {};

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
    const Strip strip(arguments, shared.score_notes[stage], rows.row, number, across);
    Scores weights[1] = {}, d_weights[1] = {};
    add_product<kQk>(weights, across_columns(shared.own_qk, kWarpRows * number),
                     across_columns(qk, strip.first_column));
    derivative.weigh(weights[0], strip);
    if constexpr (kGivesOwn) {
      add_product<kValue>(d_weights, across_columns(shared.own_values, kWarpRows * number),
                          across_columns(values, strip.first_column));
    }
    Pairs kept_weights[1], d_scores[1];
    derivative.differentiate(kept_weights[0], d_scores[0], weights[0], d_weights[0], strip,
                             shared.value_notes[stage]);
    if constexpr (kStoresWeights) store_scores(shared.scores[kWeights], kept_weights[0], strip);
    if constexpr (kStoresDScores) store_scores(shared.scores[kDScores], d_scores[0], strip);
    if (kExchanges) __syncthreads();
    if constexpr (kGivesV) add_to_slice<kValue>(d_v, kept_weights, shared.scores[kWeights], values);
    if constexpr (kGivesOwn) add_to_slice<kQk>(d_own, d_scores, shared.scores[kDScores], qk);

    if (kAddsToQ && !kExchanges || kStages == 1) __syncthreads();
    if (kStages == 1 && left > 1) load_next(0);
    if constexpr (kAddsToQ) add_to_q(arguments, shared, columns);
  }

  const Place place = place_of(first_strip());
  if constexpr (kGivesOwn) {
    deliver<kQkWidth>(d_own, problem.gradient_scale, kByKeys ? problem.k_sums : Sums{},
                      kByKeys ? arguments.d_k : arguments.d_q, place, row_count(problem),
                      slice() * kQkSlice);
  }
  if constexpr (kGivesV) {
    deliver<kValueWidth>(d_v, problem.inverse_keep, problem.v_sums, arguments.d_v, place,
                         problem.keys, slice() * kValueSlice);
  }
}

} // namespace flash
